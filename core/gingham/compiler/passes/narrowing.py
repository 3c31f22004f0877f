"""Move a slice in front of the work that makes its input, where nothing else reads the rest.

A classifier that reads one token, or a language model that reads the last, then does most of its
final layer for that token alone.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from gingham import ops
from gingham.ops import Fusion, Graph, Node, views
from gingham.ops.composites.attention import Operands
from gingham.ops.node import Result, on_behalf_of


class _Range(NamedTuple):
    axis: int
    start: int
    length: int


_Wanted = list[_Range | None]
"""The part of each input that a node reads. None is all of it."""


def narrow_sliced(graph: Graph) -> Graph:
    parts: dict[Node, _Range | None] = dict.fromkeys(graph.outputs)
    narrowed: dict[Node, _Wanted] = {}
    for node in reversed(graph.nodes):
        part = parts.get(node)
        wanted = _cut(node) if isinstance(node.op, ops.Slice) else part and _through(node, part)
        if wanted:
            narrowed[node] = wanted
        for source, read in zip(node.inputs, wanted or [None] * len(node.inputs), strict=True):
            parts[source] = read if parts.get(source, read) == read else None
    for node in [node for node in narrowed if isinstance(node.op, Result)]:
        if node.inputs[0] not in narrowed:  # Its op is computed whole after all.
            del narrowed[node]
    computed = {node for node in narrowed if not isinstance(node.op, ops.Slice)}
    if not computed:
        return graph

    copies = {node: node for node in graph.inputs}

    def operand(source: Node, read: _Range | None) -> Node:
        return (
            copies[source]
            if read is None or source in computed
            else views.narrow(copies[source], *read)
        )

    def rebuilt(node: Node) -> Node:
        inputs = list(map(operand, node.inputs, narrowed[node]))
        part = parts[node]
        return _remade(node, part, inputs) if part and node in computed else inputs[0]

    for node in graph.nodes:
        if node in narrowed:
            copies[node] = on_behalf_of(node, rebuilt, node)
        elif node not in copies:
            copies[node] = node.with_inputs(tuple([copies[source] for source in node.inputs]))
    return Graph(graph.inputs, [copies[node] for node in graph.outputs])


def _cut(node: Node) -> _Wanted | None:
    """Return the range of a slice that keeps half of one axis or less, which repays new kernels."""
    op, (x,) = node.op, node.inputs
    axes = [axis for axis in range(x.rank) if node.shape[axis] != x.shape[axis]]
    if len(axes) != 1 or {*op.steps} != {1} or not 0 < 2 * node.size <= x.size:
        return None
    return [_Range(axes[0], op.starts[axes[0]], node.shape[axes[0]])]


def _through(node: Node, part: _Range) -> _Wanted | None:
    """Return what a part of a node is made from, or None if that is not known."""
    if (axes := _source_axes(node, part.axis)) is None:
        return None
    return [None if axis is None else part._replace(axis=axis) for axis in axes]


def _source_axes(node: Node, axis: int) -> list[int | None] | None:
    op, inputs = node.op, node.inputs
    if isinstance(op, ops.Attention):
        if axis != 1 or op.dropout:
            return None
        given = op.named(inputs)
        scores = [x and (2 if x.shape[2] > 1 else None) for x in (given.bias, given.mask)]
        pairs = zip(Operands(1, None, None, *scores), given, strict=True)
        return [each for each, source in pairs if source]
    if isinstance(op, Result):
        is_output = op.index == 0 and isinstance(inputs[0].op, ops.Attention)
        return [axis] if is_output else None
    if isinstance(op, ops.Dot):
        return [
            side.index(op.out[axis]) if op.out[axis] in side else None
            for side in (op.left, op.right)
        ]
    if isinstance(op, ops.Transpose):
        return [op.axes[axis]]
    if isinstance(op, ops.Reshape):
        shape, before = inputs[0].shape, math.prod(node.shape[:axis])
        same = [
            n
            for n in range(len(shape))
            if (math.prod(shape[:n]), shape[n]) == (before, node.shape[axis])
        ]
        return [same[0]] if same else None
    is_rowwise = isinstance(op, ops.Softmax | ops.Normalize) and axis not in op.axes
    if op.fusion is Fusion.ELEMENTWISE or is_rowwise:
        aligned = [axis - node.rank + x.rank for x in inputs]
        return [
            n if n >= 0 and x.shape[n] > 1 else None for x, n in zip(inputs, aligned, strict=True)
        ]
    return None


def _remade(node: Node, part: _Range, inputs: list[Node]) -> Node:
    op = node.op
    if isinstance(op, ops.Reshape):
        return views.reshape(inputs[0], views.replaced(node.shape, part.axis, part.length))
    if isinstance(op, ops.Attention) and op.causal:
        given = op.named(inputs)
        times = views.Iota(node.inputs[0].shape[1])()  # Unlike a constant, this pins no extent.
        first = views.reshape(views.narrow(times, 0, part.start, 1), ())
        given = given._replace(offset=first + given.offset if op.has_offset else first)
        return replace(op, has_offset=True)(*given.present())
    return op(*inputs)
