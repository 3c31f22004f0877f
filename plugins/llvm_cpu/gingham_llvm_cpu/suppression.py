"""Suppression of boxes: each survivor takes one vector pass over its class's candidates.

The pass strikes out what the last survivor overlaps, and finds the best of the rest.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gingham.plugin import Node, nodes, ops
from gingham.plugin.compiler import CompositeKernel, Dense
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.ir import Module, Value, ceil_divide
from gingham_llvm_cpu.memory import SCRATCH_BYTES
from gingham_llvm_cpu.tasks import Job, Task

_MOST_BOXES = SCRATCH_BYTES // 32  # A candidate takes seven words.


class VectorSuppress(ops.Suppress):
    """Its inputs are dense, with a whole number of vectors of boxes."""


class Numbers(NamedTuple):
    classes: Any
    length: Any
    most: Any


def lower(node: Node, costs: Costs) -> Node | None:
    *tables, limit = node.inputs
    length = ceil_divide(tables[0].shape[2], costs.lanes) * costs.lanes
    if not (node.size and 0 < length <= _MOST_BOXES):
        return None
    padded = [nodes.place(x, (0, 0, 0), (*x.shape[:2], length), -math.inf) for x in tables]
    return VectorSuppress(node.op.most)(*map(Dense(), [*padded, limit]))


def suppression_job(kernel: CompositeKernel, costs: Costs) -> Job:
    images, classes, length = kernel.inputs[1].shape
    numbers = Numbers(classes, length, kernel.results[0].shape[2])
    return Job(suppression_source, (costs.lanes,), [*numbers], images * classes)


def suppression_source(lanes: int) -> str:
    module = Module()
    _Suppress(module, lanes).write()
    return str(module)


class _Suppress(Task):
    def __init__(self, module: Module, lanes: int) -> None:
        super().__init__(module, Numbers)
        self._lanes = lanes
        *self._boxes, self._scores, self._places = (
            self.take(4 * (self.given.length + lanes)) for _ in range(7)
        )

    def write(self) -> None:
        function, most = self.function, self.given.most
        result = self.pointers.pointer(3).at(self.task * most, "int32")
        with function.loop(0, most) as index:
            result.at(index, "int32").store(function.constant(-1, "int32"))
        count = self._gather_candidates()
        last = [function.variable(function.constant(math.nan, "float32")) for _ in self._boxes]
        with function.loop(0, most) as index:
            score, best = self._best_beside([each.get() for each in last], count)
            with function.when(score.equals(-math.inf)):
                function.return_()
            result.at(index, "int32").store(self._places.at(best, "int32").load("int32"))
            self._scores.at(best, "float32").store(function.constant(-math.inf, "float32"))
            for part, column in zip(last, self._boxes, strict=True):
                part.set(column.at(best, "float32").load("float32"))

    def _gather_candidates(self) -> Value:
        function, given, lanes = self.function, self.given, self._lanes
        boxes = self.pointers.pointer(0).at(
            self.task // given.classes * 5 * given.length, "float32"
        )
        scores = self.pointers.pointer(1).at(self.task * given.length, "float32")
        sources = [*[boxes.at(given.length * n, "float32") for n in range(5)], scores]
        count = function.variable(0)
        with function.loop(0, given.length, lanes) as first:
            passing = scores.at(first, "float32").load("float32", lanes) > -math.inf
            pending = function.variable(passing.lane_bits())
            with function.repeat(lambda: pending.get().differs(0)):
                bits, slot = pending.get(), count.get()
                place = first + bits.zero_bits("cttz")
                for source, column in zip(sources, [*self._boxes, self._scores], strict=True):
                    column.at(slot, "float32").store(source.at(place, "float32").load("float32"))
                self._places.at(slot, "int32").store(place.resized("int32"))
                count.set(slot + 1)
                pending.set(bits & (bits - 1))
        self._scores.at(count.get(), "float32").store(
            function.constant(-math.inf, "float32", lanes)
        )
        return count.get()

    def _best_beside(self, box: list[Value], count: Value) -> tuple[Value, Value]:
        """Strike out what `box` overlaps. Return the best score left, and its first slot."""
        function, lanes = self.function, self._lanes
        limit = self.pointers.pointer(2).load("float32")
        peaks = function.variable(function.constant(-math.inf, "float32", lanes))
        slots = function.variable(function.constant(0, "int32", lanes))
        with function.loop(0, count, lanes) as first:
            *other, score = (
                column.at(first, "float32").load("float32", lanes)
                for column in (*self._boxes, self._scores)
            )
            tall, wide = (
                function.least(other[n + 2], box[n + 2]) - function.greatest(other[n], box[n])
                for n in (0, 1)
            )
            shared = function.greatest(tall, 0) * function.greatest(wide, 0)
            score = function.select(shared / (other[4] + box[4] - shared) > limit, -math.inf, score)
            self._scores.at(first, "float32").store(score)
            own = function.constant([*range(lanes)], "int32", lanes) + first.resized("int32")
            slots.set(function.select(score > peaks.get(), own, slots.get()))
            peaks.set(function.greatest(score, peaks.get()))
        peak = peaks.get().folded(function.greatest)
        firsts = function.select(peaks.get().equals(peak), slots.get(), _MOST_BOXES)
        return peak, firsts.folded(function.least).resized("int64")
