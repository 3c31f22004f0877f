"""Every case's values against its oracle, and its gradients against the oracle's differences."""

import keras
import numpy as np
import pytest

import gingham
from gingham.core.devices import using
from keras_ops import image_cases, linalg_cases, math_cases, numpy_cases

CASES = [*numpy_cases.CASES, *math_cases.CASES, *linalg_cases.CASES, *image_cases.CASES]
SMOOTH = [case for case in CASES if case.smooth and "f" in [a.dtype.kind for a in case.arrays]]
TOLERANCES = {"float32": 2e-5, "float64": 1e-11}  # Relative to the largest value of a result.
STEP = 1e-6


def named(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@pytest.fixture
def floatx(request):
    before = keras.config.floatx()
    keras.config.dtype_policy()  # Keras would make it from floatx at first use, and keep it.
    keras.config.set_floatx(request.param)
    yield request.param
    keras.config.set_floatx(before)


def eagerly(function, arrays):
    return function(*map(keras.ops.convert_to_tensor, arrays))


def jitted_on(device):
    def run(function, arrays):
        with using(device):
            return gingham.jit(function)(*arrays)

    return run


def leaves(nest):
    if isinstance(nest, list | tuple):
        return [leaf for part in nest for leaf in leaves(part)]
    return [nest]


def expected(case, arrays):
    with np.errstate(all="ignore"):
        return [np.asarray(leaf) for leaf in leaves(case.oracle(*arrays))]


def check_values(case, run, floatx):
    arrays = [array.astype(floatx) if array.dtype.kind == "f" else array for array in case.arrays]
    results = leaves(run(case.function, arrays))
    for result, wanted in zip(results, expected(case, case.arrays), strict=True):
        result = np.asarray(result)
        assert result.shape == wanted.shape
        if wanted.dtype.kind == "f":
            assert result.dtype == floatx
            scale = abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(result, wanted, 0, TOLERANCES[floatx] * scale)
        else:
            assert result.dtype.kind == wanted.dtype.kind
            np.testing.assert_array_equal(result, wanted)


def check_gradients(case, run):
    """Compare the slope of a random mix of the results, along a random direction for each input."""
    random = np.random.default_rng(1)
    mix = [random.standard_normal(leaf.shape) for leaf in expected(case, case.arrays)]
    moving = tuple(at for at, array in enumerate(case.arrays) if array.dtype.kind == "f")

    def mixed(*tensors):
        pairs = zip(leaves(case.function(*tensors)), mix, strict=True)
        return sum(keras.ops.sum(result * weights) for result, weights in pairs)

    def nudged(at, change):
        arrays = [x + change if position == at else x for position, x in enumerate(case.arrays)]
        return sum(map(np.vdot, expected(case, arrays), mix))

    for at, gradient in zip(moving, run(gingham.grad(mixed, moving), case.arrays), strict=True):
        direction = random.standard_normal(gradient.shape)
        slope = (nudged(at, STEP * direction) - nudged(at, -STEP * direction)) / (2 * STEP)
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-5, abs=1e-6)


@named(CASES)
@pytest.mark.parametrize("floatx", TOLERANCES, indirect=True)
def test_values(case, floatx):
    check_values(case, eagerly, floatx)
    check_values(case, jitted_on("numpy"), floatx)


@named(SMOOTH)
@pytest.mark.parametrize("floatx", ["float64"], indirect=True)
def test_gradients(case, floatx):
    check_gradients(case, eagerly)
    check_gradients(case, jitted_on("numpy"))


@named(CASES)
@pytest.mark.full
def test_compiled_values(case):
    check_values(case, jitted_on("llvm_cpu"), "float32")


@named(SMOOTH)
@pytest.mark.full
@pytest.mark.parametrize("floatx", ["float64"], indirect=True)
def test_compiled_gradients(case, floatx):
    check_gradients(case, jitted_on("llvm_cpu"))
