"""What the kernels of anchors share: their arguments, scratch memory, and the epilogue's call."""

from __future__ import annotations

from typing import Any

from gingham_llvm_cpu.ir import INDEX, Value, ceil_divide
from gingham_llvm_cpu.nests import KERNEL
from gingham_llvm_cpu.tiles import Tiles


class TaskWriter:
    """Writes one task. The first two numbers are the epilogue's address and that of its numbers."""

    def __init__(self, tiles: Tiles, fields: Any) -> None:
        self.tiles = tiles
        self.function = tiles.module.function("kernel", *KERNEL)
        self.pointers, self.numbers, self._free, self.task = self.function.arguments
        self.given = fields(*[self.numbers[index] for index in range(len(fields._fields))])
        self.epilogue_pointers = self.pointers.at(getattr(self.given, "inputs", 2), INDEX)

    def take(self, size: Value | int) -> Value:
        """Return scratch memory. After taking some inside a block, take no more outside it."""
        start = self._free
        self._free = start.at(ceil_divide(size, 64) * 64 + 320)  # Not a power of two apart.
        return start

    def table(self, entries: int) -> Value:
        return self.take(8 * (entries + 64))  # Tables are read and written in whole vectors.

    def evenly(self, most: int, count: Value | int, step: Value | int) -> Value:
        """Return a table of offsets that are `step` bytes apart."""
        table = self.table(most)
        with self.function.loop(0, count) as index:
            table[index] = index * step
        return table

    def finish(self, top: Value, rows: Value, left: Value, columns: Value, *tile: Value) -> None:
        """Run the epilogue on part of the result. `tile` is its address and its row stride."""
        operands = self.epilogue_pointers, self.numbers.pointer(1)
        span = top, top + rows, left, left + columns
        self.function.call(self.numbers.pointer(0), *operands, *span, *tile)
