"""Casts to and from float8, as integer arithmetic that any device can fuse."""

from __future__ import annotations

from typing import NamedTuple

from gingham.core import ops
from gingham.core.dtypes import DType
from gingham.core.ops import Node
from gingham.core.ops.elementwise import cast, select
from gingham.core.ops.node import constant

_MANTISSA, _BIAS, _INFINITY = 23, 127, 0x7F800000  # Of float32.


class _Format(NamedTuple):
    mantissa: int
    bias: int
    overflow: int  # The first code that is not finite: NaN in a format with no infinity.
    nan: int


_FORMATS = {"float8_e4m3fn": _Format(3, 7, 0x7F, 0x7F), "float8_e5m2": _Format(2, 15, 0x7C, 0x7E)}


def lower_cast(x: Node, dtype: DType) -> Node | None:
    """Return the cast of `x` by way of float32, or None if neither dtype is a float8."""
    if x.dtype in _FORMATS:
        return cast(_widened(x, _FORMATS[x.dtype]), dtype)
    if dtype in _FORMATS:
        return ops.Bitcast(dtype)(cast(_rounded(cast(x, "float32"), _FORMATS[dtype]), "uint8"))
    return None


def _widened(x: Node, form: _Format) -> Node:
    code, shift = cast(ops.Bitcast("uint8")(x), "int32"), _MANTISSA - form.mantissa
    size = code & 0x7F
    normal = (size << shift) + ((_BIAS - form.bias) << _MANTISSA)
    subnormal = cast(size, "float32") * 2.0 ** (1 - form.bias - form.mantissa)
    bits = select(size < (1 << form.mantissa), ops.Bitcast("int32")(subnormal), normal)
    bits = select(size < form.overflow, bits, (size << shift) | _INFINITY)
    return ops.Bitcast("float32")(bits | ((code >> 7) << 31))


def _rounded(x: Node, form: _Format) -> Node:
    """Return the code of the nearest value, and of the even one in a tie."""
    bits, shift = ops.Bitcast("int32")(x), _MANTISSA - form.mantissa
    size = bits & 0x7FFFFFFF
    rebiased = size - ((_BIAS - form.bias) << _MANTISSA)
    normal = (rebiased + ((1 << (shift - 1)) - 1) + ((size >> shift) & 1)) >> shift
    steps = ops.Round()(ops.Bitcast("float32")(size) * 2.0 ** (form.bias + form.mantissa - 1))
    code = select(rebiased < (1 << _MANTISSA), cast(steps, "int32"), normal)
    code = ops.Minimum()(code, constant(form.overflow, "int32"))
    return select(size > _INFINITY, form.nan, code) | ((bits >> 24) & 0x80)
