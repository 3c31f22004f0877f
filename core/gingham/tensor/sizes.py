"""Work out a small tensor that follows from open extents, such as a shape, and keep them open."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.extents import deferred, example_of, is_open, larger, smaller
from gingham.core.extents.extent import joins_cases
from gingham.core.ops import Fusion, Node, Spec
from gingham.core.ops.filling import Filler
from gingham.core.ops.graph import ancestors, run_reference
from gingham.core.ops.node import Size, parameter
from gingham.core.ops.operators import FloorDivide, Modulo
from gingham.tensor.storage import Stored

MOST_NUMBERS = 64  # Shapes, axes and paddings.

_MOVES = (ops.Reshape, ops.Transpose, ops.Broadcast, ops.Slice, ops.Concatenate, ops.Pad)
_COMBINERS = {"sum": ops.Add(), "prod": ops.Multiply(), "max": ops.Maximum(), "min": ops.Minimum()}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ops.Equal: operator.eq,
    ops.NotEqual: operator.ne,
    ops.Less: operator.lt,
    ops.LessEqual: operator.le,
}
_ON_INTEGERS: dict[type, Callable[..., Any]] = {
    ops.Add: operator.add,
    ops.Subtract: operator.sub,
    ops.Multiply: operator.mul,
    ops.Negative: operator.neg,
    ops.Maximum: larger,
    ops.Minimum: smaller,
    ops.Quotient: lambda a, b: a // b if a >= 0 and b > 0 else None,
    ops.Remainder: lambda a, b: a % b if a >= 0 and b > 0 else None,
    FloorDivide: lambda a, b: a // b if b > 0 else None,
    Modulo: lambda a, b: a % b if b > 0 else None,
}


def numbers_of(result: Node) -> np.ndarray | None:
    """Return an array of Python's numbers and extents, or None if no extent is involved."""
    nodes = ancestors([result], lambda node: not _is_small(node))
    if not all(map(_is_small, nodes)) or not any(isinstance(node.op, Size) for node in nodes):
        return None
    found: dict[Node, np.ndarray] = {}
    for node in nodes:
        numbers = _numbers(node, [found[source] for source in node.inputs])
        if numbers is None:
            return None
        found[node] = np.asarray(numbers, object)
    return found[result]


def _is_small(node: Node) -> bool:
    return not is_open([node.size]) and node.size <= MOST_NUMBERS and bool(node.dtype)


def _numbers(node: Node, given: list[np.ndarray]) -> Any:
    op = node.op
    if isinstance(op, Size):
        kind = "int64" if isinstance(op.value, int) else "float64"
        return _element(ops.Cast(op.dtype), (kind,), op.dtype, op.value)
    if isinstance(op, Stored):
        return op.storage.array().tolist() if node.size else np.empty(node.shape)
    if op.fusion is Fusion.ELEMENTWISE:
        one = partial(_element, op, tuple([x.dtype for x in node.inputs]), node.dtype)
        return np.frompyfunc(one, len(given), 1)(*given)
    if Filler(op).is_open:
        return None
    if isinstance(op, _MOVES):
        return op.reference(*given)
    closed = [not is_open(each.flat) for each in given]
    if isinstance(op, ops.Gather) and closed[1]:
        return op.reference(given[0], given[1].astype("int64"))
    if isinstance(op, ops.Reduce) and node.inputs[0].size:
        one = partial(_element, _COMBINERS[op.kind], (node.dtype,) * 2, node.dtype)
        last = np.moveaxis(given[0], op.axes, range(node.rank, given[0].ndim))
        return np.frompyfunc(one, 2, 1).reduce(last.reshape(*node.shape, -1), -1)
    if not all(closed):
        return None
    arrays = [
        x.astype(dtypes.numpy_dtype(n.dtype)) for x, n in zip(given, node.inputs, strict=True)
    ]
    return run_reference(node, arrays).astype(object)


def _element(op: ops.Op, given: tuple[DType, ...], dtype: DType, *operands: Any) -> Any:
    if isinstance(op, ops.Select) and not is_open(operands[:1]):
        return operands[1] if operands[0] else operands[2]
    if type(op) in _COMPARISONS and not joins_cases(operands):
        return _COMPARISONS[type(op)](*operands)
    if type(op) in _ON_INTEGERS and dtypes.is_integer(dtype):
        exact = _ON_INTEGERS[type(op)](*operands)
        if exact is not None and dtypes.lowest(dtype) <= exact <= dtypes.highest(dtype):
            return exact
    is_whole = isinstance(op, ops.Cast) and is_open(operands) and isinstance(operands[0], int)
    if is_whole and dtype != "bool" and abs(operands[0]) <= _most_exact(dtype):
        return operands[0]  # Even for a float, so that it keeps its formula.
    value = deferred(_by_reference, op, given, *operands)
    return value if math.isfinite(example_of(value)) else float(value)


def _most_exact(dtype: DType) -> int:
    if dtypes.is_integer(dtype):
        return int(dtypes.highest(dtype))
    return {"float32": 2**24, "float64": 2**53}.get(dtype, 0)


def _by_reference(op: ops.Op, given: tuple[DType, ...], *operands: Any) -> Any:
    node = op(*[parameter(Spec((), dtype)) for dtype in given])
    arrays = [np.asarray(x, dtypes.numpy_dtype(d)) for x, d in zip(operands, given, strict=True)]
    return run_reference(node, arrays).item() * 1
