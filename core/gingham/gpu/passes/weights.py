"""Choose how a product reads its weights as stored: by the GEMV, or in a prologue."""

from __future__ import annotations

from gingham import ops
from gingham.compiler.kernels import View
from gingham.compiler.lowered import MatrixProduct, source_and_layout
from gingham.gpu.sizes import ceiling, power_below
from gingham.gpu.templates.gemv import BLOCK, Gemv
from gingham.gpu.traits import GpuTraits
from gingham.ops import Node, views
from gingham.ops.elementwise import cast
from gingham.ops.indexing import clamp_index

_EXACT_DEPTH = 1024  # So many products of two bytes add up to 2**24 at most, which float32 holds.


def lower_dot(node: Node, traits: GpuTraits) -> Node | None:
    product = MatrixProduct.of(node)
    if product is None or product.right.size < traits.costs.least_gemv_weights:
        return None
    total = _gemv(product.left, [product.right], product.right.shape[1], None, traits)
    return None if total is None else product.result(total)


def lower_quantized_dot(node: Node, traits: GpuTraits) -> Node | None:
    op, (x, *stored) = node.op, node.inputs
    if not x.size or any(each.dtype == "float64" for each in node.inputs):
        return None
    stored[3:] = [clamp_index(groups, stored[1].shape[0] - 1) for groups in stored[3:]]
    if (total := _gemv(x, stored, op.columns, op.packed_axis, traits)) is not None:
        return cast(total, node.dtype)
    return _in_floats(x, op.weights(x.shape[1], *stored)) if x.dtype == "int8" else None


def _gemv(
    x: Node, stored: list[Node], columns: int, packed_axis: int | None, traits: GpuTraits
) -> Node | None:
    """Return the sums, if the rows are few and the weights lie in whole blocks."""
    (rows, depth), costs = x.shape, traits.costs
    sources, layouts = zip(*map(source_and_layout, stored), strict=True)
    strides = layouts[0].strides
    is_transposed = strides[1] != 1
    if rows > costs.most_gemv_rows or depth % BLOCK or columns < BLOCK or min(strides) < 0:
        return None
    if (strides[0] != 1 or packed_axis == 1) if is_transposed else columns % BLOCK:
        return None
    # Narrower strips than these would waste sectors of memory, or threads.
    narrowest = BLOCK if is_transposed else 2 * BLOCK
    if is_transposed:
        widest = BLOCK * max(1, power_below(traits.group_size * BLOCK // depth))
    else:
        widest = BLOCK * costs.most_gemv_threads_across
    width = min(max(power_below(columns // (traits.units - traits.units // 8)), narrowest), widest)
    operands = [
        View(each.shape, each.dtype, *layout) for each, layout in zip(stored, layouts, strict=True)
    ]
    op = Gemv(rows, depth, columns, width, packed_axis, tuple(operands))
    return op(x, *sources)


def _in_floats(x: Node, weights: Node) -> Node:
    """Multiply bytes as bfloat16, which matrix units take, in runs whose sums are still exact."""
    (rows, depth), columns = x.shape, weights.shape[1]
    fewest = ceiling(depth, _EXACT_DEPTH)
    runs = next((count for count in range(fewest, 2 * fewest) if depth % count == 0), fewest)
    run = ceiling(depth, runs)
    factors = [
        views.reshape(views.place(x, (0, 0), (rows, runs * run)), (rows, runs, run)),
        views.reshape(views.place(weights, (0, 0), (runs * run, columns)), (runs, run, columns)),
    ]
    widened = [cast(cast(factor, "bfloat16"), "float32") for factor in factors]
    return ops.Reduce("sum", (0,))(cast(ops.Dot("mrk", "rkn", "rmn")(*widened), "int32"))
