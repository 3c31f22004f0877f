"""The block of the result that one task of the GEMM owns, and where its operands lie."""

from __future__ import annotations

from gingham_llvm_cpu.gemm.blocking import MOST_COLUMNS, MOST_DEPTH, MOST_ROWS, Numbers
from gingham_llvm_cpu.gemm.packing import write_offsets
from gingham_llvm_cpu.gemm.tiles import Tiles
from gingham_llvm_cpu.ir import INDEX, Value, ceil_divide
from gingham_llvm_cpu.tasks import TaskWriter


class GemmTask(TaskWriter):
    """Its block is `tall` by `wide` from `top` and `left`, and is summed from `start` to `end`."""

    def __init__(self, tiles: Tiles) -> None:
        super().__init__(tiles, Numbers)
        self._find_offsets = write_offsets(tiles)
        function, given = self.function, self.given
        across = ceil_divide(given.columns, given.block_columns)
        down = ceil_divide(given.rows, given.block_rows)
        block, piece, pieces = self._share(given.parts * given.batches * down * across)
        self.left = block % across * given.block_columns
        self.wide = function.least(given.columns - self.left, given.block_columns)
        top = block // across % down * given.block_rows
        tall = function.least(given.rows - top, given.block_rows)
        above, through = (
            ceil_divide(tall, tiles.height) * n // pieces * tiles.height for n in (piece, piece + 1)
        )
        self.top, self.tall = top + above, function.least(through, tall) - above
        self.is_piece = pieces > 1
        self.matrix = block // across // down
        part, self.batch = self.matrix // given.batches, self.matrix % given.batches
        step = tiles.unit.step
        self.start, self.end = (
            given.depth // step * n // given.parts * step for n in (part, part + 1)
        )
        self.stays_open = self.end - self.start > given.block_depth
        self.panel_row_bytes = tiles.width * tiles.itemsize

        self.rows = self.offsets(self.table(MOST_ROWS), given.left_rows, self.top, self.tall)
        self.columns = self.table(MOST_COLUMNS)
        self.offsets(self.columns, given.right_columns, self.left, self.wide)
        self.left_start, self.right_start = (
            self.pointers.pointer(side).at(self.offsets(self.table(1), axes, self.batch, 1)[0])
            for side, axes in enumerate([given.left_batch, given.right_batch])
        )

    def _share(self, blocks: Value) -> tuple[Value, Value, Value]:
        """Return the task's block, and which it is of how many pieces.

        The last block in each thread's range of tasks is in pieces, so that threads end together.
        """
        function, threads, extra = self.function, self.given.threads, self.given.pieces - 1
        thread = self.task * threads // (blocks + threads * extra)
        number, last = self.task - thread * extra, ceil_divide(blocks * (thread + 1), threads) - 1
        block = function.least(number, last)
        return block, number - block, function.select(number < last, 1, extra + 1)

    def offsets(self, table: Value, axes: Value, start: Value, count: Value | int) -> Value:
        """Fill a table with the offsets of some flat indices along a group of axes."""
        self.function.call(self._find_offsets, self.numbers.at(axes, INDEX), start, count, table)
        return table

    def terms(self, table: Value, axes: Value, first: Value, words: Value) -> tuple[Value, Value]:
        """Fill a table with the offset of each element in some words. Return it, and how many."""
        depths = self.tiles.unit.depths
        count = self.function.least(words * depths, self.given.terms - first * depths)
        return self.offsets(table, axes, first * depths, count), count

    def table_of_terms(self) -> Value:
        return self.table(MOST_DEPTH * self.tiles.unit.depths)

    def prepacked(self, column: Value, depth: Value) -> Value:
        """Return a place in weights that were packed beforehand."""
        given, width = self.given, self.tiles.width
        panel = self.batch * ceil_divide(given.columns, width) + column // width
        return self.pointers.pointer(1).at((panel * given.depth + depth) * self.panel_row_bytes)
