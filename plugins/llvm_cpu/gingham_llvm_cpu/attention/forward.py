"""Attention. A task takes one block of rows through all the keys that it sees."""

from __future__ import annotations

import math

from gingham.plugin import ops
from gingham_llvm_cpu import maths
from gingham_llvm_cpu.attention.blocks import BlockTask, RowPanel, Span
from gingham_llvm_cpu.attention.lowering import FLOAT
from gingham_llvm_cpu.attention.scores import finite_peak, share_of, vector_at
from gingham_llvm_cpu.gemm.tiles import Tiles
from gingham_llvm_cpu.ir import Module, Value, ceil_divide
from gingham_llvm_cpu.units import LEFT, Unit


def forward_source(unit: Unit, op: ops.Attention, inputs: int) -> str:
    module = Module()
    _Forward(Tiles(module, unit), op, inputs).write()
    return str(module)


class _Forward(BlockTask):
    def __init__(self, tiles: Tiles, op: ops.Attention, inputs: int) -> None:
        super().__init__(tiles, op, inputs)
        rows = self.given.block_rows
        self.peaks, self.totals, self.factors = (self.floats(rows) for _ in range(3))
        self.means = self.floats(rows * self.padded_value_depth)
        self.values = self.space(self.given.value_depth, self.key_stride)
        self.scores = self.take(self.key_stride)

    def write(self) -> None:
        given, lanes, depth = self.given, self.tiles.lanes, self.padded_value_depth
        blocks = ceil_divide(self.rows, given.block_rows)
        self.batch, self.key_head, number = self.locate(blocks)
        self.begin_rows(blocks - 1 - number)  # Under a causal mask, the longest tasks come first.
        self.fill(self.peaks, given.block_rows, -math.inf, lanes)
        self.fill(self.totals, given.block_rows, 0, lanes)
        self.fill(self.means, self.row_count * depth, 0, lanes)
        with self.key_blocks():
            keys = self.tiles.pack_left(self.by_key(self.arrays.key, given.depth), self.key_rows)
            self.pack(self.by_key(self.arrays.value, given.value_depth).transposed(), self.values)
            with self.row_panels() as panel:
                self.dot_with_keys(keys, self.queries, panel, self.scores)
                with self.spans(panel) as span:
                    self._weigh(panel, span)
                with self.function.when(self.first_key > 0):
                    self._rescale(panel)
                self.add_weighted(self.scores, panel, self.values, self.means, depth)
        self.tiles.release(self.function)
        self._finish()

    def _weigh(self, panel: RowPanel, span: Span) -> None:
        """Turn products into weights, as shares of all those so far."""
        function, lanes = self.function, self.span
        before = vector_at(self.peaks, span.row, lanes)
        peak = function.variable(before)
        with function.loop(0, panel.keys) as key:
            place = self.place(self.scores, span, key)
            score = self.score_at(place.load(FLOAT, lanes), span, key)
            place.store(score)
            peak.set(function.greatest(score, peak.get()))  # A NaN is left to spoil the total.
        base = finite_peak(peak.get())
        earlier = vector_at(self.totals, span.row, lanes) * maths.decaying_exp(before - base)
        added = function.variable(function.constant(0, FLOAT, lanes))
        with function.loop(0, panel.keys) as key:
            place = self.place(self.scores, span, key)
            place.store(raised := maths.decaying_exp(place.load(FLOAT, lanes) - base))
            added.set(added.get() + raised)
        total = earlier + added.get()
        factor, inverse = share_of(earlier, total), share_of(1, total)
        with function.loop(0, panel.keys) as key:
            weight = self.place(self.scores, span, key).load(FLOAT, lanes) * inverse
            if self.op.dropout:
                weight = function.select(self.is_kept(span.counters, key), weight, 0)
            self.store_weight(weight, self.scores, span, key)
        if self.op.dropout:  # Whether a NaN shows is settled last.
            factor = function.select(factor.equals(factor), factor, 0)
        self.peaks.at(span.row, FLOAT).store(peak.get())
        self.totals.at(span.row, FLOAT).store(total)
        self.factors.at(span.row, FLOAT).store(factor)

    def _rescale(self, panel: RowPanel) -> None:
        function, lanes, depth = self.function, self.tiles.lanes, self.padded_value_depth
        with function.loop(panel.first, panel.first + panel.rows) as row:
            factor, means = vector_at(self.factors, row, 1), self.means.at(row * depth, FLOAT)
            with function.loop(0, depth, lanes) as column:
                means.at(column, FLOAT).store(vector_at(means, column, lanes) * factor)

    def _finish(self) -> None:
        function = self.function
        with function.loop(0, self.row_count) as row:
            peak, total = vector_at(self.peaks, row, 1), vector_at(self.totals, row, 1)
            is_spoiled = total.differs(total)
            peak = function.select(is_spoiled, math.nan, finite_peak(peak))
            statistics = peak, share_of(1, total)
            for result, statistic in zip(self.results[1:], statistics, strict=True):
                result.at(self.statistic_index(row), FLOAT).store(statistic)
            if self.op.dropout:
                self.factors.at(row, FLOAT).store(self.kept_scale)
                with function.when(is_spoiled), function.when(self._keeps_any(row)):
                    self.factors.at(row, FLOAT).store(total)
        factors = self.factors if self.op.dropout else None
        self.write_rows(self.means, self.given.value_depth, factors, self.unit.stored[LEFT])

    def _keeps_any(self, row: Value) -> Value:
        """Whether dropout leaves a row a weight. One NaN score makes all NaN, hidden or not."""
        function, keys = self.function, self.given.keys
        counter, key = vector_at(self.counters, row, 1, "uint32"), function.variable(0)
        with function.repeat(lambda: (key.get() < keys) & ~self.is_kept(counter, key.get())):
            key.set(key.get() + 1)
        return key.get() < keys
