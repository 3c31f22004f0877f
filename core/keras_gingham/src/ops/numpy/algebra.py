"""Elementwise arithmetic and rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gingham.core import dtypes, ops
from gingham.errors import DTypeError
from gingham.numerics import arithmetic, arrays
from gingham.numerics.arithmetic import where
from gingham.tensor import Tensor, apply, scalar
from gingham.tensor.widths import in_operands_width
from gingham.transforms import while_loop
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy.operands import (
    converting,
    detached,
    float_info,
    floats,
    numbers,
    operand,
    unified,
    widened,
)


def binary(function: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    return in_operands_width(lambda x1, x2: function(operand(x1), operand(x2)))


def unary(op: ops.Op) -> Callable[[Any], Tensor]:
    return in_operands_width(lambda x: apply(op, *floats(x)))


add, subtract = binary(arithmetic.add), binary(arithmetic.subtract)
multiply, power = binary(arithmetic.multiply), binary(arithmetic.power)
divide = true_divide = binary(arithmetic.divide)
floor_divide, mod = binary(arithmetic.floor_divide), binary(arithmetic.mod)
maximum, minimum = binary(arithmetic.maximum), binary(arithmetic.minimum)
floor, ceil, sqrt = unary(ops.Floor()), unary(ops.Ceil()), unary(ops.Sqrt())


@in_operands_width
def divide_no_nan(x1: Any, x2: Any) -> Tensor:
    x1, x2 = floats(x1, x2)
    is_zero = x2 == 0
    return where(is_zero, 0, x1 / where(is_zero, 1, x2))


@in_operands_width
def fmod(x1: Any, x2: Any) -> Tensor:
    return apply(ops.Remainder(), *numbers(x1, x2))


def reciprocal(x: Any) -> Tensor:
    return divide(1, x)


def negative(x: Any) -> Tensor:
    return -convert_to_tensor(x)


def absolute(x: Any) -> Tensor:
    return convert_to_tensor(x).__abs__()


abs = absolute


@in_operands_width
def square(x: Any) -> Tensor:
    (x,) = numbers(x)
    return x * x


@in_operands_width
def sign(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    if x.dtype == "bool" or x.dtype in dtypes.UNSIGNED:
        return (x != 0).astype(x.dtype)
    return where(x > 0, 1, where(x < 0, -1, detached(x) if dtypes.is_float(x.dtype) else x * 0))


def _bits(x: Tensor) -> Tensor:
    return apply(ops.Bitcast(f"int{8 * dtypes.itemsize(x.dtype)}"), x)


def signbit(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return (_bits(x) if dtypes.is_float(x.dtype) else x) < 0


@in_operands_width
def copysign(x1: Any, x2: Any) -> Tensor:
    x1, x2 = floats(x1, x2)
    return where(signbit(x1) == signbit(x2), x1, -x1)


@in_operands_width
def heaviside(x1: Any, x2: Any) -> Tensor:
    x1, x2 = floats(x1, x2)
    return where(x1 == 0, x2, maximum(sign(x1), 0))


def clip(x: Any, x_min: Any, x_max: Any) -> Tensor:
    bounds = [None if bound is None else operand(bound) for bound in (x_min, x_max)]
    return arrays.clip(convert_to_tensor(x), *bounds)


@in_operands_width
def trunc(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return where(x < 0, ceil(x), floor(x)) if dtypes.is_float(x.dtype) else x


round = converting(arrays.round)


@in_operands_width
def nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    x = convert_to_tensor(x)
    if not dtypes.is_float(x.dtype):
        return x
    largest, result = float(float_info(x).max), x
    for found, value in (
        (x != x, nan),
        (x == dtypes.highest(x.dtype), largest if posinf is None else posinf),
        (x == dtypes.lowest(x.dtype), -largest if neginf is None else neginf),
    ):
        result = where(found, convert_to_tensor(value, x.dtype), result)
    return result


def nextafter(x1: Any, x2: Any) -> Tensor:
    x1, x2 = floats(x1, x2)
    bits = _bits(x1)
    step = where((x1 < x2) == (x1 > 0), scalar(1, bits.dtype), -1)
    neighbour = apply(ops.Bitcast(x1.dtype), bits + step)
    smallest = scalar(float(float_info(x1).smallest_subnormal), x1.dtype)
    moved = where(x1 == 0, copysign(smallest, x2), neighbour)
    return where(x1 != x1, x1, where((x1 == x2) | (x2 != x2), x2, moved))


@in_operands_width
def ldexp(x1: Any, x2: Any) -> Tensor:
    (x1,), x2 = floats(x1), convert_to_tensor(x2)
    if not dtypes.is_integer(x2.dtype):
        raise TypeError(f"ldexp exponent must be an integer type. Received: x2 dtype={x2.dtype}")
    result = widened(x1)
    x2 = clip(x2, -(2**15), 2**15)  # Past the range of every float, and within that of int32.
    info, exponent = float_info(result), x2.astype(f"int{8 * dtypes.itemsize(result.dtype)}")
    for _ in range(3):  # Three finite powers of two reach from the smallest float to the largest.
        part = clip(exponent, info.minexp, info.maxexp - 1)
        bits = (part + (info.maxexp - 1)).astype(exponent.dtype) << info.nmant
        result, exponent = result * apply(ops.Bitcast(result.dtype), bits), exponent - part
    return result.astype(x1.dtype)


def _whole_numbers(name: str, x1: Any, x2: Any) -> list[Tensor]:
    operands = unified(x1, x2)
    if not dtypes.is_integer(operands[0].dtype):
        raise DTypeError(f"{name} needs integers, but got {operands[0].dtype}.")
    shape = ops.elementwise.broadcast_shapes(name, *[each.shape for each in operands])
    return [arithmetic.broadcast_to(absolute(each), shape) for each in operands]


@in_operands_width
def gcd(x1: Any, x2: Any) -> Tensor:
    def euclid(pair: list[Tensor]) -> list[Tensor]:
        larger, smaller = pair
        return [where(smaller == 0, larger, smaller), fmod(larger, smaller)]

    return while_loop(lambda pair: pair[1].any(), euclid, _whole_numbers("gcd", x1, x2))[0]


@in_operands_width
def lcm(x1: Any, x2: Any) -> Tensor:
    x1, x2 = _whole_numbers("lcm", x1, x2)
    return x1 * apply(ops.Quotient(), x2, gcd(x1, x2))


def real(x: Any) -> Tensor:
    return convert_to_tensor(x)


conjugate = copy = real


def imag(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return arithmetic.broadcast_to(scalar(0, x.dtype), x.shape)
