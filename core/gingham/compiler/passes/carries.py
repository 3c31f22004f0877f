"""Split a value that a loop takes apart and stacks again into a carry for each part.

A decoder's key/value cache is one array: each layer slices its part out and updates a row, and the
parts are stacked. With a carry of its own, each part is updated in place and nothing is copied.
"""

from __future__ import annotations

from typing import NamedTuple

from gingham.compiler.lowered import strided
from gingham.core import ops
from gingham.core.ops import Graph, Node, views
from gingham.core.ops.graph import ancestors, substitute
from gingham.core.ops.node import parameter
from gingham.core.ops.rewrite import rewrite


class _Region(NamedTuple):
    """Some elements of a carry. Axes of extent 1 are left out, so they may come and go."""

    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def whole(cls, node: Node) -> _Region:
        extents = _long_axes(node)
        return cls(0, extents, views.row_major(extents))

    def box(self, node: Node, starts: tuple[int, ...], part: Node) -> _Region:
        """Return where `part` lies, given its `starts` in `node`, which lies here."""
        known = iter(self.strides)
        strides = [next(known) if extent != 1 else 0 for extent in node.shape]
        offset = sum(start * stride for start, stride in zip(starts, strides, strict=True))
        kept = [stride for extent, stride in zip(part.shape, strides, strict=True) if extent != 1]
        return _Region(self.offset + offset, _long_axes(part), tuple(kept))


def _long_axes(node: Node) -> tuple[int, ...]:
    return tuple([extent for extent in node.shape if extent != 1])


def _keeps_axes(node: Node) -> bool:
    return isinstance(node.op, ops.Reshape) and _long_axes(node) == _long_axes(node.inputs[0])


def _parts(whole: Node) -> dict[_Region, Node]:
    """Return what `whole` was stacked from."""
    parts, pending = {}, [(_Region.whole(whole), whole)]
    while pending:
        region, node = pending.pop()
        if isinstance(node.op, ops.Concatenate):
            for start, part in zip(node.op.starts(node.inputs), node.inputs, strict=True):
                starts = views.replaced([0] * node.rank, node.op.axis, start)
                pending.append((region.box(node, starts, part), part))
        elif _keeps_axes(node):
            pending.append((region, node.inputs[0]))
        else:
            parts[region] = node
    return parts


def _slices(body: Graph, carry: Node) -> dict[Node, _Region]:
    regions = {carry: _Region.whole(carry)}
    for node in body.nodes:
        if node.inputs and (region := regions.get(node.inputs[0])):
            if _keeps_axes(node):
                regions[node] = region
            elif isinstance(node.op, ops.Slice) and set(node.op.steps) == {1}:
                regions[node] = region.box(node.inputs[0], node.op.starts, node)
    return regions


def split_carries(graph: Graph) -> Graph:
    loops = [node.op for node in graph.nodes if isinstance(node.op, ops.Scan | ops.While)]
    stacks = any(len(_parts(x)) > 1 for op in loops for x in op.body.outputs[: op.carries])
    return _unstacked(rewrite(graph, _rule)) if stacks else graph


def _unstacked(graph: Graph) -> Graph:
    """Give an output that is one part of a stack as that part, so that it can stay in place."""
    stacks: dict[Node, tuple[dict[_Region, Node], dict[Node, _Region]]] = {}

    def part(output: Node) -> Node:
        whole = output
        while isinstance(whole.op, ops.Slice) or _keeps_axes(whole):
            whole = whole.inputs[0]
        if whole is output or not isinstance(whole.op, ops.Concatenate):
            return output
        if whole not in stacks:
            stacks[whole] = _parts(whole), _slices(graph, whole)
        parts, regions = stacks[whole]
        found = parts.get(regions[output]) if output in regions else None
        return output if found is None else views.reshape(found, output.shape)

    return Graph(graph.inputs, [part(output) for output in graph.outputs])


def _rule(node: Node) -> list[Node] | None:
    if not isinstance(node.op, ops.Scan | ops.While):
        return None
    return next(filter(None, (_split(node, index) for index in range(node.op.carries))), None)


def _split(loop: Node, index: int) -> list[Node] | None:
    """Return the loop's results with one carry split, or None if the body needs it whole."""
    op, body = loop.op, loop.op.body
    carry, stacked, first = body.inputs[index], body.outputs[index], loop.inputs[index]
    parts = _parts(stacked)
    if len(parts) < 2 or len(set(parts.values())) < len(parts):
        return None
    carries = {region: parameter(part.spec) for region, part in parts.items()}
    uses = {
        node: views.reshape(carries[region], node.shape)
        for node, region in _slices(body, carry).items()
        if region in carries
    }
    outputs = [*body.outputs[:index], *parts.values(), *body.outputs[index + 1 :]]
    if carry in ancestors(outputs, uses.__contains__):
        return None

    inputs = [*body.inputs[:index], *carries.values(), *body.inputs[index + 1 :]]
    copies = substitute(outputs, {node: node for node in inputs} | uses)
    if isinstance(op, ops.Scan):
        count = op.carries + len(parts) - 1
        op = ops.Scan(body, op.length, count, op.sequences, op.reverse)
    given = _parts(first)
    starts = [
        views.reshape(given.get(at) or strided(first, at.extents, at.strides, at.offset), x.shape)
        for at, x in parts.items()
    ]
    operands = [*loop.inputs[:index], *starts, *loop.inputs[index + 1 :]]
    results = op.with_graphs(Graph(inputs, copies))(*operands).results()
    last = dict(zip(parts.values(), results[index:], strict=False))
    return [*results[:index], *substitute([stacked], last), *results[index + len(parts) :]]
