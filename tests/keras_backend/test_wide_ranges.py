"""A range that is asked for in 64 bits is computed in them."""

import numpy as np
import pytest
from keras import ops


@pytest.mark.parametrize("name", ["linspace", "logspace"])
def test_a_range_of_float64_has_all_its_digits(name):
    found = getattr(ops, name)(0.1, 0.7, 7, dtype="float64")
    assert found.dtype == "float64"
    np.testing.assert_allclose(found, getattr(np, name)(0.1, 0.7, 7), rtol=1e-14)


def test_a_range_of_int64_keeps_every_digit():
    ends = 1_700_000_001, 1_700_000_601
    got = ops.convert_to_numpy(ops.linspace(*ends, 7, dtype="int64"))
    np.testing.assert_array_equal(got, np.linspace(*ends, 7, dtype="int64"), strict=True)
