"""Arithmetic, logic and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Literal

import ml_dtypes
import numpy as np

from gingham.core import dtypes, ops
from gingham.core.ops.elementwise import broadcast_shapes
from gingham.numerics import arithmetic, arrays, functions
from gingham.numerics.arguments import widened
from gingham.numerics.arithmetic import where
from gingham.onnx.elements import DTYPES, NARROW_RANGES
from gingham.onnx.operators.registry import operator
from gingham.tensor import Tensor, apply
from gingham.tensor.storage import Storage

_PRIMITIVES: dict[str, type[ops.Op]] = {
    "Abs": ops.Abs, "Add": ops.Add, "And": ops.And, "BitwiseAnd": ops.And, "BitwiseNot": ops.Not,
    "BitwiseOr": ops.Or, "BitwiseXor": ops.Xor, "Ceil": ops.Ceil, "Cos": ops.Cos,
    "Equal": ops.Equal, "Erf": ops.Erf, "Exp": ops.Exp, "Expm1": ops.Expm1,
    "Log1p": ops.Log1p, "Floor": ops.Floor, "Less": ops.Less,
    "LessOrEqual": ops.LessEqual, "Log": ops.Log, "Mul": ops.Multiply, "Neg": ops.Negative,
    "Not": ops.Not, "Or": ops.Or, "Relu": ops.Relu, "Round": ops.Round, "Sigmoid": ops.Sigmoid,
    "Sin": ops.Sin, "Sqrt": ops.Sqrt, "Sub": ops.Subtract, "Tanh": ops.Tanh, "Where": ops.Select,
    "Xor": ops.Xor,
}  # fmt: skip
_FOLDS: dict[str, type[ops.Op]] = {"Max": ops.Maximum, "Min": ops.Minimum, "Sum": ops.Add}
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Acos": functions.arccos,
    "Acosh": functions.arccosh,
    "Asin": functions.arcsin,
    "Asinh": functions.arcsinh,
    "Atan": functions.arctan,
    "Atanh": functions.arctanh,
    "Cosh": functions.cosh,
    "Reciprocal": lambda x: 1 / x,
    "Sinh": functions.sinh,
    "Tan": functions.tan,
}


def inline(x: Tensor) -> Tensor:
    """Return a known single value in a form that the compiler sees as a constant."""
    if x.size != 1 or not x.ndim or x.storage is None or x.is_taped:
        return x
    return Tensor(Storage.of_array(np.reshape(x.storage.array(), ()))).reshape(x.shape)


def _primitive(op: ops.Op, *operands: Tensor) -> Tensor:
    return apply(op, *map(inline, operands))


def _fold(op: ops.Op, *operands: Tensor) -> Tensor:
    return reduce(partial(_primitive, op), operands)


def _rounded_once(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(widened(x)).astype(x.dtype)


for _name, _op in _PRIMITIVES.items():
    operator(_name)(partial(_primitive, _op()))
for _name, _op in _FOLDS.items():
    operator(_name)(partial(_fold, _op()))
for _name, _function in _FUNCTIONS.items():
    operator(_name)(partial(_rounded_once, _function))
operator("Greater")(lambda a, b: _primitive(ops.Less(), b, a))
operator("GreaterOrEqual")(lambda a, b: _primitive(ops.LessEqual(), b, a))
operator("IsNaN")(lambda x: x != x)
operator("Identity")(lambda x: x)


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return _fold(ops.Add(), *operands) / len(operands)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return _primitive(ops.Divide() if dtypes.is_float(a.dtype) else ops.Quotient(), a, b)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if fmod:
        return apply(ops.Remainder(), a, b)
    rest = arithmetic.mod(a, b)
    return where(rest == 0, abs(rest) * sign(b), rest) if dtypes.is_float(a.dtype) else rest


@operator("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.size == 1 and exponent.storage is not None and not exponent.is_taped:
        shape = broadcast_shapes("Pow", base.shape, exponent.shape)
        return arithmetic.power(base, exponent.item()).astype(base.dtype).reshape(shape)
    if dtypes.is_float(base.dtype):
        exponent = exponent.astype(widened(base).dtype)
    elif dtypes.is_integer(exponent.dtype):
        exponent = exponent.astype(base.dtype)
    else:  # Rounded, since a device's power of whole numbers may fall just short of one.
        result = arithmetic.power(base, exponent)
        is_whole = (exponent == arrays.round(exponent)) & (exponent >= 0)
        return where(is_whole, arrays.round(result), result).astype(base.dtype)
    return arithmetic.power(base, exponent).astype(base.dtype)


@operator("BitShift")
def bit_shift(x: Tensor, counts: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return apply(ops.ShiftLeft() if direction == "LEFT" else ops.ShiftRight(), x, counts)


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    return where(x != x, x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == math.inf) & bool(detect_positive)) | ((x == -math.inf) & bool(detect_negative))


def converted(x: Tensor, dtype: dtypes.DType, saturate: int = 1) -> Tensor:
    if saturate and dtype in dtypes.FLOAT8 and x.dtype != dtype:
        largest = float(ml_dtypes.finfo(dtypes.numpy_dtype(dtype)).max)
        x = arrays.clip(x.astype("float32"), -largest, largest)
    return x.astype(dtype)


@operator("Cast", since=6)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`round_mode` is for float8e8m0, which is refused."""
    if to in NARROW_RANGES:  # Only the low bits are kept.
        least, greatest = NARROW_RANGES[to]
        return (((x.astype("int64") - least) & (greatest - least)) + least).astype(DTYPES[to])
    return converted(x, DTYPES[to], saturate)


@operator("CastLike")
def cast_like(
    x: Tensor, other: Tensor, *, saturate: int = 1, round_mode: str = "up", to: int = 0
) -> Tensor:
    """`to` is set as the file is loaded, if `other` is of a narrow type."""
    return cast(x, to=to) if to else converted(x, other.dtype, saturate)


@operator("BitCast")
def bitcast(x: Tensor, *, to: int) -> Tensor:
    return arrays.view(x, DTYPES[to])
