"""Take a mask apart into the conditions that it joins, and see which of them is the causal one.

Whole, a mask has a value for every query and key. Its conditions seldom do.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gingham.core.ops import elementwise, views
from gingham.core.ops.graph import run_reference
from gingham.core.ops.node import Constant, Fusion, Node, constant
from gingham.core.ops.reductions import CumulativeSum

_COUNTING = ("int32", "int64", "float32", "float64")  # Those that hold any position exactly.
_LONGEST = 2**22  # And this, sums of a few positions too.
_DEEPEST = 12  # Masks and constants are written in a few ops. This keeps a failed search short.


def is_mark(node: Node) -> bool:
    """Whether a node is there to receive a gradient, so that nothing may look past it."""
    return isinstance(node.op, views.Reshape) and node.shape == node.inputs[0].shape


def constant_of(node: Node, depth: int = _DEEPEST) -> np.ndarray | None:
    """Return the one value that fills a node, if it follows from constants alone."""
    if isinstance(node.op, Constant):
        return node.op.reference()
    if not depth or is_mark(node):
        return None
    if isinstance(node.op, views.View):
        return constant_of(node.inputs[0], depth - 1)
    if node.op.fusion is not Fusion.ELEMENTWISE:
        return None
    values = []
    for source in node.inputs:
        if (value := constant_of(source, depth - 1)) is None:
            return None
        values.append(value)
    return run_reference(node, values)


class Placed(NamedTuple):
    """A node, and for each of its axes the axis of the scores that it runs along, or None."""

    node: Node
    axes: tuple[int | None, ...]

    @classmethod
    def among(cls, node: Node, axes: tuple[int | None, ...]) -> Placed:
        """Place a node that broadcasts against an array with these axes."""
        pairs = zip(axes[len(axes) - node.rank :], node.shape, strict=True)
        return cls(node, tuple([None if extent == 1 else axis for axis, extent in pairs]))

    def operands(self) -> list[Placed]:
        return [Placed.among(source, self.axes) for source in self.node.inputs]

    def unviewed(self) -> Placed:
        """Look past broadcasts, transposes, and reshapes that only add or drop axes of extent 1."""
        node, axes = self
        if isinstance(node.op, views.Broadcast):
            return self.operands()[0].unviewed()
        if isinstance(node.op, views.Transpose):
            moved = tuple([axes[node.op.axes.index(axis)] for axis in range(node.rank)])
            return Placed(node.inputs[0], moved).unviewed()
        if isinstance(node.op, views.Reshape) and not is_mark(node):
            source = node.inputs[0]
            if [n for n in source.shape if n != 1] == [n for n in node.shape if n != 1]:
                long = (axis for axis in axes if axis is not None)
                moved = tuple([None if n == 1 else next(long) for n in source.shape])
                return Placed(source, moved).unviewed()
        return self

    def laid_out(self, rank: int) -> Node:
        """Return the node with the scores' axes, in their order."""
        extents = dict(zip(self.axes, self.node.shape, strict=True))
        long = [axis for axis in self.axes if axis is not None]
        squeezed = views.reshape(self.node, [extents[axis] for axis in long])
        ordered = views.transpose(squeezed, [long.index(axis) for axis in sorted(long)])
        return views.reshape(ordered, [extents.get(axis, 1) for axis in range(rank)])


def conditions(mask: Placed, floor: Any = None, depth: int = _DEEPEST) -> Iterator[Placed]:
    """Yield bools that all hold just where `mask` does, or for numbers where `mask > floor`."""
    mask = mask.unviewed()
    node, op = mask.node, mask.node.op
    joins = isinstance(op, elementwise.Minimum) or (
        floor is None and isinstance(op, elementwise.And)
    )
    if depth and joins:
        for operand in mask.operands():
            yield from conditions(operand, floor, depth - 1)
    elif floor is not None and isinstance(op, elementwise.Cast) and node.inputs[0].dtype == "bool":
        yield from conditions(mask.operands()[0], None, depth)
    elif floor is not None:
        yield Placed(node > constant(floor, node.dtype), mask.axes)
    elif isinstance(op, elementwise.Less) and _parts_flags(low := constant_of(node.inputs[0])):
        yield from conditions(mask.operands()[1], low, depth)
    elif isinstance(op, elementwise.Cast) and _holds_flags(mask.operands()[0], depth):
        yield from conditions(mask.operands()[0], 0, depth)
    else:
        yield mask


def _parts_flags(floor: np.ndarray | None) -> bool:
    return floor is not None and floor.dtype != bool and 0 <= float(floor) < 1


def _holds_flags(x: Placed, depth: int) -> bool:
    """Whether numbers are all 0 or 1."""
    x = x.unviewed()
    if depth and isinstance(x.node.op, elementwise.Minimum):
        return all(_holds_flags(operand, depth - 1) for operand in x.operands())
    return isinstance(x.node.op, elementwise.Cast) and x.node.inputs[0].dtype == "bool"


def causal_offset(condition: Placed, query_axis: int, key_axis: int) -> int | None:
    """Return n if the condition is `key position <= query position + n`."""
    op = condition.node.op
    if not isinstance(op, elementwise.Less | elementwise.LessEqual):
        return None
    low, high = map(_linear, condition.operands())
    if low is None or high is None:
        return None
    high.subtract(low)
    offset = high.pop(None, 0) - isinstance(op, elementwise.Less)
    slopes = {axis: slope for axis, slope in high.items() if slope}
    return offset if slopes == {query_axis: 1, key_axis: -1} else None


def _is_counted(extent: int) -> bool:
    return extent not in (0, 1) and extent < _LONGEST


def _linear(x: Placed, depth: int = _DEEPEST) -> Counter[int | None] | None:
    """Return whole numbers as a slope along each axis and, under None, their value at the start."""
    x = x.unviewed()
    node, op = x.node, x.node.op
    if not depth or node.dtype not in _COUNTING:
        return None
    if (value := constant_of(node)) is not None:
        return Counter({None: int(value)}) if abs(value) < _LONGEST and value % 1 == 0 else None
    if isinstance(op, views.Iota):
        return Counter({x.axes[0]: 1}) if _is_counted(node.size) else None
    if isinstance(op, CumulativeSum) and constant_of(node.inputs[0]) == 1:
        return Counter([None, x.axes[op.axis]]) if _is_counted(node.shape[op.axis]) else None
    if not isinstance(op, elementwise.Cast | elementwise.Add | elementwise.Subtract):
        return None
    total: Counter[int | None] = Counter()
    for index, operand in enumerate(x.operands()):
        if (term := _linear(operand, depth - 1)) is None:
            return None
        (total.subtract if index and isinstance(op, elementwise.Subtract) else total.update)(term)
    return total
