"""Trouble points of gradients and of precision, the graphs that ops make, and what is refused."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from keras import ops
from scipy import special

import gingham
from gingham.core import ops as primitives
from gingham.core.devices import find_device, using
from gingham.core.ops.composites.base import decomposed
from gingham.testing import all_cases


@pytest.fixture(autouse=True)
def interpreted():
    with using("numpy"):
        yield


def floats(values):
    return np.array(values, "float32")


def traced(function, *arrays):
    return gingham.jit(function).compiled_for(*arrays).traced


def op_types(function, *arrays):
    graph = traced(function, *arrays).graph
    return [type(node.op) for node in graph.nodes if node not in graph.inputs]


SLOPES = {
    "divide_no_nan": (lambda x: ops.divide_no_nan(3.0, x), [0, 2], [0, -0.75]),
    "norm": (ops.norm, [0, 0], [0, 0]),
    "norm of order 3": (lambda x: ops.norm(x, 3), [0, 0], [0, 0]),
    "std": (ops.std, [2, 2], [0, 0]),
    "hypot": (lambda x: ops.hypot(x, 0.0), [0, -1e30], [0, -1]),
    "cdist": (lambda x: ops.cdist(x, x), [[0], [3]], [[-2], [2]]),
    "sinc": (ops.sinc, [0, 1e-4], [0, -(np.pi**2) / 3e4]),
    "sinh": (ops.sinh, [0], [1]),
    "arcsinh": (ops.arcsinh, [0, -1e30], [1, 1e-30]),
    "arccosh": (ops.arccosh, [1e30], [1e-30]),
    "logaddexp": (lambda x: ops.logaddexp(x, 1.0), [1, -np.inf, 500], [0.5, 0, 1]),
    "logsumexp": (ops.logsumexp, [-np.inf, 900, 900], [0, 0.5, 0.5]),
    "power": (lambda x: ops.power(x, 2.5) + ops.power(x, 0.0), [0], [0]),
    "erfc": (ops.erfc, [0, 50], [-2 / np.sqrt(np.pi), 0]),
    "erfinv": (ops.erfinv, [0], [np.sqrt(np.pi) / 2]),
    "rgb_to_hsv": (ops.image.rgb_to_hsv, [[[0, 0, 0]]], [[[0.25, 0.25, 0.5]]]),
    "sort": (lambda x: ops.sort(x) * floats([1, 2, 3]), [5, 5, 0], [2, 3, 1]),
}


@pytest.mark.parametrize("name", SLOPES)
def test_gradient_at_a_trouble_point(name):
    function, at, expected = SLOPES[name]
    np.testing.assert_allclose(gingham.grad(function)(floats(at)), expected, rtol=2e-5)


TINY_TO_HUGE = np.geomspace(1e-30, 1e30, 200)
RANGES = {
    "sinh": (np.sinh, np.geomspace(1e-30, 89, 200)),
    "cosh": (np.cosh, np.geomspace(1e-30, 89, 200)),
    "arcsinh": (np.arcsinh, -TINY_TO_HUGE),
    "arccosh": (np.arccosh, 1 + np.geomspace(1e-6, 1e38, 200)),
    "arctanh": (np.arctanh, np.geomspace(1e-30, 0.999999, 200)),
    "arccos": (np.arccos, 1 - np.geomspace(1e-7, 2, 200)),
    "i0": (special.i0, np.linspace(0, 90, 200)),
    "erfc": (special.erfc, np.linspace(-5, 9, 200)),
    "erfinv": (special.erfinv, [*np.geomspace(1e-30, 0.5), *1 - np.geomspace(6e-8, 0.5)]),
    "lgamma": (special.gammaln, [*TINY_TO_HUGE, 1.0001, 1.9999]),
}


@pytest.mark.parametrize("name", RANGES)
def test_relative_error_over_the_whole_range(name):
    oracle, x = RANGES[name][0], floats(RANGES[name][1])
    np.testing.assert_allclose(getattr(ops, name)(x), oracle(x.astype("float64")), rtol=6e-6)


def test_bit_level_ops_are_exact():
    x = floats([0, -0.0, 1, -1, 1e-45, 3e38, np.inf, np.nan])
    np.testing.assert_array_equal(ops.nextafter(x[:, None], x), np.nextafter(x[:, None], x))
    exponents = np.array([-999, -140, -1, 0, 200, 276, 999], "int32")
    with np.errstate(over="ignore"):
        expected = np.ldexp(x[:, None], exponents)
    np.testing.assert_array_equal(ops.ldexp(x[:, None], exponents), expected)


def test_half_floats_are_summed_in_float32():
    x = np.tile(np.array([100, 900], "float16"), 5000)
    assert (float(ops.mean(x)), float(ops.std(x))) == (500, 400)
    assert ops.std(x).dtype == ops.norm(x).dtype == "float16"


def test_int8_products_are_summed_in_int32():
    x = np.full((2, 9), 100, "int8")
    for product in (ops.matmul(x, x.T), ops.einsum("ik,jk->ij", x, x)):
        assert product.tolist() == [[90000] * 2] * 2


def test_einsum_is_one_product_with_no_transposes():
    x, w = np.ones((2, 3, 4), "float32"), np.ones((5, 4, 6), "float32")
    assert op_types(lambda *xs: ops.einsum("btd,hdk->khbt", *xs), x, w) == [primitives.Dot]


def test_einsum_contracts_the_vector_first():
    matrix, vector = np.ones((30, 30), "float32"), np.ones(30, "float32")
    graph = traced(lambda m, v: ops.einsum("ab,bc,c->a", m, m, v), matrix, vector).graph
    assert [node.shape for node in graph.nodes if type(node.op) is primitives.Dot] == [(30,)] * 2


def test_constants_are_expressions():
    def constants():
        return ops.zeros((9, 9)), ops.full((9,), 3), ops.arange(2, 9), ops.tri(9), ops.eye(9)

    assert not traced(constants).constants


def test_top_k_of_a_vocabulary_sorts_only_a_little_of_it():
    graph = decomposed(traced(lambda x: ops.top_k(x, 5), np.ones((1, 50000), "float32")).graph)
    assert max(node.size for node in graph.nodes if type(node.op) is primitives.ArgSort) < 500


def test_take_along_axis_addresses_more_than_int32_can():
    def picked(ids):
        return ops.take_along_axis(ops.zeros((2**16, 2**16)), ids, 1)

    graph = traced(picked, np.zeros((2**16, 1), "int32")).graph
    (gather,) = [node for node in graph.nodes if type(node.op) is primitives.Gather]
    assert gather.inputs[1].dtype == "int64"


IDS = np.array([3, 0, 3, 1], "int32")
SHAPED_BY_DATA = {
    "nonzero": (ops.nonzero, [[0, 2, 3]]),
    "where": (ops.where, [[0, 2, 3]]),
    "unique": (ops.unique, [0, 1, 3]),
    "bincount": (lambda x: ops.bincount(x[None], x[None], minlength=5), [[0, 1, 0, 6, 0]]),
    "repeat": (lambda x: ops.repeat(x, x), [3, 3, 3, 3, 3, 3, 1]),
    "arange": (lambda x: ops.arange(x[0]), [0, 1, 2]),
    "segment_sum": (lambda x: ops.segment_sum(x + 1, x), [1, 2, 0, 8]),
}


@pytest.mark.parametrize("name", SHAPED_BY_DATA)
def test_a_shape_that_depends_on_data_is_eager_only(name):
    function, expected = SHAPED_BY_DATA[name]
    assert np.asarray(function(ops.array(IDS))).tolist() == expected
    with pytest.raises(gingham.TracingError, match="run_eagerly"):
        gingham.jit(function)(IDS)


def test_unique_of_a_fixed_size_is_filled_or_cut():
    unique = gingham.jit(lambda x, size: ops.unique(x, size=size, fill_value=-1))
    assert (unique(IDS, 5).tolist(), unique(IDS, 2).tolist()) == ([0, 1, 3, -1, -1], [0, 1])


MATRIX = np.ones((2, 3), "float32")
REFUSALS = {
    "'j' is both 3 and 2": lambda: ops.einsum("ij,jk", MATRIX, MATRIX),
    "does not name the 2 axes": lambda: ops.einsum("ijk", MATRIX),
    "must appear once": lambda: ops.einsum("ij->k", MATRIX),
    "Indices must be integers": lambda: ops.take(MATRIX, MATRIX),
    "cannot be split into 2 equal parts": lambda: ops.split(MATRIX, 2, 1),
    "must not be negative": lambda: ops.pad(MATRIX, [(0, 0), (-1, 0)]),
    "k=4": lambda: ops.top_k(MATRIX, 4),
    "not a positive definite": lambda: ops.cholesky(-np.eye(2)),
    "no complex tensors": lambda: ops.eig(floats([[0, -1], [1, 0]])),
    "complex": lambda: ops.real(np.array([1j])),
    "would be complex": lambda: ops.polar(MATRIX, MATRIX),
    "sparse": lambda: ops.bincount(IDS, sparse=True),
    "`interpolation`": lambda: ops.image.resize(MATRIX[..., None], (4, 4), "area"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal_names_the_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message]()


def test_a_failed_matrix_spoils_only_itself():
    batch = floats([[[1, 2], [2, 4]], [[2, 0], [0, 4]], [[np.nan, 0], [0, 1]]])
    inverses = np.asarray(gingham.jit(ops.inv)(batch))
    assert np.isnan(inverses[::2]).all()
    assert inverses[1].tolist() == [[0.5, 0], [0, 0.25]]


def test_a_compiled_step_hands_decompositions_to_the_host():
    cases = [case for case in all_cases() if case.name.startswith("host/")]
    assert len(cases) == 10
    for case in cases:
        case.check(find_device("llvm_cpu"))


@pytest.mark.parametrize("interpolation", ["nearest", "bicubic"])
def test_photographs_are_resized_on_worker_threads_as_in_a_batch(interpolation):
    random = np.random.default_rng(0)
    photographs = [random.random((150 + 9 * n, 190 - n, 3), "float32") for n in range(6)]

    def resize(images):
        return np.asarray(ops.image.resize(images, (150, 64), interpolation, antialias=True))

    with ThreadPoolExecutor(3) as pool:
        singles = list(pool.map(resize, photographs))
    for photograph, single in zip(photographs, singles, strict=True):
        np.testing.assert_allclose(single, resize(np.stack([photograph] * 2))[0], atol=1e-5)


def test_elastic_transform_moves_pixels_smoothly_and_repeatably():
    ramp = np.broadcast_to(floats(range(48))[:, None], (2, 48, 48, 1))

    def warp(x):
        return ops.image.elastic_transform(x, alpha=4.0, sigma=3.0, seed=7)

    shifts = (np.asarray(warp(ramp)) - ramp)[:, 12:-12, 12:-12]
    # White noise of deviation sigma, blurred by sigma, is left with 1 / (2 sqrt(pi)).
    assert shifts.std() == pytest.approx(4 / (2 * np.sqrt(np.pi)), rel=0.3)
    assert np.diff(shifts, axis=1).std() < shifts.std() / 3
    np.testing.assert_allclose(gingham.jit(warp)(ramp), warp(ramp), atol=1e-4)
