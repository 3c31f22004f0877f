"""The GEMM: BLIS's loops around the micro-kernel, compiled once for all shapes.

A task owns a block of the result. For each block of depth it packs the right operand's panels into
the second cache, and sweeps them with one strip of rows after another. A strip's finished products
go through the epilogue while they are in the first cache. Meanwhile the micro-kernel prefetches
what comes next: the rows below, the following panels, and the epilogue's operands.
"""

from __future__ import annotations

from gingham.plugin import DType
from gingham_llvm_cpu.forms import Stream
from gingham_llvm_cpu.gemm.blocking import (
    MOST_COLUMNS,
    MOST_DEPTH,
    MOST_ROWS,
    MOST_STREAMS,
    Numbers,
)
from gingham_llvm_cpu.gemm.microkernels import write_multiply
from gingham_llvm_cpu.gemm.packing import write_offsets, write_pack_left, write_pack_right
from gingham_llvm_cpu.gemm.tiles import UNROLL, Operand, Panels, Prefetches, Routines, Sums, Tiles
from gingham_llvm_cpu.integer_dots import IntegerDot
from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Module, Value, ceil_divide
from gingham_llvm_cpu.system import CACHE_LINE, InstructionSet
from gingham_llvm_cpu.tasks import TaskWriter

_ENTRIES = 8  # Addresses that are listed at once: a tile's height or more.


def gemm_source(instructions: InstructionSet, dtype: DType, dot: IntegerDot | None = None) -> str:
    module = Module()
    tiles = Tiles(module, instructions, dtype)
    tiles.routines = Routines(write_multiply(tiles, dot), write_pack_right(tiles))
    _Gemm(tiles).write()
    return str(module)


def _address(pointer: Value) -> Value:
    return pointer.convert("ptrtoint", INDEX)


class _Runs:
    """A list of places to prefetch. Each begins a run of bytes as long as a row of the block."""

    def __init__(self, function: Function, table: Value) -> None:
        self._function, self.table, self.count = function, table, function.variable(0)

    def add(self, addresses: Value, count: Value | int) -> None:
        self.table.at(self.count.get(), INDEX).store(addresses.spread(_ENTRIES))
        self.count.set(self.count.get() + count)

    def add_evenly(self, start: Value, step: Value, count: Value | int) -> None:
        lanes = self._function.constant([*range(_ENTRIES)], INDEX, _ENTRIES)
        self.add(_address(start) + lanes * step, count)

    def add_table(self, start: Value, offsets: Value, count: Value) -> None:
        function = self._function
        with function.loop(0, count, _ENTRIES) as first:
            addresses = start + offsets.at(first, INDEX).load(INDEX, _ENTRIES)
            self.add(addresses, function.least(count - first, _ENTRIES))

    def add_along_depth(self, operand: Operand, run: Value) -> None:
        with self._function.loop(0, operand.depth, run) as k:
            start = _address(operand.start.at(operand.depths[k]))
            self.add_table(start, operand.lines, operand.extent)


class _Gemm(TaskWriter):
    def __init__(self, tiles: Tiles) -> None:
        super().__init__(tiles, Numbers)
        self.find_offsets, self.pack_left = write_offsets(tiles), write_pack_left(tiles)
        function, given, task = self.function, self.given, self.task
        across = ceil_divide(given.columns, given.block_columns)
        down = ceil_divide(given.rows, given.block_rows)
        self.left = task % across * given.block_columns
        self.top = task // across % down * given.block_rows
        self.wide = function.least(given.columns - self.left, given.block_columns)
        self.tall = function.least(given.rows - self.top, given.block_rows)
        self.matrix = task // across // down
        part, self.batch = self.matrix // given.batches, self.matrix % given.batches
        self.start = given.depth * part // given.parts
        self.end = given.depth * (part + 1) // given.parts
        self.run = ceil_divide(self.wide, tiles.width) * tiles.width
        self.panel_row_bytes = tiles.width * tiles.itemsize

        self.rows = self._offsets(MOST_ROWS, given.left_rows, self.top, self.tall)
        self.columns = self._offsets(MOST_COLUMNS, given.right_columns, self.left, self.wide)
        self.left_start, self.right_start = (
            self.pointers.pointer(side).at(self._offsets(1, axes, self.batch, 1)[0])
            for side, axes in enumerate([given.left_batch, given.right_batch])
        )
        self._lay_out_packed_left()
        panels = given.block_columns // tiles.width
        self.packed_stride = given.block_depth * self.panel_row_bytes + CACHE_LINE
        self.packed_right = self.take(panels * self.packed_stride)
        self.following_each: Value
        self.following = _Runs(function, self.table(MOST_DEPTH + MOST_COLUMNS))
        self.wanted = _Runs(function, self.table(2 * MOST_DEPTH + _ENTRIES * MOST_STREAMS))

    def _offsets(self, most: int, axes: Value, start: Value, count: Value | int) -> Value:
        table = self.table(most)
        self.function.call(self.find_offsets, self.numbers.at(axes, INDEX), start, count, table)
        return table

    def _lay_out_packed_left(self) -> None:
        function, given, tiles = self.function, self.given, self.tiles
        self.packs_left, step = given.packed_rows.differs(0), tiles.height * tiles.itemsize
        self.left_stride = given.block_depth * step + CACHE_LINE
        self.packed_lines = self.table(MOST_ROWS)
        with function.loop(0, given.packed_rows) as row:
            within = row % tiles.height * tiles.itemsize
            self.packed_lines[row] = row // tiles.height * self.left_stride + within
        depth = function.select(self.packs_left, given.block_depth, 0)
        self.packed_depths = self.evenly(MOST_DEPTH, depth, step)
        self.packed_left = self.take(given.packed_rows // tiles.height * self.left_stride)

    def write(self) -> None:
        function, given, tiles = self.function, self.given, self.tiles
        group_rows = function.select(self.packs_left, given.packed_rows, self.tall)
        with function.loop(self.start, self.end, given.block_depth) as first:
            deep = function.least(self.end - first, given.block_depth)
            depths = self._offsets(MOST_DEPTH, given.left_depth, first, deep)
            rows = Operand(self.left_start, self.rows, self.tall, depths, deep)
            panels = self._panels(first, deep)
            self._list_following(first + deep)
            self._clear_wanted(panels, deep)
            sums = Sums(self.take(0), given.block_columns, first - self.start)
            is_last = (first + deep).equals(self.end)
            with function.loop(0, self.tall, group_rows) as top:
                group = rows.part(top, function.least(self.tall - top, group_rows))
                packed = self._packed(group)
                with tiles.even_runs(group.extent, given.strip_rows) as (strip, count):
                    self._strip(packed, strip, count, top + strip, panels, sums, is_last)

    def _strip(
        self,
        group: Operand,
        first: Value,
        count: Value,
        row_in_block: Value,
        panels: Panels,
        block: Sums,
        is_last: Value,
    ) -> None:
        """Multiply `count` of a group's rows, and if their sums are complete, finish them."""
        function, given, tiles = self.function, self.given, self.tiles
        stays_open = self.end - self.start > given.block_depth
        strip = tiles.below(block, function.select(stays_open, row_in_block, 0))
        top = self.matrix * given.rows + self.top + row_in_block
        nowhere = Value(function, POINTER, 1, "null")
        wanted = Prefetches(nowhere, self.wanted.table, function.constant(self.panel_row_bytes))
        with tiles.even_runs(count, tiles.height) as (row, height):
            sums = tiles.below(strip, row)
            self.wanted.count.set(0)
            with function.when(given.prefetches_left.differs(0)):
                below = function.least(first + row + height, group.extent - height)
                self.wanted.add_along_depth(group.part(below, height), self.run)
            with function.when(stays_open):
                next_sums = tiles.below(sums, height).start
                self.wanted.add_evenly(next_sums, sums.stride * tiles.itemsize, tiles.height)
            with function.when(is_last):
                self._want_streams(top + row, height)
            self._want_following(row_in_block + row)
            tiles.multiply(group.part(first + row, height), panels, sums, wanted, given.is_long)
        with function.when(is_last):
            self.finish(top, count, self.left, self.wide, strip.start, strip.stride)

    def _panels(self, first: Value, deep: Value) -> Panels:
        """Return a block of the right operand: packed now, or in weights packed beforehand."""
        function, given, tiles = self.function, self.given, self.tiles
        packs, table = given.right_is_packed.equals(0), self.table(MOST_DEPTH)
        place = self.packed_right, self.packed_stride
        with function.when(given.prologue.differs(0)):
            prologue, numbers = (
                n.convert("inttoptr", POINTER) for n in (given.prologue, given.prologue_numbers)
            )
            function.call(
                prologue, self.pointers, numbers, first, deep, self.left, self.wide, *place
            )
        with function.when(packs & given.prologue.equals(0)):
            axes = self.numbers.at(given.right_depth, INDEX)
            function.call(self.find_offsets, axes, first, deep, table)
            columns = Operand(self.right_start, self.columns, self.wide, table, deep)
            tiles.pack_right(columns, *place)
        start = function.select(packs, self.packed_right, self._prepacked(self.left, first))
        stride = function.select(packs, self.packed_stride, given.depth * self.panel_row_bytes)
        return Panels(start, start, stride, self.wide)

    def _prepacked(self, column: Value, depth: Value) -> Value:
        given, width = self.given, self.tiles.width
        panel = self.batch * ceil_divide(given.columns, width) + column // width
        return self.pointers.pointer(1).at((panel * given.depth + depth) * self.panel_row_bytes)

    def _packed(self, rows: Operand) -> Operand:
        function = self.function
        with function.when(self.packs_left):
            function.call(self.pack_left, *rows, self.packed_left, self.left_stride)
        packed = rows._replace(
            start=self.packed_left, lines=self.packed_lines, depths=self.packed_depths
        )
        pairs = zip(packed, rows, strict=True)
        return Operand(*[function.select(self.packs_left, *pair) for pair in pairs])

    def _list_following(self, depth: Value) -> None:
        """List the next block of the right operand: this task's, or else the next task's first."""
        function, given, tiles, runs = self.function, self.given, self.tiles, self.following
        goes_on, beside = depth < self.end, self.left + given.block_columns
        first = function.select(goes_on, depth, self.start)
        left = function.select(
            goes_on, self.left, function.select(beside < given.columns, beside, 0)
        )
        deep = function.least(self.end - first, given.block_depth)
        wide = function.least(given.columns - left, self.wide)
        columns, depths = self.table(MOST_COLUMNS), self.table(MOST_DEPTH)
        runs.count.set(0)
        with function.when(given.prefetches_right.differs(0)):
            with function.when(given.right_is_packed.differs(0)):
                run_bytes = self.run * tiles.itemsize
                count = ceil_divide(deep * self.panel_row_bytes, run_bytes)
                with function.loop(left, left + wide, tiles.width) as column:
                    start = self._prepacked(column, first)
                    with function.loop(0, count, _ENTRIES) as done:
                        some = function.least(count - done, _ENTRIES)
                        runs.add_evenly(start.at(done * run_bytes), run_bytes, some)
            with function.when(given.right_is_packed.equals(0)):
                depth_axes = self.numbers.at(given.right_depth, INDEX)
                function.call(self.find_offsets, depth_axes, first, deep, depths)
                column_axes = self.numbers.at(given.right_columns, INDEX)
                function.call(self.find_offsets, column_axes, left, wide, columns)
                is_transposed = depth_axes[2].equals(tiles.itemsize)
                with function.when(is_transposed):
                    block = Operand(self.right_start, columns, wide, depths, deep)
                    runs.add_along_depth(block, self.run)
                with function.when(~is_transposed):
                    runs.add_table(_address(self.right_start.at(columns[0])), depths, deep)
        self.following_each = ceil_divide(runs.count.get(), ceil_divide(self.tall, tiles.height))

    def _clear_wanted(self, panels: Panels, deep: Value) -> None:
        """A turn of the micro-kernel that has nothing to fetch asks for what it already has."""
        self.wanted.count.set(0)
        with self.function.loop(0, deep, _ENTRIES * UNROLL):
            self.wanted.add(_address(panels.start), _ENTRIES)

    def _want_streams(self, top: Value, height: Value) -> None:
        """Results are claimed at once: read early, their lines would stay shared with a core."""
        function, fields = self.function, len(Stream._fields)
        listed = self.numbers.at(self.given.streams, INDEX)
        with function.loop(0, listed[0]) as number:
            stream = Stream(*[listed[number * fields + 1 + field] for field in range(fields)])
            start = self.epilogue_pointers.pointer(stream.pointer)
            corner = start.at(top * stream.row_bytes + self.left * stream.itemsize)
            with function.when(stream.is_written.equals(0)):
                self.wanted.add_evenly(corner, stream.row_bytes, height)
            with function.loop(0, stream.is_written * self.wide * stream.itemsize, CACHE_LINE) as at:
                for row in range(self.tiles.height):
                    function.prefetch(corner.at(row * stream.row_bytes + at), 3, to_write=True)

    def _want_following(self, row: Value) -> None:
        function, runs = self.function, self.following
        first = ceil_divide(row, self.tiles.height) * self.following_each
        count = function.least(runs.count.get() - first, self.following_each)
        self.wanted.add_table(function.constant(0), runs.table.at(first, INDEX), count)
