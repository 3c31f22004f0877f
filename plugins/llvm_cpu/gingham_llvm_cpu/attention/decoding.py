"""Attention for a few queries, as when text is generated. Its time goes to reading the cache.

So keys and values are read where and as they are stored, a vector's worth of keys at a time, and
not at all where no row sees them.
"""

from __future__ import annotations

import math

from gingham.plugin import DType, dtypes, ops
from gingham.plugin.compiler import carried_as
from gingham_llvm_cpu import maths
from gingham_llvm_cpu.attention.lowering import FLOAT
from gingham_llvm_cpu.attention.scores import (
    Array,
    AttentionTask,
    finite_peak,
    highest,
    share_of,
    vector_at,
)
from gingham_llvm_cpu.body import first_lanes, lanes_of, load
from gingham_llvm_cpu.functions import unpack
from gingham_llvm_cpu.ir import INDEX, Module, Value
from gingham_llvm_cpu.shuffles import sum_of_each
from gingham_llvm_cpu.system import CACHE_LINE, InstructionSet

_KEYS_AHEAD = 16  # Their work takes about as long as a fetch from memory.


def decoding_source(
    instructions: InstructionSet, op: ops.Attention, inputs: int, dtype: DType
) -> str:
    module = Module()
    _Decoding(module, instructions, op, inputs, dtype).write()
    return str(module)


class _Decoding(AttentionTask):
    def __init__(
        self,
        module: Module,
        instructions: InstructionSet,
        op: ops.Attention,
        inputs: int,
        dtype: DType,
    ) -> None:
        super().__init__(module, op, inputs)
        self.instructions, self.dtype, self.lanes = instructions, dtype, lanes_of(instructions)
        function, given = self.function, self.given
        self.batch, self.key_head, self.part = self.locate(given.parts)
        self.peaks, self.totals = self.floats(self.rows), self.floats(self.rows)
        self.means = self.floats(self.rows * given.value_depth)
        self.weights = self.floats(function.constant(self.lanes))
        deepest = function.greatest(given.depth, given.value_depth)
        self.zeros = self.floats(deepest)
        self.fill(self.zeros, deepest, 0, self.lanes)
        self.keys, self.values = self.table(self.lanes), self.table(self.lanes)
        self.times, self.row_heads = self.table(self.rows), self.table(self.rows)
        with function.loop(0, self.rows) as row:
            self.times[row] = row // given.group
            self.row_heads[row] = self.key_head * given.group + row % given.group

    def write(self) -> None:
        function, given, lanes = self.function, self.given, self.lanes
        self.fill(self.peaks, self.rows, -math.inf, lanes)
        self.fill(self.totals, self.rows, 0, lanes)
        self.fill(self.means, self.rows * given.value_depth, 0, lanes)
        end, size = self.keys_seen(given.queries - 1), given.block_keys
        with (
            function.loop(self.part * size, end, given.parts * size) as block,
            function.loop(block, function.least(block + size, end), lanes) as first,
        ):
            self._list(self.keys, self.arrays.key, first)
            self._list(self.values, self.arrays.value, first)
            ahead = first + _KEYS_AHEAD
            ahead = function.select(ahead < block + size, ahead, ahead + (given.parts - 1) * size)
            with function.loop(0, self.rows) as row:
                is_seen = self._is_seen(row, first)
                with function.when(is_seen.any()):
                    with function.when(row.equals(0)):
                        self._prefetch(self.arrays.key, ahead, given.depth)
                        self._prefetch(self.arrays.value, ahead, given.value_depth)
                    self._attend(row, first, is_seen)
        self._finish()

    def _along_keys(self, array: Array, row: Value, first: Value, dtype: DType) -> Value:
        place = array.at(self.batch, self.row_heads[row], self.times[row], first)
        function, lanes, left = self.function, self.lanes, self.given.keys - first
        found = function.variable(function.constant(0, dtype, lanes))
        with function.when(left >= lanes):
            found.set(load(place, dtype, lanes))
        with function.when(left < lanes):
            found.set(load(place, dtype, lanes, first_lanes(left, lanes)))
        return found.get()

    def _list(self, table: Value, array: Array, first: Value) -> None:
        """Note where a vector's worth of keys or values lie. Those past the last are zeros."""
        function, lanes = self.function, self.lanes
        offsets = function.constant([*range(lanes)], INDEX, lanes) * array.strides[1]
        places = array.at(self.batch, first, self.key_head).at(offsets)
        exists = first_lanes(self.given.keys - first, lanes)
        table.store(function.select(exists, places, self.zeros))

    def _is_seen(self, row: Value, first: Value) -> Value:
        is_seen = first_lanes(self.keys_seen(self.times[row]) - first, self.lanes)
        if self.op.masked:
            return is_seen & self._along_keys(self.arrays.mask, row, first, "bool")
        return is_seen

    def _prefetch(self, array: Array, first: Value, depth: Value) -> None:
        function, start = self.function, array.at(self.batch, first, self.key_head)
        with function.loop(0, depth * dtypes.itemsize(self.dtype), CACHE_LINE) as line:
            for key in range(self.lanes):
                function.prefetch(start.at(key * array.strides[1] + line), 3)

    def _stored(self, table: Value, column: Value) -> list[Value]:
        """Return a vector of each listed key or value, as float32."""
        lanes, carried = self.lanes, carried_as(self.dtype)
        found = [vector_at(table.pointer(n), column, lanes, carried) for n in range(lanes)]
        return (
            found
            if self.dtype == FLOAT
            else [unpack(x, self.dtype, self.instructions) for x in found]
        )

    def _products(self, row: Value) -> Value:
        function, lanes = self.function, self.lanes
        query = self.arrays.query.at(self.batch, self.times[row], self.row_heads[row])
        totals = [function.variable(function.constant(0, FLOAT, lanes)) for _ in range(lanes)]
        with function.loop(0, self.given.depth, lanes) as column:
            factor = vector_at(query, column, lanes)
            for total, key in zip(totals, self._stored(self.keys, column), strict=True):
                total.set(function.fma(factor, key, total.get()))
        return sum_of_each([total.get() for total in totals])

    def _attend(self, row: Value, first: Value, is_seen: Value) -> None:
        function, lanes = self.function, self.lanes
        bias = self._along_keys(self.arrays.bias, row, first, FLOAT) if self.op.biased else None
        scores = self.score(self._products(row), bias, is_seen)
        before = vector_at(self.peaks, row, 1)
        peak = highest(before, scores.folded(highest))
        fading, weights = (maths.decaying_exp(x - finite_peak(peak)) for x in (before, scores))
        earlier = vector_at(self.totals, row, 1) * fading
        grown = earlier + weights.folded(Value.__add__)
        factor, inverse = share_of(earlier, grown), share_of(1, grown)
        self.peaks.at(row, FLOAT).store(peak)
        self.totals.at(row, FLOAT).store(grown)
        self.weights.store(weights * inverse)
        each = [self.weights.at(key, FLOAT).load(FLOAT).spread(lanes) for key in range(lanes)]
        means = self.means.at(row * self.given.value_depth, FLOAT)
        with function.loop(0, self.given.value_depth, lanes) as column:
            (weight, value), *others = zip(each, self._stored(self.values, column), strict=True)
            total = weight * value
            for weight, value in others:
                total = function.fma(weight, value, total)
            means.at(column, FLOAT).store(
                function.fma(vector_at(means, column, lanes), factor, total)
            )

    def _finish(self) -> None:
        function, given, lanes = self.function, self.given, self.lanes
        means, peaks, totals = self.results
        with function.loop(0, self.rows) as row:
            sample = self.part * given.batches + self.batch
            index = (sample * given.queries + self.times[row]) * self.heads + self.row_heads[row]
            peaks.at(index, FLOAT).store(vector_at(self.peaks, row, 1))
            totals.at(index, FLOAT).store(vector_at(self.totals, row, 1))
            with function.loop(0, given.value_depth, lanes) as column:
                found = vector_at(self.means, row * given.value_depth + column, lanes)
                means.at(index * given.value_depth + column, FLOAT).store(found)
