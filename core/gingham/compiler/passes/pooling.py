"""Sum before a product instead of after it, where nothing else reads the product.

A network that averages its last dense layer over pixels or tokens then runs that layer once.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter

from gingham import ops
from gingham.ops import Graph, Node, views
from gingham.ops.node import on_behalf_of

_LEAST_WORK = 2**21  # Multiply-adds. A smaller product would not repay the extra kernels.
_FEWEST_TERMS = 4  # With fewer, reading the weights is all that the product costs.
_FURTHEST = 6  # Ops from the sum to the product: a bias, a scale and a residual, twice over.

Axes = tuple[int, ...]


def pool_before_products(graph: Graph) -> Graph:
    sums = [node for node in graph.nodes if _is_sum(node)]
    if not sums:
        return graph
    readers = Counter([*graph.outputs, *[x for node in graph.nodes for x in node.inputs]])
    paths = {node: _path(node.inputs[0], node.op.axes, readers, _FURTHEST) for node in sums}
    if not any(paths.values()):
        return graph
    copies = {node: node for node in graph.inputs}
    for node in graph.nodes:
        if path := paths.get(node):
            copies[node] = on_behalf_of(node, _moved, node, path, copies)
        elif node not in copies:
            copies[node] = node.with_inputs(tuple([copies[source] for source in node.inputs]))
    return Graph(graph.inputs, [copies[node] for node in graph.outputs])


def _is_sum(node: Node) -> bool:
    """Half floats are left alone: their partial sums would be rounded, and might overflow."""
    is_sum = isinstance(node.op, ops.Reduce) and node.op.kind == "sum"
    return is_sum and node.dtype in ("float32", "float64")


def _path(node: Node, axes: Axes, readers: Counter[Node], steps: int) -> list[Node]:
    """Return a product and the linear ops that lead from it to `node`, or nothing."""
    op = node.op
    if readers[node] > 1 or not steps:
        return []
    if isinstance(op, ops.Dot):
        is_batched = any(op.out[axis] in op.groups()[0] for axis in axes)
        work = math.prod(op.extents(*[x.shape for x in node.inputs]).values())
        terms = math.prod(node.shape[axis] for axis in axes)
        return [node] if not is_batched and terms >= _FEWEST_TERMS and work >= _LEAST_WORK else []
    if not isinstance(op, ops.Add | ops.Subtract | ops.Multiply):
        return []
    for source, other in (node.inputs, node.inputs[::-1]):
        is_linear = not isinstance(op, ops.Multiply) or _is_uniform(other, node, axes)
        is_whole = source.shape == node.shape
        if is_linear and is_whole and (path := _path(source, axes, readers, steps - 1)):
            return [*path, node]
    return []


def _is_uniform(operand: Node, result: Node, axes: Axes) -> bool:
    shape = (1,) * (result.rank - operand.rank) + operand.shape
    return all(shape[axis] == 1 for axis in axes)


def _summed(x: Node, axes: Axes) -> Node:
    kept = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    return views.reshape(ops.Reduce("sum", axes)(x), kept) if axes else x


def _moved(total: Node, path: list[Node], copies: dict[Node, Node]) -> Node:
    axes, product = total.op.axes, path[0]
    labels = [product.op.out[axis] for axis in axes]
    factors = [
        _summed(copies[x], tuple([n for n, label in enumerate(side) if label in labels]))
        for x, side in zip(product.inputs, (product.op.left, product.op.right), strict=True)
    ]
    result = on_behalf_of(product, product.op, *factors)
    for source, node in itertools.pairwise(path):
        is_first = node.inputs[0] is source
        other = copies[node.inputs[is_first]]
        if not isinstance(node.op, ops.Multiply):
            other = _summed(views.broadcast(other, node.shape), axes)
        result = node.op(result, other) if is_first else node.op(other, result)
    return views.reshape(result, total.shape)
