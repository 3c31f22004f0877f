"""What is declared as 64-bit stays so, with no setting, and nothing else becomes so."""

import copy
import functools
import os
import subprocess
import sys
from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers, ops

import gingham
from gingham.core.devices import find_device, using

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STAMPS = np.array([1_700_000_000_123, 1_700_000_000_001, 2**40 + 1, -(2**35) - 7])
SECONDS = 1.7e9 + np.array([0.125, 0.5, 0.25, 3.7])
ON_INTEGERS = {
    "compare": lambda xp, x: xp.stack([x > 100, x == STAMPS[1], x <= 1.7e12 + 1.5, x > 2**40]),
    "add": lambda xp, x: x + 1,
    "cross": lambda xp, x: (x * 100_000 + x[::-1]) % 1_000_003,
    "floor_divide": lambda xp, x: x // 7,
    "divide": lambda xp, x: x / 1000,
    "bits": lambda xp, x: xp.stack([x & 255, x >> 3]),
    "less an array": lambda xp, x: x - STAMPS[::-1],
    "clip": lambda xp, x: xp.clip(x, -5, 2**40),
    "where": lambda xp, x: xp.where(x > 0, x, 0),
    "concatenate": lambda xp, x: xp.concatenate([x, x > 0, STAMPS]),
    "cumsum": lambda xp, x: xp.cumsum(x),
    "mean": lambda xp, x: xp.mean(x),
    "isin": lambda xp, x: xp.isin(x, STAMPS[:1] - 122),
    "var": lambda xp, x: xp.var(x[:2]),
}
ON_FLOATS = {
    "less a NumPy number": lambda xp, x: x - SECONDS[3],
    "less a list": lambda xp, x: xp.subtract(x, SECONDS[::-1].tolist()),
    "mod": lambda xp, x: x % 0.3,
    "diff": lambda xp, x: xp.diff(x),
    "sin": lambda xp, x: xp.sin(x),
    "product": lambda xp, x: xp.matmul(x, SECONDS),
}


@pytest.mark.parametrize("name", ON_INTEGERS | ON_FLOATS)
def test_ops_give_what_numpy_does(name):
    data, function = STAMPS if name in ON_INTEGERS else SECONDS, (ON_INTEGERS | ON_FLOATS)[name]
    x, own, expected = (
        ops.array(data, data.dtype),
        functools.partial(function, ops),
        function(np, data),
    )
    for found in (own(x), gingham.jit(own)(x)):
        assert found.dtype == expected.dtype.name
        np.testing.assert_allclose(found, expected, rtol=1e-12 * (expected.dtype.kind == "f"))


def test_a_python_float_does_not_blur_integers():
    x = ops.array(STAMPS, "int64")
    assert (x[:2] - 1.7e12).tolist() == [123, 1]
    assert (x % 1000.0).tolist() == (STAMPS % 1000).tolist()


def test_unsigned_integers_compare_with_signed_ones():
    for bits in (32, 64):
        large = ops.array(np.array([2**bits - 1, 0], f"uint{bits}"), f"uint{bits}")
        small = ops.array([-1, 1], f"int{bits}")
        assert [(large > small).tolist(), (small == large).tolist()] == [[1, 0], [0, 0]]


def test_a_loop_widens_what_it_carries():
    x = ops.array(STAMPS, "int64")
    assert ops.fori_loop(0, 4, lambda i, total: total + x[i], ops.array(0)).item() == STAMPS.sum()


@pytest.mark.parametrize("device", ["llvm_cpu", "opencl"])
def test_declared_inputs_keep_their_data(device):
    ids, times = keras.Input((1,), dtype="int64"), keras.Input((1,), dtype="float64")
    model = keras.Model([ids, times], [ids * 100_000 % 1_000_003, times - 1.7e9])
    for whole in (STAMPS[:, None], STAMPS[:, None] % 2**31):
        x = [whole, SECONDS[:, None]]
        with using(device):
            for found in (
                model.predict(x, verbose=0),
                model(x),
                model.predict(iter([(x,)]), verbose=0),
            ):
                np.testing.assert_array_equal(found[0], whole * 100_000 % 1_000_003, strict=True)
                np.testing.assert_array_equal(found[1], x[1] - 1.7e9, strict=True)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_a_device_that_lacks_the_dtype_says_so(dtype):
    device, x = copy.copy(find_device("opencl")), keras.Input((1,), dtype=dtype)
    device.traits = replace(device.traits, dtypes=("bool", "int32", "uint32", "float32"))
    with using(device), pytest.raises(gingham.DeviceError, match=f"has no {dtype}"):
        keras.Model(x, ops.cast(x, "float32")).predict(STAMPS[:, None], verbose=0)


def dense():
    return layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="float64")


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__(dtype="float64")
        self.dense = dense()

    def call(self, x):
        return self.dense(x)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


MODELS = {
    "declared": lambda: keras.Sequential([keras.Input((2,), dtype="float64"), dense()]),
    "with no Input": lambda: keras.Sequential([dense()]),
    "subclassed": Subclassed,
    "with its own step": lambda: OwnStep([keras.Input((2,), dtype="float64"), dense()]),
}
X = np.array([[1e8 + 0.1, -1e8], [0.3, 0.7]])


@pytest.mark.parametrize("make", [dense, *MODELS.values()])
def test_a_first_call_on_an_array_is_in_float64(make):
    np.testing.assert_array_equal(make()(X), X.sum(1, keepdims=True), strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_compiled_function_hands_a_float64_model_all_the_digits(name):
    (model := MODELS[name]())(X)
    compiled = gingham.jit(lambda x, y, other: (model(x) - y, other + 1))
    for _ in range(2):
        errors, other = compiled(X, X[:, :1], X)
        np.testing.assert_array_equal(errors, X.sum(1, keepdims=True) - X[:, :1], strict=True)
        assert other.dtype == "float32"


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("eagerly", [False, True])
def test_training_is_in_float64(name, eagerly):
    x, y, weights = X + 1, X.sum(1, keepdims=True) + 2 + 1e-7, np.array([0.1, 0.7])
    model, errors = MODELS[name](), x.sum(1, keepdims=True) - y
    model.compile(keras.optimizers.SGD(2**-10), "mse", metrics=["mae"], run_eagerly=eagerly)
    logs = model.fit(x, y, sample_weight=weights, verbose=0).history
    np.testing.assert_allclose(logs["mae"], abs(errors).mean(), rtol=1e-6)
    expected = 1 - 2**-10 * x.T @ (errors * weights[:, None])
    np.testing.assert_allclose(model.get_weights()[0], expected, rtol=1e-14, strict=True)


def test_a_loss_follows_its_operands_unless_it_has_a_dtype():
    wide = ops.array(SECONDS, "float64")
    assert keras.losses.MeanAbsoluteError()(SECONDS + 1, wide).item() == 1
    assert keras.losses.MeanAbsoluteError(dtype="float32")(SECONDS, wide).dtype == "float32"
    assert keras.losses.MeanAbsoluteError()(SECONDS, SECONDS).dtype == "float32"


def test_a_float64_layer_keeps_the_constants_that_it_is_built_with():
    found = layers.Normalization(mean=SECONDS[3], variance=1.0, dtype="float64")(SECONDS[:, None])
    np.testing.assert_array_equal(found[:, 0], SECONDS - SECONDS[3])


def test_a_float32_layer_inside_a_float64_one_is_not_widened():
    inner = layers.Lambda(lambda x: x * np.sqrt(2))
    assert layers.Lambda(inner, dtype="float64")(X).dtype == "float32"


def test_undeclared_numpy_data_widens_nothing():
    x = keras.Input((2,))
    model = keras.Model(x, ops.add(layers.Dense(2)(x) * np.sqrt(2), np.arange(2)))
    model.compile("adam", "mse")
    graph = gingham.jit(model.train_step).compiled_for((X, X)).traced.graph
    found = {getattr(node.spec, "dtype", None) for node in graph.nodes}
    assert model.outputs[0].dtype == "float32" and not found & {"float64", "int64"}


def test_the_32_bit_mode_can_be_chosen():
    keras.config.set_x64_mode("off")
    try:
        assert (ops.array(SECONDS, "float64") - 1.7e9).dtype == dense()(X).dtype == "float32"
    finally:
        keras.config.set_x64_mode("explicit_x64")


@pytest.mark.full
@pytest.mark.parametrize("in_file", [False, True])
def test_the_32_bit_mode_can_be_chosen_from_outside(tmp_path, in_file):
    (tmp_path / "keras.json").write_text('{"x64_mode": "off"}' if in_file else "{}")
    settings = {"KERAS_HOME": str(tmp_path), "KERAS_X64_MODE": "" if in_file else "off"}
    command = [sys.executable, "-c", "import keras; print(keras.config.x64_mode())"]
    assert subprocess.check_output(command, env=os.environ | settings).strip() == b"off"
