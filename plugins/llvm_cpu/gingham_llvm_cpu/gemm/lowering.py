"""Give each contraction its unit, and pack its weights beforehand."""

from __future__ import annotations

from dataclasses import replace

from gingham.plugin import Node, nodes, ops
from gingham.plugin.compiler import Axis, Contract, Dense, strided
from gingham.plugin.extents import is_open
from gingham_llvm_cpu.gemm.blocking import Gemm
from gingham_llvm_cpu.ir import ceil_divide
from gingham_llvm_cpu.system import InstructionSet
from gingham_llvm_cpu.units import BYTES, RIGHT, Unit, unit_for


def lower(node: Node, instructions: InstructionSet, is_weight: bool, has_room: bool) -> Node:
    """`is_weight` says that the right operand seldom changes, and `has_room` that a copy fits."""
    product, (left, right) = node.op, node.inputs
    unit = unit_for(instructions, left.dtype, right.dtype)
    batch, _, columns, depth = product.sizes
    repeats = batch * columns * depth > right.size
    # The compiler keeps no result of arithmetic on bytes, so those would be converted in each run.
    converts_bytes = right.dtype in BYTES and right.dtype != unit.factors[RIGHT]
    may_be_packed = is_weight and not repeats and not converts_bytes
    if may_be_packed:  # Only the left operand's layout then matters.
        product = replace(product, depth=tuple(sorted(product.depth, key=lambda a: -abs(a.left))))
    vary = tuple([is_open([n]) for n in product.sizes])
    gemm = Gemm(**vars(product), unit=unit, may_be_packed=may_be_packed, vary=vary)
    if may_be_packed and has_room:
        axes = (*product.batch, *product.depth, *product.columns)
        view = strided(right, [a.extent for a in axes], [a.right for a in axes], gemm.right_offset)
        matrices = nodes.cast(nodes.reshape(view, (batch, depth, columns)), unit.factors[RIGHT])
        right = Dense()(in_panels(matrices, unit))
        gemm = replace(gemm, right_offset=0, is_packed=True)
    sums = gemm(left, right)
    return sums - _excess(product, left, unit.bias) if unit.bias else sums


def in_panels(matrices: Node, unit: Unit) -> Node:
    """Turn `(batch, depth, column)` into `(batch, panel, word, elements of all columns' words)`."""
    batch, depth, columns = matrices.shape
    words, panels = unit.words(depth), ceil_divide(columns, unit.width)
    padded = nodes.place(matrices, (0, 0, 0), (batch, words * unit.depths, panels * unit.width))
    parts = nodes.reshape(padded, (batch, words, unit.depths, panels, unit.width))
    return nodes.reshape(
        nodes.transpose(parts, (0, 3, 1, 4, 2)), (batch, panels, words, unit.width * unit.depths)
    )


def _excess(product: Contract, left: Node, bias: int) -> Node:
    """Return what a bias on the right operand adds to the sums. The first part has all of it."""
    axes: tuple[Axis, ...] = (*product.batch, *product.rows, *product.depth)
    view = strided(left, [a.extent for a in axes], [a.left for a in axes], product.left_offset)
    depth = tuple(range(len(axes) - len(product.depth), len(axes)))
    totals = ops.Reduce("sum", depth)(nodes.cast(view, "int32")) * bias
    shape = (*product.sizes[:2], 1)
    return nodes.place(nodes.reshape(totals, (1, *shape)), (0, 0, 0, 0), (product.parts, *shape))
