"""Attention of few queries over a cache. A group takes a query's head, or a part of its keys.

A line of threads takes a run of keys from each block, a vector of depths for each thread, into a
running softmax of its own. Hidden keys, such as the unfilled part of a cache, are not read.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from gingham.compiler.kernels import CompositeKernel, View
from gingham.core import ops
from gingham.core.dtypes import HALVES
from gingham.core.extents import example_of
from gingham.core.ops import Node, Spec
from gingham.gpu.sizes import highest, power_above
from gingham.gpu.templates.attention.blocks import attention_of, reach_of
from gingham.gpu.templates.attention.masks import MaskRows, visible_keys
from gingham.gpu.templates.attention.means import (
    base_of,
    higher,
    inverse_of,
    share_of,
    statistics_of,
)
from gingham.gpu.templates.lanes import flips_between, store_sums
from gingham.gpu.templates.numbers import Numbers
from gingham.gpu.templates.weights import fetch, floats
from gingham.gpu.traits import GpuTraits
from gingham.kernel import functions
from gingham.kernel.builder import Builder
from gingham.kernel.statements import VECTOR_BYTES, Array, Routine
from gingham.kernel.values import Value, Variable, call, minimum, select

_VECTOR = 8  # Sixteen bytes of half floats.
_FEWEST_IN_FLIGHT, _IN_FLIGHT = 2, 8  # Keys, and values, that a thread asks for at once.
_TURNS = 8  # Over a full cache, if that takes no more at once.


@dataclass(frozen=True)
class AttentionParts(ops.Attention):
    """Attention over each of `parts` sets of the keys, which take turns in short runs.

    The results are the fields of an `AttentionPart`, stacked.
    """

    parts: int = 1

    def infer(self, *inputs: Node) -> list[Spec]:
        batch, queries, heads, _ = inputs[0].shape
        rows = self.parts, batch, queries, heads
        return [Spec((*rows, n), "float32") for n in (inputs[2].shape[3], 1, 1)]


def suits_decoding(kernel: CompositeKernel, traits: GpuTraits) -> bool:
    query, key, value = kernel.inputs[:3]
    return (
        query.dtype in ("float32", *HALVES)
        and not attention_of(kernel).dropout
        and max(key.shape[3], value.shape[3]) <= _VECTOR * traits.group_size
        and all(x.strides[3] == 1 and x.shape[3] % _VECTOR == 0 for x in (query, key, value))
    )


def write_decoding(kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits) -> Routine:
    return _DecodingWriter(kernel, arrays, traits).routine()


class _DecodingWriter:
    def __init__(self, kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits) -> None:
        self._op, self._traits, self._threads = attention_of(kernel), traits, traits.group_size
        self._views, self._arrays = (
            self._op.named(x[: len(kernel.inputs)]) for x in (kernel.inputs, arrays)
        )
        self._results = arrays[len(kernel.inputs) :]
        reach = highest(*map(reach_of, kernel.inputs), kernel.results[0].size)
        self._code = code = Builder(arrays, reach)
        self._numbers = Numbers(code, are_fixed=False)
        batch, queries, heads, _ = self._views.query.shape
        self._parts = self._op.parts if isinstance(self._op, AttentionParts) else 1
        self._row, self._part = code.split(code.group, [self._parts])
        self._part *= int(self._parts > 1)
        self._rows = batch * queries * heads
        self._batch, self._query, self._head = code.split(self._row, [queries, heads])
        self._key_head = code.position(self._head // (heads // self._views.key.shape[2]))
        self._depth = self._views.value.shape[3]
        self._across = power_above(max(self._depth, self._views.key.shape[3]) // _VECTOR)
        self._down = self._threads // self._across
        # Short runs keep more lines at work, while a cache is mostly empty.
        run = example_of(self._views.key.shape[1]) // (self._parts * self._down * _TURNS)
        self._run = min(max(power_above(run), _FEWEST_IN_FLIGHT), _IN_FLIGHT)
        self._has_lanes = self._across <= traits.subgroup_size
        self._line, self._vector = code.split(code.thread, [self._across])
        self._shared = code.local("float32", self._threads * _VECTOR)
        after = 4 * self._threads * _VECTOR
        self._peaks = code.local("float32", self._down, after)
        self._totals = code.local("float32", self._down, after + max(4 * self._down, VECTOR_BYTES))

    def _position(self, view: View, *coordinates: Value) -> Value:
        position = self._numbers.one(view.offset, "offset")
        for pair in zip(coordinates, self._numbers.row(view.strides, "stride"), strict=False):
            position += operator.mul(*pair)
        return position

    def _fetch(self, name: str, row: Value, head: Value) -> list[Value]:
        """Return this thread's words of a row. Past its depth, the last are read again."""
        view, array = getattr(self._views, name), getattr(self._arrays, name)
        depth = minimum(self._vector * _VECTOR, view.shape[3] - _VECTOR)
        position = self._position(view, self._batch, row, head) + depth
        return fetch(self._code, array, position, _VECTOR, view.offset, *view.strides[:3])

    def routine(self) -> Routine:
        code, views = self._code, self._views
        keys = code.argument(views.key.shape[1], "keys")
        if self._op.causal:
            seen = self._query + 1
            if views.offset:
                offset = code.load(self._arrays.offset, code.size(views.offset.offset, "offset"))
                seen += minimum(offset.cast(code.index), keys)
            keys = code.position(minimum(keys, seen), "keys")
        step = self._down * self._parts * self._run
        query = floats(code, self._fetch("query", self._query, self._head), views.query.dtype)
        if self._op.masked and example_of(views.key.shape[1]) > 2 * step:
            where = views.mask, self._batch, self._head, self._query
            row = MaskRows(
                self._arrays.mask, views.mask, 1, lambda _, key: self._position(*where, key)
            )
            end = visible_keys(code, row, keys, self._threads, 0, self._traits)
            keys = code.position(minimum(keys, end), "keys")
        peak = code.variable("float32", -math.inf, "peak")
        total, *means = (code.variable("float32", 0, "sum") for _ in range(1 + _VECTOR))
        with code.loop(0, keys, step) as first:
            run = self._line * self._parts + self._part
            own = [code.position(first + run * self._run + n) for n in range(self._run)]
            is_seen = [self._is_seen(key, keys) for key in own]
            # The first key is read in place of a hidden one, so that no load waits for a branch.
            read = [code.position(select(*pair, 0)) for pair in zip(is_seen, own, strict=True)]
            parts = [code.variable("float32", 0, "score") for _ in own]
            values = [[code.variable("float32", 0, "value") for _ in means] for _ in own]
            with code.when(sees_any := code.let(functools.reduce(operator.or_, is_seen))):
                self._read(query, read, parts, values)
            products = self._added_across(parts)
            with code.when(sees_any):
                scores = list(map(self._score, products, read, is_seen))
                self._take(scores, is_seen, values, peak, total, means)
        self._finish(peak, total, means)
        return code.finish("decoding", self._rows * self._parts, self._threads)

    def _is_seen(self, key: Value, keys: Value) -> Value:
        code, is_seen = self._code, key < keys
        if self._op.masked:
            where = self._batch, self._head, self._query, select(is_seen, key, 0)
            is_seen &= code.load(self._arrays.mask, self._position(self._views.mask, *where))
        return code.let(is_seen)

    def _read(
        self,
        query: list[Value],
        keys: list[Value],
        parts: list[Variable],
        values: list[list[Variable]],
    ) -> None:
        """Give `parts` this thread's share of each key's product, and `values` its vectors."""
        code, views = self._code, self._views
        fetched = [[self._fetch(x, key, self._key_head) for x in ("key", "value")] for key in keys]
        is_inside = self._vector * _VECTOR < views.key.shape[3]
        for part, vector, (key, value) in zip(parts, values, fetched, strict=True):
            for pair in zip(query, floats(code, key, views.key.dtype), strict=True):
                code.assign(part, call("fma", *pair, part))
            code.assign(part, select(is_inside, part, 0.0))
            for variable, each in zip(vector, floats(code, value, views.value.dtype), strict=True):
                code.assign(variable, each)

    def _added_across(self, parts: Sequence[Value]) -> list[Value]:
        """Give every thread of a line the sums of all their parts."""
        code, across = self._code, self._across
        if self._has_lanes:
            return [code.across_lanes(part, across, operator.add) for part in parts]
        code.store_vector(self._shared, code.thread * self._run, parts)
        code.barrier()
        totals = [code.variable("float32", 0, "score") for _ in parts]
        with code.loop(self._line * across, (self._line + 1) * across) as other:
            terms = code.load_vector(self._shared, other * self._run, self._run)
            for total, term in zip(totals, terms, strict=True):
                code.assign(total, total + term)
        code.barrier()
        return [*totals]

    def _score(self, product: Value, key: Value, is_seen: Value) -> Value:
        code, op, score = self._code, self._op, product * self._op.scale
        if op.soft_cap:
            score = call("tanh", score * (1 / op.soft_cap)) * op.soft_cap
        if op.biased:
            where = self._batch, self._head, self._query, key
            score += code.load(self._arrays.bias, self._position(self._views.bias, *where))
        return code.let(select(is_seen, score, -math.inf))

    def _take(
        self,
        scores: list[Value],
        is_seen: list[Value],
        values: list[list[Variable]],
        peak: Variable,
        total: Variable,
        means: list[Variable],
    ) -> None:
        """Take some keys into the running softmax. A hidden one's value counts as zero."""
        code = self._code
        top: Value = peak
        for score in scores:  # Each is named, since C spells an operand out four times.
            top = code.let(higher(top, score))
        base = base_of(code, top)
        earlier = code.let(total * self._exp(peak - base))
        raised = [code.let(self._exp(score - base)) for score in scores]
        code.assign(total, sum(raised, earlier))
        inverse = inverse_of(code, total)
        share = share_of(code, earlier, total, inverse)
        for mean in means:
            code.assign(mean, mean * share)
        for each, seen, vector in zip(raised, is_seen, values, strict=True):
            weight = code.let(each * inverse)
            with code.when(seen):
                for mean, value in zip(means, vector, strict=True):
                    code.assign(mean, call("fma", weight, value, mean))
        code.assign(peak, top)

    def _exp(self, x: Value) -> Value:
        """The kernel runs once, and waits for each of its instructions to arrive."""
        if self._views.query.dtype in HALVES:
            return call("fast_exp2", x * math.log2(math.e))
        return call("exp", x)

    def _finish(self, own_peak: Value, own_total: Value, own_means: Sequence[Value]) -> None:
        """Take the weighted mean of the lines' means, first within each subgroup."""
        code, width = self._code, self._across * _VECTOR
        met = min(max(self._traits.subgroup_size // self._across, 1), self._down)
        flips, band, top = flips_between(self._across, met), self._line // met, own_peak
        for flip in flips:
            top = code.let(higher(top, code.shuffled(top, flip)))
        total = own = code.let(own_total * self._exp(own_peak - base_of(code, top)))
        for flip in flips:
            total = code.let(total + code.shuffled(total, flip))
        share = code.let(own * inverse_of(code, total))
        terms = [code.let(each * share) for each in own_means]
        store_sums(code, self._shared, band * width + self._vector * _VECTOR, terms, flips)
        with code.when((code.thread % (met * self._across)).equals(0)):
            code.store(self._peaks, band, top)
            code.store(self._totals, band, total)
        code.barrier()

        with code.loop(code.thread, self._depth, self._threads) as depth:
            self._store(depth, *self._of_all_bands(self._down // met, depth))

    def _of_all_bands(self, bands: int, depth: Value) -> tuple[Value, Value, Value]:
        """Return the mean at one depth, the highest score and the sum of weights."""
        code, top = self._code, self._code.variable("float32", -math.inf, "top")
        total, output = (code.variable("float32", 0, "total") for _ in range(2))
        with code.loop(0, bands, unroll=_VECTOR) as band:
            code.assign(top, higher(top, code.load(self._peaks, band)))
        base = base_of(code, top)

        def total_of(band: Value) -> Value:
            return code.load(self._totals, band) * self._exp(code.load(self._peaks, band) - base)

        with code.loop(0, bands, unroll=_VECTOR) as band:
            code.assign(total, total + total_of(band))
        inverse = inverse_of(code, total)
        with code.loop(0, bands, unroll=_VECTOR) as band:
            mean = code.load(self._shared, band * (self._across * _VECTOR) + depth)
            code.assign(output, call("fma", total_of(band) * inverse, mean, output))
        return output, top, total

    def _store(self, depth: Value, output: Value, top: Value, total: Value) -> None:
        code, dtype = self._code, self._views.query.dtype
        _, queries, heads, _ = self._views.query.shape
        if self._parts > 1:
            row = place = self._part * code.size(self._rows, "rows") + self._row
            statistics = top, total
        else:
            row, place = self._row, (self._batch * heads + self._head) * queries + self._query
            statistics = statistics_of(code, top, total)
            output = functions.pack(code, dtype, output) if dtype in HALVES else output
        code.store(self._results[0], row * self._depth + depth, output)
        with code.when(depth.equals(0)):
            for array, value in zip(self._results[1:], statistics, strict=True):
                code.store(array, place, value)
