"""Attention of few queries over a cache. A group takes one query of one head.

For each block of keys, a thread scores one key, and then takes a vector of some values into a
running softmax of its own. Keys that are hidden, as the unfilled part of a cache is, are not read.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from gingham.compiler.kernels import CompositeKernel, View
from gingham.dtypes import HALVES
from gingham.gpu.sizes import power_above
from gingham.gpu.templates.attention.blocks import attention_of
from gingham.gpu.templates.weights import fetch, floats
from gingham.gpu.traits import GpuTraits
from gingham.kernel import functions
from gingham.kernel.builder import Builder
from gingham.kernel.statements import VECTOR_BYTES, Array, Routine
from gingham.kernel.values import Value, call, constant, minimum, select

_VECTOR = 8  # Sixteen bytes of half floats.
_IN_FLIGHT = 8  # Loads that a thread starts before it needs the first.


def suits_decoding(kernel: CompositeKernel, traits: GpuTraits) -> bool:
    query, key, value = kernel.inputs[:3]
    return (
        query.dtype in ("float32", *HALVES)
        and not attention_of(kernel).dropout
        and value.shape[3] <= _VECTOR * traits.group_size
        and all(x.strides[3] == 1 and x.shape[3] % _VECTOR == 0 for x in (query, key, value))
    )


def write_decoding(kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits) -> Routine:
    return _DecodingWriter(kernel, arrays, traits.group_size).routine()


class _DecodingWriter:
    def __init__(self, kernel: CompositeKernel, arrays: Sequence[Array], threads: int) -> None:
        self._op, self._threads = attention_of(kernel), threads
        self._views, self._arrays = (
            self._op.named(x[: len(kernel.inputs)]) for x in (kernel.inputs, arrays)
        )
        self._results = arrays[len(kernel.inputs) :]
        reach = max(
            view.offset
            + sum(n * abs(step) for n, step in zip(view.shape, view.strides, strict=True))
            for view in kernel.inputs
        )
        self._code = code = Builder(arrays, max(reach, kernel.results[0].size))
        _, queries, heads, _ = self._views.query.shape
        self._batch, self._query, self._head = code.split(code.group, [queries, heads])
        self._key_head = code.position(self._head // (heads // self._views.key.shape[2]))
        self._depth = self._views.value.shape[3]
        self._across = power_above(self._depth // _VECTOR)
        self._down = threads // self._across
        self._line, self._vector = code.split(code.thread, [self._across])
        self._scores = code.local("float32", threads)
        after = max(4 * threads, VECTOR_BYTES)  # Each array starts on a whole vector.
        self._statistics = code.local("float32", 2 * self._down, after)
        self._sums = code.local("float32", threads * _VECTOR, after + 8 * self._down)

    def _position(self, view: View, *coordinates: Value) -> Value:
        code, position = self._code, constant(0, "int32")
        for coordinate, stride in zip(coordinates, view.strides, strict=False):
            position += coordinate * (
                stride if stride in (0, 1) else code.argument(stride, "stride")
            )
        return position + code.argument(view.offset, "offset")

    def _run(self, name: str, position: Value) -> list[Value]:
        view, array = getattr(self._views, name), getattr(self._arrays, name)
        words = fetch(self._code, array, position, _VECTOR, view.offset, *view.strides[:3])
        return floats(self._code, words, view.dtype)

    def routine(self) -> Routine:
        code, views, threads = self._code, self._views, self._threads
        keys = code.argument(views.key.shape[1], "keys")
        if self._op.causal:
            seen = self._query + 1
            if views.offset:
                offset = code.load(self._arrays.offset, views.offset.offset)
                seen += minimum(offset.cast(code.index), keys)
            keys = code.position(minimum(keys, seen), "keys")
        peak, total = (
            code.variable("float32", -math.inf, "peak"),
            code.variable("float32", 0, "total"),
        )
        sums = [code.variable("float32", 0, "sum") for _ in range(_VECTOR)]
        with code.loop(0, keys, threads) as first:
            code.store(self._scores, code.thread, self._score(first + code.thread, keys))
            code.barrier()
            run = min(_IN_FLIGHT, self._across)
            with (
                code.when(self._vector * _VECTOR < self._depth),
                code.loop(self._line * self._across, (self._line + 1) * self._across, run) as own,
            ):
                scores = [code.load(self._scores, own + n) for n in range(run)]
                highest: Value = peak
                for score in scores:
                    highest = code.let(call("max_or_nan", highest, score))
                is_seen = [code.let(score.differs(-math.inf)) for score in scores]
                with code.when(functools.reduce(operator.or_, is_seen)):
                    values = [self._value(first + own + n, is_seen[n]) for n in range(run)]
                    fading = code.let(call("exp", peak - highest))
                    for variable in (total, *sums):
                        code.assign(variable, variable * fading)
                    for score, vector in zip(scores, values, strict=True):
                        weight = code.let(call("exp", score - highest))
                        code.assign(total, total + weight)
                        for variable, value in zip(sums, vector, strict=True):
                            code.assign(variable, call("fma", weight, value, variable))
                    code.assign(peak, highest)
            code.barrier()
        self._finish(peak, total, sums)
        return code.finish("decoding", math.prod(views.query.shape[:3]), threads)

    def _score(self, key: Value, keys: Value) -> Value:
        code, op, views = self._code, self._op, self._views
        score, where = (
            code.variable("float32", -math.inf, "score"),
            (self._batch, self._head, self._query),
        )
        is_seen = code.variable("bool", key < keys, "is_seen")
        if op.masked:
            with code.when(is_seen):
                code.assign(
                    is_seen, code.load(self._arrays.mask, self._position(views.mask, *where, key))
                )
        with code.when(is_seen):
            query = code.position(self._position(views.query, self._batch, self._query, self._head))
            start = code.position(self._position(views.key, self._batch, key, self._key_head))
            code.assign(score, 0)
            with code.loop(0, views.key.shape[3], _VECTOR, _IN_FLIGHT) as depth:
                pairs = zip(
                    self._run("query", query + depth), self._run("key", start + depth), strict=True
                )
                for pair in pairs:
                    code.assign(score, call("fma", *pair, score))
            code.assign(score, score * op.scale)
            if op.soft_cap:
                code.assign(score, call("tanh", score * (1 / op.soft_cap)) * op.soft_cap)
            if op.biased:
                bias = code.load(self._arrays.bias, self._position(views.bias, *where, key))
                code.assign(score, score + bias)
        return score

    def _value(self, key: Value, is_seen: Value) -> list[Value]:
        """A hidden key's value is zero. The first is read in its place, so that no load waits."""
        start = self._position(
            self._views.value, self._batch, select(is_seen, key, 0), self._key_head
        )
        return [select(is_seen, x, 0.0) for x in self._run("value", start + self._vector * _VECTOR)]

    def _finish(self, own_peak: Value, own_total: Value, own_sums: Sequence[Value]) -> None:
        code, down, dtype = self._code, self._down, self._views.query.dtype
        code.store_vector(self._sums, code.thread * _VECTOR, own_sums)
        with code.when(self._vector.equals(0)):
            code.store_vector(self._statistics, 2 * self._line, [own_peak, own_total])
        code.barrier()
        with code.loop(code.thread, self._depth, self._threads) as depth:
            highest = code.variable("float32", -math.inf, "peak")
            with code.loop(0, down, unroll=_IN_FLIGHT) as line:
                code.assign(
                    highest, call("max_or_nan", highest, code.load(self._statistics, 2 * line))
                )
            sees_none = code.let(highest.equals(-math.inf))
            peak = code.let(select(sees_none, 0.0, highest))
            total, output = (code.variable("float32", 0, "sum") for _ in range(2))
            with code.loop(0, down, unroll=_IN_FLIGHT) as line:
                line_peak, line_total = code.load_vector(self._statistics, 2 * line, 2)
                factor = code.let(call("exp", line_peak - peak))
                part = code.load(self._sums, line * self._across * _VECTOR + depth)
                code.assign(total, call("fma", line_total, factor, total))
                code.assign(output, call("fma", part, factor, output))
            inverse_sum = code.let(select(sees_none, 0.0, 1 / total))
            result = output * inverse_sum
            result = functions.pack(code, dtype, result) if dtype in HALVES else result
            code.store(self._results[0], code.group * self._depth + depth, result)
            with code.when(depth.equals(0)):
                _, queries, heads, _ = self._views.query.shape
                row = (self._batch * heads + self._head) * queries + self._query
                code.store(self._results[1], row, peak)
                code.store(self._results[2], row, inverse_sum)
