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
from gingham_llvm_cpu.attention.scores import Array, AttentionTask, finite_peak, highest, vector_at
from gingham_llvm_cpu.body import lanes_of, load
from gingham_llvm_cpu.functions import unpack
from gingham_llvm_cpu.ir import Module, Value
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
        self.peaks, self.totals = self.floats(self.rows), self.floats(self.rows * self.lanes)
        self.sums = self.floats(self.rows * given.value_depth)
        self.weights = self.floats(function.constant(self.lanes))
        self.times, self.row_heads = self.table(self.rows), self.table(self.rows)
        with function.loop(0, self.rows) as row:
            self.times[row] = row // given.group
            self.row_heads[row] = self.key_head * given.group + row % given.group

    def write(self) -> None:
        function, given, lanes = self.function, self.given, self.lanes
        self.fill(self.peaks, self.rows, -math.inf, lanes)
        self.fill(self.totals, self.rows * lanes, 0, lanes)
        self.fill(self.sums, self.rows * given.value_depth, 0, lanes)
        end, size = self.keys_seen(given.queries - 1), given.block_keys
        with (
            function.loop(self.part * size, end, given.parts * size) as block,
            function.loop(block, function.least(block + size, end), lanes) as nominal,
        ):
            first = function.least(nominal, given.keys - lanes)  # The last vector steps back.
            ahead = nominal + _KEYS_AHEAD
            ahead = function.select(ahead < block + size, ahead, ahead + (given.parts - 1) * size)
            with function.loop(0, self.rows) as row:
                is_seen = self._is_seen(row, first, nominal)
                with function.when(is_seen.any()):
                    with function.when(row.equals(0)):
                        self._prefetch(self.arrays.key, ahead, given.depth)
                        self._prefetch(self.arrays.value, ahead, given.value_depth)
                    self._attend(row, first, is_seen)
        self._finish()

    def _along_keys(self, array: Array, row: Value, first: Value, dtype: DType) -> Value:
        place = array.at(self.batch, self.row_heads[row], self.times[row], first)
        return load(place, dtype, self.lanes)

    def _is_seen(self, row: Value, first: Value, nominal: Value) -> Value:
        lane = self.function.constant([*range(self.lanes)], "int32", self.lanes)
        low, high = (
            (n - first).resized("int32") for n in (nominal, self.keys_seen(self.times[row]))
        )
        is_seen = (lane >= low) & (lane < high)
        if self.op.masked:
            return is_seen & self._along_keys(self.arrays.mask, row, first, "bool")
        return is_seen

    def _prefetch(self, array: Array, first: Value, depth: Value) -> None:
        function, start = self.function, array.at(self.batch, first, self.key_head)
        with function.loop(0, depth * dtypes.itemsize(self.dtype), CACHE_LINE) as line:
            for key in range(self.lanes):
                function.prefetch(start.at(key * array.strides[1] + line), 3)

    def _stored(self, array: Array, start: Value, column: Value) -> list[Value]:
        """Return a vector of each key or value, as float32."""
        carried, place, found = carried_as(self.dtype), start.at(column, carried_as(self.dtype)), []
        for _ in range(self.lanes):
            found.append(place.load(carried, self.lanes))
            place = place.at(array.strides[1])
        return (
            found
            if self.dtype == FLOAT
            else [unpack(x, self.dtype, self.instructions) for x in found]
        )

    def _products(self, row: Value, first: Value) -> Value:
        function, lanes, keys = self.function, self.lanes, self.arrays.key
        query = self.arrays.query.at(self.batch, self.times[row], self.row_heads[row])
        start = keys.at(self.batch, first, self.key_head)
        totals = [function.variable(function.constant(0, FLOAT, lanes)) for _ in range(lanes)]
        with function.loop(0, self.given.depth, lanes) as column:
            factor = vector_at(query, column, lanes)
            for total, key in zip(totals, self._stored(keys, start, column), strict=True):
                total.set(function.fma(factor, key, total.get()))
        return sum_of_each([total.get() for total in totals])

    def _attend(self, row: Value, first: Value, is_seen: Value) -> None:
        function, lanes, values = self.function, self.lanes, self.arrays.value
        bias = self._along_keys(self.arrays.bias, row, first, FLOAT) if self.op.biased else None
        scores = self.score(self._products(row, first), bias, is_seen)
        before = vector_at(self.peaks, row, 1)
        peak = highest(before, scores.folded(highest))
        factor, weights = (maths.decaying_exp(x - finite_peak(peak)) for x in (before, scores))
        weights, totals = weights * self.op.HEADROOM, self.totals.at(row * lanes, FLOAT)
        totals.store(function.fma(totals.load(FLOAT, lanes), factor, weights))
        self.peaks.at(row, FLOAT).store(peak)
        self.weights.store(weights)
        each = [self.weights.at(key, FLOAT).load(FLOAT).spread(lanes) for key in range(lanes)]
        start = values.at(self.batch, first, self.key_head)
        sums = self.sums.at(row * self.given.value_depth, FLOAT)
        with function.loop(0, self.given.value_depth, lanes) as column:
            (weight, value), *others = zip(each, self._stored(values, start, column), strict=True)
            total = weight * value
            for weight, value in others:
                total = function.fma(weight, value, total)
            sums.at(column, FLOAT).store(
                function.fma(vector_at(sums, column, lanes), factor, total)
            )

    def _finish(self) -> None:
        function, given, lanes = self.function, self.given, self.lanes
        sums, peaks, totals = self.results
        with function.loop(0, self.rows) as row:
            sample = self.part * given.batches + self.batch
            index = (sample * given.queries + self.times[row]) * self.heads + self.row_heads[row]
            peaks.at(index, FLOAT).store(vector_at(self.peaks, row, 1))
            totals.at(index, FLOAT).store(
                vector_at(self.totals, row * lanes, lanes).folded(Value.__add__)
            )
            with function.loop(0, given.value_depth, lanes) as column:
                found = vector_at(self.sums, row * given.value_depth + column, lanes)
                sums.at(index * given.value_depth + column, FLOAT).store(found)
