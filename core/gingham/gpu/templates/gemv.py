"""The template for a product of few rows, which reads each weight once, as it is stored.

A group owns a strip of columns for their whole depth, so it can run the epilogue. Its threads take
blocks of weights straight into registers, and add up their sums at the end in a fixed order.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from gingham.compiler.kernels import Anchored
from gingham.compiler.lowered import Anchor
from gingham.core.dtypes import FLOATS, DType
from gingham.core.extents import is_open
from gingham.core.ops import Node, Spec
from gingham.gpu.sizes import ceiling, highest, power_below
from gingham.gpu.templates.compensation import add_compensated, settle
from gingham.gpu.templates.evaluation import Evaluation, reach_of
from gingham.gpu.templates.numbers import Numbers, bytes_for
from gingham.gpu.templates.weights import (
    StoredWeights,
    fetch,
    floats,
    integers,
    raised,
    raised_by,
    transposed,
)
from gingham.gpu.traits import GpuTraits
from gingham.kernel.builder import Builder
from gingham.kernel.statements import Array, Routine
from gingham.kernel.values import Value, Variable, call, constant, minimum, select

BLOCK = 8
"""A thread's columns, and the fewest depths that it takes at a time: 16 bytes of half floats."""

_PLAIN_TURNS = 8  # A plain sum of so many blocks loses a few bits at most.
_HUGE = 2.0**64  # Inputs up to this leave room for any sum of their products with codes.

_Sums = list[list[Variable]]


@dataclass(frozen=True)
class Gemv(Anchor):
    """`x @ weights`, in float32 or int32."""

    rows: int
    weights: StoredWeights
    width: int  # Of a group's strip.

    @property
    def groups(self) -> int:
        return ceiling(self.weights.columns, self.width)

    def infer(self, x: Node, *stored: Node) -> Spec:
        return Spec((self.rows, self.weights.columns), "int32" if x.dtype == "int8" else "float32")


def argument_bytes(kernel: Anchored) -> int:
    assert isinstance(kernel.op, Gemv)
    return 4 + 4 * is_open([kernel.op.rows]) + bytes_for(kernel.epilogue, are_fixed=True)


def write_gemv(kernel: Anchored, arrays: Sequence[Array], traits: GpuTraits) -> Routine:
    return _GemvWriter(kernel, arrays, traits).routine()


class _GemvWriter:
    def __init__(self, kernel: Anchored, arrays: Sequence[Array], traits: GpuTraits) -> None:
        op, threads, self._has_dots = kernel.op, traits.group_size, traits.has_byte_dots
        assert isinstance(op, Gemv)
        self._op, self._epilogue, self._threads = op, kernel.epilogue, threads
        self._weights = weights = op.weights
        self._x_dtype = kernel.input_dtypes[0]
        self._sums: DType = "int32" if self._x_dtype == "int8" else "float32"
        # One subtraction can lower a code and take off its zero, unless that would round the zero.
        self._stays_raised = weights.is_scaled and weights.views[2].dtype not in FLOATS
        reaches = [
            view.offset
            + sum(n * stride for n, stride in zip(view.shape, view.strides, strict=True))
            for view in weights.views
        ]
        x, stored, *others = arrays
        # A narrow strip has only a part of each line, and neighbouring groups have the rest.
        arrays = x, replace(stored, is_streamed=not stored.is_aliased), *others
        self._code = code = Builder(arrays, highest(reach_of(kernel.epilogue), *reaches))
        self._numbers = Numbers(code, are_fixed=True)
        # If the rows are open, a thread has sums for the most. Those past the end repeat the first.
        count = self._numbers.one(op.rows, "rows")
        held = traits.costs.most_gemv_rows if is_open([op.rows]) else op.rows
        self._exists = [code.let(count > row) for row in range(held)]
        self._rows = [
            code.position(select(exists, row, 0)) for row, exists in enumerate(self._exists)
        ]
        self._across = min(op.width // BLOCK, threads)
        self._down = threads // self._across
        # Neighbouring threads read neighbouring weights.
        if weights.is_transposed:
            self._vector, self._line = code.split(code.thread, [self._down])
        else:
            self._line, self._vector = code.split(code.thread, [self._across])
        # Twice the depths of nibbles keep as many bytes on their way.
        is_narrow = weights.packed_axis is not None and len(self._rows) == 1
        is_deep = weights.depth % (2 * BLOCK) == 0 and weights.depth >= 2 * BLOCK * self._down
        self._deep = 2 * BLOCK if is_narrow and is_deep else BLOCK
        self._partials = code.local(self._sums, threads * BLOCK)
        self._totals = code.local(
            self._sums, max(threads, BLOCK * self._across), 4 * threads * BLOCK
        )

    def routine(self) -> Routine:
        op, code, span = self._op, self._code, self._across * BLOCK
        with code.loop(0, op.width, span) as passed:  # Once, unless groups are very small.
            left = code.position(code.group * op.width + passed, "left")
            column = code.position(left + self._vector * BLOCK, "column")
            epilogues = [self._started_epilogues(row, left) for row in self._rows]
            totals = self._zeros()
            with code.when(
                (column < op.weights.columns) & (self._line * self._deep < op.weights.depth)
            ):
                self._walk(totals, column)
            for sums, own, exists in zip(totals, epilogues, self._exists, strict=True):
                self._finish(sums, left, own, exists)
        return code.finish("gemv", op.groups, self._threads)

    def _zeros(self) -> _Sums:
        rows = self._rows
        return [[self._code.variable(self._sums, 0, "sum") for _ in range(BLOCK)] for _ in rows]

    def _walk(self, totals: _Sums, column: Value) -> None:
        """Each turn fetches the next block first. A compiler would space the loads out."""
        code, depth, step = self._code, self._weights.depth, self._down * self._deep
        first = code.position(self._line * self._deep, "k")
        if depth <= step:
            self._block(totals, self._fetch(first, column), column)
            return
        held = [
            [code.variable(x.dtype, x, "next") for x in run] for run in self._fetch(first, column)
        ]
        # Narrower weights have lost more than a plain sum does.
        is_compensated = self._weights.views[0].dtype == "float32" and depth > _PLAIN_TURNS * step
        errors = self._zeros() if is_compensated else []
        with code.loop(first, depth, step) as k:
            block = [[code.let(word) for word in run] for run in held]
            with code.when(k + step < depth):
                for variable, word in zip(
                    chain(*held), chain(*self._fetch(k + step, column)), strict=True
                ):
                    code.assign(variable, word)
            sums = self._zeros() if is_compensated else totals
            self._block(sums, block, column)
            for row in zip(totals, errors, sums, strict=False):
                add_compensated(code, *row)
        for own, lost in zip(totals, errors, strict=False):
            settle(code, own, lost)

    def _fetch(self, k: Value, column: Value) -> list[list[Value]]:
        """Return words: of the groups, of each row of x, and then of each line of weights."""
        code, weights, deep = self._code, self._weights, self._deep
        groups = weights.fetch_groups(code, k, deep) if weights.is_scaled else []
        xs = [
            fetch(code, code.arrays[0], k + row * weights.depth, deep, weights.depth)
            for row in self._rows
        ]
        first, count = (k // 2, deep // 2) if weights.packed_axis == 0 else (k, deep)
        if weights.is_transposed:
            lines = [weights.fetch_line(code, n, first, count) for n in self._columns(column)]
        else:
            lines = [weights.fetch_columns(code, first + n, column, BLOCK) for n in range(count)]
        return [groups, *xs, *lines]

    def _by_depth(self, lines: list[list[Value]]) -> list[list[Value]]:
        """Return a block by depth and then by column, before any scaling."""
        stored, plain = self._weights, integers if self._sums == "int32" else floats
        decode = raised if self._stays_raised else plain
        runs = [decode(self._code, words, stored.views[0].dtype, stored.bits) for words in lines]
        if stored.is_transposed:
            return [list(each) for each in zip(*runs, strict=True)]
        return (
            [run[half::2] for run in runs for half in (0, 1)] if stored.packed_axis == 0 else runs
        )

    def _block(self, totals: _Sums, fetched: list[list[Value]], column: Value) -> None:
        code, (groups, *rest), rows = self._code, fetched, len(self._rows)
        weights_dtype = self._weights.views[0].dtype
        are_bytes = self._x_dtype == weights_dtype == "int8" and self._weights.packed_axis is None
        if self._has_dots and are_bytes and all(x.dtype == "uint32" for x in chain(*rest)):
            self._dot(totals, rest[:rows], rest[rows:])
            return
        decode = integers if self._sums == "int32" else floats
        xs = [list(map(code.let, decode(code, words, self._x_dtype))) for words in rest[:rows]]
        weights = self._by_depth(rest[rows:])
        if not groups:
            self._multiply(totals, xs, weights)
            return

        scaling = self._scaling(groups[0], column)
        differences = constant(0, "int32")
        for group in groups[1:]:
            differences |= group ^ groups[0]
        scale_can_wait = differences.equals(0)
        if self._x_dtype != "float16":
            sizes = [call("abs", x) for x in chain(*xs)]
            scale_can_wait &= sum(sizes[1:], sizes[0]) < _HUGE
        with code.when(scale_can_wait):
            sums, (scales, zeros) = self._zeros(), zip(*scaling, strict=True)
            self._multiply(sums, xs, [list(map(operator.sub, line, zeros)) for line in weights])
            for row, own in zip(totals, sums, strict=True):
                for total, part, scale in zip(row, own, scales, strict=True):
                    code.assign(total, call("fma", part, scale, total))
        with code.otherwise():
            for line, (group, codes) in enumerate(zip(groups, weights, strict=True)):
                pairs = zip(codes, self._scaling(group, column), strict=True)
                scaled = [code.let((each - zero) * scale) for each, (scale, zero) in pairs]
                self._multiply(totals, [x[line : line + 1] for x in xs], [scaled])

    def _dot(self, totals: _Sums, xs: list[list[Value]], lines: list[list[Value]]) -> None:
        """Multiply four depths of bytes at a time."""
        code, columns = self._code, lines
        if not self._weights.is_transposed:
            quads = [zip(*lines[k : k + 4], strict=True) for k in range(0, len(lines), 4)]
            by_depth = [[w for words in quad for w in transposed(code, words)] for quad in quads]
            columns = [list(each) for each in zip(*by_depth, strict=True)]
        for row, x in zip(totals, xs, strict=True):
            for total, words in zip(row, columns, strict=True):
                for pair in zip(x, words, strict=True):
                    code.assign(total, total + call("dot_bytes", *pair))

    def _multiply(self, totals: _Sums, xs: list[list[Value]], weights: list[list[Value]]) -> None:
        for line, vector in enumerate(weights):
            for index, weight in enumerate(map(self._code.let, vector)):
                for row, x in zip(totals, xs, strict=True):
                    terms = x[line], weight, row[index]
                    is_exact = self._sums == "int32"
                    total = terms[0] * terms[1] + terms[2] if is_exact else call("fma", *terms)
                    self._code.assign(row[index], total)

    def _columns(self, column: Value) -> list[Value]:
        """Past the last column, whose sums are dropped, the last is read again."""
        last, is_whole = self._weights.columns - 1, self._weights.columns % BLOCK == 0
        return [column + n if is_whole else minimum(column + n, last) for n in range(BLOCK)]

    def _scaling(self, group: Value, column: Value) -> list[tuple[Value, Value]]:
        code, weights = self._code, self._weights
        pairs = weights.scaling(code, weights.fetch_scaling(code, group, self._columns(column)))
        if not self._stays_raised:
            return pairs
        excess = raised_by(weights.views[0].dtype, weights.bits)
        return [(scale, code.let(zero + excess)) for scale, zero in pairs]

    def _finish(
        self,
        sums: Sequence[Value],
        left: Value,
        epilogues: list[tuple[Value, Evaluation]],
        exists: Value,
    ) -> None:
        """Add up the threads' sums in two rounds, and run the epilogue on them."""
        code, threads, span = self._code, self._threads, self._across * BLOCK
        helpers = max(1, threads // span)

        def total_of(array: Array, first: Value, count: int, step: int) -> Value:
            total = code.variable(self._sums, 0, "total")
            with code.loop(0, count, unroll=power_below(min(count, BLOCK))) as turn:
                code.assign(total, total + code.load(array, first + turn * step))
            return code.let(total)

        code.store_vector(self._partials, self._line * span + self._vector * BLOCK, sums)
        code.barrier(orders_global=True)  # Idle threads have read what an epilogue may overwrite.
        with code.loop(code.thread, helpers * span, threads) as own:
            part = total_of(self._partials, own, self._down // helpers, helpers * span)
            code.store(self._totals, own, part)
        code.barrier()
        for own, epilogue in epilogues:
            with code.when(exists & (own < minimum(span, self._weights.columns - left))):
                total = [total_of(self._totals, own, helpers, span)]
                epilogue.values |= dict.fromkeys(self._epilogue.indices_of("product"), total)
                epilogue.run(self._epilogue.indices_of("store"))

    def _started_epilogues(self, row: Value, left: Value) -> list[tuple[Value, Evaluation]]:
        """Return a thread's places in a strip, each with what its epilogue loads on its way."""
        code, nest, span, started = self._code, self._epilogue, self._across * BLOCK, []
        inner = self._numbers.row(nest.extents[1:-1], "extent")
        outer = code.split(row, inner) if nest.extents[1:] else []
        for first in range(0, span, self._threads):
            own = code.position(code.thread + first)
            column = code.position(minimum(left + own % span, self._weights.columns - 1))
            epilogue = Evaluation(self._numbers, nest, 1, dict(enumerate([*outer, column])))
            epilogue.preload()
            started.append((own, epilogue))
        return started
