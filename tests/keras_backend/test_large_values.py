"""Norms near overflow, and integers and offsets beyond float32's digits, beside float64."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gingham
from gingham.errors import DTypeError

RANDOM = np.random.default_rng(0).normal(size=(2, 5, 7)).astype("float32")
RUNS = pytest.mark.parametrize("run", [lambda f: f, gingham.jit], ids=["eager", "compiled"])


@RUNS
@pytest.mark.parametrize("size", [0, 1e-6, 1, 1e19, 1e25, 1e38])
@pytest.mark.parametrize("kind", ["clipnorm", "global_clipnorm"])
def test_clipping_by_a_norm(kind, size, run):
    variables = [keras.Variable(np.zeros((5, 7), "float32")) for _ in range(2)]
    optimizer = keras.optimizers.SGD(1.0, **{kind: 1e-3})
    optimizer.build(variables)
    run(lambda x: optimizer.apply([x[0], x[1]], variables))(RANDOM * np.float32(size))
    wide = np.float64(RANDOM) * size
    norm = np.sqrt((wide**2).sum((1, 2) if kind == "clipnorm" else None, keepdims=True))
    np.testing.assert_allclose(variables, -wide * 1e-3 / np.maximum(norm, 1e-3), 2e-6)


def test_clipping_half_floats():
    variable = keras.Variable(np.zeros(2), dtype="float16")
    keras.optimizers.SGD(1.0, clipnorm=1).apply([ops.array([300, 400], "float16")], [variable])
    np.testing.assert_allclose(variable, [-0.6, -0.8], 1e-3)


@RUNS
@pytest.mark.parametrize("order", [1, 2, 3])
def test_normalize(order, run):
    x = RANDOM[0] * np.float32([[1e-3], [1], [1e10], [1e20], [1e38]])
    wanted = x / np.linalg.norm(np.float64(x), order, -1, True)
    np.testing.assert_allclose(run(lambda x: ops.normalize(x, order=order))(x), wanted, 2e-6)


def test_the_gradient_of_normalize():
    found = gingham.grad(lambda x: ops.normalize(x)[0])(np.float32([3e20, 4e20]))
    np.testing.assert_allclose(found, np.array([0.64, -0.48]) / 5e20, 1e-5)


LOSSES = (
    "mean_squared_error mean_absolute_error mean_absolute_percentage_error huber log_cosh poisson "
    "mean_squared_logarithmic_error cosine_similarity kl_divergence hinge squared_hinge dice "
    "categorical_hinge tversky"
)


@RUNS
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "uint32", "int64"])
@pytest.mark.parametrize("name", LOSSES.split())
def test_integer_predictions_keep_the_targets_fractions(name, dtype, run):
    loss, y = getattr(keras.losses, name), abs(RANDOM[0])
    predicted = ops.cast(abs(RANDOM[1] * 3).astype("int32"), dtype)
    wanted = loss(ops.cast(y, "float64"), ops.cast(predicted, "float64"))
    np.testing.assert_allclose(run(loss)(y, predicted), wanted, 1e-5)


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_errors_of_large_integers(dtype):
    y = np.array([[0, 100_000]], dtype)
    assert float(keras.losses.mean_squared_error(y, y[:, ::-1])[0]) == pytest.approx(1e10)
    assert float(keras.losses.huber(y, y[:, ::-1])[0]) == 99_999.5
    assert keras.losses.mean_absolute_error(np.int32([[300]]), np.uint8([[1]])) == 299
    assert keras.losses.mean_absolute_error(np.int32([[2**30 + 1]]), np.int32([[2**30]])) == 1


@pytest.mark.parametrize("endpoint", [True, False])
@pytest.mark.parametrize("num", [0, 1, 7, 100_003])
@pytest.mark.parametrize("ends", [(1_700_000_001, 1_700_000_601), (2 * 10**9, -2 * 10**9 + 1)])
def test_a_range_of_int32(ends, num, endpoint):
    def spaced(start, stop):
        return ops.linspace(start, stop, num, endpoint, dtype="int32")

    wanted = np.linspace(*ends, num, endpoint, dtype="int32")
    np.testing.assert_array_equal(spaced(*ends).numpy(), wanted, strict=True)
    exact = ends[0] + np.arange(num) * (ends[1] - ends[0]) // max(num - endpoint, 1)
    np.testing.assert_array_equal(gingham.jit(spaced)(*map(ops.array, ends)), exact)


def test_bins_of_float64():
    x = 1.7e9 + np.arange(1000.0)[:, None] / 10
    bounds = [1.7e9 + 0.15, 1.7e9 + 50.05]
    layer = layers.Discretization(bounds, dtype="float64")
    np.testing.assert_array_equal(layer(x), np.digitize(x, bounds))
    found = keras.Sequential([keras.Input((1,), dtype="float64"), layer]).predict(x, verbose=0)
    np.testing.assert_array_equal(found, np.digitize(x, bounds))
    layer = layers.Discretization(num_bins=4, dtype="float64")
    layer.adapt(x)
    np.testing.assert_allclose(layer.bin_boundaries, np.quantile(x, [0.25, 0.5, 0.75]), 0, 0.2)


def ssim(x, y, most):
    bell = np.exp(-((np.arange(11) - 5) ** 2) / 4.5)
    weights = np.outer(bell, bell) / bell.sum() ** 2
    x, y = (
        np.lib.stride_tricks.sliding_window_view(np.float64(z), (11, 11), (1, 2)) for z in (x, y)
    )

    def mean(z):
        return (z * weights).sum((-2, -1), keepdims=True)

    a, b, c1, c2 = mean(x), mean(y), (0.01 * most) ** 2, (0.03 * most) ** 2
    structure = (2 * mean((x - a) * (y - b)) + c2) / (mean((x - a) ** 2 + (y - b) ** 2) + c2)
    return ((2 * a * b + c1) / (a * a + b * b + c1) * structure).mean((1, 2, 3, 4, 5))


@RUNS
@pytest.mark.parametrize(
    ("dtype", "offset", "most"), [("float32", 0, 1), ("float32", 1e4, 1), ("uint8", 0, 255)]
)
def test_ssim(dtype, offset, most, run):
    first, noise = np.random.default_rng(0).uniform(size=(2, 2, 16, 19, 3)) * most
    x, y = ((offset + each).astype(dtype) for each in (first, 0.7 * first + 0.2 * noise))
    found = run(lambda x, y: ops.image.ssim(x, y, most))(x, y)
    np.testing.assert_allclose(found, ssim(x, y, most), 1e-5)
    symbol = keras.Input(x.shape[1:], dtype=dtype)
    assert ops.image.ssim(symbol, symbol).dtype == found.dtype == "float32"


@pytest.mark.parametrize(("policy", "id"), [("mixed_bfloat16", 257), ("mixed_float16", 2049)])
def test_ids_that_a_half_float_rounded_are_refused(policy, id):
    table = layers.Embedding(3000, 1, weights=np.arange(3000.0)[:, None])
    parts = [layers.Flatten(dtype=policy), table]
    floats, whole = (
        keras.Sequential([keras.Input((1,), dtype=x), *parts]) for x in (None, "int32")
    )
    assert whole.predict(np.array([[id]]), verbose=0) == id
    assert floats.predict(np.array([[id - 2]]), verbose=0) == id - 2
    with pytest.raises(DTypeError, match="rounds them"):
        floats.predict(np.array([[id]]), verbose=0)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("use", ["predict_on_batch", "__call__"])
def test_a_half_float_embedding_that_comes_first_gets_whole_ids(dtype, use):
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = keras.Sequential(
            [layers.Embedding(3000, 1, weights=np.arange(3000.0)[:, None] % 7)]
        )
    finally:
        keras.config.set_dtype_policy("float32")
    assert getattr(model, use)(np.array([[257]], dtype)) == 257 % 7
