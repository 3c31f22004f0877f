"""A range that is asked for in float64 is computed in it."""

import numpy as np
import pytest
from keras import ops


@pytest.mark.parametrize("name", ["linspace", "logspace"])
def test_a_range_of_float64_has_all_its_digits(name):
    found = getattr(ops, name)(0.1, 0.7, 7, dtype="float64")
    assert found.dtype == "float64"
    np.testing.assert_allclose(found, getattr(np, name)(0.1, 0.7, 7), rtol=1e-14)
