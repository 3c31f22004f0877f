"""Comparisons, tests of values, and logic on bools and on bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gingham.core import dtypes
from gingham.numerics import arithmetic
from gingham.tensor import Tensor
from gingham.tensor.widths import in_operands_width
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy.algebra import binary
from keras_gingham.src.ops.numpy.operands import floats, operand, widened

equal, not_equal = binary(arithmetic.equal), binary(arithmetic.not_equal)
less, less_equal = binary(arithmetic.less), binary(arithmetic.less_equal)
bitwise_and, bitwise_or = binary(arithmetic.bitwise_and), binary(arithmetic.bitwise_or)
bitwise_xor = binary(arithmetic.bitwise_xor)
left_shift = bitwise_left_shift = binary(arithmetic.shift_left)
right_shift = bitwise_right_shift = binary(arithmetic.shift_right)


def greater(x1: Any, x2: Any) -> Tensor:
    return less(x2, x1)


def greater_equal(x1: Any, x2: Any) -> Tensor:
    return less_equal(x2, x1)


def bitwise_invert(x: Any) -> Tensor:
    return ~convert_to_tensor(x)


bitwise_not = bitwise_invert


def _truth(x: Any) -> Tensor:
    return convert_to_tensor(x).astype("bool")


def _logical(function: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda x1, x2: function(_truth(x1), _truth(x2))


logical_and, logical_or, logical_xor = map(_logical, (bitwise_and, bitwise_or, bitwise_xor))


def logical_not(x: Any) -> Tensor:
    return ~_truth(x)


def isnan(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return x != x


def isposinf(x: Any) -> Tensor:
    return _testable(x) == math.inf


def isneginf(x: Any) -> Tensor:
    return _testable(x) == -math.inf


def isinf(x: Any) -> Tensor:
    return abs(_testable(x)) == math.inf


def isfinite(x: Any) -> Tensor:
    return abs(_testable(x)) < math.inf


def _testable(x: Any) -> Tensor:
    """Return floats that are finite exactly where `x` is."""
    x = convert_to_tensor(x)
    return x if x.dtype in dtypes.FLOATS else x.astype("float32")


def isreal(x: Any) -> Tensor:
    return arithmetic.broadcast_to(_truth(True), convert_to_tensor(x).shape)


@in_operands_width
def isclose(
    x1: Any, x2: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Tensor:
    x1, x2 = map(widened, floats(x1, x2))
    near = abs(x1 - x2) <= operand(atol) + operand(rtol) * abs(x2)
    close = (near & isfinite(x2)) | (x1 == x2)
    return close | (isnan(x1) & isnan(x2)) if equal_nan else close
