"""64-bit operands: compute in their width, and narrow a result only with a check or a warning."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from gingham import dtypes, ops
from gingham.dtypes import DType
from gingham.errors import NarrowingWarning, warn
from gingham.ops import Fusion, Node
from gingham.tensor import trees
from gingham.tensor.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Bounds = tuple[int, int]

KEEP_64_BITS = 'call keras.config.set_x64_mode("explicit_x64") first'

_DEPTH = 8  # Of the ops that are followed back for bounds. A formula for an id has two or three.
_RISKY = frozenset(
    {*itertools.product(("int64", "uint64"), ("int32", "uint32"))}
    | {("uint32", "int32"), ("uint64", "int64")}
)
# These have their extremes where their operands do. The last two need a positive second operand.
_MONOTONIC: dict[type, Callable[[int, int], int]] = {
    ops.Add: int.__add__,
    ops.Subtract: int.__sub__,
    ops.Multiply: int.__mul__,
    ops.Maximum: max,
    ops.Minimum: min,
    ops.Quotient: lambda left, right: abs(left) // right * (-1 if left < 0 else 1),
    ops.ShiftRight: lambda left, right: left >> min(right, 64),
}


def is_wide(value: Any) -> bool:
    """Whether a value is a tensor or a variable of 64 bits."""
    dtype = getattr(value, "dtype", None)
    return type(dtype) is str and dtype in dtypes.NARROWER


def in_operands_width(function: Function) -> Function:
    """Make `function` narrow its results, as Keras's promotion would, instead of its operands."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not any(map(is_wide, itertools.chain(args, kwargs.values()))) or not dtypes.narrows():
            return function(*args, **kwargs)
        with dtypes.keeping_operands_wide():
            results, structure = trees.flatten(function(*args, **kwargs))
        narrow = [converted(x, dtypes.NARROWER[x.dtype]) if is_wide(x) else x for x in results]
        return trees.unflatten(structure, narrow)

    return cast(Function, wrapped)


def converted(x: Tensor, dtype: DType, *, is_asked_for: bool = False) -> Tensor:
    """Cast, and warn if a value of 64 bits is lost, or may be where the values are not known."""
    if x.dtype == dtype:
        return x
    if x.dtype == "float64" and dtype == "float32":
        if x.traced_by is None and not x.is_taped:
            values = np.asarray(x)
            _report(x, dtype, values[np.isfinite(values) & np.isinf(dtypes.convert(values, dtype))])
    elif (x.dtype, dtype) in _RISKY and x.size:
        low, high = _whole_range(dtype)
        if x.traced_by is None:
            values = np.asarray(x)
            _report(x, dtype, values[(values < low) | (values > high)])
        elif not is_asked_for and not low <= min(known := _bounds(x.node)) <= max(known) <= high:
            warn(
                f"Keras's dtype rules narrow {x.dtype} values to {dtype} here. A compiled step "
                f"cannot check them, and any beyond {high:,} would wrap around.\nTo keep int64, "
                f"{KEEP_64_BITS}. If the values are small, cast them with ops.cast(x, '{dtype}').",
                NarrowingWarning,
            )
    return x.astype(dtype)


def _report(x: Tensor, dtype: DType, misfits: np.ndarray) -> None:
    if misfits.size:
        is_float = dtypes.is_float(dtype)
        warn(
            f"The {x.dtype} value {misfits[0]} does not fit in {dtype}, and "
            f"{'becomes infinite' if is_float else 'wraps around'}.\nKeras's dtype rules give "
            f"results 32 bits. To keep {'float64' if is_float else 'int64'}, {KEEP_64_BITS}.",
            NarrowingWarning,
        )


def _whole_range(dtype: DType) -> Bounds:
    return int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))


def _bounds(node: Node, depth: int = _DEPTH) -> Bounds:
    """Return limits that an integer node's values keep to, whatever the inputs."""
    whole = _whole_range(node.dtype)
    operands = node.inputs[1:] if isinstance(node.op, ops.Select) else node.inputs
    if isinstance(node.op, ops.Constant):
        return int(node.op.value), int(node.op.value)
    if isinstance(node.op, ops.Iota):
        return 0, node.size
    moves = node.op.fusion in (Fusion.ELEMENTWISE, Fusion.VIEW)
    if not (depth and moves and all(x.dtype in ("bool", *dtypes.INTEGERS) for x in operands)):
        return whole
    low, high = _combined(node, [_bounds(x, depth - 1) for x in operands]) or whole
    return (low, high) if whole[0] <= low <= high <= whole[1] else whole


def _combined(node: Node, bounds: list[Bounds]) -> Bounds | None:
    first, last = bounds[0], bounds[-1]
    divides = isinstance(node.op, ops.Quotient | ops.ShiftRight)
    if node.op.fusion is Fusion.VIEW or isinstance(node.op, ops.Cast | ops.Select):
        corners = [*first, *last]
    elif isinstance(node.op, ops.Remainder):
        corners = [sign * max(*map(abs, last)) for sign in (-1, 1)]
    elif isinstance(node.op, ops.And) and (masks := [high for low, high in bounds if low >= 0]):
        corners = [0, min(masks)]
    elif (function := _MONOTONIC.get(type(node.op))) and (last[0] > 0 or not divides):
        corners = list(itertools.starmap(function, itertools.product(first, last)))
    else:
        return None
    return min(corners), max(corners)
