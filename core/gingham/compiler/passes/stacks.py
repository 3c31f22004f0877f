"""See two halves of one array, joined in another order, as a view. Rotary embeddings do that."""

from __future__ import annotations

import itertools

from gingham.compiler.affine import NeedsSplit, compose
from gingham.compiler.lowered import Strided, source_and_layout, strided
from gingham.core import ops
from gingham.core.ops import Node, Op, views
from gingham.core.ops.elementwise import select


def joined_view(node: Node) -> Node | None:
    """Return a concatenation of two views, which may be negated, with no array for it."""
    if len(node.inputs) != 2 or node.inputs[0].shape != node.inputs[1].shape:
        return None
    # A cast may have come before the cut, and then belongs to the source of both halves.
    readings = [[_peeled(half), (half, [])] for half in node.inputs]
    for (first, first_ops), (second, second_ops) in itertools.product(*readings):  # noqa: B007
        (source, layout), (other, other_layout) = map(source_and_layout, (first, second))
        if source is other and layout.strides == other_layout.strides and source.inputs:
            break
    else:
        return None
    axis, step = node.op.axis, other_layout.offset - layout.offset
    shape = views.replaced(first.shape, axis, 2, first.shape[axis])
    if axis == node.rank - 1 and shape[-1] == 1:  # That would leave no vectors to read.
        return None
    strides = views.replaced(layout.strides, axis, step, layout.strides[axis])
    sides = [strided(source, shape, strides, layout.offset)] * 2
    for side, steps in enumerate([first_ops, second_ops]):
        for op in steps:
            sides[side] = op(sides[side])
    joined = (
        select(views.positions(shape, axis).equals(0), *sides)
        if first_ops + second_ops
        else sides[0]
    )
    return views.reshape(joined, node.shape)


def _peeled(node: Node) -> tuple[Node, list[Op]]:
    """Return a view, and the negations and casts that make `node` from it."""
    inner, layout = source_and_layout(node)
    steps: list[Op] = []
    while isinstance(inner.op, ops.Negative | ops.Cast):
        steps.insert(0, inner.op)
        (inner,) = inner.inputs
    if not isinstance(inner.op, Strided) or not steps:
        return node, []
    try:
        followed = compose(node.shape, layout, inner.shape, inner.op.layout)
    except NeedsSplit:
        followed = None
    if followed is None:
        return node, []
    return strided(inner.inputs[0], node.shape, followed.strides, followed.offset), steps
