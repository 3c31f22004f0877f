"""Attention's gradient, in one pass. No two tasks add to one sum, so every run gives the same bits.

A task takes some blocks of rows through the keys that they see, and adds to those keys' and values'
gradients. Where a problem needs several tasks, each part has its own copy of those. If copies would
be large, several tasks have seats at one: each round gives every seat other blocks of keys.
"""

from __future__ import annotations

from gingham.plugin import ops
from gingham_llvm_cpu import maths
from gingham_llvm_cpu.attention.blocks import BlockTask, RowPanel, Span
from gingham_llvm_cpu.attention.lowering import FLOAT
from gingham_llvm_cpu.attention.scores import vector_at
from gingham_llvm_cpu.gemm.tiles import Operand, Panels, Sums, Tiles
from gingham_llvm_cpu.ir import Module, Value, ceil_divide
from gingham_llvm_cpu.units import Unit


def backward_source(unit: Unit, op: ops.Attention, inputs: int) -> str:
    module = Module()
    _Backward(Tiles(module, unit), op, inputs).write()
    return str(module)


class _Backward(BlockTask):
    def __init__(self, tiles: Tiles, op: ops.Attention, inputs: int) -> None:
        super().__init__(tiles, op, inputs)
        given, rows = self.given, self.given.block_rows
        self.upstream = self.transposed_space(given.value_depth)
        self.keys = self.space(given.depth, self.key_stride)
        self.value_rows = self.rows_of_keys(given.value_depth)
        self.query_rows, self.upstream_rows = (
            self.space(n, self.row_stride) for n in (given.depth, given.value_depth)
        )
        self.weights, self.to_products = (self.space(rows, self.key_stride) for _ in range(2))
        self.statistics = [self.floats(rows) for _ in range(3)]
        self.to_queries = self.floats(rows * self.padded_depth)

    def write(self) -> None:
        function, given = self.function, self.given
        tasks = given.parts * given.seats
        self.batch, self.key_head, number = self.locate(tasks)
        part, first_keys = number // given.seats, (number + given.round) % given.seats
        problem = (part * given.batches + self.batch) * given.key_heads + self.key_head
        depths = self.padded_depth, self.padded_value_depth
        to_keys, to_values = (
            Sums(result.at(problem * given.keys * depth, FLOAT), depth, function.constant(1))
            for result, depth in zip(self.results[1:], depths, strict=True)
        )
        is_first = given.round.equals(0)
        with function.when(is_first):
            self._clear(first_keys, to_keys, to_values)
        with function.loop(number, ceil_divide(self.rows, given.block_rows), tasks) as block:
            self._begin(block)
            with self.key_blocks(first_keys, given.seats):
                keys, values = self._pack_keys()
                with self.row_panels() as panel:
                    self._differentiate(panel, keys, values)
                self._add_over_rows(self.to_products, self.query_rows, to_keys)
                self._add_over_rows(self.weights, self.upstream_rows, to_values)
            for condition, adds in ((is_first, False), (~is_first, True)):
                with function.when(condition):
                    self.write_rows(self.to_queries, given.depth, None, FLOAT, adds)
        self.tiles.release(function)

    def _clear(self, first_block: Value, *all_sums: Sums) -> None:
        function, keys, size = self.function, self.given.keys, self.given.block_keys
        with function.loop(first_block * size, keys, self.given.seats * size) as first:
            for sums in all_sums:
                count = function.least(keys - first, size) * sums.stride
                self.fill(self.tiles.below(sums, first).start, count, 0, self.tiles.lanes)

    def _begin(self, block: Value) -> None:
        given, arrays = self.given, self.arrays
        self.begin_rows(block)
        self.pack(self.by_row(arrays.upstream, given.value_depth), self.upstream)
        for array, rows in ((arrays.query, self.query_rows), (arrays.upstream, self.upstream_rows)):
            self.pack(self.by_row(array, rows.columns).transposed(), rows)
        saved = arrays.peak, arrays.inverse_sum, arrays.delta
        with self.function.loop(0, self.row_count) as row:
            index = self.batch, self.row_heads[row], self.times[row]
            for array, into in zip(saved, self.statistics, strict=True):
                into.at(row, FLOAT).store(array.at(*index).load(FLOAT))
        self.fill(self.to_queries, self.row_count * self.padded_depth, 0, self.tiles.lanes)

    def _pack_keys(self) -> tuple[Operand, Operand]:
        """Return the block's keys and values as rows. The keys are needed in panels too."""
        stored = self.by_key(self.arrays.key, self.given.depth)
        self.pack(stored.transposed(), self.keys)
        keys = self.tiles.pack_left(stored, self.key_rows)
        values = self.by_key(self.arrays.value, self.given.value_depth)
        return keys, self.tiles.pack_left(values, self.value_rows)

    def _differentiate(self, panel: RowPanel, keys: Operand, values: Operand) -> None:
        """Find a panel's weights and the gradient of its products, and add to its queries'."""
        weights, to_products = (self.panel_of(x, panel) for x in (self.weights, self.to_products))
        self.dot_with_keys(keys, self.queries, panel, weights)
        self.dot_with_keys(values, self.upstream, panel, to_products)
        with self.spans(panel) as span:
            statistics = [vector_at(each, span.row, self.span) for each in self.statistics]
            with self.function.loop(0, panel.keys) as key:
                places = [self.place(each, span, key) for each in (weights, to_products)]
                products = [place.load(FLOAT, self.span) for place in places]
                found = self._through_softmax(products, statistics, span, key)
                for scores, value in zip((weights, to_products), found, strict=True):
                    self.store_weight(value, scores, span, key)
        self.add_weighted(to_products, panel, self.keys, self.to_queries, self.padded_depth)

    def _through_softmax(
        self, products: list[Value], statistics: list[Value], span: Span, key: Value
    ) -> tuple[Value, Value]:
        """Return a weight after dropout, and the gradient of the query's product with the key."""
        (product, to_weight), (peak, inverse_sum, delta) = products, statistics
        weight = used = maths.decaying_exp(self.score_at(product, span, key) - peak) * inverse_sum
        if self.op.dropout:
            is_kept = self.is_kept(span.counters, key)
            used, to_weight = (
                self.function.select(is_kept, x * self.kept_scale, 0) for x in (weight, to_weight)
            )
        to_product = weight * (to_weight - delta) * self.scale
        if self.op.soft_cap:
            capped = self.capped(product)
            to_product = to_product * (1 - capped * capped)
        return used, to_product

    def _add_over_rows(self, factors: Panels, rows: Panels, sums: Sums) -> None:
        """Add to each key's sums the rows by their factors, from the first panel that sees it."""
        done = self.function.variable(0)
        with self.row_panels() as panel:
            first, count = done.get(), self.row_count - panel.first
            keys = Operand(self.panel_of(factors, panel), self.down, panel.keys, self.across, count)
            start = rows.start.at(panel.first * (self.step // self.unit.depths))
            self.sweep_weights(
                keys.part(first, panel.keys - first),
                rows._replace(start=start, following=start),
                self.tiles.below(sums, self.first_key + first),
            )
            done.set(panel.keys)
