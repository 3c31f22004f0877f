"""The operands of a micro-kernel, and the loops that sweep them with tiles."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from gingham.plugin import dtypes
from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Module, Value, ceil_divide
from gingham_llvm_cpu.units import Unit

UNROLL = 4  # Words of depth in one turn of the micro-kernel's loop, which makes one prefetch.
LONG_UNROLL = 8  # The same for long rows. Their prefetches are few, and do best far apart.
DEEPEST_SWEEP = 4096  # The length of the table with which `sweep` prefetches.
OPERAND = (POINTER, POINTER, INDEX, POINTER, INDEX)


class Operand(NamedTuple):
    """Element `(line, k)` is at `start + lines[line] + depths[k]`. Lines are rows or columns.

    The packers count `k` in elements, and the micro-kernels in words.
    """

    start: Value
    lines: Value
    extent: Value
    depths: Value
    depth: Value

    def transposed(self) -> Operand:
        return Operand(self.start, self.depths, self.depth, self.lines, self.extent)

    def part(self, first: Value, count: Value) -> Operand:
        return self._replace(lines=self.lines.at(first, INDEX), extent=count)


class RowSpace(NamedTuple):
    """Room for packed rows, with the tables of their offsets and of their words'."""

    start: Value
    stride: Value
    lines: Value
    depths: Value

    def holding(self, rows: Operand, unit: Unit) -> Operand:
        return Operand(self.start, self.lines, rows.extent, self.depths, unit.words(rows.depth))


class Panels(NamedTuple):
    """Packed columns, `stride` bytes from panel to panel, and those that will be needed next."""

    start: Value
    following: Value
    stride: Value
    columns: Value


class Prefetches(NamedTuple):
    """What the micro-kernel asks for as it works: in turn `i` on panel `p`, one row of a panel's
    bytes at `start + table[i] + p * stride`. A wrong address does no harm.

    `long_tile` is the address of the micro-kernel for long rows, if these are. It also fetches two
    of the rows below, which are `row_bytes` apart.
    """

    start: Value
    table: Value
    stride: Value
    long_tile: Any = 0
    row_bytes: Any = 0


class Sums(NamedTuple):
    """Rows of results, `stride` elements apart. Unless `adds` is 0, products are added to them."""

    start: Value
    stride: Value
    adds: Value


class Routines(NamedTuple):
    """The GEMM's functions that other kernels call, by the addresses among their numbers."""

    multiply: Any
    pack_right: Any
    pack_left: Any = 0


class Tiles:
    """`dtype` is that of the sums and of the words."""

    routines: Routines

    def __init__(self, module: Module, unit: Unit) -> None:
        self.module, self.unit, self.instructions = module, unit, unit.instructions
        self.dtype, self.itemsize = unit.sums, dtypes.itemsize(unit.sums)
        self.lanes, self.height, self.width = unit.lanes, unit.height, unit.width

    def borrow(self, *addresses: Value) -> None:
        self.routines = Routines(*[each.convert("inttoptr", POINTER) for each in addresses])

    @contextlib.contextmanager
    def tile_rows(self, end: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the starts and heights of nearly equal tiles: 32 rows are 6, 6, 5, 5, 5, 5.

        A unit for matrices takes as long over part of one, so all its tiles but the last are whole.
        """
        function, longest = end.function, self.height
        first = function.variable(0)
        with function.repeat(lambda: first.get() < end):
            left = end - first.get()
            count = function.variable(function.least(left, longest))
            if self.unit.step == 1:
                with function.when(left < longest * longest):
                    count.set(ceil_divide(left, ceil_divide(left, longest)))
            yield first.get(), count.get()
            first.set(first.get() + count.get())

    def pack_right(self, columns: Operand, panels: Value, stride: Value | int) -> None:
        """Copy columns into panels that are `stride` bytes apart."""
        panels.function.call(self.routines.pack_right, *columns, panels, stride)

    def pack_left(self, rows: Operand, into: RowSpace) -> Operand:
        """Copy rows to contiguous ones, and return those."""
        into.start.function.call(self.routines.pack_left, *rows, into.start, into.stride)
        return into.holding(rows, self.unit)

    def release(self, function: Function) -> None:
        """End a task that may have multiplied."""
        if self.unit.is_amx:
            function.call("llvm.x86.tilerelease")

    def multiply(self, rows: Operand, panels: Panels, sums: Sums, wanted: Prefetches) -> None:
        """Multiply up to one tile's rows by all the panels."""
        right = panels.start, panels.stride, panels.columns
        rows.start.function.call(self.routines.multiply, *rows, *right, *sums, *wanted)

    def sweep(self, rows: Operand, panels: Panels, sums: Sums) -> None:
        """Multiply any number of rows. The first few tiles each fetch part of what follows."""
        function, step = rows.start.function, self.width * self.itemsize
        table = self.module.numbers(
            "turns", range(0, DEEPEST_SWEEP // UNROLL * step, step), function
        )
        with self.tile_rows(rows.extent) as (row, count):
            turn = ceil_divide(row, self.height)
            part = panels.following.at(turn * rows.depth * (step // UNROLL))
            start = function.select(turn < UNROLL, part, panels.start)
            wanted = Prefetches(start, table, panels.stride)
            self.multiply(rows.part(row, count), panels, self.below(sums, row), wanted)

    def below(self, sums: Sums, rows: Value) -> Sums:
        return sums._replace(start=sums.start.at(rows * sums.stride, self.dtype))
