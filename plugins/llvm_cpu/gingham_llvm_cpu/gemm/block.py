"""The block of the result that one task of the GEMM owns, and where its operands lie."""

from __future__ import annotations

from gingham_llvm_cpu.gemm.blocking import MOST_COLUMNS, MOST_ROWS, Numbers
from gingham_llvm_cpu.gemm.packing import write_offsets
from gingham_llvm_cpu.gemm.tiles import Tiles
from gingham_llvm_cpu.ir import INDEX, Value, ceil_divide
from gingham_llvm_cpu.tasks import TaskWriter


class GemmTask(TaskWriter):
    """Its block is `tall` by `wide` from `top` and `left`, and is summed from `start` to `end`."""

    def __init__(self, tiles: Tiles) -> None:
        super().__init__(tiles, Numbers)
        self._find_offsets = write_offsets(tiles)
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
        self.stays_open = self.end - self.start > given.block_depth
        self.panel_row_bytes = tiles.width * tiles.itemsize

        self.rows = self.offsets(self.table(MOST_ROWS), given.left_rows, self.top, self.tall)
        self.columns = self.table(MOST_COLUMNS)
        self.offsets(self.columns, given.right_columns, self.left, self.wide)
        self.left_start, self.right_start = (
            self.pointers.pointer(side).at(self.offsets(self.table(1), axes, self.batch, 1)[0])
            for side, axes in enumerate([given.left_batch, given.right_batch])
        )

    def offsets(self, table: Value, axes: Value, start: Value, count: Value | int) -> Value:
        """Fill a table with the offsets of some flat indices along a group of axes."""
        self.function.call(self._find_offsets, self.numbers.at(axes, INDEX), start, count, table)
        return table

    def prepacked(self, column: Value, depth: Value) -> Value:
        """Return a place in weights that were packed beforehand."""
        given, width = self.given, self.tiles.width
        panel = self.batch * ceil_divide(given.columns, width) + column // width
        return self.pointers.pointer(1).at((panel * given.depth + depth) * self.panel_row_bytes)
