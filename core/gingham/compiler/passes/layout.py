"""Keep a convolution's results in the order it made them, for as long as nothing minds.

`ops.Conv` has channels last, so where a model has them first, as in ONNX, each convolution stands
between two transposes. Moving the second past the ops that follow lets it cancel the next one's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gingham.core import ops
from gingham.core.extents import same
from gingham.core.ops import Fusion, Graph, Node, views
from gingham.core.ops.rewrite import rewrite
from gingham.library.resizing import Resize

_REORDERING = (ops.Transpose, ops.Reshape, ops.Dot)


def sink_transposes(graph: Graph, leader: type[ops.Op] = ops.Conv) -> Graph:
    """Move down the transposes of what each `leader` gives, and of what follows from that."""
    ordered: set[Node] = set()

    def note(node: Node) -> None:
        follows = not isinstance(node.op, _REORDERING) and not ordered.isdisjoint(node.inputs)
        if follows or isinstance(node.op, leader):
            ordered.add(node)

    def is_transposed(node: Node) -> bool:
        return isinstance(node.op, ops.Transpose) and node.inputs[0] in ordered

    def is_disputed(node: Node) -> bool:
        """Whether operands were made in different orders, so that each would undo the other."""
        is_joined = isinstance(node.op, ops.Concatenate)
        whole = [x for x in node.inputs if is_joined or same(x.shape, node.shape)]
        orders = {x.op.axes for x in whole if is_transposed(x)}
        return len(orders) + any(x in ordered for x in whole) > 1

    def rule(node: Node) -> Node | None:
        if isinstance(node.op, ops.Transpose):
            return _merged(node)
        for source in filter(is_transposed, node.inputs):
            if isinstance(node.op, ops.Reduce) and not node.op.first_wins:
                return _reduced_in_place(node.op, source)
            if is_disputed(node):
                break
            if (moved := _before_transpose(node, source)) is not None:
                return views.transpose(moved, source.op.axes)
        note(node)
        return None

    for node in graph.nodes:
        if is_transposed(node):
            return rewrite(graph, rule)
        note(node)
    return graph


def _merged(node: Node) -> Node | None:
    (source,) = node.inputs
    if not isinstance(source.op, ops.Transpose):
        return None
    return views.transpose(source.inputs[0], [source.op.axes[axis] for axis in node.op.axes])


def _reduced_in_place(op: ops.Reduce, transposed: Node) -> Node:
    axes = transposed.op.axes
    reduced = replace(op, axes=tuple(sorted(axes[axis] for axis in op.axes)))(*transposed.inputs)
    kept = [own for axis, own in enumerate(axes) if axis not in op.axes]
    return views.transpose(reduced, [sorted(kept).index(own) for own in kept])


def _before_transpose(node: Node, transposed: Node) -> Node | None:
    """Return `node` with its axes as they were before `transposed`, if it can be computed so."""
    op, axes = node.op, transposed.op.axes
    back = [axes.index(axis) for axis in range(len(axes))]

    def restored(x: Node) -> Node:
        if not x.rank:
            return x
        return views.transpose(views.reshape(x, (1,) * (len(axes) - x.rank) + x.shape), back)

    def reordered(values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([values[axis] for axis in back])

    x = transposed.inputs[0]
    match op:
        case _ if op.fusion is Fusion.ELEMENTWISE and node.shape == transposed.shape:
            return op(*map(restored, node.inputs))
        case ops.Concatenate():
            return ops.Concatenate(axes[op.axis])(*map(restored, node.inputs))
        case ops.Pad():
            return ops.Pad(reordered(op.widths))(x, node.inputs[1])
        case ops.Slice():
            return ops.Slice(reordered(op.starts), reordered(op.shape), reordered(op.steps))(x)
        case ops.Gather() if node.inputs[0] is transposed and node.inputs[1].rank == 1:
            return replace(op, axis=axes[op.axis])(x, node.inputs[1])
        case Resize() if node.inputs[0] is transposed:
            return replace(op, axes=tuple([axes[axis] for axis in op.axes]))(x, *node.inputs[1:])
    return None
