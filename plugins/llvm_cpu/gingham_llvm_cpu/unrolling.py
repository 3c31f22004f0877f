"""Write a short last axis out column by column, so that vectors run along the axis before it."""

from __future__ import annotations

import functools
from dataclasses import replace

from gingham.plugin.compiler import COMBINERS, Affine, Instruction, Nest
from gingham.plugin.extents import example_of, is_open
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.ir import ceil_divide


def with_long_vectors(nest: Nest, costs: Costs) -> Nest:
    """Return the nest with its last axis unrolled, if that is faster. It then has its own code."""
    *outer, columns = nest.extents
    if not outer or is_open([columns]) or columns > costs.shortest_vector:
        return nest
    is_small = (
        example_of(outer[-1]) < 2 * costs.lanes or example_of(nest.size) < costs.fewest_unrolled
    )
    if is_small or columns * len(nest.code) > 2 * costs.most_instructions:
        return nest
    unrolled = _unrolled(nest)
    return unrolled if _across_rows(unrolled, costs) < _along_a_row(nest, costs) else nest


def _along_a_row(nest: Nest, costs: Costs) -> float:
    """Return the cycles for one row as it is."""
    columns, walks = nest.extents[-1], max(1, len(nest.phases))
    cycles = (
        ceil_divide(columns, costs.lanes) * costs.of_element(nest) / 2 + walks * costs.row_cycles
    )
    if nest.reduced[-1]:
        cycles += len(nest.indices_of("fold")) * costs.lane_fold_cycles
    if columns % costs.lanes:
        cycles += len(nest.indices_of("store")) * costs.partial_store_cycles
    return cycles


def _across_rows(unrolled: Nest, costs: Costs) -> float:
    """The same, once it is unrolled. Elements that lie apart are moved into lanes one by one."""
    apart = [each for each in unrolled.code if each.at and each.at.strides[-1] not in (0, 1)]
    return costs.of_element(unrolled) / 2 / costs.lanes + len(apart) * costs.shuffle_cycles


def _unrolled(nest: Nest) -> Nest:
    code: dict[Instruction, int] = {}
    copies: list[list[int]] = []  # Of each instruction, for each column.
    columns = range(nest.extents[-1])

    def add(instruction: Instruction) -> int:
        return code.setdefault(instruction, len(code))

    def in_column(each: Instruction, column: int) -> int:
        at = each.at and Affine(each.at.offset + column * each.at.strides[-1], each.at.strides[:-1])
        return add(
            each._replace(arguments=tuple([copies[i][column] for i in each.arguments]), at=at)
        )

    def across_columns(fold: Instruction) -> int:
        def combine(*terms: int) -> int:
            return add(Instruction(COMBINERS[fold.detail], fold.dtype, terms))

        total = functools.reduce(combine, copies[fold.arguments[0]])
        return add(fold._replace(arguments=(total,))) if any(nest.reduced[:-1]) else total

    for each in nest.code:
        if each.function == "fold" and nest.reduced[-1]:
            copies.append([across_columns(each)] * len(columns))
        else:
            copies.append([in_column(each, column) for column in columns])
    return replace(nest, extents=nest.extents[:-1], reduced=nest.reduced[:-1], code=tuple(code))
