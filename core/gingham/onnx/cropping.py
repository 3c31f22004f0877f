"""Compute only the part of a tensor that is read.

A classifier reads one token of its last layer, and a strided 1x1 convolution one pixel in four. The
slice moves up through the ops before it, for as long as nothing else needs the rest.
"""

from __future__ import annotations

import math
from dataclasses import replace

from gingham import ops
from gingham.ops import Fusion, Graph, Node, views
from gingham.ops.graph import ancestors
from gingham.ops.node import on_behalf_of

Part = tuple[range, ...]
"""The positions along each axis."""
Sources = list[int | None]
"""For each axis of an input, the axis of the result that it runs along, if any."""


def crop(graph: Graph) -> Graph:
    given = set(graph.inputs)  # Which may be nodes of a larger graph.
    nodes = [node for node in ancestors(graph.outputs, given.__contains__) if node not in given]
    wanted = {node: _whole(node) for node in (*graph.inputs, *graph.outputs)}
    plans: dict[Node, tuple[Part, list[Part]]] = {}
    for node in reversed(nodes):
        plans[node] = _plan(node, wanted[node])
        for source, part in zip(node.inputs, plans[node][1], strict=True):
            pairs = zip(wanted.get(source, part), part, _whole(source), strict=True)
            wanted[source] = tuple([one if one == other else whole for one, other, whole in pairs])

    made = {node: (node, _whole(node)) for node in graph.inputs}
    for node in nodes:
        own, parts = plans[node]
        inputs = [_taken(*made[x], part) for x, part in zip(node.inputs, parts, strict=True)]
        made[node] = on_behalf_of(node, _applied, node, own, inputs), own
    return Graph(graph.inputs, [made[node][0] for node in graph.outputs])


def _whole(node: Node) -> Part:
    return tuple(map(range, node.shape))


def _taken(x: Node, held: Part, part: Part) -> Node:
    """Return `part` of a tensor, of which `x` holds either that or all along each axis."""
    if held == part:
        return x
    own = [range(len(p)) if h == p else p for h, p in zip(held, part, strict=True)]
    return ops.Slice(*zip(*[(each.start, len(each), each.step) for each in own], strict=True))(x)


def _plan(node: Node, wanted: Part) -> tuple[Part, list[Part]]:
    """Return the part of a node to compute, and the parts of its inputs which that needs."""
    op, whole = node.op, _whole(node)
    if _is_forward_slice(node):
        return wanted, [tuple(map(_spaced, wanted, op.starts, op.steps))]
    if _is_plain_convolution(node):
        x, kernel = map(_whole, node.inputs)
        if _is_pointwise(node):
            space = [
                _spaced(part, 0, step) for part, step in zip(wanted[1:-1], op.strides, strict=True)
            ]
            return (*wanted[:-1], whole[-1]), [(wanted[0], *space, x[-1]), kernel]
        # Every few positions, all along an axis, are those of a longer stride.
        pairs = zip(wanted[1:-1], whole[1:-1], strict=True)
        space = [part if part == every[:: part.step] else every for part, every in pairs]
        return (whole[0], *space, whole[-1]), [x, kernel]
    if wanted == whole or (found := _sources(node)) is None:
        return whole, list(map(_whole, node.inputs))
    free, sources = found
    own = tuple([wanted[axis] if axis in free else every for axis, every in enumerate(whole)])

    def along(axis: int | None, extent: int) -> range:
        return range(extent) if axis is None or extent != node.shape[axis] else own[axis]

    inputs = zip(sources, node.inputs, strict=True)
    return own, [tuple(map(along, axes, x.shape)) for axes, x in inputs]


def _spaced(part: range, start: int, step: int) -> range:
    return range(start + part.start * step, start + part[-1] * step + 1, part.step * step)


def _is_forward_slice(node: Node) -> bool:
    return isinstance(node.op, ops.Slice) and node.size > 0 and min(node.op.steps, default=0) > 0


def _is_plain_convolution(node: Node) -> bool:
    return isinstance(node.op, ops.Conv) and node.size > 0 and max(node.op.spread) == 1


def _is_pointwise(node: Node) -> bool:
    return math.prod(node.inputs[1].shape[:-2]) == 1 and not any(map(any, node.op.padding))


def _sources(node: Node) -> tuple[set[int | None], list[Sources]] | None:
    """Return the result's axes along which elements are independent, and where inputs have them."""
    op, inputs = node.op, node.inputs
    sources: list[Sources]
    if op.fusion is Fusion.ELEMENTWISE or isinstance(op, ops.Normalize | ops.Softmax):
        sources = [[*range(node.rank - x.rank, node.rank)] for x in inputs]
        return {*range(node.rank)} - {*getattr(op, "axes", ())}, sources
    match op:
        case ops.Transpose():
            sources = [[op.axes.index(axis) for axis in range(node.rank)]]
        case ops.Dot():
            labels = {label: axis for axis, label in enumerate(op.out)}
            sources = [[*map(labels.get, term)] for term in (op.left, op.right)]
        case ops.Reduce():
            kept = iter(range(node.rank))
            sources = [[None if axis in op.axes else next(kept) for axis in range(inputs[0].rank)]]
        case ops.Reshape():  # An axis survives if as many elements come before and along it.
            places = {_place(node, axis): axis for axis in range(node.rank) if node.shape[axis] > 1}
            sources = [[places.get(_place(inputs[0], axis)) for axis in range(inputs[0].rank)]]
        case _:
            return None
    return {axis for axes in sources for axis in axes}, sources


def _place(node: Node, axis: int) -> tuple[int, int]:
    return math.prod(node.shape[:axis]), node.shape[axis]


def _applied(node: Node, own: Part, inputs: list[Node]) -> Node:
    op, shape = node.op, tuple(map(len, own))
    if _is_forward_slice(node):
        return inputs[0]
    if _is_plain_convolution(node):
        steps = [part.step * step for part, step in zip(own[1:-1], op.strides, strict=True)]
        return replace(op, strides=tuple([1] * len(steps) if _is_pointwise(node) else steps))(
            *inputs
        )
    if shape == node.shape:
        return node.with_inputs(tuple(inputs))
    return views.reshape(inputs[0], shape) if isinstance(op, ops.Reshape) else op(*inputs)
