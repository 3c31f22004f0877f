"""NumPy, TensorFlow and torch: as sources of data, and inside layers."""

import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

import gingham
from trainer.models import X, Y, assert_close, descended, fit, linear, refused, spoiled


def assert_explained(function, words):
    class Custom(keras.Layer):
        def call(self, x):
            return function(x)

    uses = [
        lambda: Custom(name="mine")(keras.Input((3,))),
        lambda: layers.Lambda(function, name="mine")(keras.Input((3,))),
        lambda: keras.Sequential([layers.Lambda(function, (3,), name="mine")]).predict(
            X, verbose=0
        ),
    ]
    for use in uses:
        with pytest.raises(gingham.TracingError, match=f"In layer 'mine': The {words}"):
            use()


def test_numpy_functions_in_a_layer():
    assert_explained(np.sin, "NumPy function sin .* keras.ops.sin ")
    assert_explained(lambda x: np.concatenate([x, x]), "NumPy .* keras.ops.concatenate ")
    assert_explained(lambda x: np.mean(x, axis=1), "NumPy .* keras.ops.mean ")


def test_an_if_on_a_traced_tensor_names_the_layer():
    model = keras.Sequential([layers.Lambda(lambda x: x if ops.sum(x) else -x, (3,), name="mine")])
    with pytest.raises(gingham.TracingError, match=r"^In layer 'mine': The value .*run_eagerly"):
        model.predict(X, verbose=0)
    model.run_eagerly = True
    assert_close(model.predict(X, verbose=0), X)


def test_without_jit_compile_a_step_that_needs_values_runs_eagerly():
    seen = []

    class Logging(keras.Layer):
        def call(self, x):
            seen.append(np.sum(x))
            return x

        def compute_output_shape(self, shape):
            return shape

    model = keras.Sequential([keras.Input((3,)), Logging(name="mine"), linear()])
    model.compile(linear().optimizer, "mse", jit_compile=False)
    with pytest.warns(UserWarning, match=r"(?s)not compiled.*In layer 'mine'"):
        fit(model, X, Y, batch_size=5)
    assert_close(seen, [X[:5].sum(), X[5:10].sum(), X[10:].sum()])
    assert_close(model.weights[0], descended(5))

    model.layers[0].supports_jit = False
    model.compile("sgd", "mse")
    with pytest.raises(gingham.TracingError, match="NumPy function sum"):
        fit(model, X, Y)


def test_without_jit_compile_a_layer_can_log_to_what_a_callback_opens():
    logs = []

    class Logging(keras.Layer):
        def call(self, x):
            for log in logs:
                log.append(float(ops.sum(x)))
            return x

    model = keras.Sequential([keras.Input((3,)), Logging(), linear()])
    model.compile("sgd", "mse", jit_compile=False)
    fit(model, X, Y, batch_size=5)
    opening = keras.callbacks.LambdaCallback(on_train_begin=lambda _: logs.append([]))
    with pytest.warns(UserWarning, match="not compiled"):
        fit(model, X, Y, batch_size=5, callbacks=[opening])
    assert_close(logs[0], [X[:5].sum(), X[5:10].sum(), X[10:].sum()])


def test_numpy_still_reads_tensors_that_have_values():
    tensor = ops.convert_to_tensor(X)
    assert_close(np.concatenate([np.sin(tensor), tensor]), np.concatenate([np.sin(X), X]))
    difference = Y[:, :1] - tensor
    assert ops.is_tensor(difference)
    assert_close(np.from_dlpack(tensor), X)
    assert_close(difference, Y[:, :1] - X)


@pytest.mark.full
def test_tensorflow_functions_in_a_layer():
    import tensorflow as tf

    assert_explained(lambda x: tf.reduce_mean(x, 1), "TensorFlow .*reduce_mean .* keras.ops.mean ")
    assert_explained(tf.nn.relu, "TensorFlow .* keras.ops.relu ")
    assert_explained(lambda x: tf.concat([x, x], 1), "TensorFlow .* keras.ops.concatenate ")
    assert_explained(lambda x: tf.cast(x, tf.int32), "TensorFlow .* keras.ops.cast ")
    assert_close(tf.square(ops.convert_to_tensor(X)).numpy(), X**2)


@pytest.mark.full
def test_torch_functions_in_a_layer():
    import torch

    assert_explained(lambda x: torch.relu(x), "torch .* keras.ops.relu ")
    assert_explained(lambda x: torch.cat([x, x]), "torch .* keras.ops.concatenate ")


def tf_dataset(x):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((x, Y)).batch(4)


def torch_loader(x):
    import torch

    pairs = torch.utils.data.TensorDataset(torch.tensor(x, requires_grad=True), torch.tensor(Y))
    return torch.utils.data.DataLoader(pairs, batch_size=4)


@pytest.mark.full
@pytest.mark.parametrize("load", [tf_dataset, torch_loader])
def test_loaders(load):
    fit(model := linear(), load(X.astype("float64")), epochs=2)
    assert_close(model.weights[0], descended(4, kernel=descended(4)))
    with refused(model, r"x, batch 2, row 1 \(row 9 of the stream\), column 1: found 1e\+300"):
        model.evaluate(load(spoiled(X, 1e300, "float64")), verbose=0)


@pytest.mark.full
def test_tensorflow_is_not_imported_to_read_a_shape_but_its_shapes_are_read():
    script = """
import sys, keras
x = keras.Input([3])
assert (x + x).shape == (None, 3) and "tensorflow" not in sys.modules
import tensorflow
assert keras.KerasTensor(tensorflow.TensorShape([None, 2])).shape == (None, 2)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
