"""`model(x)`: Keras's own layers are compiled, and the user's Python still runs on every call."""

import keras
import numpy as np
import pytest
from keras import layers

import gingham
from keras_gingham.src.trainer.compiling import stretches

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(stretches, "_PATIENCE", 0)


@pytest.fixture
def layer_calls(monkeypatch):
    """The names of the layers whose Python has run."""
    names, resolve = [], keras.Layer._maybe_build
    monkeypatch.setattr(
        keras.Layer,
        "_maybe_build",
        lambda self, spec: names.append(self.name) or resolve(self, spec),
    )
    return names


def dense_stack():
    return [layers.Dense(3, "tanh") for _ in range(4)]


def by_hand(stack, x):
    for layer in stack:
        x = layer(x)
    return x


def test_only_the_users_python_runs_again(layer_calls):
    seen = []

    def activation(x):
        seen.append(float(x.sum()))
        return x * len(seen)

    stack = [*dense_stack(), layers.Activation(activation, name="mine"), *dense_stack()]
    model = keras.Sequential([keras.Input((3,)), *stack], name="model")
    model(X)
    layer_calls.clear()
    seen.clear()
    first, second = model(X), model(X)
    assert layer_calls == ["model", "mine"] * 2 and len(seen) == 2
    middle = by_hand(stack[:4], X)
    np.testing.assert_allclose(first, by_hand(stack[5:], middle), 1e-5, 1e-6)
    np.testing.assert_allclose(second, by_hand(stack[5:], middle * 2), 1e-5, 1e-6)


def test_changes_are_seen_even_from_inside_a_call(monkeypatch):
    stack = dense_stack()
    inner = keras.Sequential([keras.Input((3,)), *stack])

    class Outer(keras.Model):
        def call(self, x, activation):
            stack[1].activation = activation
            return inner(x)

    outer = Outer()
    for activation in [keras.activations.relu, keras.activations.relu, keras.activations.sigmoid]:
        stack[0].kernel.assign(stack[0].kernel * 2)
        np.testing.assert_allclose(outer(X, activation=activation), by_hand(stack, X), 1e-5, 1e-6)
    monkeypatch.setattr(layers.Dense, "call", lambda self, x: x + 1)
    np.testing.assert_allclose(inner(X), X + 4, 1e-6)


def test_training_state_masks_losses_and_gradients():
    norm = layers.BatchNormalization(momentum=0.5)
    model = keras.Sequential([keras.Input((3,)), norm, layers.Dropout(0.5)])
    assert not np.array_equal(model(X, training=True), model(X, training=True))
    np.testing.assert_allclose(norm.moving_mean, 0.75 * X.mean(0), 1e-5)
    np.testing.assert_allclose(model(X), norm(X), 1e-5, 1e-6)
    assert gingham.grad(lambda: model(X).sum(), [norm.beta])()[0].tolist() == [4, 4, 4]

    words = keras.Sequential(
        [keras.Input((2,), dtype="int32"), layers.Embedding(5, 2, mask_zero=True)]
    )
    for ids in ([[1, 0]], [[0, 3]]):
        assert words(np.array(ids))._keras_mask.tolist() == [[each > 0 for each in ids[0]]]

    penalized = keras.Sequential([keras.Input((3,)), layers.ActivityRegularization(l1=1)])
    for scale in (1, 2):
        penalized(X * scale)
        assert float(penalized.losses[0]) == pytest.approx(scale * abs(X).sum() / 4)


def test_a_users_op_in_a_nested_model_and_run_eagerly(layer_calls):
    seen = []

    class Noted(keras.Operation):
        def call(self, x):
            seen.append(None)
            return x

    x = keras.Input((3,))
    model = keras.Sequential([keras.Input((3,)), keras.Model(x, Noted()(x) + 1)])
    seen.clear()
    for _ in range(3):
        model(X)
    assert len(seen) == 3

    debugged = keras.Sequential([keras.Input((3,)), layers.Dense(1, name="dense")])
    debugged.compile(run_eagerly=True)
    layer_calls.clear()
    for _ in range(3):
        debugged(X)
    assert layer_calls.count("dense") == 3


def test_why_layers_are_not_compiled_is_logged(caplog):
    model = keras.Sequential([keras.Input((3,)), layers.Activation("relu", name="first")])
    model(X)
    model.layers[0].activation = lambda x: x * float(x.max() > 0)
    with caplog.at_level("INFO", "gingham"):
        np.testing.assert_array_equal(model(X), X)
    assert "layers from 'first' on: A layer has been given code of the user's" in caplog.text
