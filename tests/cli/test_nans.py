"""GINGHAM_DEBUG_NANS."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gingham
from gingham.core.devices import Interpreter, Traits, using
from gingham.errors import NanError

X = np.linspace(-1, 1, 24, dtype="float32").reshape(8, 3)


@pytest.fixture(autouse=True)
def debugging(monkeypatch):
    monkeypatch.setenv("GINGHAM_DEBUG_NANS", "1")


def model_with(function):
    keras.utils.set_random_seed(0)
    stack = [keras.Input((3,)), layers.Dense(4, name="first"), layers.Lambda(function, name="mine")]
    model = keras.Sequential([*stack, layers.Dense(1)], name="net")
    model.compile("sgd", "mse")
    return model


def test_training_stops_at_the_op_and_keeps_the_weights():
    model = model_with(ops.log)
    weights = model.get_weights()
    with pytest.raises(
        NanError, match=r"the op 'log' in 'net/mine', from float32\[8, 4\] between -"
    ):
        model.fit(X, X[:, 0], verbose=0)
    np.testing.assert_equal(model.get_weights(), weights)


def test_a_sound_step_is_taken_once(monkeypatch):
    def trained():
        model = model_with(ops.tanh)
        model.fit(X, X[:, 0], epochs=2, verbose=0)
        return model.get_weights()

    watched = trained()
    monkeypatch.delenv("GINGHAM_DEBUG_NANS")
    for found, expected in zip(watched, trained(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_nan_that_is_thrown_away_counts_only_in_the_gradient():
    model = model_with(lambda x: ops.where(x > 0, ops.sqrt(x), 0))
    with using("numpy"):
        assert np.isfinite(model.predict(X, verbose=0)).all()
        with pytest.raises(NanError, match="in 'net/mine'"):
            model.fit(X, X[:, 0], verbose=0)


def test_an_eager_nan_names_the_infinity_behind_it():
    with using("numpy"), pytest.raises(NanError, match=r"'subtract'.*infinity came from.*'exp'"):
        huge = ops.exp(X * 1000)
        (huge - huge).numpy()


def test_the_op_is_found_inside_a_loop():
    looped = gingham.jit(lambda x: ops.fori_loop(0, 50, lambda _, value: ops.log(value), x))
    with using("numpy"), pytest.raises(NanError, match="the op 'log'"):
        looped(X + 100)


def test_a_variable_that_holds_nan_is_told_apart():
    model = model_with(ops.tanh)
    model.layers[0].bias.assign(np.full(4, np.nan))
    with using("numpy"), pytest.raises(NanError, match=r"came in with.*float32\[4\].*'net/first'"):
        model.predict(X, verbose=0)


def test_the_device_is_blamed_if_the_references_make_no_nan():
    class Overflowing(Interpreter):
        def compute(self, node, arrays):
            return super().compute(node, arrays) * (np.nan if node.op.name == "tanh" else 1)

    with using(Overflowing("odd", "", Traits())), pytest.raises(NanError, match="--device odd"):
        gingham.jit(ops.tanh)(X)
