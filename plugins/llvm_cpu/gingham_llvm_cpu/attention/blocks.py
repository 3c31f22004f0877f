"""A block of rows against a block of keys: what attention and its gradient do alike.

Scores are transposed, with the rows across the lanes, so that a row's statistics never need a sum
across a vector. They are cut in panels of rows, like the queries that they come from. Weights take
their scores' places, in the dtype that the unit multiplies.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gingham.plugin import DType, dtypes, ops
from gingham.plugin.compiler import carried_as
from gingham.plugin.nodes import threefry
from gingham_llvm_cpu.attention.lowering import FLOAT
from gingham_llvm_cpu.attention.scores import Array, AttentionTask, vector_at
from gingham_llvm_cpu.functions import pack
from gingham_llvm_cpu.gemm.packing import write_pack_right
from gingham_llvm_cpu.gemm.tiles import Operand, Panels, RowSpace, Sums, Tiles
from gingham_llvm_cpu.ir import INDEX, Function, Value, ceil_divide
from gingham_llvm_cpu.system import CACHE_LINE
from gingham_llvm_cpu.units import LEFT

_WORD = 4  # Keys whose mask is one lane.


class RowPanel(NamedTuple):
    """A panel's width of the block's rows, or fewer. They see only the block's first `keys`."""

    number: Value
    first: Value
    rows: Value
    keys: Value


class Span(NamedTuple):
    """The rows of a panel that are worked on at once, and what their scores depend on."""

    lane: Value  # The first, within its panel.
    row: Value  # The same, within its block.
    keys_seen: Value  # By each, from the block's first key on.
    counters: Value  # Dropout's, at that key.
    mask: Value


class BlockTask(AttentionTask):
    batch: Value
    key_head: Value
    row_count: Value  # In the block of rows that has begun.
    first_key: Value
    key_count: Value  # Of the block of keys, those that some row sees.

    def __init__(self, tiles: Tiles, op: ops.Attention, inputs: int) -> None:
        super().__init__(tiles.module, op, inputs)
        function, given, width = self.function, self.given, tiles.width
        tiles.borrow(given.multiply, given.pack_right, given.pack_left)
        self.tiles, self.unit, self.step = tiles, tiles.unit, 4 * width
        self.span = min(width, 2 * tiles.lanes)  # Two vectors at once hide the latency of `exp`.
        keys = function.greatest(given.block_keys, self.unit.words(given.block_keys))
        self.key_stride = keys * self.step + CACHE_LINE
        self.row_stride = given.block_rows * self.step + CACHE_LINE
        self.padded_depth, self.padded_value_depth = (
            ceil_divide(n, tiles.lanes) * tiles.lanes for n in (given.depth, given.value_depth)
        )
        deepest = function.greatest(given.depth, given.value_depth)
        sides = function.greatest(given.block_rows, given.block_keys)
        longest = function.greatest(deepest, sides)

        # Within panels of weights: the offset of each key, and of each row.
        self.down = self.evenly(given.block_keys, given.block_keys, self.step)
        self.across, size = self.table(given.block_rows), dtypes.itemsize(self.unit.factors[LEFT])
        with function.loop(0, given.block_rows) as row:
            self.across[row] = row // width * self.key_stride + row % width * size
        if self.unit.depths > 1:
            self._weight_rows = self.row_space(tiles, sides, self.unit.words(sides))
        self._lines, self._depths = self.table(longest), self.table(longest)
        self.times, self.row_heads, self._limits = (self.table(given.block_rows) for _ in range(3))
        self._keys_seen, self.counters = (self.floats(given.block_rows) for _ in range(2))
        self.queries = self.transposed_space(given.depth)
        self.key_rows = self.rows_of_keys(given.depth)
        self._bias = self.take(self.key_stride)
        self._mask = self.space(given.block_rows, self.key_stride)

    def space(self, columns: Value, stride: Value) -> Panels:
        start = self.take(ceil_divide(columns, self.tiles.width) * stride)
        return Panels(start, start, stride, columns)

    def transposed_space(self, depth: Value) -> Panels:
        return self.space(self.given.block_rows, self.unit.words(depth) * self.step + CACHE_LINE)

    def rows_of_keys(self, depth: Value) -> RowSpace:
        return self.row_space(self.tiles, self.given.block_keys, self.unit.words(depth))

    def begin_rows(self, block: Value) -> None:
        """Note each row's query and head, and pack the queries."""
        function, given, first = self.function, self.given, block * self.given.block_rows
        self.row_count = function.least(self.rows - first, given.block_rows)
        time, member = (
            function.variable(first // given.group),
            function.variable(first % given.group),
        )
        with function.loop(0, self.row_count) as row:
            self.times[row], self.row_heads[row] = (
                time.get(),
                self.key_head * given.group + member.get(),
            )
            if self.op.causal:
                self._keys_seen.at(row, "int32").store(self.keys_seen(time.get()).resized("int32"))
            if self.op.dropout:
                counter = self.statistic_index(row) * given.keys
                self.counters.at(row, "uint32").store(counter.resized("uint32"))
            wraps = (member.get() + 1).equals(given.group)
            member.set(function.select(wraps, 0, member.get() + 1))
            time.set(time.get() + wraps.resized(INDEX))
        self.pack(self.by_row(self.arrays.query, given.depth), self.queries)

    def statistic_index(self, row: Value) -> Value:
        return (self.batch * self.heads + self.row_heads[row]) * self.given.queries + self.times[
            row
        ]

    def by_row(self, array: Array, depth: Value) -> Operand:
        """Return the block's rows of an array like the queries. It lasts until the next call."""
        with self.function.loop(0, self.row_count) as row:
            self._lines[row] = array.offset(self.batch, self.times[row], self.row_heads[row])
        depths = self._stepped(self._depths, depth, array.strides[3])
        return Operand(array.start, self._lines, self.row_count, depths, depth)

    def _stepped(self, table: Value, count: Value, step: Value) -> Value:
        entries = self.function.variable(self.function.constant([0, 1, 2, 3], INDEX, 4) * step)
        with self.function.loop(0, count, 4) as index:
            table.at(index, INDEX).store(entries.get())
            entries.set(entries.get() + 4 * step)
        return table

    def pack(self, columns: Operand, into: Panels) -> None:
        self.tiles.pack_right(columns, into.start, into.stride)

    @contextlib.contextmanager
    def key_blocks(self, first: Value | int = 0, step: Value | int = 1) -> Iterator[None]:
        """Loop over the blocks of keys that some row sees."""
        function, given = self.function, self.given
        end = self.keys_seen(self.times[self.row_count - 1])
        with function.loop(
            first * given.block_keys, end, step * given.block_keys
        ) as self.first_key:
            self.key_count = self._find_limits()
            with function.when(self.key_count > 0):
                yield

    def by_key(self, array: Array, depth: Value) -> Operand:
        """Return the block's keys or values. It lasts until the next call."""
        lines = self._stepped(self._lines, self.key_count, array.strides[1])
        depths = self._stepped(self._depths, depth, array.strides[3])
        start = array.at(self.batch, self.first_key, self.key_head)
        return Operand(start, lines, self.key_count, depths, depth)

    def _find_limits(self) -> Value:
        """Note how many of the block's keys each panel needs, never fewer than the one before."""
        function, width, most = self.function, self.tiles.width, self.function.variable(0)
        with function.loop(0, self.row_count, width) as first:
            rows = function.least(self.row_count - first, width)
            seen = self.keys_seen(self.times[first + rows - 1]) - self.first_key
            panel = RowPanel(
                first // width, first, rows, function.least(seen, self.given.block_keys)
            )
            most.set(
                function.greatest(
                    most.get(), self._pack_mask(panel) if self.op.masked else panel.keys
                )
            )
            self._limits[panel.number] = most.get()
        return most.get()

    def _pack_mask(self, panel: RowPanel) -> Value:
        """Lay out a panel's mask, four keys to a lane, and return how many keys it leaves."""
        function, mask, width = self.function, self.arrays.mask, self.tiles.width
        words, stride = self.panel_of(self._mask, panel), mask.strides[3]
        whole = function.select(stride.equals(1), panel.keys & -_WORD, 0)
        with function.loop(0, width) as lane:
            row = panel.first + function.least(lane, panel.rows - 1)
            source = mask.at(self.batch, self.row_heads[row], self.times[row], self.first_key)
            place = words.at(lane, "uint32")
            with function.loop(0, whole, _WORD) as key:
                place.at(key * width).store(source.at(key).load("uint32"))
            # Stale bytes in a last word that is not whole would keep hidden keys in.
            with function.loop(function.greatest(whole, 0), panel.keys, _WORD) as key:
                place.at(key * width).store(function.constant(0, "uint32"))
            with function.loop(function.greatest(whole, 0), panel.keys) as key:
                byte = (key & -_WORD) * width + (key & (_WORD - 1))
                place.at(byte).store(source.at(key * stride).load("uint8"))
        end = function.variable(ceil_divide(panel.keys, _WORD) * _WORD)

        def ends_hidden() -> Value:
            last = words.at(function.greatest(end.get() - _WORD, 0) * width).load("uint32", width)
            return (end.get() > 0) & ~last.differs(0).any()

        with function.repeat(ends_hidden):
            end.set(end.get() - _WORD)
        return function.least(end.get(), panel.keys)

    @contextlib.contextmanager
    def row_panels(self) -> Iterator[RowPanel]:
        """Loop over the panels that see some key of the block."""
        function, width = self.function, self.tiles.width
        with function.loop(0, ceil_divide(self.row_count, width)) as number:
            first, keys = number * width, self._limits[number]
            with function.when(keys > 0):
                yield RowPanel(number, first, function.least(self.row_count - first, width), keys)

    def panel_of(self, panels: Panels, panel: RowPanel) -> Value:
        return panels.start.at(panel.number * panels.stride)

    def dot_with_keys(self, keys: Operand, rows: Panels, panel: RowPanel, into: Value) -> None:
        """Write the product of each key, or value, with each row of a panel."""
        function, start = self.function, self.panel_of(rows, panel)
        self.tiles.sweep(
            keys._replace(extent=panel.keys),
            Panels(start, start, rows.stride, panel.rows),
            Sums(into, function.constant(self.tiles.width), function.constant(0)),
        )

    def add_weighted(
        self, weights: Value, panel: RowPanel, keys: Panels, sums: Value, depth: Value
    ) -> None:
        """Add to each of a panel's rows of `sums` the keys, or values, by its weights."""
        self.sweep_weights(
            Operand(weights, self.across, panel.rows, self.down, panel.keys),
            keys,
            Sums(sums.at(panel.first * depth, FLOAT), depth, self.function.constant(1)),
        )

    def sweep_weights(self, weights: Operand, panels: Panels, sums: Sums) -> None:
        if self.unit.depths > 1:
            weights = self.tiles.pack_left(weights, self._weight_rows)
        self.tiles.sweep(weights, panels, sums)

    def store_weight(self, weight: Value, scores: Value, span: Span, key: Value) -> None:
        """A narrow one overwrites only the scores of its own span, or of an earlier one."""
        self._store(scores.at(key * self.step), span.lane, weight, self.unit.factors[LEFT])

    def _store(self, start: Value, index: Value, value: Value, dtype: DType) -> None:
        narrowed = value if dtype == FLOAT else pack(value, dtype, self.tiles.instructions)
        start.at(index, carried_as(dtype)).store(narrowed)

    @contextlib.contextmanager
    def spans(self, panel: RowPanel) -> Iterator[Span]:
        """Loop over a panel's rows, some vectors at a time."""
        function, bias = self.function, self.arrays.bias
        if self.op.biased:
            with function.loop(0, panel.rows) as lane:
                row = panel.first + lane
                place = self.row_heads[row], self.times[row], self.first_key
                self._lines[lane] = bias.offset(self.batch, *place)
            depths = self._stepped(self._depths, panel.keys, bias.strides[3])
            columns = Operand(bias.start, self._lines, panel.rows, depths, panel.keys)
            function.call(self._pack_floats(), *columns, self._bias, 0)
        with function.loop(0, panel.rows, self.span) as lane:
            row, first_key = panel.first + lane, self.first_key.resized("int32")
            yield Span(
                lane,
                row,
                vector_at(self._keys_seen, row, self.span, "int32") - first_key,
                vector_at(self.counters, row, self.span, "uint32") + first_key.bits_as("uint32"),
                self.panel_of(self._mask, panel),
            )

    def _pack_floats(self) -> Function | Value:
        """Return the routine that packs float32 as wide as the unit's panels."""
        if self.unit.stored[LEFT] == FLOAT:
            return self.tiles.routines.pack_right
        floats = replace(self.unit, stored=(FLOAT, FLOAT), factors=(FLOAT, FLOAT))
        return write_pack_right(Tiles(self.tiles.module, floats))

    def place(self, scores: Value, span: Span, key: Value) -> Value:
        return scores.at(key * self.tiles.width + span.lane, FLOAT)

    def score_at(self, product: Value, span: Span, key: Value) -> Value:
        tests = [key.resized("int32") < span.keys_seen] if self.op.causal else []
        if self.op.masked:
            words = self.place(span.mask, span, key >> 2).load("uint32", self.span)
            byte = self.function.constant(0xFF, "uint32") << ((key & (_WORD - 1)) * 8).resized(
                "uint32"
            )
            tests.append((words & byte).differs(0))
        bias = self.place(self._bias, span, key).load(FLOAT, self.span) if self.op.biased else None
        return self.score(product, bias, functools.reduce(operator.and_, tests) if tests else None)

    def is_kept(self, counters: Value, key: Value) -> Value:
        """Whether dropout keeps each weight."""
        low, high = (self.arrays.seed.at(word).load("uint32") for word in range(2))
        bits = threefry(
            low, high, counters + key.resized("uint32"), self.function.constant(0, "uint32")
        )
        return bits >= self.given.threshold.resized("uint32")

    def write_rows(
        self, sums: Value, depth: Value, factors: Value | None, dtype: DType, adds: bool = False
    ) -> None:
        """Write the block's rows of the first result, each times its factor, or add to them."""
        function, given, lanes = self.function, self.given, self.tiles.lanes
        with function.loop(0, self.row_count) as row:
            time = self.batch * given.queries + self.times[row]
            first = (time * self.heads + self.row_heads[row]) * depth
            target = self.results[0].at(first, carried_as(dtype))
            source = sums.at(row * ceil_divide(depth, lanes) * lanes, FLOAT)
            factor = 1 if factors is None else vector_at(factors, row, 1)
            for start, end, count in ((0, depth & -lanes, lanes), (depth & -lanes, depth, 1)):
                with function.loop(start, end, count) as column:
                    value = vector_at(source, column, count) * factor
                    value = value + vector_at(target, column, count) if adds else value
                    self._store(target, column, value, dtype)
