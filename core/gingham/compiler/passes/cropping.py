"""Move a slice in front of the work that makes its input, where nothing else reads the rest.

A classifier that reads one token then does most of its final layer for that token alone. A strided
1x1 convolution reads one pixel in four, so only those are made.
"""

from __future__ import annotations

import math
from dataclasses import replace

from gingham.core import ops
from gingham.core.extents import Span, example_of
from gingham.core.ops import Fusion, Graph, Node, views
from gingham.core.ops.composites.attention import Operands
from gingham.core.ops.node import Result, on_behalf_of
from gingham.library.activations import LogSoftmax

_Part = dict[int, Span]
"""Some of a node's elements. An axis that is not named is whole."""


def crop(graph: Graph) -> Graph:
    wanted: dict[Node, _Part] = {node: {} for node in graph.outputs}
    plans: dict[Node, tuple[_Part, list[_Part]]] = {}
    for node in reversed(graph.nodes):
        if plan := _plan(node, wanted[node]):
            plans[node] = plan
        reads = plan[1] if plan else [{}] * len(node.inputs)
        for source, read in zip(node.inputs, reads, strict=True):
            others = wanted.get(source, read)
            wanted[source] = {axis: s for axis, s in read.items() if others.get(axis) == s}
    held = {node: own for node, (own, _) in plans.items() if own}
    if all(isinstance(node.op, ops.Slice | Result) for node in held):
        return graph

    copies = {node: node for node in graph.inputs}
    for node in graph.nodes:
        inputs = [copies[source] for source in node.inputs]
        if isinstance(node.op, Result):
            held[node] = held.get(node.inputs[0], {})
            copies[node] = on_behalf_of(node, node.op, *inputs)
        elif node in plans and any(map(held.get, (node, *node.inputs))):
            own, reads = plans[node]
            operands = zip(inputs, [held.get(x, {}) for x in node.inputs], reads, strict=True)
            copies[node] = on_behalf_of(node, _remade, node, own, [*operands])
        else:
            copies[node] = node.with_inputs(tuple(inputs))
    return Graph(graph.inputs, [copies[node] for node in graph.outputs])


def _plan(node: Node, wanted: _Part) -> tuple[_Part, list[_Part]] | None:
    """Return the part of a node to compute, and the parts of its inputs which that needs."""
    op = node.op
    if isinstance(op, ops.Slice):
        (x,) = node.inputs
        spans = enumerate(map(Span, op.starts, op.shape, op.steps))
        read = {axis: span.part(wanted.get(axis)) for axis, span in spans}
        kept = example_of(math.prod(_shape(x, read)))
        if min(op.steps, default=0) < 1 or not 0 < 2 * kept <= example_of(x.size):
            return None  # It takes a half or less to repay new kernels.
        return wanted, [{axis: s for axis, s in read.items() if s.length != x.shape[axis]}]
    if isinstance(op, ops.Conv) and node.size and max(op.spread) == 1:
        return _convolution_plan(node, wanted)
    if isinstance(op, ops.Attention) and op.causal:  # An offset can only shift the queries.
        wanted = {axis: span for axis, span in wanted.items() if span.step == 1}
    sources = {axis: found for axis in wanted if (found := _source_axes(node, axis))}
    if not sources:
        return None
    reads = [
        {axes[n]: wanted[axis] for axis, axes in sources.items() if axes[n] is not None}
        for n in range(len(node.inputs))
    ]
    return {axis: wanted[axis] for axis in sources}, reads  # type: ignore[return-value]


def _is_pointwise(conv: Node) -> bool:
    return math.prod(conv.inputs[1].shape[:-2]) == 1 and not any(map(any, conv.op.padding))


def _convolution_plan(node: Node, wanted: _Part) -> tuple[_Part, list[_Part]]:
    own = {axis: span for axis, span in wanted.items() if 0 < axis < node.rank - 1}
    if _is_pointwise(node):
        strides = [(axis, n) for axis, n in enumerate(node.op.strides, 1) if n > 1 or axis in own]
        return own, [{a: Span(0, node.shape[a], n).part(own.get(a)) for a, n in strides}, {}]
    # Every few positions, all along an axis, are those of a longer stride.
    return {a: s for a, s in own.items() if s == (0, -(-node.shape[a] // s.step), s.step)}, [{}, {}]


def _source_axes(node: Node, axis: int) -> list[int | None] | None:
    """Return where each input has an axis of the result, if elements along it are independent."""
    op, inputs = node.op, node.inputs
    match op:
        case ops.Attention() if axis == 1 and not op.dropout:
            given = op.named(inputs)
            scores = [x and (2 if x.shape[2] > 1 else None) for x in (given.bias, given.mask)]
            pairs = zip(Operands(1, None, None, *scores), given, strict=True)
            return [each for each, source in pairs if source]
        case Result(index=0) if isinstance(inputs[0].op, ops.Attention):
            return [axis]
        case ops.Dot():
            label = op.out[axis]
            return [side.index(label) if label in side else None for side in (op.left, op.right)]
        case ops.Transpose():
            return [op.axes[axis]]
        case ops.Reduce():
            return [[own for own in range(inputs[0].rank) if own not in op.axes][axis]]
        case ops.Reshape():  # An axis survives if as many elements come before and along it.
            shape, place = inputs[0].shape, (math.prod(node.shape[:axis]), node.shape[axis])
            same = (n for n in range(len(shape)) if (math.prod(shape[:n]), shape[n]) == place)
            return None if (own := next(same, None)) is None else [own]
    is_rowwise = isinstance(op, ops.Softmax | ops.Normalize | LogSoftmax) and axis not in op.axes
    if op.fusion is Fusion.ELEMENTWISE or is_rowwise:
        aligned = zip(inputs, [axis - node.rank + x.rank for x in inputs], strict=True)
        return [n if n >= 0 and x.shape[n] > 1 else None for x, n in aligned]
    return None


def _shape(x: Node, part: _Part) -> list[int]:
    return [part[axis].length if axis in part else n for axis, n in enumerate(x.shape)]


def _taken(x: Node, held: _Part, read: _Part) -> Node:
    """Return the part that is `read` of a node, of which `x` is the part that is `held`."""
    for axis, span in read.items():
        x = x if axis in held else views.narrow(x, axis, *span)
    return x


def _remade(node: Node, own: _Part, operands: list[tuple[Node, _Part, _Part]]) -> Node:
    op, inputs = node.op, [_taken(*operand) for operand in operands]
    match op:
        case ops.Slice():
            return inputs[0]
        case ops.Reshape():
            return views.reshape(inputs[0], _shape(node, own))
        case ops.Conv() if _is_pointwise(node):
            op = replace(op, strides=(1,) * len(op.strides))
        case ops.Conv():
            steps = [n * own[a].step if a in own else n for a, n in enumerate(op.strides, 1)]
            op = replace(op, strides=tuple(steps))
        case ops.Attention(causal=True):
            given = op.named(inputs)
            times = views.Iota(node.inputs[0].shape[1])()  # Unlike a constant, this pins no extent.
            first = views.reshape(views.narrow(times, 0, own[1].start, 1), ())
            given = given._replace(offset=first + given.offset if op.has_offset else first)
            return replace(op, has_offset=True)(*given.present())
    return op(*inputs)
