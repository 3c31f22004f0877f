"""The micro-kernels: one for each size of tile up to the largest, and the loop that calls them."""

from __future__ import annotations

from itertools import chain

from gingham.plugin import DType
from gingham_llvm_cpu.gemm.tiles import LONG_UNROLL, OPERAND, UNROLL, Prefetches, Sums, Tiles
from gingham_llvm_cpu.integer_dots import IntegerDot
from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Module, Value, ceil_divide
from gingham_llvm_cpu.system import CACHE_LINE, InstructionSet


def write_multiply(tiles: Tiles, dot: IntegerDot | None) -> Function:
    """`Tiles.multiply`'s routine. With a `dot`, each element is an int32 word of depths."""
    types = (POINTER, INDEX, INDEX), (POINTER, INDEX, INDEX), (POINTER, POINTER, *[INDEX] * 3)
    function = tiles.module.function("multiply", *OPERAND, *chain(*types))
    left, rows, count, depths, length, right, panel_stride, columns = function.arguments[:8]
    sums, wanted = Sums(*function.arguments[8:11]), Prefetches(*function.arguments[11:])
    most = tiles.instructions.tile_vectors
    kernels = [
        _microkernel(tiles, dot, h + 1, v + 1) for h in range(tiles.height) for v in range(most)
    ]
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


def long_tile_source(instructions: InstructionSet, dtype: DType) -> str:
    """The largest tile again, for long rows. It is apart, so that few models wait for its build."""
    module = Module()
    size = instructions.tile_rows, instructions.tile_vectors
    _microkernel(Tiles(module, instructions, dtype), None, *size, is_long=True)
    return str(module)


def _microkernel(
    tiles: Tiles, dot: IntegerDot | None, height: int, vectors: int, is_long: bool = False
) -> Function:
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
    multiply_add = dot.multiply_add if dot else function.fma
    totals = [[function.variable(zero) for _ in range(vectors)] for _ in starts]

    def step(first: Value, k: int) -> None:
        panel, table = right.at(first * tiles.width, dtype), depths.at(first, INDEX)
        if steps := tiles.instructions.fetches_ahead:
            coming = panel.at((k + steps) * tiles.width, dtype)
            for line in range(0, vectors * lanes * tiles.itemsize, CACHE_LINE):
                function.prefetch(coming.at(line), 3)
        factors = [
            panel.at(k * tiles.width + v * lanes, dtype).load(dtype, lanes) for v in range(vectors)
        ]
        depth = None if is_long else table[k]
        for start, row in zip(starts, totals, strict=True):
            place = start.at(depth) if depth else start.at(first, dtype).at(k, dtype)
            scalar = place.load(dtype).spread(lanes)
            for factor, total in zip(factors, row, strict=True):
                total.set(multiply_add(scalar, factor, total.get()))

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
            if dot:  # Unrolled, integer sums are regrouped until the registers spill.
                with function.loop(0, unroll) as turn:
                    step(k + turn, 0)
            else:
                for index in range(unroll):
                    step(k, index)
    with function.loop(whole, length) as k:
        step(k, 0)

    places = [
        (result.at(stride * row + vector * lanes, dtype), total)
        for row, each in enumerate(totals)
        for vector, total in enumerate(each)
    ]
    with function.when(adds.differs(0)):
        for place, total in places:
            total.set(total.get() + place.load(dtype, lanes))
    for place, total in places:
        place.store(total.get())
    return function


class _TwoRows:
    """Prefetches two rows by turns, as fast as a long tile reads its own."""

    def __init__(self, tiles: Tiles, first: Value, row_bytes: Value) -> None:
        self._first, self._both = first.opaque(), 2 * LONG_UNROLL * tiles.itemsize
        self._offset, self._move = first.function.variable(0), first.function.variable(row_bytes)

    def fetch(self) -> None:
        self._first.function.prefetch(self._first.at(self._offset.get()), 2)
        self._offset.set(self._offset.get() + self._move.get())
        self._move.set(self._both - self._move.get())
