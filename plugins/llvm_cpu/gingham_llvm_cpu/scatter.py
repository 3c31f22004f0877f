"""Scatter, in two ways in which no two tasks collide.

Where each row gets many updates, a task takes some of the updates and has its own copy of the rows.
Otherwise it owns some rows and reads every index. It lists the next updates that are its own,
without a branch that could not be predicted, and applies them while it prefetches those further on.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gingham.plugin import DType, Node, Shape, Spec, dtypes, nodes, ops
from gingham.plugin.compiler import COMBINERS, CompositeKernel, Dense, Scattering, source_and_layout
from gingham.plugin.extents import example_of
from gingham.plugin.nodes import accumulator, identity
from gingham_llvm_cpu.body import load, store
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.functions import FUNCTIONS
from gingham_llvm_cpu.ir import INDEX, Module, Value
from gingham_llvm_cpu.system import CACHE_LINE
from gingham_llvm_cpu.tasks import Job, Task

_COMBINING_OPS = {"sum": ops.Add, "prod": ops.Multiply, "max": ops.Maximum, "min": ops.Minimum}
_LISTED = 2048  # Updates at a time. Their list is half of the first cache.
_AHEAD = 8  # Updates by which prefetches lead: a fetch from memory, for rows of a few lines.
_PREFETCHED_BYTES = 512  # Of a row. The hardware follows a longer one by itself.


class Numbers(NamedTuple):
    outer: Any
    rows: Any
    updates: Any
    inner: Any
    tasks: Any


@dataclass(frozen=True)
class PartialScatter(ops.Composite):
    """Each part combines its run of the updates, (count, inner), into rows of its own."""

    kind: Any
    rows: int
    parts: int

    def infer(self, indices: Node, updates: Node) -> Spec:
        return Spec((self.parts, self.rows, updates.shape[1]), updates.dtype)


def lower(node: Node, costs: Costs) -> Node | None:
    op, (target, indices, updates) = node.op, node.inputs
    if op.kind == "replace" or op.axis or not node.size or node.dtype != accumulator(node.dtype):
        return None
    (rows, *_), count = node.shape, indices.size
    repeats = example_of(count) // (costs.scatter_ratio * example_of(rows))
    parts = min(costs.task_count(example_of(updates.size)), 2 * costs.threads, repeats)
    if parts < 2:
        return None
    shapes = (indices, (count,)), (updates, (count, node.size // rows))
    partial = PartialScatter(op.kind, rows, parts)(*[_dense(*pair) for pair in shapes])
    total = nodes.reshape(ops.Reduce(op.kind, (0,))(partial), node.shape)
    return _COMBINING_OPS[op.kind]()(target, total)


def _dense(x: Node, shape: Shape) -> Node:
    axes = zip(x.shape, source_and_layout(x)[1].strides, nodes.row_major(x.shape), strict=True)
    is_dense = all(extent == 1 or stride == dense for extent, stride, dense in axes)
    return nodes.reshape(x if is_dense else Dense()(x), shape)


def _short_row(inner: int, dtype: DType) -> int:
    """Return the length of a row that is one short vector, or else 0."""
    return inner if inner * dtypes.itemsize(dtype) < CACHE_LINE else 0


def scatter_job(kernel: Scattering, costs: Costs) -> Job:
    short = _short_row(kernel.inner, kernel.dtype)
    # With short rows, reading every index would be most of each task's work.
    wanted = 1 if short else costs.task_count(kernel.outer * kernel.count * kernel.inner)
    numbers = Numbers(
        kernel.outer, kernel.rows, kernel.count, kernel.inner, min(wanted, costs.threads)
    )
    settings = kernel.kind, kernel.dtype, kernel.index_dtype, costs.lanes, short, False
    return Job(scatter_source, settings, [*numbers], numbers.tasks)


def partial_scatter_job(kernel: CompositeKernel, costs: Costs) -> Job:
    op, (indices, updates) = kernel.op, kernel.inputs
    assert isinstance(op, PartialScatter)
    count, inner = updates.shape
    short = _short_row(inner, updates.dtype)
    settings = op.kind, updates.dtype, indices.dtype, costs.lanes, short, True
    return Job(scatter_source, settings, [*Numbers(1, op.rows, count, inner, op.parts)], op.parts)


def scatter_source(
    kind: Any, dtype: DType, index_dtype: DType, lanes: int, short: int, is_partial: bool
) -> str:
    module = Module()
    writer = _Scatter(module, kind, dtype, index_dtype, lanes, short)
    if is_partial:
        writer.write_partial()
    else:
        writer.write_in_place()
    return str(module)


class _Scatter(Task):
    def __init__(
        self, module: Module, kind: Any, dtype: DType, index_dtype: DType, lanes: int, short: int
    ) -> None:
        super().__init__(module, Numbers)
        self._kind, self._dtype, self._index_dtype = kind, dtype, index_dtype
        self._lanes, self._short, self._inner = lanes, short, short or self.given.inner
        self._listed = self.table(_LISTED)
        self._target: Value
        self._updates: Value

    def write_partial(self) -> None:
        function, given, dtype = self.function, self.given, self._dtype
        self._indices, self._updates, results = map(self.pointers.pointer, range(3))
        size = given.rows * self._inner
        self._target = results.at(self.task * size, dtype)

        def clear(index: Value, lanes: int) -> None:
            store(
                self._target.at(index, dtype),
                function.constant(identity(self._kind, dtype), dtype, lanes),
            )

        self._in_vectors(size, clear)
        self._apply_each(*self._own_part(given.updates))

    def write_in_place(self) -> None:
        function, given = self.function, self.given
        targets, self._indices, updates = map(self.pointers.pointer, range(3))
        with function.loop(0, given.outer) as block:
            self._target = targets.at(block * given.rows * self._inner, self._dtype)
            self._updates = updates.at(block * given.updates * self._inner, self._dtype)
            if self._short:
                self._apply_each(0, given.updates)
            else:
                with function.loop(0, given.updates, _LISTED) as first:
                    self._apply_listed(self._list_own(first))

    def _own_part(self, count: Value) -> tuple[Value, Value]:
        return count * self.task // self.given.tasks, count * (self.task + 1) // self.given.tasks

    def _row_of(self, number: Value) -> Value:
        return self._indices.at(number, self._index_dtype).load(self._index_dtype).resized(INDEX)

    def _places(self, number: Value) -> tuple[Value, Value]:
        """Return where an update goes, and where it is."""
        target = self._target.at(self._row_of(number) * self._inner, self._dtype)
        return target, self._updates.at(number * self._inner, self._dtype)

    def _in_vectors(self, count: Value, write: Callable[[Value, int], None]) -> None:
        whole = count & -self._lanes
        for start, end, lanes in ((0, whole, self._lanes), (whole, count, 1)):
            with self.function.loop(start, end, lanes) as index:
                write(index, lanes)

    def _apply(self, number: Value) -> None:
        places, dtype = self._places(number), self._dtype

        def combine(column: Value | int, lanes: int) -> None:
            target, source = (place.at(column, dtype) for place in places)
            value = load(source, dtype, lanes)
            if self._kind != "replace":
                value = FUNCTIONS[COMBINERS[self._kind]](value, load(target, dtype, lanes))
            store(target, value)

        if self._short:
            combine(0, self._short)
        else:
            self._in_vectors(self.given.inner, combine)

    def _apply_each(self, start: Value | int, end: Value) -> None:
        function, rows = self.function, self.given.rows.bits_as("uint64")
        with (
            function.loop(start, end) as number,
            function.when(self._row_of(number).bits_as("uint64") < rows),
        ):
            self._apply(number)

    def _list_own(self, first: Value) -> Value:
        function, given, count = self.function, self.given, self.function.variable(0)
        low, high = self._own_part(given.rows)
        with function.loop(first, function.least(first + _LISTED, given.updates)) as number:
            row = self._row_of(number)
            self._listed[count.get()] = number
            count.set(count.get() + ((row >= low) & (row < high)).resized(INDEX))
        return count.get()

    def _apply_listed(self, count: Value) -> None:
        function = self.function
        fetched = function.least(self.given.inner * dtypes.itemsize(self._dtype), _PREFETCHED_BYTES)
        with function.loop(0, count) as index:
            ahead = self._places(self._listed[function.least(index + _AHEAD, count - 1)])
            with function.loop(0, fetched, CACHE_LINE) as line:
                for place in ahead:
                    function.prefetch(place.at(line), 3)
            self._apply(self._listed[index])
