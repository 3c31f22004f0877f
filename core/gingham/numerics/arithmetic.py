"""Python's operators on tensors, with NumPy's meaning and Keras's promotion."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType, Kind
from gingham.core.extents import as_index, same
from gingham.core.ops import operators
from gingham.errors import DTypeError, ShapeError
from gingham.tensor.tensor import Tensor, apply, as_tensor, scalar
from gingham.tensor.widths import in_operands_width, is_wide

_PYTHON_SCALARS = (bool, int, float)


def _operand(value: Any) -> Any:
    return value if value.__class__ in _PYTHON_SCALARS else as_tensor(value)


def _kind(operand: Any) -> Kind:
    return operand.dtype if isinstance(operand, Tensor) else operand.__class__


def unify(*values: Any, floating: bool = False) -> list[Tensor]:
    """Convert values to their common dtype, or with `floating` to a float dtype."""
    operands = [_operand(value) for value in values]
    dtype = (dtypes.promote_to_float if floating else dtypes.promote)(*map(_kind, operands))
    return [_as_dtype(operand, dtype) for operand in operands]


def _as_dtype(operand: Any, dtype: DType) -> Tensor:
    if isinstance(operand, Tensor):
        return operand.astype(dtype)
    if dtypes.is_integer(dtype) and not dtypes.lowest(dtype) <= operand <= dtypes.highest(dtype):
        wider = "a float dtype" if dtypes.itemsize(dtype) == 8 else "a wider dtype, such as int64"
        raise DTypeError(f"{operand} does not fit in {dtype}. Cast the tensor to {wider}.")
    return scalar(operand * 1.0 if dtypes.is_float(dtype) else operand, dtype)


def _whole_part(integers: Any, number: Any) -> int | None:
    """Return the whole part of a Python float that meets int64s, which floats would blur."""
    meet = number.__class__ is float and is_wide(integers) and integers.dtype == "int64"
    return int(number) if meet and abs(number) < 2**62 else None


def _from_common_origin(left: Any, right: Any, sign: int = 1) -> tuple[Any, Any]:
    """Return operands with the same difference, or with `sign=-1` the same sum, but near zero."""
    if whole := _whole_part(left, right):
        return as_tensor(left) - sign * whole, right - whole
    if whole := _whole_part(right, left):
        return left - whole, as_tensor(right) - sign * whole
    return left, right


def _binary(op: ops.Op, on_bool: ops.Op | None = None) -> Callable[[Any, Any], Tensor]:
    sign = {"add": -1, "subtract": 1}.get(op.name)

    @in_operands_width
    def function(left: Any, right: Any) -> Tensor:
        left, right = unify(*_from_common_origin(left, right, sign)) if sign else unify(left, right)
        return apply(on_bool if on_bool and left.dtype == "bool" else op, left, right)

    return function


def _comparison(op: ops.Op, exact: Callable[[float, float], bool]) -> Callable[[Any, Any], Tensor]:
    @in_operands_width
    def function(left: Any, right: Any) -> Tensor:
        operands = list(map(_operand, _from_common_origin(left, right)))
        kinds = list(map(_kind, operands))
        dtype = dtypes.promote(*kinds)
        numbers = [operand if operand.__class__ is int else 0 for operand in operands]
        if dtypes.is_integer(dtype) and not all(
            dtypes.lowest(dtype) <= number <= dtypes.highest(dtype) for number in numbers
        ):  # A number beyond the dtype compares with all of its values as it does with zero.
            shapes = [getattr(operand, "shape", ()) for operand in operands]
            return broadcast_to(scalar(exact(*numbers), "bool"), max(shapes, key=len))
        if dtype in ("int32", "int64") and f"u{dtype}" in kinds:  # No dtype in use holds both.
            signed = 1 - kinds.index(f"u{dtype}")
            as_unsigned = apply(op, *[operand.astype(f"u{dtype}") for operand in operands])
            return where(operands[signed] < 0, exact(signed, 1 - signed), as_unsigned)
        return apply(op, *[_as_dtype(operand, dtype) for operand in operands])

    return function


add = _binary(ops.Add(), ops.Or())
subtract = _binary(ops.Subtract(), ops.Xor())
multiply = _binary(ops.Multiply(), ops.And())
maximum, minimum = _binary(ops.Maximum()), _binary(ops.Minimum())
bitwise_and, bitwise_or, bitwise_xor = _binary(ops.And()), _binary(ops.Or()), _binary(ops.Xor())
shift_left, shift_right = _binary(ops.ShiftLeft()), _binary(ops.ShiftRight())
equal, not_equal = _comparison(ops.Equal(), operator.eq), _comparison(ops.NotEqual(), operator.ne)
less, less_equal = _comparison(ops.Less(), operator.lt), _comparison(ops.LessEqual(), operator.le)


@in_operands_width
def divide(left: Any, right: Any) -> Tensor:
    return apply(ops.Divide(), *unify(left, right, floating=True))


@in_operands_width
def where(condition: Any, chosen: Any, otherwise: Any) -> Tensor:
    return apply(ops.Select(), as_tensor(condition).astype("bool"), *unify(chosen, otherwise))


def _numbers(*values: Any) -> list[Tensor]:
    return [each.astype("int32") if each.dtype == "bool" else each for each in unify(*values)]


def _dividing(op: ops.Op) -> Callable[[Any, Any], Tensor]:
    @in_operands_width
    def function(left: Any, right: Any) -> Tensor:
        if (whole := _whole_part(left, right)) and whole == right:
            return function(left, whole).astype(float)
        return apply(op, *_numbers(left, right))

    return function


mod, floor_divide = _dividing(operators.Modulo()), _dividing(operators.FloorDivide())


@in_operands_width
def power(base: Any, exponent: Any) -> Tensor:
    base, exponents = _numbers(base, exponent)
    product = operators.multiplied_out(base, exponent)
    return apply(operators.power_op(base.dtype), base, exponents) if product is None else product


@in_operands_width
def matmul(left: Any, right: Any) -> Tensor:
    left, right = unify(left, right)
    if left.dtype == "bool":
        return matmul(left.astype("int32"), right.astype("int32")) != 0
    return apply(*operators.matrix_product(left, right, reshape))


def normalize_axis(axis: Any, rank: int) -> int:
    axis = as_index(axis)
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of bounds for a tensor of {rank} dimension(s).")
    return axis % rank


def normalize_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """Return the axes that an int, a sequence or None stands for, sorted."""
    if axis is None:
        return tuple(range(rank))
    listed = axis if isinstance(axis, Sequence) else [axis]
    return tuple(sorted(normalize_axis(each, rank) for each in listed))


def reshape(x: Tensor, shape: Any) -> Tensor:
    extents = [as_index(n) for n in (shape if hasattr(shape, "__iter__") else [shape])]
    if extents.count(-1) == 1:
        known = -math.prod(extents)
        if known <= 0 or x.size % known:
            raise ShapeError(f"A tensor of shape {x.shape} cannot be reshaped to {tuple(extents)}.")
        extents[extents.index(-1)] = x.size // known
    return x if same(x.shape, extents) else apply(ops.Reshape(tuple(extents)), x)


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    order = range(x.ndim)[::-1] if axes is None else [normalize_axis(a, x.ndim) for a in axes]
    return x if list(order) == list(range(x.ndim)) else apply(ops.Transpose(tuple(order)), x)


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    shape = tuple(map(as_index, shape))
    return x if same(x.shape, shape) else apply(ops.Broadcast(shape), x)


@in_operands_width
def _mean(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    dtype = dtypes.promote_to_float(x.dtype)
    total = reduce("sum", x.astype(dtypes.promote(dtype, "float32")), axes, keepdims)
    return (total / math.prod(x.shape[each] for each in axes)).astype(dtype)


def reduce(kind: str, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """`kind` is sum, prod, mean, max, min, any or all. Small integers are summed in 32 bits."""
    axes = normalize_axes(axis, x.ndim)
    if kind == "mean":
        return _mean(x, axes, keepdims)
    if kind in ("any", "all"):
        x, kind = x.astype("bool"), "max" if kind == "any" else "min"
    elif kind in ("sum", "prod") and not dtypes.is_float(x.dtype) and dtypes.itemsize(x.dtype) < 4:
        x = x.astype("uint32" if x.dtype in dtypes.UNSIGNED else "int32")
    result = apply(ops.Reduce(kind, axes), x) if axes else x  # type: ignore[arg-type]
    if keepdims:
        return reshape(result, [1 if i in axes else extent for i, extent in enumerate(x.shape)])
    return result
