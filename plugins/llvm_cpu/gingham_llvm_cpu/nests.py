"""Kernels for nests: maps, epilogues, and reductions along rows or down columns.

The last axis is the vector axis. A task is a range of rows, a range of columns, and a part of the
reduced space.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import NamedTuple

from gingham.plugin.compiler import COMBINERS, Nest, needed_by
from gingham.plugin.extents import deferred
from gingham.plugin.nodes import identity
from gingham_llvm_cpu.body import Body, Columns, Known, Row, load, store
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.forms import LONGEST_CHAIN, Form, is_float32_sum
from gingham_llvm_cpu.functions import FUNCTIONS
from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Module, Value, ceil_divide
from gingham_llvm_cpu.system import InstructionSet
from gingham_llvm_cpu.tasks import KERNEL

_MOST_COLUMNS = 4096  # Long runs suit the prefetcher, and these running folds fit the first cache.
_WINDOW_VECTORS = 4  # Enough independent folds to hide the latency of one.


class Tasks(NamedTuple):
    """The first numbers of a nest's kernel."""

    rows: int
    rows_each: int
    columns_each: int
    column_tasks: int
    parts: int
    part_stride: int

    @property
    def total(self) -> int:
        return ceil_divide(self.rows, self.rows_each) * self.column_tasks * self.parts


def reduction_parts(nest: Nest, costs: Costs) -> int:
    """Does not depend on the number of threads, so that sums do not."""
    length = nest.size // nest.kept_size
    abreast = 1 if nest.reduced[-1] else min(nest.extents[-1], _MOST_COLUMNS)
    has_tasks = nest.kept_size // abreast >= costs.tasks_per_thread
    if has_tasks and length * costs.tasks_per_thread <= costs.part_elements:
        return 1
    wanted = length * abreast // costs.part_elements
    return max(1, min(wanted, length // costs.shortest_part, costs.most_parts))


def divide(nest: Nest, part_stride: int, costs: Costs) -> Tasks:
    cycles = nest.size * costs.of_element(nest) // costs.operations_per_cycle
    columns, is_row_kernel = nest.extents[-1], nest.reduced[-1]
    rows = nest.kept_size // (1 if is_row_kernel else columns)
    given = cycles, rows, columns, nest.parts, is_row_kernel, any(nest.reduced)
    cuts = deferred(_cuts, *given, costs)
    return Tasks(rows, *[deferred(getitem, cuts, n) for n in range(3)], nest.parts, part_stride)  # type: ignore[call-arg]


def _cuts(
    cycles: int, rows: int, columns: int, parts: int, along_rows: bool, folds: bool, costs: Costs
) -> tuple[int, int, int]:
    """Return a task's rows and columns, and how many tasks lie side by side."""
    wanted = ceil_divide(costs.task_count(cycles), parts)
    column_tasks = 1 if along_rows else ceil_divide(wanted, rows)
    if folds and not along_rows:
        # Narrower strips than a few cache lines would defeat the prefetcher.
        column_tasks = max(min(column_tasks, columns // 64), ceil_divide(columns, _MOST_COLUMNS))
    step = 2 * costs.lanes  # At least a cache line, so that no two tasks write to one.
    columns_each = ceil_divide(ceil_divide(columns, column_tasks), step) * step
    column_tasks = ceil_divide(columns, columns_each)
    return ceil_divide(rows, ceil_divide(wanted, column_tasks)), columns_each, column_tasks


def epilogue_source(form: Form, instructions: InstructionSet) -> str:
    """An epilogue takes a range of rows and of columns, and the tile that holds their products."""
    module = Module()
    function = module.function("kernel", POINTER, POINTER, *[INDEX] * 4, POINTER, INDEX)
    pointers, numbers, top, bottom, left, right, tile, tile_stride = function.arguments
    body, nest = Body(function, form, instructions, pointers, numbers), form.nest
    dtype = nest.code[nest.indices_of("product")[0]].dtype

    def product(row: Row, columns: Columns) -> Value:
        assert row.number is not None
        start = tile.at((row.number - top) * tile_stride - left, dtype)
        return start.at(columns.first, dtype).load(dtype, columns.lanes)

    body.product = product
    with body.rows(range(len(nest.extents) - 1), top, bottom, body.origin) as row:
        body.along_row(nest.indices_of("store"), body.constants, row, left, right)
    return str(module)


def nest_source(form: Form, instructions: InstructionSet) -> str:
    module = Module()
    _NestWriter(module.function("kernel", *KERNEL), form, instructions).write()
    return str(module)


class _NestWriter:
    def __init__(self, function: Function, form: Form, instructions: InstructionSet) -> None:
        pointers, numbers, self.scratch, task = function.arguments
        self.function, self.nest = function, form.nest
        self.body = Body(
            function, form, instructions, pointers, numbers.at(len(Tasks._fields), INDEX)
        )
        rows, rows_each, columns_each, column_tasks, self.parts, part_stride = (
            numbers[index] for index in range(len(Tasks._fields))
        )
        self.left = task % column_tasks * columns_each
        self.right = function.least(self.left + columns_each, self.body.extents[-1])
        self.part = task // column_tasks % self.parts
        self.part_offset = self.part * part_stride
        self.top = task // column_tasks // self.parts * rows_each
        self.bottom = function.least(self.top + rows_each, rows)
        outer = list(enumerate(self.nest.reduced[:-1]))
        self.kept_axes = [axis for axis, gone in outer if not gone]
        self.reduced_axes = [axis for axis, gone in outer if gone]
        stores = self.nest.indices_of("store")
        self.long_sums = [
            index
            for index, each in enumerate(self.nest.code)
            if form.has_long_sums and is_float32_sum(each)
        ]
        self.first_row: Value
        self.last_row: Value
        self.last_stores = [index for index in stores if not self.nest.varies[index]]

    def write(self) -> None:
        body, function = self.body, self.function
        depth = math.prod(
            [body.extents[axis] for axis in self.reduced_axes], start=function.constant(1)
        )
        self.first_row, self.last_row = (
            self._own_part(depth) if self.reduced_axes else (depth - 1, depth)
        )
        if self.nest.reduced[-1] and not self.reduced_axes:
            first, last = self._own_part(ceil_divide(body.extents[-1], body.lanes))
            self.left, self.right = (
                first * body.lanes,
                function.least(last * body.lanes, self.right),
            )
        with body.rows(self.kept_axes, self.top, self.bottom, body.origin) as row:
            if self.nest.reduced[-1]:
                self._along_rows(row)
            elif self.reduced_axes:
                self._down_columns(row)
            else:
                body.along_row(self.last_stores, body.constants, row, self.left, self.right)

    def _own_part(self, count: Value) -> tuple[Value, Value]:
        return count * self.part // self.parts, count * (self.part + 1) // self.parts

    def _identity(self, fold: int, lanes: int) -> Value:
        each = self.nest.code[fold]
        return self.function.constant(identity(each.detail, each.dtype), each.dtype, lanes)

    def _combine(self, fold: int, total: Value, value: Value) -> Value:
        # An extremum tests its first operand for NaN. Were that the total, LLVM would write it
        # back with a masked store, which takes AMD's processors over ten cycles.
        return FUNCTIONS[COMBINERS[self.nest.code[fold].detail]](value, total)

    def _widened(self, fold: int, term: Value) -> Value:
        return term.convert("fpext", "float64") if fold in self.long_sums else term

    def _narrowed(self, fold: int, total: Value) -> Value:
        return total.convert("fptrunc", "float32") if fold in self.long_sums else total

    def _each_element(self, phase: list[int]) -> list[int]:
        """Return what a walk writes for each element: its stores, and the terms of its folds."""
        code = self.nest.code
        return [code[i].arguments[0] if code[i].function == "fold" else i for i in phase]

    def _walk(
        self,
        phase: list[int],
        known: Known,
        row: Row,
        use: Callable[[Known, Columns], None],
        span: tuple[Value, Value] | None = None,
        left: Value | None = None,
    ) -> None:
        wanted = self._each_element(phase)
        first, last = span or (self.first_row, self.last_row)
        with self.body.rows(self.reduced_axes, first, last, row) as inner:
            self.body.along_row(wanted, known, inner, left or self.left, self.right, use)

    def _results_row(self, row: Row) -> Row:
        """With several parts, only the stores of folds remain to be written, each further on."""
        return Row([offset + self.part_offset for offset in row.offsets])

    def _along_rows(self, row: Row) -> None:
        body, code = self.body, self.nest.code
        known = dict(body.constants)
        for phase in self.nest.phases:
            known |= self._folds_along_row(phase, known, row)
        body.write(needed_by(code, self.last_stores, known), known, self._results_row(row))

    def _folds_along_row(self, phase: list[int], known: Known, row: Row) -> Known:
        """Long sums are moved on to totals in float64 after every few vectors."""
        function, code, lanes = self.function, self.nest.code, self.body.lanes
        folds = [index for index in phase if code[index].function == "fold"]
        running = {fold: function.variable(self._identity(fold, lanes)) for fold in folds}
        zero, terms = function.constant(0, "float64", lanes), function.variable(0)
        totals = {fold: function.variable(zero) for fold in folds if fold in self.long_sums}

        def move_on() -> None:
            for fold, total in totals.items():
                total.set(total.get() + self._widened(fold, running[fold].get()))
                running[fold].set(0)
            terms.set(0)

        def accumulate(values: Known, columns: Columns) -> None:
            for fold, so_far in running.items():
                value = values[code[fold].arguments[0]]
                first = function.constant([1, *[0] * (lanes - 1)], "bool", lanes)
                if mask := first if columns.lanes == 1 else columns.mask:
                    value = function.select(mask, value, self._identity(fold, lanes))
                so_far.set(self._combine(fold, so_far.get(), value))
            if totals:
                terms.set(terms.get() + 1)
                with function.when(terms.get().equals(LONGEST_CHAIN)):
                    move_on()

        self._walk(phase, known, row, accumulate)
        move_on()
        return {
            fold: self._narrowed(fold, vector.get().folded(partial(self._combine, fold)))
            for fold, vector in (running | totals).items()
        }

    def _in_registers(self, row: Row, place: Callable[[int, Value], Value]) -> Value:
        """Fold a few vectors at a time through all rows. Return the first column left over."""
        body, function, code = self.body, self.function, self.nest.code
        folds, width = self.nest.indices_of("fold"), _WINDOW_VECTORS * body.lanes
        terms = [code[fold].arguments[0] for fold in folds]
        end = self.left + ((self.right - self.left) & -width)
        with function.loop(self.left, end, width) as first:
            vectors = [Columns(first + at, body.lanes) for at in range(0, width, body.lanes)]
            totals = [
                {fold: function.variable(self._identity(fold, body.lanes)) for fold in folds}
                for _ in vectors
            ]
            with body.rows(self.reduced_axes, self.first_row, self.last_row, row) as inner:
                write = body.in_row(self._each_element(self.nest.phases[0]), body.constants, inner)
                for columns, own in zip(vectors, totals, strict=True):
                    values = write(columns)
                    for fold, term in zip(folds, terms, strict=True):
                        own[fold].set(self._combine(fold, own[fold].get(), values[term]))
            for columns, own in zip(vectors, totals, strict=True):
                for fold, total in own.items():
                    store(place(fold, columns.first), total.get())
        return end

    def _down_columns(self, row: Row) -> None:
        """Rows are read in order, and the running folds of their columns wait in scratch memory.

        Long sums are moved on to totals in float64 after every few rows.
        """
        body, code, folds = self.body, self.nest.code, self.nest.indices_of("fold")
        function, lanes = self.function, body.lanes

        def slot(number: int, column: Value, dtype: str) -> Value:
            # The odd cache line keeps the folds in different cache sets.
            return self.scratch.at(number * (8 * _MOST_COLUMNS + 192)).at(column - self.left, dtype)

        def running(fold: int, column: Value) -> Value:
            return slot(folds.index(fold), column, code[fold].dtype)

        def total(fold: int, column: Value) -> Value:
            return slot(len(folds) + self.long_sums.index(fold), column, "float64")

        def accumulate(values: Known, columns: Columns) -> None:
            for fold in folds:
                place = running(fold, columns.first)
                so_far = load(place, code[fold].dtype, columns.lanes)
                store(place, self._combine(fold, so_far, values[code[fold].arguments[0]]))

        def finished(columns: Columns) -> Known:
            return {
                fold: self._narrowed(
                    fold, load(total(fold, columns.first), "float64", columns.lanes)
                )
                if fold in self.long_sums
                else load(running(fold, columns.first), code[fold].dtype, columns.lanes)
                for fold in folds
            }

        with function.loop(self.left, self.right, lanes) as column:
            for fold in folds:
                store(running(fold, column), self._identity(fold, lanes))
            for fold in self.long_sums:
                store(total(fold, column), function.constant(0, "float64", lanes))
        if self.long_sums:
            with function.loop(self.first_row, self.last_row, LONGEST_CHAIN) as first:
                span = first, function.least(first + LONGEST_CHAIN, self.last_row)
                self._walk(self.nest.phases[0], body.constants, row, accumulate, span)
                with function.loop(self.left, self.right, lanes) as column:
                    for fold in self.long_sums:
                        part, whole = running(fold, column), total(fold, column)
                        term = self._widened(fold, load(part, "float32", lanes))
                        store(whole, load(whole, "float64", lanes) + term)
                        store(part, self._identity(fold, lanes))
        else:
            left = self._in_registers(row, running) if body.form.has_windows else self.left
            with function.when(left < self.right):
                self._walk(self.nest.phases[0], body.constants, row, accumulate, left=left)
        results = self._results_row(row)
        body.along_row(
            self.last_stores, body.constants, results, self.left, self.right, given=finished
        )
