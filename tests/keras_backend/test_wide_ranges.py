"""A range that is asked for in 64 bits is computed in them."""

import numpy as np
import pytest
from keras import ops


@pytest.mark.parametrize("name", ["linspace", "logspace", "geomspace"])
def test_a_range_of_float64_has_all_its_digits(name):
    found = getattr(ops, name)(0.1, 0.7, 7, dtype="float64")
    assert found.dtype == "float64"
    np.testing.assert_allclose(found, getattr(np, name)(0.1, 0.7, 7), rtol=1e-14)


def test_a_range_of_int64_keeps_every_digit():
    ends = 1_700_000_001, 1_700_000_601
    got = ops.convert_to_numpy(ops.linspace(*ends, 7, dtype="int64"))
    np.testing.assert_array_equal(got, np.linspace(*ends, 7, dtype="int64"), strict=True)


@pytest.mark.parametrize("base", [1.1, np.float64(1.1), np.array(1.1)])
def test_the_base_of_a_float64_range_has_all_its_digits(base):
    found = ops.logspace(1, 70, 7, base=base, dtype="float64")
    np.testing.assert_allclose(found, np.logspace(1, 70, 7, base=1.1), rtol=1e-14)


@pytest.mark.parametrize("endpoint", [True, False])
@pytest.mark.parametrize("num", [0, 1, 5])
def test_a_geometric_range_of_arrays(num, endpoint):
    start, stop = np.array([0.1, -3e-60]), np.array([[7e50, -0.3]])
    found = ops.geomspace(ops.array(start, "float64"), stop, num, endpoint, axis=-1)
    expected = np.geomspace(start, stop, num, endpoint, axis=-1)
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-13, strict=True)


def test_a_geometric_range_has_the_ends_that_it_was_given():
    assert ops.geomspace(1e-3, 300, 5).numpy()[[0, -1]].tolist() == [np.float32(1e-3), 300]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("limits", [(1.7e9, 1.7e9 + 2.5), (1.7e9, 1.7e9 - 4.5, -2.0)])
def test_whole_floats_count_as_integers_do(limits, dtype):
    found = ops.arange(*limits, dtype=dtype).numpy()
    np.testing.assert_array_equal(found, np.arange(*limits, dtype=dtype), strict=True)
