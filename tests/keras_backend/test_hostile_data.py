"""Keras's ops and layers on data that is awkward in ordinary ways, beside float64 and calculus."""

import functools
import math
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import special

import gingham
from gingham.core.devices import using

SHAPE, SPACE = (16, 24, 24, 4), (0, 1, 2)


@pytest.fixture(params=["numpy", "llvm_cpu", pytest.param("opencl", marks=pytest.mark.full)])
def device(request):
    with using(request.param):
        yield


def noise(seed=0, shape=SHAPE):
    return np.random.default_rng(seed).normal(size=shape)


def with_values(where, value):
    x = noise()
    x[where] = value
    return x


DATA = {
    name: values.astype("float32")
    for name, values in {
        "an outlier first": with_values((0, 0, 0), -9999),
        "a blank first sample": with_values(0, -9999),
        "outliers in stripes": with_values(np.s_[:, ::8], 3e4),
        "a large offset": noise() + 1e5,
        "a ramp": np.linspace(0, 1e4, math.prod(SHAPE)).reshape(SHAPE),
        "constant runs": with_values(np.s_[:12], 0.1) * 1e-3 + 0.1,
        "constant": np.full(SHAPE, 1234.567),
        "mostly zeros": noise() * (noise(1) > 2),
        "zeros": np.zeros(SHAPE),
    }.items()
}


def both_ways(function):
    """Compile `function` with its gradient for a given upstream."""

    def run(x, upstream):
        return function(x), gingham.grad(lambda t: ops.sum(function(t) * upstream))(x)

    return gingham.jit(run)


def assert_near(found, wanted, tolerance, scale=None, what=""):
    scale = np.abs(wanted) if scale is None else scale
    excess = np.abs(np.asarray(found, "float64") - wanted) - tolerance * scale
    worst = np.unravel_index(np.argmax(excess), excess.shape)
    assert (excess <= 1e-37).all(), f"{what}: {np.asarray(found)[worst]} for {wanted[worst]}"


def centred(x, axes):
    return x - x.mean(axes, keepdims=True)


def over(numerator, denominator):
    return numerator / np.where(denominator == 0, np.inf, denominator)


def mean(x, axes):
    return x.mean(axes, keepdims=True), np.full_like(x, x.mean(axes).size / x.size)


def variance(x, axes):
    return x.var(axes, keepdims=True), 2 * centred(x, axes) * mean(x, axes)[1]


def deviation(x, axes):
    value, slope = variance(x, axes)
    return np.sqrt(value), over(slope, 2 * np.sqrt(value))


def length(x, axes):
    value = np.sqrt((x * x).sum(axes, keepdims=True))
    return value, over(x, value)


def rows_of(x):
    return ops.reshape(x, (-1, SHAPE[-1]))


STATISTICS = {
    "mean": (lambda x: ops.mean(x, SPACE), mean, SPACE),
    "mean of all": (ops.mean, mean, None),
    "nanmean": (lambda x: ops.nanmean(x, SPACE), mean, SPACE),
    "global pooling": (layers.GlobalAveragePooling2D(), mean, (1, 2)),
    "moments' mean": (lambda x: ops.moments(x, SPACE)[0], mean, SPACE),
    "moments": (lambda x: ops.moments(x, SPACE)[1], variance, SPACE),
    "moments of samples": (lambda x: ops.moments(x, (1, 2, 3))[1], variance, (1, 2, 3)),
    "var": (lambda x: ops.var(x, SPACE), variance, SPACE),
    "nanvar": (lambda x: ops.nanvar(x, SPACE), variance, SPACE),
    "cov": (lambda x: ops.diagonal(ops.cov(rows_of(x).T)) * (1 - 4 / x.size), variance, SPACE),
    "std": (ops.std, deviation, None),
    "nanstd": (lambda x: ops.nanstd(x, SPACE), deviation, SPACE),
    "norm": (lambda x: ops.norm(rows_of(x), axis=0), length, SPACE),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_statistics(name, device):
    function, oracle, axes = STATISTICS[name]
    run = both_ways(function)
    for kind, x in DATA.items():
        value, slope = oracle(x.astype("float64"), axes)
        found, gradient = run(x, np.float32(1))
        size = np.abs(x).mean(axes, keepdims=True) if oracle is mean else value
        assert_near(np.reshape(found, value.shape), value, 1e-5, size, kind)
        assert_near(gradient, slope, 1e-5, np.abs(slope).max(axes, keepdims=True), kind)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_spreads_whose_squares_do_not_fit(scale, device):
    x = (noise(shape=(50,)) * scale).astype("float32")

    def cubic(x, axis):
        value = np.cbrt((np.abs(x) ** 3).sum(axis, keepdims=True))
        return value, np.sign(x) * (x / value) ** 2

    third = functools.partial(ops.norm, ord=3)
    for function, oracle in ((ops.std, deviation), (ops.norm, length), (third, cubic)):
        value, slope = oracle(x.astype("float64"), 0)
        found, gradient = both_ways(function)(x, np.float32(1))
        assert_near(np.reshape(found, 1), value, 1e-6)
        assert_near(gradient, slope, 1e-5, 1)


@pytest.mark.parametrize("shape", [(2**22, 1), (2**20, 3), (4000, 600), (30_000, 40)])
def test_long_sums_of_equal_values(shape, device):
    def means(x, ones):
        products = ones @ x / len(x)
        return ops.mean(x, 0), ops.mean(x), products, ops.cumsum(x[:, 0])[-1] / len(x)

    for found in gingham.jit(means)(np.full(shape, 0.1, "float32"), np.ones(shape[0], "float32")):
        np.testing.assert_allclose(found, 0.1, rtol=2e-6)


def test_half_floats_count_past_their_range():
    x = np.ones(70_000, "float16")
    assert float(ops.nanmean(x)) == 1
    assert ops.histogram(x[:4000], 1)[0].tolist() == [4000]
    assert float(gingham.grad(ops.max)(x)[0]) == pytest.approx(1 / 70_000, 1e-2)


def standardized(x, upstream, axes, epsilon):
    inverse = 1 / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    y = centred(x, axes) * inverse
    return y, (centred(upstream, axes) - y * (upstream * y).mean(axes, keepdims=True)) * inverse


@pytest.mark.parametrize(
    ("make", "axes"),
    [
        (layers.BatchNormalization, SPACE),
        (functools.partial(layers.GroupNormalization, 1), (1, 2, 3)),
        (functools.partial(layers.GroupNormalization, -1), (1, 2)),
        (functools.partial(layers.LayerNormalization, (2, 3)), (2, 3)),
        (functools.partial(layers.LayerNormalization, 1), 1),
    ],
)
def test_normalizing_layers(make, axes, device):
    (layer := make()).build(SHAPE)
    run, upstream = both_ways(lambda x: layer(x, training=True)), noise(2).astype("float32")
    for kind, x in DATA.items():
        wide = x.astype("float64")
        y, slope = standardized(wide, upstream.astype("float64"), axes, layer.epsilon)
        # Keras hands the mean on as a float32, so that much of a shift cannot be helped.
        spread = wide.std(axes, keepdims=True)
        shift = over(np.spacing(np.abs(wide.mean(axes, keepdims=True)).astype("float32")), spread)
        found, gradient = run(x, upstream)
        assert_near(found, y, 1, 1e-5 * (1 + np.abs(y)) + np.minimum(shift, 0.5), kind)
        largest = np.abs(slope).max(axes, keepdims=True)
        assert_near(gradient, slope, 1, (2e-5 + np.minimum(shift, 0.5)) * largest, kind)


def sech2(x):
    return 1 / np.cosh(x) ** 2


def gelu_slope(x):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    rate = math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x**2)
    return special.expit(2 * inner) + 0.5 * x * sech2(inner) * rate


def logistic_slope(x):
    return special.expit(x) * special.expit(-x)


def softplus(x):
    return np.logaddexp(0, x)


FAR = np.array([0, 1e-20, 0.5, 3, 8, 12, 20, 50, 100, 1e3, 1e4, 1e10, 1e20, 1e30], "float32")
SLOPES = {
    # With each slope, the error that is allowed where it is next to nothing.
    "tanh": (ops.tanh, sech2, 0),
    "x tanh": (lambda x: x * ops.tanh(x), lambda x: np.tanh(x) + x * sech2(x), 0),
    "sigmoid": (ops.sigmoid, logistic_slope, 1e-7),
    "silu": (ops.silu, lambda x: special.expit(x) + x * logistic_slope(x), 2e-6),
    "gelu": (
        lambda x: ops.gelu(x, approximate=False),
        lambda x: special.ndtr(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
        2e-7,
    ),
    "gelu by tanh": (lambda x: ops.gelu(x, approximate=True), gelu_slope, 1e-6),
    "mish": (
        keras.activations.mish,
        lambda x: np.tanh(softplus(x)) + x * sech2(softplus(x)) * special.expit(x),
        1e-7,
    ),
    "elu": (ops.elu, lambda x: np.exp(np.minimum(x, 0)), 0),
    "softplus": (ops.softplus, special.expit, 0),
    "log_sigmoid": (ops.log_sigmoid, lambda x: special.expit(-x), 0),
    "softsign": (ops.softsign, lambda x: 1 / (1 + np.abs(x)) ** 2, 1e-8),
    "squareplus": (ops.squareplus, lambda x: 0.5 + 0.5 * x / np.hypot(x, 2), 1e-7),
    "erf": (ops.erf, lambda x: np.exp(-x * x) * 2 / math.sqrt(math.pi), 0),
    "arctan": (ops.arctan, lambda x: 1 / (1 + x * x), 0),
    "arctan2": (lambda x: ops.arctan2(x, 1e-25), lambda x: 1e-25 / (1e-50 + x * x), 0),
    "arcsinh": (ops.arcsinh, lambda x: 1 / np.hypot(x, 1), 0),
    "hypot": (lambda x: ops.hypot(x, 1e-25), lambda x: x / np.hypot(x, 1e-25), 0),
    "logaddexp": (lambda x: ops.logaddexp(x, 0), special.expit, 0),
    "cross-entropy": (
        lambda x: ops.binary_crossentropy(ops.ones_like(x), x, from_logits=True),
        lambda x: -special.expit(-x),
        0,
    ),
}


@pytest.mark.parametrize("name", SLOPES)
def test_slopes_far_from_zero(name, device):
    function, slope, floor = SLOPES[name]
    x = np.concatenate([-FAR, FAR])
    with np.errstate(over="ignore"):
        wanted = slope(x.astype("float64"))
    value, gradient = both_ways(function)(x, np.float32(1))
    assert np.isfinite(value).all()
    assert_near(gradient, wanted, 1, 2e-5 * np.abs(wanted) + floor)


def test_the_slope_of_erfinv_up_to_its_ends(device):
    x = np.array([-1, -0.999, 0, 0.5, 1], "float32")
    wanted = np.exp(special.erfinv(x.astype("float64")) ** 2) * math.sqrt(math.pi) / 2
    np.testing.assert_allclose(both_ways(ops.erfinv)(x, np.float32(1))[1], wanted, rtol=1e-4)


@pytest.mark.parametrize(
    "product",
    [
        ops.prod,
        lambda x: ops.cumprod(x)[-1],
        lambda x: ops.segment_prod(x, np.ones(5, "int32"), 2)[1],
    ],
)
def test_products_that_vanish(product, device):
    run = both_ways(product)
    for factors in ([1e-30, 1e-20, 2, 3, 1], [0, 2, 3, 5, 7], [0, 2, 0, 5, 7]):
        wanted = [np.prod(np.delete(factors, each)) for each in range(5)]
        assert_near(run(np.array(factors, "float32"), np.float32(1))[1], np.array(wanted), 1e-6)
    second = gingham.jit(gingham.grad(lambda x: gingham.grad(product)(x)[1]))
    assert second(np.array([0, 2, 3, 5, 7], "float32")).tolist() == [105, 0, 0, 0, 0]


def test_values_that_lose_a_maximum_get_no_gradient(device):
    x = np.array([-1, 0, -2], "float32")
    for largest in (ops.max, lambda t: ops.segment_max(t, np.zeros(3, "int32"), 1)):
        gradient = both_ways(lambda t, largest=largest: ops.sqrt(largest(t)))(x, np.float32(1))[1]
        assert gradient.tolist() == [0, np.inf, 0]


def test_a_determinant_beyond_the_range_of_float32():
    x = np.diag(np.full(4, 1e10, "float32"))
    assert_near(gingham.grad(ops.det)(x), np.eye(4) * 1e30, 1e-5, 1e30)


def convolved(x, kernel):
    x = np.pad(x.astype("float64"), ((0, 0), (1, 1), (1, 1), (0, 0)))
    return sum(x[:, i : i + 32, j : j + 32] @ kernel[i, j] for i, j in np.ndindex(3, 3))


@pytest.mark.parametrize("is_weight", [False, True])
def test_convolution_keeps_whole_numbers(is_weight, monkeypatch):
    """A weight does so only if asked to."""
    mask = ((noise(shape=(2, 32, 32, 1)) > 2) * np.ones(32)).astype("float32")
    kernel = np.ones((3, 3, 32, 32), "float32")
    if is_weight:
        monkeypatch.setenv("GINGHAM_PRECISION", "exact")
    held = keras.Variable(kernel) if is_weight else kernel
    with using("llvm_cpu"):
        for found in both_ways(lambda x: ops.conv(x, held, padding="same"))(mask, mask):
            np.testing.assert_array_equal(found, convolved(mask, kernel))


@pytest.mark.parametrize(
    "add",
    [
        lambda total, x: total + x[:100_000],
        lambda total, x: ops.fori_loop(0, 1, lambda _, t: t + ops.sum(x), total),
    ],
)
def test_work_that_is_put_off_keeps_few_inputs_alive(add, monkeypatch):
    monkeypatch.setattr("gingham.tensor.tensor._MOST_PENDING_BYTES", 2**23)
    total, inputs = ops.zeros(100_000), []
    for _ in range(24):
        x = ops.array(np.ones(2**18, "float32"))
        inputs.append(weakref.ref(x.storage.host))
        total = add(total, x)
        assert sum(each() is not None for each in inputs) <= 9


def test_unit_normalization_of_long_and_blank_rows_in_float16(device):
    layer = gingham.jit(layers.UnitNormalization(dtype="mixed_float16"))
    found = layer(np.array([[300, 400], [3 / 2**16, 4 / 2**16], [0, 0]], "float32"))
    expected = np.array([[0.6, 0.8], [0.6, 0.8], [0, 0]], "float16")
    np.testing.assert_array_equal(found.numpy(), expected, strict=True)
