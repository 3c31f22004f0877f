"""The GEMM: BLIS's loops around the micro-kernel, compiled once for all shapes.

A task owns a block of the result. For each block of depth it packs the right operand's panels into
the second cache, and sweeps them with one strip of rows after another. A strip's finished products
go through the epilogue while they are in the first cache. Meanwhile the micro-kernel prefetches
what comes next: the rows below, the following panels, and the epilogue's operands.
"""

from __future__ import annotations

from gingham_llvm_cpu.gemm.block import GemmTask
from gingham_llvm_cpu.gemm.microkernels import write_multiply
from gingham_llvm_cpu.gemm.packing import write_pack_left, write_pack_right
from gingham_llvm_cpu.gemm.prefetching import Prefetcher
from gingham_llvm_cpu.gemm.tiles import Operand, Panels, Routines, Sums, Tiles
from gingham_llvm_cpu.ir import POINTER, Module, Value
from gingham_llvm_cpu.native import kept_source
from gingham_llvm_cpu.system import CACHE_LINE
from gingham_llvm_cpu.units import Unit


def gemm_source(unit: Unit) -> str:
    """Writing it takes longer than writing all the rest of a model's kernels."""
    return kept_source(_written, unit)


def _written(unit: Unit) -> str:
    module = Module()
    tiles = Tiles(module, unit)
    writers = write_multiply, write_pack_right, write_pack_left
    tiles.routines = Routines(*[write(tiles) for write in writers])
    _Gemm(tiles).write()
    return str(module)


class _Gemm(GemmTask):
    def __init__(self, tiles: Tiles) -> None:
        super().__init__(tiles)
        self._lay_out_packed_left()
        panels = self.given.block_columns // tiles.width
        self.packed_stride = self.given.block_depth * self.panel_row_bytes + CACHE_LINE
        self.packed_right = self.take(panels * self.packed_stride)
        self.prefetcher = Prefetcher(self)

    def _lay_out_packed_left(self) -> None:
        function, given, tiles = self.function, self.given, self.tiles
        self.packs_left = given.packed_rows.differs(0)
        self.packs_groups = given.packed_rows > tiles.height
        depth = function.select(self.packs_left, given.block_depth, 0)
        self.packed_left = self.row_space(tiles, given.packed_rows, depth)

    def write(self) -> None:
        function, given = self.function, self.given
        group_rows = function.select(self.packs_groups, given.packed_rows, self.tall)
        with function.loop(self.start, self.end, given.block_depth) as first:
            deep = function.least(self.end - first, given.block_depth)
            rows = self._rows(first, deep)
            panels = self._panels(first, deep)
            self.prefetcher.begin(panels, first, deep)
            sums = Sums(self.take(0), given.block_columns, first - self.start)
            is_last = (first + deep).equals(self.end)
            with function.loop(0, self.tall, group_rows) as top:
                group = rows.part(top, function.least(self.tall - top, group_rows))
                self._sweep(self._packed(group, self.packs_groups), top, panels, sums, is_last)
        self.tiles.release(function)

    def _rows(self, first: Value, deep: Value) -> Operand:
        """Return a block of the left operand: by elements if it is to be packed, else by words."""
        function, axes, table = self.function, self.given.left_depth, self.table_of_terms()
        count = function.variable(deep)
        with function.when(self.packs_left):
            count.set(self.terms(table, axes, first, deep)[1])
        with function.when(~self.packs_left):
            self.offsets(table, axes, first, deep)
        return Operand(self.left_start, self.rows, self.tall, table, count.get())

    def _sweep(
        self, group: Operand, row_in_block: Value, panels: Panels, block: Sums, is_last: Value
    ) -> None:
        """Multiply a group's rows, and if their sums are complete, finish them strip by strip.

        A strip ends where a tile does. Tiles cut to fit strips would mostly be short, and slower.
        """
        function, given, tiles = self.function, self.given, self.tiles
        top, finished = self.matrix * given.rows + self.top + row_in_block, function.variable(0)
        with tiles.tile_rows(group.extent) as (row, height):
            first, end = finished.get(), row + height
            strip = tiles.below(block, function.select(self.stays_open, row_in_block + first, 0))
            sums = tiles.below(strip, row - first)
            below = group.part(function.least(end, group.extent - height), height)
            wanted = self.prefetcher.for_tiles(below, sums, top + row, is_last)
            rows = self._packed(group.part(row, height), self.packs_left & ~self.packs_groups)
            tiles.multiply(rows, panels, sums, wanted)
            is_full = (end - first + tiles.height > given.strip_rows) | end.equals(group.extent)
            with function.when(is_last & is_full):
                self.finish(top + first, end - first, self.left, self.wide, *strip[:2])
                finished.set(end)

    def _panels(self, first: Value, deep: Value) -> Panels:
        """Return a block of the right operand: packed now, or in weights packed beforehand."""
        function, given, tiles = self.function, self.given, self.tiles
        packs, table = given.right_is_packed.equals(0), self.table_of_terms()
        place = self.packed_right, self.packed_stride
        with function.when(given.prologue.differs(0)):
            prologue, numbers = (
                n.convert("inttoptr", POINTER) for n in (given.prologue, given.prologue_numbers)
            )
            function.call(
                prologue, self.pointers, numbers, first, deep, self.left, self.wide, *place
            )
        with function.when(packs & given.prologue.equals(0)):
            terms = self.terms(table, given.right_depth, first, deep)
            tiles.pack_right(Operand(self.right_start, self.columns, self.wide, *terms), *place)
        start = function.select(packs, self.packed_right, self.prepacked(self.left, first))
        stride = function.select(packs, self.packed_stride, given.depth * self.panel_row_bytes)
        return Panels(start, start, stride, self.wide)

    def _packed(self, rows: Operand, condition: Value) -> Operand:
        function = self.function
        with function.when(condition):
            self.tiles.pack_left(rows, self.packed_left)
        packed = self.packed_left.holding(rows, self.tiles.unit)
        pairs = zip(packed, rows, strict=True)
        return Operand(*[function.select(condition, *pair) for pair in pairs])
