"""What kernels share whose code serves all shapes: their arguments, scratch memory and epilogue."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, SupportsIndex

from gingham_llvm_cpu.gemm.tiles import RowSpace, Tiles
from gingham_llvm_cpu.ir import INDEX, POINTER, Module, Value, ceil_divide
from gingham_llvm_cpu.system import CACHE_LINE
from gingham_llvm_cpu.units import Unit

KERNEL = (POINTER, POINTER, POINTER, INDEX)
"""A kernel takes its pointers, its numbers, the thread's scratch memory, and a task's number."""


class Job(NamedTuple):
    """A kernel whose source is `write(*settings)`, and what it is run with."""

    write: Callable[..., str]
    settings: tuple[Hashable, ...]
    numbers: Sequence[SupportsIndex]
    tasks: int
    unit: Unit | None = None  # If any, the addresses of its GEMM's `Routines` precede the numbers.
    later_rounds: Sequence[list[int]] = ()  # The numbers of more launches, each after the last.


class Task:
    """Writes one task of a kernel. `fields` is a named tuple of its first numbers."""

    def __init__(self, module: Module, fields: Any) -> None:
        self.function = module.function("kernel", *KERNEL)
        self.pointers, self.numbers, self._free, self.task = self.function.arguments
        self.given = fields(*[self.numbers[index] for index in range(len(fields._fields))])

    def take(self, size: Value | int) -> Value:
        """Return scratch memory. After taking some inside a block, take no more outside it."""
        start = self._free
        self._free = start.at((ceil_divide(size, CACHE_LINE) + 5) * CACHE_LINE)  # In other sets.
        # Strength reduction would try every grouping of the sizes before it, for 80% of a build.
        return start.opaque()

    def table(self, entries: Value | int) -> Value:
        return self.take(8 * (entries + 64))  # Tables are read and written in whole vectors.

    def evenly(self, most: Value | int, count: Value | int, step: Value | int) -> Value:
        """Return a table of offsets that are `step` bytes apart."""
        table = self.table(most)
        with self.function.loop(0, count) as index:
            table[index] = index * step
        return table

    def row_space(self, tiles: Tiles, rows: Value, words: Value) -> RowSpace:
        """The rows are an odd number of cache lines apart, so that they use all its sets."""
        stride = (ceil_divide(words * tiles.itemsize, CACHE_LINE) + 1 | 1) * CACHE_LINE
        tables = self.evenly(rows, rows, stride), self.evenly(words, words, tiles.itemsize)
        return RowSpace(self.take((rows + 4 * tiles.lanes) * stride), stride, *tables)


class TaskWriter(Task):
    """A task of an anchor. The first two numbers are its epilogue's address and numbers."""

    def __init__(self, tiles: Tiles, fields: Any) -> None:
        super().__init__(tiles.module, fields)
        self.tiles = tiles
        self.epilogue_pointers = self.pointers.at(getattr(self.given, "inputs", 2), INDEX)

    def finish(self, top: Value, rows: Value, left: Value, columns: Value, *tile: Value) -> None:
        """Run the epilogue on part of the result. `tile` is its address and its row stride."""
        operands = self.epilogue_pointers, self.numbers.pointer(1)
        span = top, top + rows, left, left + columns
        self.function.call(self.numbers.pointer(0), *operands, *span, *tile)
