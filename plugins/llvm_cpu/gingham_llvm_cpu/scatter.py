"""Scatter. Each task owns some rows of the target and reads every index, so no two collide.

A task first lists which of the next updates are its own, without a branch that could not be
predicted, and then applies those while it prefetches the ones further on.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gingham.plugin import DType, dtypes
from gingham.plugin.compiler import COMBINERS, Scattering
from gingham_llvm_cpu.body import load, store
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.functions import FUNCTIONS
from gingham_llvm_cpu.ir import INDEX, Module, Value
from gingham_llvm_cpu.system import CACHE_LINE
from gingham_llvm_cpu.tasks import Job, Task

_LISTED = 2048  # Updates at a time. Their list is half of the first cache.
_AHEAD = 8  # Updates by which prefetches lead: a fetch from memory, for rows of a few lines.
_PREFETCHED_BYTES = 512  # Of a row. The hardware follows a longer one by itself.


class Numbers(NamedTuple):
    outer: Any
    rows: Any
    updates: Any
    inner: Any
    tasks: Any


def scatter_job(kernel: Scattering, costs: Costs) -> Job:
    is_short = kernel.inner * dtypes.itemsize(kernel.dtype) < CACHE_LINE
    is_large = kernel.outer * kernel.count * kernel.inner >= costs.task_cycles
    # With short rows, reading every index would be most of each task's work.
    tasks = costs.threads if is_large and not is_short else 1
    settings = kernel.kind, kernel.dtype, kernel.index_dtype, costs.lanes
    numbers = Numbers(kernel.outer, kernel.rows, kernel.count, kernel.inner, tasks)
    return Job(scatter_source, (*settings, kernel.inner if is_short else 0), [*numbers], tasks)


def scatter_source(kind: str, dtype: DType, index_dtype: DType, lanes: int, short: int) -> str:
    """Unless `short` is 0, it is the length of a row."""
    module = Module()
    writer = _Scatter(module, kind, dtype, index_dtype)
    with writer.function.loop(0, writer.given.outer) as block:
        if short:
            writer.write_short_rows(block, short)
        else:
            writer.write_long_rows(block, lanes)
    return str(module)


class _Scatter(Task):
    def __init__(self, module: Module, kind: str, dtype: DType, index_dtype: DType) -> None:
        super().__init__(module, Numbers)
        self._kind, self._dtype, self._index_dtype = kind, dtype, index_dtype
        self._target, self._indices, self._updates = map(self.pointers.pointer, range(3))
        self._listed = self.table(_LISTED)

    def _row_of(self, number: Value) -> Value:
        return self._indices.at(number, self._index_dtype).load(self._index_dtype).resized(INDEX)

    def _places(self, block: Value, number: Value, inner: Value | int) -> tuple[Value, Value]:
        """Return where an update goes, and where it is."""
        given, dtype = self.given, self._dtype
        target = self._target.at((block * given.rows + self._row_of(number)) * inner, dtype)
        return target, self._updates.at((block * given.updates + number) * inner, dtype)

    def _apply(self, places: tuple[Value, Value], column: Value | int, lanes: int) -> None:
        target, source = (place.at(column, self._dtype) for place in places)
        value = load(source, self._dtype, lanes)
        if self._kind != "replace":
            value = FUNCTIONS[COMBINERS[self._kind]](value, load(target, self._dtype, lanes))
        store(target, value)

    def write_short_rows(self, block: Value, inner: int) -> None:
        function, given = self.function, self.given
        with function.loop(0, given.updates) as number:
            row = self._row_of(number)
            with function.when(row.bits_as("uint64") < given.rows.bits_as("uint64")):
                self._apply(self._places(block, number, inner), 0, inner)

    def write_long_rows(self, block: Value, lanes: int) -> None:
        function, given, inner = self.function, self.given, self.given.inner
        fetched = function.least(inner * dtypes.itemsize(self._dtype), _PREFETCHED_BYTES)
        with function.loop(0, given.updates, _LISTED) as first:
            count = self._list_own(first)
            with function.loop(0, count) as index:
                coming = self._listed[function.least(index + _AHEAD, count - 1)]
                ahead = self._places(block, coming, inner)
                with function.loop(0, fetched, CACHE_LINE) as line:
                    for place in ahead:
                        function.prefetch(place.at(line), 3)
                places = self._places(block, self._listed[index], inner)
                for start, end, step in ((0, inner & -lanes, lanes), (inner & -lanes, inner, 1)):
                    with function.loop(start, end, step) as column:
                        self._apply(places, column, step)

    def _list_own(self, first: Value) -> Value:
        function, given, count = self.function, self.given, self.function.variable(0)
        low, high = (given.rows * task // given.tasks for task in (self.task, self.task + 1))
        with function.loop(first, function.least(first + _LISTED, given.updates)) as number:
            row = self._row_of(number)
            self._listed[count.get()] = number
            count.set(count.get() + ((row >= low) & (row < high)).resized(INDEX))
        return count.get()
