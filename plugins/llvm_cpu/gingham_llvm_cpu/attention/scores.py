"""What the attention kernels share: their numbers, their operands, and the formula of a score."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from gingham.plugin import DType, dtypes, ops
from gingham.plugin.compiler import CompositeKernel
from gingham_llvm_cpu import maths
from gingham_llvm_cpu.attention.lowering import FLOAT, Flash
from gingham_llvm_cpu.functions import FUNCTIONS
from gingham_llvm_cpu.ir import INDEX, Module, Value
from gingham_llvm_cpu.tasks import Task

_RANK = 4


class Numbers(NamedTuple):
    """The first numbers of a kernel. Four strides in bytes follow for each input."""

    multiply: Any
    pack_right: Any
    pack_left: Any
    batches: Any
    queries: Any
    keys: Any
    key_heads: Any
    group: Any  # The heads for each key head.
    depth: Any
    value_depth: Any
    block_rows: Any
    block_keys: Any
    parts: Any
    seats: Any  # The tasks that take turns at one part's sums, in as many rounds.
    round: Any
    threshold: Any
    scale: Any  # This and the rest are the bits of a float32.
    soft_cap: Any
    kept_scale: Any


def variant(op: ops.Attention) -> ops.Attention:
    """Return an attention with the same code as `op`, and none of its numbers."""
    dropout, soft_cap = 0.5 if op.dropout else 0.0, 1.0 if op.soft_cap else 0.0
    return ops.Attention(1.0, op.causal, op.biased, op.masked, op.has_offset, dropout, soft_cap)


def attention_numbers(
    kernel: CompositeKernel, block_rows: int, block_keys: int, seats: int = 1, round: int = 0
) -> list[int]:
    """Return those that follow the addresses of the GEMM's routines."""
    flash = kernel.op
    assert isinstance(flash, Flash)
    op, (query, _, value, *_) = flash.attention, kernel.inputs
    (batches, queries, heads, depth), (_, keys, key_heads, value_depth) = query.shape, value.shape
    floats = np.array([op.scale, op.soft_cap, 1 / (1 - op.dropout)], FLOAT).view("int32").tolist()
    sizes = batches, queries, keys, key_heads, heads // key_heads, depth, value_depth
    numbers = [*sizes, block_rows, block_keys, flash.parts, seats, round, op.threshold, *floats]
    for view in kernel.inputs:
        numbers += [n * dtypes.itemsize(view.dtype) for n in (*view.strides, *[0] * _RANK)[:_RANK]]
    return numbers


class Array(NamedTuple):
    start: Value
    strides: list[Value]

    def offset(self, *index: Value | int) -> Value:
        first, *rest = [i * stride for i, stride in zip(index, self.strides, strict=False)]
        return sum(rest, first)

    def at(self, *index: Value | int) -> Value:
        return self.start.at(self.offset(*index))


class AttentionTask(Task):
    """A task works on one key head of one sample. `piece` tells it from the others that do."""

    def __init__(self, module: Module, op: ops.Attention, inputs: int) -> None:
        super().__init__(module, Numbers)
        self.op, function, given = op, self.function, self.given
        strides = self.numbers.at(len(Numbers._fields), INDEX)
        self.arrays = op.named(
            [
                Array(self.pointers.pointer(n), [strides[n * _RANK + a] for a in range(_RANK)])
                for n in range(inputs)
            ]
        )
        self.results = [self.pointers.pointer(inputs + n) for n in range(3)]
        self.rows, self.heads = given.queries * given.group, given.key_heads * given.group
        self.scale, self.soft_cap, self.kept_scale = (
            bits.resized("int32").bits_as(FLOAT)
            for bits in (given.scale, given.soft_cap, given.kept_scale)
        )
        self.offset = function.constant(0)
        if op.has_offset:
            self.offset = self.arrays.offset.start.load("int32").resized(INDEX)

    def locate(self, pieces: Value) -> tuple[Value, Value, Value]:
        """Return the task's sample and key head, and which of that problem's `pieces` it is."""
        problem, key_heads = self.task // pieces, self.given.key_heads
        return problem // key_heads, problem % key_heads, self.task % pieces

    def floats(self, count: Value) -> Value:
        return self.take(4 * count)

    def fill(self, start: Value, count: Value, number: float, lanes: int) -> None:
        """`count` is rounded up to whole vectors."""
        with self.function.loop(0, count, lanes) as index:
            start.at(index, FLOAT).store(self.function.constant(number, FLOAT, lanes))

    def keys_seen(self, time: Value) -> Value:
        """Return how many of the first keys the query at `time` may see."""
        function, keys = self.function, self.given.keys
        if not self.op.causal:
            return keys
        return function.greatest(function.least(time + self.offset + 1, keys), 0)

    def capped(self, product: Value) -> Value:
        """Return the hyperbolic tangent that a soft cap scales."""
        return maths.tanh(product * (self.scale / self.soft_cap))

    def score(self, product: Value, bias: Value | None, is_seen: Value | None) -> Value:
        function, factor = self.function, self.scale
        if self.op.soft_cap:
            product, factor = self.capped(product), self.soft_cap
        score = product * factor if bias is None else function.fma(product, factor, bias)
        return score if is_seen is None else function.select(is_seen, score, -math.inf)


def highest(left: Value, right: Value) -> Value:
    return FUNCTIONS["maximum"](left, right)


def finite_peak(peak: Value) -> Value:
    """Return what to subtract from scores: their peak, or 0 while all are minus infinity."""
    return peak.function.select(peak.equals(-math.inf), 0, peak)


def share_of(part: Value | float, total: Value) -> Value:
    """A true quotient is exactly 1 where nothing was added, so a running mean does not drift."""
    part, total = total.function.alike(part, total)
    return total.function.select(total.equals(0), 0, part / total)


def vector_at(start: Value, index: Value, lanes: int, dtype: DType = FLOAT) -> Value:
    return start.at(index, dtype).load(dtype, lanes)
