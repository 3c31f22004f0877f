"""The micro-kernels: one for each size of tile up to the largest, and the loop that calls them."""

from __future__ import annotations

from itertools import chain

from gingham_llvm_cpu.gemm import amx
from gingham_llvm_cpu.gemm.tiles import (
    LONG_UNROLL,
    OPERAND,
    UNROLL,
    Operand,
    Panels,
    Prefetches,
    Sums,
    Tiles,
)
from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Module, Value, Variable, ceil_divide
from gingham_llvm_cpu.shuffles import concatenated, interleaved
from gingham_llvm_cpu.system import CACHE_LINE
from gingham_llvm_cpu.units import Unit


def write_multiply(tiles: Tiles) -> Function:
    """`Tiles.multiply`'s routine."""
    types = (POINTER, INDEX, INDEX), (POINTER, INDEX, INDEX), (POINTER, POINTER, *[INDEX] * 3)
    function = tiles.module.function("multiply", *OPERAND, *chain(*types))
    left, rows, count, depths, length, right, panel_stride, columns = function.arguments[:8]
    sums, wanted = Sums(*function.arguments[8:11]), Prefetches(*function.arguments[11:])
    if tiles.unit.is_amx:
        panels = Panels(right, right, panel_stride, columns)
        amx.multiply(tiles, Operand(*function.arguments[:5]), panels, sums, wanted)
        return function
    most = tiles.instructions.tile_vectors
    kernels = [_microkernel(tiles, h + 1, v + 1) for h in range(tiles.height) for v in range(most)]
    table = tiles.module.table("tiles", kernels, function).at((count - 1) * most - 1, INDEX)
    is_long = wanted.long_tile.differs(0) & count.equals(tiles.height)
    long_tile = wanted.long_tile.convert("inttoptr", POINTER)
    with function.loop(0, ceil_divide(columns, tiles.width)) as panel:
        column = panel * tiles.width
        vectors = function.least(ceil_divide(columns - column, tiles.lanes), most)
        kernel = function.select(is_long & vectors.equals(most), long_tile, table.pointer(vectors))
        operands = left, rows, depths, length, right.at(panel * panel_stride)
        ahead = wanted.start.at(panel * wanted.stride), wanted.table
        place = sums.start.at(column, tiles.dtype), *sums[1:]
        function.call(kernel, *operands, *ahead, *place, panel, wanted.row_bytes)
    return function


def long_tile_source(unit: Unit) -> str:
    """The largest tile again, for long rows. It is apart, so that few models wait for its build."""
    module = Module()
    _microkernel(Tiles(module, unit), unit.height, unit.width // unit.lanes, is_long=True)
    return str(module)


def _microkernel(tiles: Tiles, height: int, vectors: int, is_long: bool = False) -> Function:
    """Sum one tile of products in registers. Long rows need only the first of their `depths`."""
    unroll = LONG_UNROLL if is_long else UNROLL
    parameters = (POINTER, POINTER, POINTER, INDEX, *[POINTER] * 4, *[INDEX] * 4)
    function = tiles.module.function(
        "kernel" if is_long else f"tile_{height}x{vectors}", *parameters
    )
    left, rows, depths, length, right, ahead, wanted = function.arguments[:7]
    result, stride, adds, panel_number, row_bytes = function.arguments[7:]
    dtype, lanes = tiles.dtype, tiles.lanes
    left = left.at(depths[0]) if is_long else left
    starts = [left.at(rows[row]) for row in range(height)]
    zero = function.constant(0, dtype, lanes)
    unit = tiles.unit
    starts += starts[-1:] * (height % unit.step)
    totals = [[function.variable(zero) for _ in range(vectors)] for _ in starts]

    def step(first: Value, k: int) -> None:
        panel, table = right.at(first * tiles.width, dtype), depths.at(first, INDEX)
        if steps := tiles.instructions.fetches_ahead:
            coming = panel.at((k + steps) * tiles.width, dtype)
            for line in range(0, vectors * lanes * tiles.itemsize, CACHE_LINE):
                function.prefetch(coming.at(line), 3)
        depth = None if is_long else table[k]
        lines = [x.at(depth) if depth else x.at(first, dtype).at(k, dtype) for x in starts]
        add = _add_vectors if unit.step == 1 else _add_squares
        add(unit, lines, panel.at(k * tiles.width, dtype), totals)

    # Only the tiles that do most of the work are worth the compile time of unrolling.
    unrolled = height >= tiles.height - 2 and vectors == tiles.instructions.tile_vectors
    whole = length & -unroll if unrolled else 0
    if unrolled:
        pair = height + function.least(2 * panel_number, height - 2)
        below = _TwoRows(tiles, starts[0].at(pair * row_bytes), row_bytes) if is_long else None
        with function.loop(0, whole, unroll) as k:
            run = ahead.at(wanted.at(k * (8 // unroll)).load(INDEX))
            for line in range(0, tiles.width * tiles.itemsize, CACHE_LINE):
                function.prefetch(run.at(line), tiles.instructions.prefetch_locality)
            if below:
                below.fetch()
            if unit.sums == "int32" and not unit.intrinsic:
                # Unrolled, these sums are regrouped until the registers spill.
                with function.loop(0, unroll) as turn:
                    step(k + turn, 0)
            else:
                for index in range(0, unroll, unit.step):
                    step(k, index)
    with function.loop(whole, length, unit.step) as k:
        step(k, 0)
    if unit.step > 1:
        _squares_to_rows(totals)

    places = [
        (result.at(stride * row + vector * lanes, dtype), total)
        for row, each in enumerate(totals[:height])
        for vector, total in enumerate(each)
    ]
    with function.when(adds.differs(0)):
        for place, total in places:
            total.set(total.get() + place.load(dtype, lanes))
    for place, total in places:
        place.store(total.get())
    return function


def _add_vectors(unit: Unit, rows: list[Value], panel: Value, totals: list[list[Variable]]) -> None:
    """Add the products of each row's word with vectors of columns."""
    dtype, lanes = unit.sums, unit.lanes
    factors = [panel.at(v * lanes, dtype).load(dtype, lanes) for v in range(len(totals[0]))]
    for row, sums in zip(rows, totals, strict=True):
        word = row.load(dtype).spread(lanes)
        for factor, total in zip(factors, sums, strict=True):
            total.set(unit.multiply_add(word, factor, total.get()))


def _add_squares(unit: Unit, rows: list[Value], panel: Value, totals: list[list[Variable]]) -> None:
    """The same for Arm's units, which multiply two words of two rows by those of two columns.

    So a vector holds a square of sums. Two rows' variables hold its left square, and its right.
    """
    dtype, lanes = unit.sums, unit.lanes
    pairs = [
        concatenated([row.load(dtype, 2) for row in rows[top : top + 2]])
        for top in range(0, len(rows), 2)
    ]
    for vector in range(len(totals[0])):
        starts = [panel.at(word * unit.width + vector * lanes, dtype) for word in range(2)]
        for side, columns in enumerate(interleaved([x.load(dtype, lanes) for x in starts])):
            for pair, sums in zip(pairs, totals[side::2], strict=True):
                sums[vector].set(unit.multiply_add(pair, columns, sums[vector].get()))


def _squares_to_rows(totals: list[list[Variable]]) -> None:
    for upper, lower in zip(chain(*totals[::2]), chain(*totals[1::2]), strict=True):
        left, right = upper.get(), lower.get()
        upper.set(left.shuffled([0, 1, 4, 5], right))
        lower.set(left.shuffled([2, 3, 6, 7], right))


class _TwoRows:
    """Prefetches two rows by turns, as fast as a long tile reads its own."""

    def __init__(self, tiles: Tiles, first: Value, row_bytes: Value) -> None:
        self._first, self._both = first.opaque(), 2 * LONG_UNROLL * tiles.itemsize
        self._offset, self._move = first.function.variable(0), first.function.variable(row_bytes)

    def fetch(self) -> None:
        self._first.function.prefetch(self._first.at(self._offset.get()), 2)
        self._offset.set(self._offset.get() + self._move.get())
        self._move.set(self._both - self._move.get())
