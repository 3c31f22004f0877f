"""Lower `Dot`: to the device's contraction where tiles pay, and else to multiply and reduce."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gingham.compiler.affine import coalesce
from gingham.compiler.costs import decided
from gingham.compiler.lowered import Axis, Contract, source_and_layout, strided
from gingham.compiler.passes.prologues import with_prologue
from gingham.compiler.target import Target
from gingham.core import dtypes, ops
from gingham.core.extents import example_of, is_open
from gingham.core.ops import Node, views
from gingham.core.ops.composites.quantized import BYTES
from gingham.core.ops.elementwise import cast
from gingham.core.ops.reductions import accumulator

_SMALLEST_TILE = 16  # Fewer results than this in each matrix would leave a register tile idle.


class _Operand:
    def __init__(self, node: Node, labels: str) -> None:
        self.node = node
        self.source, layout = source_and_layout(node)
        self.offset = layout.offset
        self._strides = dict(zip(labels, layout.strides, strict=True))

    def stride(self, label: str) -> int:
        return self._strides.get(label, 0)


def _as_stored(product: Node, target: Target) -> list[Node]:
    """Return the factors before any widening: a contraction of narrow ones gives wide sums."""
    narrow = [x.inputs[0] if isinstance(x.op, ops.Cast) else x for x in product.inputs]
    kinds = {x.dtype for x in narrow}
    halves = product.dtype == "float32" and len(kinds) == 1 and kinds <= {*dtypes.HALVES}
    small = product.dtype == "int32" and target.costs.multiplies_bytes and kinds <= {*BYTES}
    return narrow if halves or small else [*product.inputs]


def lower_dot(node: Node, target: Target, is_invariant: Callable[[Node], bool]) -> Node:
    dot = node.op
    extents = dot.extents(*[source.shape for source in node.inputs])
    left, right = map(_Operand, _as_stored(node, target), (dot.left, dot.right))
    batch, rows, columns, depth = ([c for c in group if extents[c] > 1] for group in dot.groups())
    out = [label for label in dot.out if extents[label] > 1]
    if rows and out[-1] == rows[-1]:
        left, right, rows, columns = right, left, columns, rows
    larger = max(left, right, key=lambda operand: example_of(operand.source.size))
    depth.sort(key=lambda label: -abs(example_of(larger.stride(label))))

    height, width = (math.prod(map(extents.__getitem__, group)) for group in (rows, columns))
    is_depthwise = bool(batch) and abs(left.stride(batch[-1])) == 1
    fewest = target.costs.shortest_vector // 2 if is_depthwise else target.costs.fewest_columns
    channelwise = bool(batch) and out[: len(batch)] != batch and example_of(width) < fewest
    fills_a_tile = example_of(height * width) >= _SMALLEST_TILE
    tiled = rows and columns and fills_a_tile and not channelwise
    widens = left.node.dtype != node.dtype
    if not (tiled and depth and (widens or dtypes.is_float(node.dtype))):
        along_depth = not out or (depth and abs(larger.stride(depth[-1])) == 1)
        order = out + depth if along_depth else out[:-1] + depth + out[-1:]
        return _multiplied(node, left, right, {label: extents[label] for label in order}, depth)

    def axes(labels: list[str]) -> tuple[Axis, ...]:
        strides = [[operand.stride(label) for label in labels] for operand in (left, right)]
        merged, kept = coalesce([extents[label] for label in labels], strides)
        return tuple(
            [Axis(n, strides[0][i], strides[1][i]) for n, i in zip(merged, kept, strict=True)]
        )

    product = Contract(*map(axes, (batch, rows, columns, depth)), left.offset, right.offset)  # type: ignore[call-arg, arg-type]
    fused = not is_invariant(right.source) and with_prologue(product, right.source, target)
    product, rights = fused or (product, [right.source])
    split_k = partial(target.split_k, dtype=left.node.dtype)
    parts = decided(split_k, product, math.prod(product.sizes))
    fewest_terms = target.costs.thinnest_part * parts
    is_too_thin = parts > 1 and is_open(product.sizes[3:]) and product.sizes[3] < fewest_terms
    product = replace(product, parts=1 if is_too_thin else parts)
    result = product(left.source, *rights)
    result = cast(ops.Reduce("sum", (0,))(result) if product.parts > 1 else result, node.dtype)
    order = batch + rows + columns
    strides = dict(zip(order, views.row_major([extents[label] for label in order]), strict=True))
    return strided(result, node.shape, [strides.get(label, 0) for label in dot.out])


def _multiplied(
    node: Node, left: _Operand, right: _Operand, space: dict[str, int], depth: list[str]
) -> Node:
    """Matrix-vector products, depthwise convolutions and the like, which reuse little."""
    factors = []
    for operand in (left, right):
        strides = [operand.stride(label) for label in space]
        view = strided(operand.source, [*space.values()], strides, operand.offset)
        factors.append(cast(view, accumulator(node.dtype)))
    axes = tuple([axis for axis, label in enumerate(space) if label in depth])
    total = ops.Reduce("sum", axes)(factors[0] * factors[1])
    return views.reshape(cast(total, node.dtype), node.shape)
