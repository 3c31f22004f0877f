"""The parts that contractions are built from: offset tables, packing, and the register tile.

Operands are reached through tables of byte offsets, one for rows or columns and one for depth, so
any strides, and a convolution's overlapping windows, cost the same as a dense matrix.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from gingham.plugin import DType, dtypes
from gingham_llvm_cpu.body import first_lanes, load
from gingham_llvm_cpu.integer_dots import IntegerDot
from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Module, Value, ceil_divide
from gingham_llvm_cpu.system import InstructionSet

CACHE_LINE = 64
UNROLL = 4  # Steps of depth in one turn of the micro-kernel's loop, which makes one prefetch.
DEEPEST_SWEEP = 4096  # The length of the table with which `sweep` prefetches.
_PACKED_TOGETHER = 8  # Steps of depth packed side by side: as many streams as prefetchers follow.
_OPERAND = (POINTER, POINTER, INDEX, POINTER, INDEX)


class Operand(NamedTuple):
    """Element `(line, k)` is at `start + lines[line] + depths[k]`. Lines are rows or columns."""

    start: Value
    lines: Value
    extent: Value
    depths: Value
    depth: Value

    def part(self, first: Value, count: Value) -> Operand:
        return self._replace(lines=self.lines.at(first, INDEX), extent=count)


class Panels(NamedTuple):
    """Packed columns, `stride` bytes from panel to panel, and those that will be needed next."""

    start: Value
    following: Value
    stride: Value
    columns: Value


class Prefetches(NamedTuple):
    """What the micro-kernel asks for as it works: in turn `i` on panel `p`, one row of a panel's
    bytes at `start + table[i] + p * stride`. A wrong address does no harm."""

    start: Value
    table: Value
    stride: Value


class Sums(NamedTuple):
    """Rows of results, `stride` elements apart. Unless `adds` is 0, products are added to them."""

    start: Value
    stride: Value
    adds: Value


def describe_axes(axes: Sequence[tuple[int, int]], itemsize: int) -> list[int]:
    """Return extents and strides as `offsets` reads them: a count, then pairs, innermost first."""
    axes = axes or [(1, 0)]
    return [len(axes), *[n for extent, stride in axes[::-1] for n in (extent, stride * itemsize)]]


def panel_width(instructions: InstructionSet, dtype: DType) -> int:
    return instructions.tile_vectors * instructions.vector_bytes // dtypes.itemsize(dtype)


class Tiles:
    """With a `dot`, the dtype is int32, and each element of an operand is a word of depths."""

    def __init__(
        self,
        module: Module,
        instructions: InstructionSet,
        dtype: DType,
        dot: IntegerDot | None = None,
    ) -> None:
        self._dot = dot
        self.module, self.instructions, self.dtype = module, instructions, dtype
        self.itemsize = dtypes.itemsize(dtype)
        self.lanes = instructions.vector_bytes // self.itemsize
        self.height, self.width = instructions.tile_rows, panel_width(instructions, dtype)
        self.offsets = self._offsets()
        self.pack_left = self._pack_left()
        self.pack_right = self._pack_right()
        self._multiply = self._write_multiply()

    @contextlib.contextmanager
    def even_runs(self, end: Value, longest: Value | int) -> Iterator[tuple[Value, Value]]:
        """Loop over the starts and lengths of nearly equal runs: 32 rows are 6, 6, 5, 5, 5, 5."""
        function = end.function
        first = function.variable(0)
        with function.repeat(lambda: first.get() < end):
            left = end - first.get()
            count = function.variable(longest)
            with function.when(left < longest * self.height):
                count.set(ceil_divide(left, ceil_divide(left, longest)))
            yield first.get(), count.get()
            first.set(first.get() + count.get())

    def _offsets(self) -> Function:
        """`offsets(axes, start, count, table)` writes the offsets of some flat indices."""
        function = self.module.function("offsets", POINTER, INDEX, INDEX, POINTER)
        axes, start, count, table = function.arguments
        extent, stride, done = axes[1], axes[2], function.variable(0)
        with function.repeat(lambda: done.get() < count):
            flat = start + done.get()
            inner = flat % extent
            rest, offset = function.variable(flat // extent), function.variable(inner * stride)
            with function.loop(1, axes[0]) as axis:
                offset.set(offset.get() + rest.get() % axes[2 * axis + 1] * axes[2 * axis + 2])
                rest.set(rest.get() // axes[2 * axis + 1])
            run = function.least(count - done.get(), extent - inner)
            # This writes up to three entries too many, which the next run or the slack takes.
            entries = function.variable(
                offset.get() + function.constant([0, 1, 2, 3], INDEX, 4) * stride
            )
            with function.loop(0, run, 4) as index:
                table.at(done.get() + index, INDEX).store(entries.get())
                entries.set(entries.get() + 4 * stride)
            done.set(done.get() + run)
        return function

    def _are_neighbours(self, table: Value, count: int, used: Value | None = None) -> Value:
        function = table.function
        expected = table[0] + function.constant(
            [*range(0, count * self.itemsize, self.itemsize)], INDEX, count
        )
        differs = table.load(INDEX, count).differs(expected)
        if used is not None:
            differs = differs & first_lanes(used, count)
        return ~differs.any()

    def _pack_left(self) -> Function:
        """Takes an `Operand` of rows, the first panel's place, and the bytes between panels.

        A panel is a tile's height of rows, depth by depth.
        """
        function = self.module.function("pack_left", *_OPERAND, POINTER, INDEX)
        source, rows, count, depths, length, packed, panel_stride = function.arguments
        height, dtype = self.height, self.dtype
        with function.loop(0, length, _PACKED_TOGETHER) as first:
            last = function.least(first + _PACKED_TOGETHER, length)
            self._prefetch_across(Operand(source, rows, count, depths, length), last)
            with function.loop(0, ceil_divide(count, height)) as number:
                top, panel = number * height, packed.at(number * panel_stride)
                is_dense = (top + height <= count) & self._are_neighbours(
                    rows.at(top, INDEX), height
                )
                with function.when(is_dense):
                    start = source.at(rows[top])
                    with function.loop(first, last) as k:
                        panel.at(k * height, dtype).store(start.at(depths[k]).load(dtype, height))
                with function.when(~is_dense), function.loop(0, height) as row:
                    start = source.at(rows[function.least(top + row, count - 1)])
                    with function.loop(first, last) as k:
                        panel.at(k * height + row, dtype).store(start.at(depths[k]).load(dtype))
        return function

    def _prefetch_across(self, operand: Operand, first: Value) -> None:
        """Ask for the steps of depth that will be packed next, whose lines lie side by side."""
        function = first.function
        with function.loop(first, function.least(first + _PACKED_TOGETHER, operand.depth)) as k:
            start = operand.start.at(operand.depths[k])
            with function.loop(0, operand.extent, CACHE_LINE // self.itemsize) as line:
                function.prefetch(start.at(operand.lines[line]), 3)
            function.prefetch(start.at(operand.lines[operand.extent - 1]), 3)

    def _pack_right(self) -> Function:
        """Takes an `Operand` of columns, the first panel's place, and the bytes between panels.

        A panel is a tile's width of columns, depth by depth. Past the last column, its lanes hold
        harmless values, whose products are never used.
        """
        function = self.module.function("pack_right", *_OPERAND, POINTER, INDEX)
        source, columns, count, depths, length, packed, panel_stride = function.arguments
        width, dtype = self.width, self.dtype
        dense = function.variable(0)  # How many of the first columns are whole panels in memory.

        def next_is_dense() -> Value:
            table = columns.at(dense.get(), INDEX)
            return (dense.get() + width <= count) & self._are_neighbours(table, width)

        def place(column: Value) -> Value:
            return packed.at(column // width * panel_stride).at(column % width, dtype)

        with function.repeat(next_is_dense):
            dense.set(dense.get() + width)
        with function.loop(0, length, _PACKED_TOGETHER) as first:
            last = function.least(first + _PACKED_TOGETHER, length)
            with function.loop(0, dense.get(), width) as column:
                start, panel = source.at(columns[column]), place(column)
                with function.loop(first, last) as k:
                    panel.at(k * width, dtype).store(start.at(depths[k]).load(dtype, width))
        with function.loop(dense.get(), count, self.lanes) as column:
            used = function.least(count - column, self.lanes)
            vector = Operand(source, columns.at(column, INDEX), used, depths, length)
            self._pack_vector(vector, place(column))
        return function

    def _pack_vector(self, columns: Operand, panel: Value) -> None:
        """Pack up to a vector of columns: along them, across them, or one element at a time."""
        source, table, used, depths, length = columns
        function, lanes, width, dtype = source.function, self.lanes, self.width, self.dtype
        done = function.variable(0)
        with function.when(self._are_neighbours(table, lanes, used)):
            first, mask = source.at(table[0]), first_lanes(used, lanes)
            with function.loop(0, length) as k:
                panel.at(k * width, dtype).store(load(first.at(depths[k]), dtype, lanes, mask))
            done.set(length)
        starts = [source.at(table[function.least(used - 1, lane)]) for lane in range(lanes)]
        with function.repeat(lambda: done.get() < length):
            k = done.get()
            depth, row = depths[k], panel.at(k * width, dtype)
            if lanes >= 4:
                with function.when(
                    (k + 4 <= length) & self._are_neighbours(depths.at(k, INDEX), 4)
                ):
                    blocks = [start.at(depth).load(dtype, 4) for start in starts]
                    for index, vector in enumerate(transposed(blocks)):
                        row.at(index * width, dtype).store(vector)
                    done.set(k + 4)
            with function.when(done.get().equals(k)):
                for lane, start in enumerate(starts):
                    row.at(lane, dtype).store(start.at(depth).load(dtype))
                done.set(k + 1)

    def multiply(self, rows: Operand, panels: Panels, sums: Sums, wanted: Prefetches) -> None:
        """Multiply up to one tile's rows by all the panels."""
        right = panels.start, panels.stride, panels.columns
        rows.start.function.call(self._multiply, *rows, *right, *sums, *wanted)

    def sweep(self, rows: Operand, panels: Panels, sums: Sums) -> None:
        """Multiply any number of rows. The first few tiles each fetch part of what follows."""
        function, step = rows.start.function, self.width * self.itemsize
        table = self.module.numbers(
            "turns", range(0, DEEPEST_SWEEP // UNROLL * step, step), function
        )
        with self.even_runs(rows.extent, self.height) as (row, count):
            turn = ceil_divide(row, self.height)
            part = panels.following.at(turn * rows.depth * (step // UNROLL))
            start = function.select(turn < UNROLL, part, panels.start)
            wanted = Prefetches(start, table, panels.stride)
            self.multiply(rows.part(row, count), panels, self.below(sums, row), wanted)

    def below(self, sums: Sums, rows: Value) -> Sums:
        return sums._replace(start=sums.start.at(rows * sums.stride, self.dtype))

    def _write_multiply(self) -> Function:
        types = (POINTER, INDEX, INDEX), (POINTER, INDEX, INDEX), (POINTER, POINTER, INDEX)
        function = self.module.function("multiply", *_OPERAND, *chain(*types))
        left, rows, count, depths, length, right, panel_stride, columns = function.arguments[:8]
        sums, wanted = Sums(*function.arguments[8:11]), Prefetches(*function.arguments[11:])
        most = self.instructions.tile_vectors
        kernels = [self._microkernel(h + 1, v + 1) for h in range(self.height) for v in range(most)]
        table = self.module.table("tiles", kernels, function).at((count - 1) * most - 1, INDEX)
        with function.loop(0, ceil_divide(columns, self.width)) as panel:
            column = panel * self.width
            kernel = table.pointer(function.least(ceil_divide(columns - column, self.lanes), most))
            operands = left, rows, depths, length, right.at(panel * panel_stride)
            ahead = wanted.start.at(panel * wanted.stride), wanted.table
            function.call(kernel, *operands, *ahead, sums.start.at(column, self.dtype), *sums[1:])
        return function

    def _microkernel(self, height: int, vectors: int) -> Function:
        """Sum one tile of products in registers."""
        parameters = (POINTER, POINTER, POINTER, INDEX, *[POINTER] * 4, INDEX, INDEX)
        function = self.module.function(f"tile_{height}x{vectors}", *parameters)
        left, rows, depths, length, right, ahead, wanted, result, stride, adds = function.arguments
        dtype, lanes = self.dtype, self.lanes
        starts = [left.at(rows[row]) for row in range(height)]
        zero = function.constant(0, dtype, lanes)
        multiply_add = self._dot.multiply_add if self._dot else function.fma
        totals = [[function.variable(zero) for _ in range(vectors)] for _ in starts]

        def step(table: Value, panel: Value, k: int) -> None:
            depth = table[k]
            if steps := self.instructions.fetches_ahead:
                coming = panel.at((k + steps) * self.width, dtype)
                for line in range(0, vectors * lanes * self.itemsize, CACHE_LINE):
                    function.prefetch(coming.at(line), 3)
            factors = [
                panel.at(k * self.width + v * lanes, dtype).load(dtype, lanes)
                for v in range(vectors)
            ]
            for start, row in zip(starts, totals, strict=True):
                scalar = start.at(depth).load(dtype).spread(lanes)
                for factor, total in zip(factors, row, strict=True):
                    total.set(multiply_add(scalar, factor, total.get()))

        # Only the tiles that do most of the work are worth the compile time of unrolling.
        unrolled = height >= self.height - 2 and vectors == self.instructions.tile_vectors
        whole = length & -UNROLL if unrolled else 0
        if unrolled:
            with function.loop(0, whole, UNROLL) as k:
                table, panel = depths.at(k, INDEX), right.at(k * self.width, dtype)
                run = ahead.at(wanted.at(k * (8 // UNROLL)).load(INDEX))
                for line in range(0, self.width * self.itemsize, CACHE_LINE):
                    function.prefetch(run.at(line), 2)
                if self._dot:  # Unrolled, integer sums are regrouped until the registers spill.
                    with function.loop(0, UNROLL) as turn:
                        step(table.at(turn, INDEX), panel.at(turn * self.width, dtype), 0)
                else:
                    for index in range(UNROLL):
                        step(table, panel, index)
        with function.loop(whole, length) as k:
            step(depths.at(k, INDEX), right.at(k * self.width, dtype), 0)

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


def transposed(blocks: list[Value]) -> list[Value]:
    """Turn a 4-vector for each lane into four whole vectors, by shuffles within groups of four."""
    joined = []
    for first in range(4):
        parts = blocks[first::4]
        while len(parts) > 1:
            parts = [
                a.shuffled(range(2 * a.lanes), b)
                for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
        joined += parts
    lanes = len(blocks)

    def mixed(left: Value, right: Value, *picks: int) -> Value:
        order = [
            group + pick % 4 + pick // 4 * lanes for group in range(0, lanes, 4) for pick in picks
        ]
        return left.shuffled(order, right)

    pairs = [
        (mixed(joined[0], joined[1], *picks), mixed(joined[2], joined[3], *picks))
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [mixed(*pair, *picks) for pair in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
