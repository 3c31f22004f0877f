"""Find a quantized product among the casts, shifts, scales and product that spell it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from gingham.core import dtypes
from gingham.core.ops import elementwise, views
from gingham.core.ops.composites.quantized import BYTES, QuantizedDot
from gingham.core.ops.elementwise import Cast, cast
from gingham.core.ops.graph import ancestors, run_reference
from gingham.core.ops.indexing import Gather
from gingham.core.ops.node import Constant, Fusion, Node
from gingham.library.recognisers.masks import is_mark

_FLOATS = ("float32", *dtypes.HALVES)  # No device has a kernel for float64.


@dataclass(frozen=True)
class _Weights:
    """A matrix `[depth, columns]` as `QuantizedDot` takes it."""

    codes: Node
    packed_axis: int | None = None
    scales: Node | None = None
    zeros: Node | None = None
    groups: Node | None = None  # None if all depths are one group.

    def scaling(self, depth: int) -> tuple[Node, ...]:
        if (table := self.scales or self.zeros) is None:
            return ()
        return (
            self.scales or views.full(table.shape, 1, "float32"),
            self.zeros or views.full(table.shape, 0, "int8"),
            self.groups or views.full([depth], 0, "int32"),
        )


def spelled_quantized_dot(node: Node) -> Node | None:
    """Return a `Dot` as a `QuantizedDot`, if its right operand is made from bytes."""
    dot, (x, right) = node.op, node.inputs
    if not right.inputs or not node.size or not right.size:
        return None
    batch, rows, _, _ = dot.groups()
    is_exact = node.dtype == "int32" and isinstance(x.op, Cast) and x.inputs[0].dtype == "int8"
    if batch or not (is_exact or x.dtype in _FLOATS):
        return None
    x = x.inputs[0] if is_exact else x
    depth = "".join(label for label in dot.right if label in dot.left)
    columns = "".join(label for label in dot.right if label not in depth)
    weights = _operand(right, dot.right, depth, columns)
    if weights is None:
        return None

    x = _as_matrix(x, dot.left, rows, depth)
    op = QuantizedDot(right.size // x.shape[1], weights.packed_axis)
    product = op(x, weights.codes, *weights.scaling(x.shape[1]))
    order, extents = rows + columns, dict(zip(dot.out, node.shape, strict=True))
    product = views.reshape(product, [extents[label] for label in order])
    return views.transpose(product, [order.index(label) for label in dot.out])


def _as_matrix(node: Node, labels: str, first: str, second: str) -> Node:
    moved = views.transpose(node, [labels.index(label) for label in first + second])
    height = math.prod(moved.shape[: len(first)])
    return views.reshape(moved, (height, node.size // height))


def _operand(node: Node, labels: str, depth: str, columns: str) -> _Weights | None:
    """Read an operand with any number of axes, which may be a matrix reshaped."""
    dtype, length = node.dtype, math.prod(node.shape[labels.index(label)] for label in depth)
    inner, orders = node, (depth + columns, columns + depth)
    while True:
        if labels in orders and inner.rank == 2 and inner.shape[orders.index(labels)] == length:
            return _matrix(inner, orders.index(labels), dtype)
        if not isinstance(inner.op, views.Reshape | Cast) or inner.dtype not in (dtype, *BYTES):
            break
        if is_mark(inner) or (inner.dtype in BYTES and isinstance(inner.op, Cast)):
            break
        inner = inner.inputs[0]
    if inner.dtype not in BYTES:
        return None
    return _Weights(_as_matrix(views.reshape(inner, node.shape), labels, depth, columns))


def _turned(matrix: Node, depth_axis: int) -> Node:
    return views.transpose(matrix, (depth_axis, 1 - depth_axis))


def _matrix(node: Node, depth_axis: int, dtype: str) -> _Weights | None:
    """Read a matrix that is on its way to a product in `dtype`."""
    if node.dtype not in (dtype, "float32", *BYTES) or node.rank != 2:
        return None
    if isinstance(node.op, views.Transpose):
        return _matrix(node.inputs[0], node.op.axes[depth_axis], dtype)
    if node.dtype in BYTES:
        codes, axis = _unpacked_from(node) or (node, None)
        return _Weights(_turned(codes, depth_axis), None if axis is None else axis ^ depth_axis)
    if isinstance(node.op, Cast):
        return _matrix(node.inputs[0], depth_axis, dtype)
    scales = isinstance(node.op, elementwise.Multiply | elementwise.Divide | elementwise.Subtract)
    if not scales or dtype == "int32":
        return None
    orders = [node.inputs, node.inputs[::-1]][: 1 + isinstance(node.op, elementwise.Multiply)]
    for source, other in orders:
        weights = _matrix(source, depth_axis, dtype) if source.shape == node.shape else None
        if weights is not None and (scaled := _applied(node, weights, other, depth_axis)):
            return scaled
    return None


def _applied(node: Node, weights: _Weights, other: Node, depth_axis: int) -> _Weights | None:
    """Return `weights` after `node` has subtracted `other`, or multiplied or divided by it."""
    while isinstance(other.op, Cast) and _is_exact(other):
        other = other.inputs[0]
    columns, divides = node.shape[1 - depth_axis], isinstance(node.op, elementwise.Divide)
    groups, table = None, views.reshape(other, (*[1] * (2 - other.rank), *other.shape))
    if isinstance(other.op, Gather) and other.op.axis == depth_axis and other.shape == node.shape:
        table, groups = other.inputs
    if table.rank != 2 or (groups and groups.spec.dtype != "int32"):
        return None
    table = _turned(table, depth_axis)
    if groups is None and table.shape[0] > 1:
        return None
    table = views.broadcast(table, (table.shape[0], columns))
    if weights.scales or table.dtype not in (*BYTES, *_FLOATS):
        return None
    if isinstance(node.op, elementwise.Subtract):
        fits = table.dtype in BYTES and not weights.zeros  # A huge one might overflow a sum.
        return replace(weights, zeros=table, groups=groups) if fits else None
    if weights.zeros and not (weights.zeros.shape == table.shape and _same(groups, weights.groups)):
        return None
    if divides or table.dtype in BYTES:
        table = 1 / cast(table, "float32") if divides else cast(table, "float32")
    return replace(weights, scales=table, groups=groups)


def _is_exact(conversion: Node) -> bool:
    source = conversion.inputs[0].dtype
    is_widened = source in dtypes.HALVES and conversion.dtype == "float32"
    return is_widened or (source in BYTES and conversion.dtype in _FLOATS)


def _same(left: Node | None, right: Node | None, steps: int = 6) -> bool:
    """Whether two nodes are the same few ops on the same nodes, as two uses of one index are."""
    if left is right or left is None or right is None:
        return left is right
    is_made = bool(left.inputs) or isinstance(left.op, Constant | views.Iota)
    return (
        is_made
        and steps > 0
        and left.op == right.op
        and len(left.inputs) == len(right.inputs)
        and all(_same(a, b, steps - 1) for a, b in zip(left.inputs, right.inputs, strict=True))
    )


def _unpacked_from(node: Node) -> tuple[Node, int] | None:
    """If a matrix interleaves the halves of some bytes, return those and the axis."""
    shape = node.shape
    if isinstance(node.op, views.Slice) and node.op.starts == (0, 0) and node.op.steps == (1, 1):
        node = node.inputs[0]
    if not isinstance(node.op, views.Reshape):
        return None
    (joined,) = node.inputs
    if not isinstance(joined.op, views.Concatenate) or len(joined.inputs) != 2:
        return None
    (codes, low), (other, high) = map(_byte_function, joined.inputs)
    axis = joined.op.axis - 1
    if not (codes is other and codes.rank == 2 and codes.dtype == node.dtype and axis in (0, 1)):
        return None
    extent, each = codes.shape[axis], _every_byte(codes.dtype)
    fits = (
        joined.shape == views.replaced(codes.shape, axis, extent, 2)
        and node.shape == views.replaced(codes.shape, axis, 2 * extent)
        and shape in (node.shape, views.replaced(codes.shape, axis, 2 * extent - 1))
    )
    halves = np.array_equal(low, (each << 4) >> 4) and np.array_equal(high, each >> 4)
    return (codes, axis) if fits and halves else None


def _every_byte(dtype: str) -> np.ndarray:
    return np.arange(256, dtype="uint8").view(dtype)


def _byte_function(node: Node) -> tuple[Node, np.ndarray]:
    """Follow elementwise ops back to one array of bytes. Return it, and what each byte becomes."""
    while isinstance(node.op, views.Reshape):
        node = node.inputs[0]
    steps = ancestors([node], lambda each: each.op.fusion is not Fusion.ELEMENTWISE)
    leaves = [each for each in steps if each.op.fusion is not Fusion.ELEMENTWISE]
    sources = [each for each in leaves if not isinstance(each.op, Constant)]
    if len(sources) != 1 or sources[0].dtype not in BYTES:
        return node, np.empty(0)
    values = {sources[0]: _every_byte(sources[0].dtype)}
    for step in steps:
        if step not in values:
            values[step] = run_reference(step, [values[source] for source in step.inputs])
    return sources[0], values[node]
