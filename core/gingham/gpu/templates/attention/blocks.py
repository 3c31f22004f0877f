"""The steps that attention's kernels are made of, for one group."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gingham.compiler.kernels import CompositeKernel, View
from gingham.core import dtypes, ops
from gingham.core.extents import example_of, is_open
from gingham.core.ops.views import row_major
from gingham.gpu.micro_kernels.base import Coordinate, Panel, Sums, Tile, by_runs
from gingham.gpu.sizes import ceiling, highest, power_above, typical
from gingham.gpu.templates.attention.blocking import Blocking, KeyValueGradient, candidates
from gingham.gpu.templates.attention.masks import MaskRows, visible_keys
from gingham.gpu.templates.numbers import Numbers
from gingham.gpu.traits import GpuTraits
from gingham.kernel import functions
from gingham.kernel.builder import Builder, unpacked
from gingham.kernel.statements import VECTOR, VECTOR_BYTES, Array, Routine
from gingham.kernel.values import Number, Value, call, constant, maximum, minimum, select

_UNROLLED_COPIES = 8  # As many loads in flight as a GEMM has.
_TOLERATED_PADDING = 1.1  # A better tile is worth about so much more work.

Grid = Sequence[Sequence[Value]]
"""Values that lie in the threads as sums do."""


def attention_of(kernel: CompositeKernel) -> ops.Attention:
    op = kernel.op.attention if isinstance(kernel.op, ops.AttentionGradient) else kernel.op
    assert isinstance(op, ops.Attention)
    return op


def blockings_for(kernel: CompositeKernel, traits: GpuTraits) -> list[Blocking]:
    query, _, value = kernel.inputs[:3]
    kind: type = type(kernel.op)
    return candidates(kind, query.dtype, int(query.shape[3]), int(value.shape[3]), traits)


class Operand(NamedTuple):
    array: Array
    view: View
    strides: Sequence[Value]
    offset: Value

    def at(self, *index: Number) -> Value:
        return sum(map(Value.__mul__, self.strides, index), self.offset)


class Matrix(NamedTuple):
    """The queries, keys or the like of one head: a row for each of `length` times."""

    operand: Operand
    head: Value
    length: Value


class Blocks:
    """Rows are queries and columns are keys, except for the keys' and values' gradients."""

    def __init__(self, kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits) -> None:
        self.op, self._traits = attention_of(kernel), traits
        self._rows_are_keys = isinstance(kernel.op, KeyValueGradient)
        (batch, queries, self.heads, depth), (_, keys, key_heads, _) = (
            view.shape for view in kernel.inputs[:2]
        )
        self._has_cache = example_of(keys) > example_of(queries)
        self.heads_per_key = self.heads // key_heads
        rows, columns = (keys, queries) if self._rows_are_keys else (queries, keys)
        products = example_of(batch * self.heads * queries * keys * depth)
        is_large = products >= traits.costs.fixed_products // 8
        trims = is_large and not (traits.shapes_vary or is_open([columns]))
        options = [b.trimmed(columns) if trims else b for b in blockings_for(kernel, traits)]
        scores = typical(rows), typical(columns)
        allowed = _TOLERATED_PADDING * min(each.padded_scores(*scores) for each in options)
        self.blocking = next(b for b in options if b.padded_scores(*scores) <= allowed)
        self.tile, self._micro_kernel = self.blocking.tile, self.blocking.micro_kernel

        dense = [View(each.shape, each.dtype, 0, row_major(each.shape)) for each in kernel.results]
        views = [*kernel.inputs, *dense]
        self.code = code = Builder(arrays, highest(*map(reach_of, views)))
        self._numbers = Numbers(code, is_large)
        operands = list(map(self._operand, arrays, views))
        self.given, self.results = self.op.named(operands[: -len(dense)]), operands[-len(dense) :]
        self.queries, self.keys = self._numbers.row((queries, keys), "length")

        # Under a causal mask the last queries, and the first keys, have most to do, so go first.
        heads = key_heads if self._rows_are_keys else self.heads
        self._groups = batch * heads * (blocks := ceiling(rows, self.tile.rows))
        count = self._numbers.one(blocks, "blocks")
        self.batch, self.head, block = code.split(code.group, [heads, count])
        block = block if self._rows_are_keys else count - 1 - block
        self.first_row = code.position(block * self.tile.rows, "first_row")
        self.offset = code.position(0)
        if self.op.has_offset:
            offset = code.load(self.given.offset.array, self.given.offset.at())
            self.offset = code.position(minimum(maximum(offset, -self.queries), self.keys))

        self._worker = self._micro_kernel.worker(code, self.tile)
        self.rows = [self.first_row + row.value for row in self._own_rows]
        self._local_bytes = self.blocking.scratch_bytes
        self._weights = self._placed(self.blocking.weights_panel)
        self._free_bytes = self._local_bytes  # The streamed panels are free until `stream`.
        self._streamed = [self._placed(p, self.tile.stages) for p in self.blocking.streamed_panels]
        self._own = list(map(self._placed, self.blocking.own_panels))
        self.exchange = code.local(
            "float32", self.blocking.exchange_size(traits), self._local_bytes
        )

    def finish(self, kind: str) -> Routine:
        return self.code.finish(kind, self._groups, self.blocking.threads)

    def _operand(self, array: Array, view: View) -> Operand:
        offset = self._numbers.one(view.offset, "offset", array.name)
        return Operand(array, view, self._numbers.row(view.strides, "stride"), offset)

    @property
    def _own_rows(self) -> list[Coordinate]:
        return self._micro_kernel.rows(self.tile, self._worker)

    def _placed(self, panel: Panel, copies: int = 1) -> Panel:
        dtype, size = self._micro_kernel.staged_dtype(self.blocking.dtype), copies * panel.size
        array = self.code.local(dtype, size, self._local_bytes, panel.alignment)
        self._local_bytes += size * dtypes.itemsize(dtype)
        return panel.placed(array)

    def keep(self, *matrices: Matrix) -> list[Panel]:
        """Bring the group's rows of some matrices into panels. They are ready inside `stream`."""
        for matrix, panel in zip(matrices, self._own, strict=True):
            self._copy(matrix, self.first_row, self.tile.rows, panel)
        return self._own

    def _copy(self, matrix: Matrix, first: Value, rows: int, panel: Panel) -> None:
        """Fill a panel with some rows of a matrix, and with zeros past either of its ends."""
        code, (operand, head, length), dtype = self.code, matrix, self.blocking.dtype
        array, view, copier = operand.array, operand.view, self._micro_kernel.copier
        depth, is_converted = view.shape[3], panel.array.dtype != "uint16"
        width = array.widest(view.offset, depth, *view.strides[:3]) if view.strides[3] == 1 else 1
        width = min(width, VECTOR) if is_converted else width
        padded = self.blocking.padded(depth)
        across = min(power_above(padded // width), self.blocking.threads)
        line, vector = code.split(code.thread, [across])
        down, start = (
            self.blocking.threads // across,
            code.position(operand.at(self.batch, 0, head)),
        )
        with (
            code.loop(0, padded, across * width) as left,
            code.loop(0, rows, down, min(ceiling(rows, down), _UNROLLED_COPIES)) as top,
        ):
            row, column = code.let(top + line), code.let(left + vector * width)
            has_row = (row < rows) | (rows % down == 0)
            with code.when(has_row & ((column < padded) | (padded % (across * width) == 0))):
                is_inside = code.let(
                    (first + row < length) & ((column < depth) | (depth == padded))
                )
                at = start + (first + row) * operand.strides[1] + column * operand.strides[3]
                source = array + select(is_inside, at, 0)
                target = panel.array + panel.at(Coordinate(row), Coordinate(column))
                if copier and not is_converted and 2 * width == VECTOR_BYTES:
                    copier.copy(code, target, source, is_inside)
                    return
                words = [select(is_inside, word, 0) for word in code.load_words(source, 0, width)]
                if is_converted:
                    values = unpacked(words, array.dtype)
                    words = [self._micro_kernel.staged(code, dtype, value) for value in values]
                code.store_words(target, 0, words)

    @contextlib.contextmanager
    def stream(
        self, turns: Value, source: Callable[[Value], tuple[Value, Matrix, Matrix]]
    ) -> Iterator[tuple[Value, Panel, Panel]]:
        """Open a loop over blocks of two matrices, which gives the turn and the blocks' panels.

        `source` says at which row of which matrices a turn's blocks start.
        """
        code, copier = self.code, self._micro_kernel.copier

        def panels(turn: Value) -> list[Panel]:
            stage = (turn % self.tile.stages).cast("int32")
            return [each.placed(each.array + stage * each.size) for each in self._streamed]

        def fill(turn: Value) -> None:
            first, *matrices = source(turn)
            for matrix, panel in zip(matrices, panels(turn), strict=True):
                self._copy(matrix, code.position(first), self.tile.columns, panel)

        if copier:
            fill(code.position(0))
            copier.commit(code)
        with code.loop(0, turns) as turn:
            if copier:
                copier.wait(code, 0)
            else:
                fill(turn)
            self._micro_kernel.publish(code)
            code.barrier()
            if copier:  # The next blocks arrive while these are multiplied.
                with code.when(turn + 1 < turns):
                    fill(turn + 1)
                copier.commit(code)
            first, second = panels(turn)
            yield turn, first, second
            if not copier:
                code.barrier()
        if copier:
            copier.wait(code, 0)  # In case there was no turn.

    def _tile(self, columns: int, depth: int) -> Tile:
        return self.tile._replace(columns=columns, depth=depth)

    def zeros(self, columns: int) -> Sums:
        return self._micro_kernel.zeros(self.code, self._tile(columns, 0), "float32", self._worker)

    def products(self, own: Sequence[Panel], streamed: Sequence[Panel]) -> list[Sums]:
        """Start to multiply each of the group's rows with each row of a block. Then `wait`."""
        depths, dtype = (self.blocking.depth, self.blocking.value_depth), self.blocking.dtype
        return [
            self._micro_kernel.product(
                self.code, self._tile(self.tile.columns, depth), dtype, self._worker, *panels
            )
            for depth, *panels in zip(depths, own, streamed, strict=False)
        ]

    def add_weighted(self, sums: Sums, weights: Grid, streamed: Panel, depth: int) -> None:
        """Start to add the rows of a block to each of the group's, with these weights."""
        code, micro_kernel, worker = self.code, self._micro_kernel, self._worker
        tile, right = self._tile(depth, self.tile.columns), streamed.transposed()
        dtype = self.blocking.dtype
        if micro_kernel.multiplies_registers:
            micro_kernel.multiply_registers(code, tile, dtype, worker, sums, weights, right)
            return
        code.barrier()
        for row, values in zip(self._own_rows, weights, strict=True):
            for run, part in by_runs(micro_kernel.columns(self.tile, worker), values):
                staged = [micro_kernel.staged(code, "float32", value) for value in part]
                code.store_vector(self._weights.array, self._weights.at(row, run.first), staged)
        code.barrier()
        micro_kernel.multiply(code, tile, dtype, worker, sums, self._weights, right)

    def wait(self, *sums: Sums) -> None:
        self._micro_kernel.wait(self.code, 0, [row for each in sums for row in each])

    def columns(self, first: Number) -> list[Value]:
        runs = self._micro_kernel.columns(self.tile, self._worker)
        return [run.first.value + first + step for run in runs for step in range(run.width)]

    def of_columns(self, array: Array) -> list[Value]:
        """Return this thread's part of a vector that has an element for each column of a block."""
        runs = self._micro_kernel.columns(self.tile, self._worker)
        return [x for at, width in runs for x in self.code.load_vector(array, at.value, width)]

    def _pairs(self, first: Value) -> list[list[tuple[Value, Value]]]:
        """Return the query and the key of each of this thread's scores."""
        order = -1 if self._rows_are_keys else 1
        return [[(row, column)[::order] for column in self.columns(first)] for row in self.rows]  # type: ignore[misc]

    def to_scores(self, sums: Sums, head: Value, first: Value) -> Grid:
        """Turn products into scores in place, and return the slope of each against its product."""
        code, op, pairs, slopes = self.code, self.op, self._pairs(first), []
        loaded: dict[str, Value] = {}

        def extra(operand: Operand, query: Value, key: Value) -> Value:
            index = minimum(query, self.queries - 1), minimum(key, self.keys - 1)
            at = operand.at(self.batch, head, *index)
            if (name := f"{operand.array.name} {at}") not in loaded:  # Most masks broadcast.
                loaded[name] = code.load(operand.array, at)
            return loaded[name]

        for scores, row in zip(sums, pairs, strict=True):
            slopes.append([constant(op.scale, "float32")] * len(row))
            for column, (variable, pair) in enumerate(zip(scores, row, strict=True)):
                score = variable * op.scale
                if op.soft_cap:
                    capped = code.let(call("tanh", score * (1 / op.soft_cap)))
                    score, slopes[-1][column] = (
                        capped * op.soft_cap,
                        (1 - capped * capped) * op.scale,
                    )
                if op.biased:
                    score += extra(self.given.bias, *pair)
                if op.masked:
                    score = select(extra(self.given.mask, *pair), score, -math.inf)
                code.assign(variable, score)
        self._hide(sums, pairs, first)
        return slopes

    def _hide(self, sums: Sums, pairs: list[list[tuple[Value, Value]]], first: Value) -> None:
        """Hide columns past the end, and keys in a query's future. Few blocks have any."""
        code, (rows, columns) = self.code, self.tile[:2]
        end, first_query, last_key = self.keys, self.first_row, first + (columns - 1)
        if self._rows_are_keys:
            end, first_query, last_key = self.queries, first, self.first_row + (rows - 1)
        is_ragged = end.known is None or end.known % columns != 0
        has_future = (last_key > first_query + self.offset) & self.op.causal
        with code.when((first + columns > end) & is_ragged | has_future):
            for scores, row in zip(sums, pairs, strict=True):
                for score, (query, key), column in zip(
                    scores, row, self.columns(first), strict=True
                ):
                    is_future = (key > query + self.offset) & self.op.causal
                    is_hidden = (column >= end) & is_ragged | is_future
                    code.assign(score, select(is_hidden, -math.inf, score))

    def exp(self, x: Value, factor: float = 1) -> Value:
        if self.blocking.dtype == "float32":
            return self.code.let(call("exp", x) * factor)
        power = x * math.log2(math.e)
        return self.code.let(call("fast_exp2", power if factor == 1 else power + math.log2(factor)))

    def dropout(self, head: Value, first: Value) -> Callable[[Grid], Grid]:
        """Return the function that drops some of a block's weights, and scales the others."""
        code, op = self.code, self.op
        if not op.dropout:
            return lambda values: values
        seed = [code.load(self.given.seed.array, self.given.seed.at(word)) for word in range(2)]
        queries, keys = self.queries.cast("uint32"), self.keys.cast("uint32")
        start = (self.batch * self.heads + head).cast("uint32") * queries

        def is_kept(query: Value, key: Value) -> Value:
            counter = (start + query.cast("uint32")) * keys + key.cast("uint32")
            words = *seed, counter, constant(0, "uint32")
            return code.let(functions.apply(code, "random_bits", "uint32", *words) >= op.threshold)

        kept = [[is_kept(*pair) for pair in row] for row in self._pairs(first)]
        return lambda values: [
            [select(keep, x * (1 / (1 - op.dropout)), 0) for keep, x in zip(*row, strict=True)]
            for row in zip(kept, values, strict=True)
        ]

    def along_rows(self, values: Grid, combine: Callable[[Value, Value], Value]) -> list[Value]:
        """Return, for each of this thread's rows, the combination of the whole block's values."""
        code, sharers = self.code, self.blocking.sharers

        def fold(terms: Sequence[Value]) -> Value:
            half = len(terms) // 2
            return code.let(combine(fold(terms[:half]), fold(terms[half:]))) if half else terms[0]

        own = list(map(fold, values))
        if sharers <= self._traits.subgroup_size:
            return [code.across_lanes(value, sharers, combine) for value in own]
        starts = [row.value * sharers for row in self._own_rows]
        for start, value in zip(starts, own, strict=True):
            code.store(self.exchange, start + code.thread % sharers, value)
        code.barrier()
        return [fold(code.load_vector(self.exchange, start, sharers)) for start in starts]

    def store_rows(self, matrix: Matrix, values: Grid) -> None:
        """Write the group's rows of a result."""
        code, (operand, head, length), dtype = self.code, matrix, self.blocking.dtype
        depth = operand.view.shape[3]
        padded, widest = self.blocking.padded(depth), operand.array.widest(depth)
        runs = self._micro_kernel.columns(self._tile(padded, 0), self._worker)
        for row, held in zip(self.rows, values, strict=True):
            with code.when(row < length):
                start = code.position(operand.at(self.batch, row, head))
                for (first, width), part in by_runs(runs, held):
                    if dtype in dtypes.HALVES:
                        part = [functions.pack(code, dtype, value) for value in part]
                    for step in range(0, width, width := min(width, widest)):
                        with code.when((first.value + step < depth) | (depth == padded)):
                            at = start + first.value + step
                            code.store_vector(operand.array, at, part[step : step + width])

    def visible_blocks(self) -> Value:
        """Return how many blocks of keys the group's queries may see."""
        end = self.keys
        if self.op.causal:
            end = maximum(minimum(end, self.first_row + self.tile.rows + self.offset), 0)
        if self.op.masked and self._has_cache:
            mask, count = self.given.mask, minimum(self.queries - self.first_row, self.tile.rows)

            def at(row: Value, key: Value) -> Value:
                return mask.at(self.batch, self.head, self.first_row + row, key)

            rows, threads = MaskRows(mask.array, mask.view, count, at), self.blocking.threads
            end = minimum(
                end, visible_keys(self.code, rows, end, threads, self._free_bytes, self._traits)
            )
        return self.code.position((end + (self.tile.columns - 1)) // self.tile.columns, "turns")

    def keys_and_values(self, turn: Value) -> tuple[Value, Matrix, Matrix]:
        head = self.head // self.heads_per_key
        key, value = (Matrix(operand, head, self.keys) for operand in self.given[1:3])
        return turn * self.tile.columns, key, value


def reach_of(view: View) -> int:
    return view.offset + sum(
        n * abs(step) for n, step in zip(view.shape, view.strides, strict=True)
    )
