"""Keep a convolution's results in the order it made them, for as long as nothing minds.

ONNX has channels first and `ops.Conv` has them last, so each convolution stands between two
transposes. Moving the second past the ops that follow lets it cancel the next convolution's first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gingham import ops
from gingham.compiler.passes.rewrite import rewrite
from gingham.ops import Fusion, Graph, Node, views

_REORDERING = (ops.Transpose, ops.Reshape, ops.Dot)


def sink_transposes(graph: Graph, anchors: tuple[type[ops.Op], ...]) -> Graph:
    """Move down the transposes of what the `anchors` give, and of what follows from that."""
    anchored: set[Node] = set()

    def rule(node: Node) -> Node | None:
        if isinstance(node.op, ops.Transpose):
            return _merged(node)
        for source in node.inputs:
            is_transposed = isinstance(source.op, ops.Transpose) and source.inputs[0] in anchored
            if is_transposed and isinstance(node.op, ops.Reduce) and not node.op.first_wins:
                return _reduced_in_place(node.op, source)
            if is_transposed and (moved := _before_transpose(node, source)) is not None:
                return views.transpose(moved, source.op.axes)
        follows = not isinstance(node.op, _REORDERING) and not anchored.isdisjoint(node.inputs)
        if follows or isinstance(node.op, anchors):
            anchored.add(node)
        return None

    return rewrite(graph, rule)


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
    return None
