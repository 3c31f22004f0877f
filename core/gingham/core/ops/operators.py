"""The operators that are no one primitive, with Python's meaning. Tensors use the same ones."""

from __future__ import annotations

import string
from collections.abc import Callable
from typing import Any

from gingham.core import dtypes
from gingham.core.ops.contraction import Dot
from gingham.core.ops.elementwise import (
    NUMBERS,
    Power,
    Quotient,
    Remainder,
    Round,
    broadcast_shapes,
    cast,
    select,
)
from gingham.core.ops.inlined import InlinedElementwise
from gingham.core.ops.node import Node, Op, constant, operator_of
from gingham.core.ops.views import reshape
from gingham.errors import ShapeError

_LARGEST_MULTIPLIED_POWER = 64


def _truncated(left: Node, right: Node) -> tuple[Node, Node]:
    """Return C's remainder, and whether Python's differs from it."""
    remainder = Remainder()(left, right)
    return remainder, remainder.differs(0) & (remainder < 0).differs(right < 0)


class Modulo(InlinedElementwise):
    """The remainder with the sign of `right`."""

    takes = NUMBERS

    def decompose(self, left: Node, right: Node) -> Node:
        remainder, differs = _truncated(left, right)
        return select(differs, remainder + right, remainder)


class FloorDivide(InlinedElementwise):
    takes = NUMBERS

    def decompose(self, left: Node, right: Node) -> Node:
        remainder, differs = _truncated(left, right)
        if dtypes.is_integer(left.dtype):
            return Quotient()(left, right) - cast(differs, left.dtype)
        quotient = select(right.equals(0), left, left - remainder) / right
        return Round()(quotient - cast(differs, left.dtype))


class IntegerPower(InlinedElementwise):
    """A negative power is rounded toward zero."""

    takes = dtypes.INTEGERS

    def decompose(self, base: Node, exponent: Node) -> Node:
        # Past 64, all that does not overflow is 0, 1 or -1, for which only the parity matters.
        negative = exponent < 0
        exponent = select(negative | (exponent > 63), (exponent & 1) + 62, exponent)
        result, square = constant(1, base.dtype), base
        for position in range(6):
            result = select(cast((exponent >> position) & 1, "bool"), result * square, result)
            square = square * square
        return select(negative & abs(base).differs(1), 0, result)


def power_op(dtype: dtypes.DType) -> Op:
    return Power() if dtypes.is_float(dtype) else IntegerPower()


def multiplied_out(base: Any, exponent: Any) -> Any:
    """Return a node or a tensor to a small whole power, or None for any other exponent."""
    is_small = type(exponent) in (int, float) and 0 < exponent <= _LARGEST_MULTIPLIED_POWER
    if not is_small or exponent != int(exponent):
        return None
    result = base
    for bit in f"{int(exponent):b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    return result


def matrix_product(left: Any, right: Any, reshaped: Callable[..., Any]) -> tuple[Dot, Any, Any]:
    """Return the op and the operands of `left @ right`, which are nodes or tensors."""
    one, other = left.shape, right.shape
    if not one or not other or one[-1] != other[-min(len(other), 2)]:
        raise ShapeError(f"matmul cannot multiply the shapes {one} and {other}.")
    batch = broadcast_shapes("matmul", one[:-2], other[:-2])
    labels = string.ascii_uppercase[: len(batch)]

    def unbroadcast(operand: Any) -> tuple[Any, str]:
        axes = zip(labels[::-1], operand.shape[:-2][::-1], batch[::-1], strict=False)
        kept = [(label, extent) for label, extent, whole in axes if extent == whole][::-1]
        shape = (*[extent for _, extent in kept], *operand.shape[-2:])
        return reshaped(operand, shape), "".join(label for label, _ in kept)

    rows, columns = "m" if one[1:] else "", "n" if other[1:] else ""
    (left, left_batch), (right, right_batch) = unbroadcast(left), unbroadcast(right)
    op = Dot(f"{left_batch}{rows}k", f"{right_batch}k{columns}", labels + rows + columns)
    return op, left, right


def _matmul(left: Node, right: Node) -> Node:
    op, *operands = matrix_product(left, right, reshape)
    return op(*operands)


def add_to_nodes() -> None:
    raised, Node.__rpow__ = operator_of(lambda base, n: power_op(base.dtype)(base, n))
    Node.__pow__ = lambda base, n: multiplied_out(base, n) or raised(base, n)
    Node.__mod__, Node.__rmod__ = operator_of(Modulo())
    Node.__floordiv__, Node.__rfloordiv__ = operator_of(FloorDivide())
    Node.__matmul__ = _matmul
