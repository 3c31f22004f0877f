"""Lay several traces of one function side by side, node for node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gingham import ops
from gingham.errors import OnnxError
from gingham.onnx.export.lowering import refusal
from gingham.onnx.export.sampling import REMEDY
from gingham.ops import Graph, Node
from gingham.ops.node import Parameter, constant

Row = tuple[Node, ...]
"""The same node in each trace."""

# At some sizes these change nothing, and are then left out of a trace.
_OPTIONAL = (ops.Reshape, ops.Broadcast, ops.Slice, ops.Pad)


class Aligned(NamedTuple):
    """`nodes` compute `row`. They are the row itself, but where a trace left out a needless op."""

    row: Row
    nodes: Row
    inputs: list[Row]


def size_dependent(node: Node, what: str) -> OnnxError:
    return refusal(
        node,
        f"{what} with the size of an open axis, in a way that the file could not follow. {REMEDY}",
    )


def rows_of(nodes: Sequence[Sequence[Node]]) -> list[Row]:
    return list(zip(*nodes, strict=True))


def align(graphs: Sequence[Graph]) -> list[Aligned]:
    """Return every row that the outputs need, in the order in which the first trace made them."""
    finished = dict.fromkeys(rows_of([graph.inputs for graph in graphs]), 0)  # With their turns.
    pending: list[Row | Aligned] = [*rows_of([graph.outputs for graph in graphs])]
    order = []
    while pending:
        item = pending.pop()
        if isinstance(item, Aligned):
            finished[item.row] = max([item.row[0].serial, *map(finished.__getitem__, item.inputs)])
            order.append(item)
        elif item not in finished:
            nodes = _with_one_op(item)
            inputs = rows_of([node.inputs for node in nodes])
            pending += [Aligned(item, nodes, inputs), *inputs]
    return sorted(order, key=lambda item: finished[item.row])


def _with_one_op(row: Row) -> Row:
    leader = max(row, key=_optional_depth)
    kind = type(leader.op)
    if kind in _OPTIONAL:
        row = tuple([node if type(node.op) is kind else _needless(leader, node) for node in row])
    forms = {(type(node.op), node.dtype, node.rank, len(node.inputs)) for node in row}
    if len(forms) > 1 or kind is Parameter:
        raise size_dependent(max(row, key=lambda node: node.origin), "the ops that it runs change")
    return row


def _optional_depth(node: Node) -> int:
    depth = 0
    while isinstance(node.op, _OPTIONAL):
        node, depth = node.inputs[0], depth + 1
    return depth


def _needless(like: Node, x: Node) -> Node:
    """Return an op of the kind of `like` that leaves `x` as it is."""
    if isinstance(like.op, ops.Slice):
        return ops.Slice((0,) * x.rank, x.shape, (1,) * x.rank)(x)
    if isinstance(like.op, ops.Pad):
        fill = like.inputs[1] if isinstance(like.inputs[1].op, ops.Constant) else None
        return ops.Pad(((0, 0),) * x.rank)(x, fill or constant(0, x.dtype))
    return type(like.op)(x.shape)(x)
