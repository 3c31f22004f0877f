"""Attention. A task takes one block of rows through all the keys that it sees."""

from __future__ import annotations

import math

from gingham.plugin import ops
from gingham_llvm_cpu import maths
from gingham_llvm_cpu.attention.blocks import BlockTask, RowPanel, Span
from gingham_llvm_cpu.attention.lowering import FLOAT
from gingham_llvm_cpu.attention.scores import finite_peak, vector_at
from gingham_llvm_cpu.gemm.tiles import Tiles
from gingham_llvm_cpu.ir import Module, ceil_divide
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
        self.sums = self.floats(rows * self.padded_value_depth)
        self.values = self.space(self.given.value_depth, self.key_stride)
        self.scores = self.take(self.key_stride)

    def write(self) -> None:
        given, lanes, depth = self.given, self.tiles.lanes, self.padded_value_depth
        blocks = ceil_divide(self.rows, given.block_rows)
        self.batch, self.key_head, number = self.locate(blocks)
        self.begin_rows(blocks - 1 - number)  # Under a causal mask, the longest tasks come first.
        self.fill(self.peaks, given.block_rows, -math.inf, lanes)
        self.fill(self.totals, given.block_rows, 0, lanes)
        self.fill(self.sums, self.row_count * depth, 0, lanes)
        with self.key_blocks():
            keys = self.tiles.pack_left(self.by_key(self.arrays.key, given.depth), self.key_rows)
            self.pack(self.by_key(self.arrays.value, given.value_depth).transposed(), self.values)
            with self.row_panels() as panel:
                self.dot_with_keys(keys, self.queries, panel, self.scores)
                with self.spans(panel) as span:
                    self._weigh(panel, span)
                with self.function.when(self.first_key > 0):
                    self._rescale(panel)
                self.add_weighted(self.scores, panel, self.values, self.sums, depth)
        self.tiles.release(self.function)
        self._finish()

    def _weigh(self, panel: RowPanel, span: Span) -> None:
        """Turn products into weights, relative to the highest score so far."""
        function, lanes = self.function, self.span
        before = vector_at(self.peaks, span.row, lanes)
        peak = function.variable(before)
        with function.loop(0, panel.keys) as key:
            place = self.place(self.scores, span, key)
            score = self.score_at(place.load(FLOAT, lanes), span, key)
            place.store(score)
            peak.set(function.greatest(score, peak.get()))  # A NaN is left to spoil the total.
        base, total = finite_peak(peak.get()), function.variable(function.constant(0, FLOAT, lanes))
        with function.loop(0, panel.keys) as key:
            place = self.place(self.scores, span, key)
            weight = maths.decaying_exp(place.load(FLOAT, lanes) - base) * self.op.HEADROOM
            total.set(total.get() + weight)
            if self.op.dropout:
                weight = function.select(self.is_kept(span, key), weight * self.kept_scale, 0)
            self.store_weight(weight, self.scores, span, key)
        factor, earlier = maths.decaying_exp(before - base), vector_at(self.totals, span.row, lanes)
        self.peaks.at(span.row, FLOAT).store(peak.get())
        self.totals.at(span.row, FLOAT).store(function.fma(earlier, factor, total.get()))
        self.factors.at(span.row, FLOAT).store(factor)

    def _rescale(self, panel: RowPanel) -> None:
        function, lanes, depth = self.function, self.tiles.lanes, self.padded_value_depth
        with function.loop(panel.first, panel.first + panel.rows) as row:
            factor, sums = vector_at(self.factors, row, 1), self.sums.at(row * depth, FLOAT)
            with function.loop(0, depth, lanes) as column:
                sums.at(column, FLOAT).store(vector_at(sums, column, lanes) * factor)

    def _finish(self) -> None:
        function = self.function
        with function.loop(0, self.row_count) as row:
            peak, total = vector_at(self.peaks, row, 1), vector_at(self.totals, row, 1)
            inverse = function.select(total.equals(0), 0, function.constant(1, FLOAT) / total)
            is_spoiled = total.differs(total) & (peak < math.inf)
            peak = function.select(is_spoiled, math.nan, finite_peak(peak))
            self.factors.at(row, FLOAT).store(inverse)
            for result, statistic in zip(
                self.results[1:], (peak, inverse * self.op.HEADROOM), strict=True
            ):
                result.at(self.statistic_index(row), FLOAT).store(statistic)
        self.write_rows(self.sums, self.given.value_depth, self.factors, self.unit.stored[LEFT])
