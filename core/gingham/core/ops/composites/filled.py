"""Attention as programs write it, where hidden keys get a low score instead of being left out.

Kernels leave them out, and skip their blocks. What they would have added is put back afterwards,
from each query's statistics, at a cost that is linear in the length unless the mask's is not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from gingham.core.ops import views
from gingham.core.ops.composites.attention import Attention, Block, Operands
from gingham.core.ops.composites.base import Composite
from gingham.core.ops.composites.rows import along, widened
from gingham.core.ops.contraction import Dot
from gingham.core.ops.elementwise import (
    Abs,
    Exp,
    Gradients,
    Maximum,
    StopGradient,
    cast,
    clamp,
    select,
)
from gingham.core.ops.indexing import Gather
from gingham.core.ops.node import Node, constant, register_op
from gingham.core.ops.reductions import CumulativeSum, Reduce


@register_op
@dataclass(frozen=True)
class FilledAttention(Attention):
    """`softmax(where(seen, scores, fill)) @ value`, with the statistics of `Attention`.

    With `zeroes_hidden`, the hidden keys' weights are set to 0 after the softmax. A query whose
    scores are all minus infinity gives NaN, or if `fill` is None, zeros. Either way, a hidden value
    that is not finite gives NaN, as it does times a weight of 0.

    The exception is values that are `cached`. The hidden ones are then room that is yet to be
    filled, or is stale, so they are not searched for NaN: each token would read all of the cache.
    """

    fill: float | None = None
    zeroes_hidden: bool = False
    cached: bool = False

    @property
    def weighs_hidden(self) -> bool:
        """Whether a hidden key may have a share of the softmax."""
        return (self.masked or self.causal) and self.fill not in (None, -math.inf)

    def at_once(self, inputs: Sequence[Node]) -> list[Node]:
        output, *statistics = super().at_once(inputs)
        if self.fill is not None:
            given, queries = self.named(inputs), inputs[0].shape[1]
            block = Block(
                replace(self, causal=False, masked=False), given, views.Iota(queries)(), queries
            )
            output = block.filled(self._hidden(given), self.fill, self.zeroes_hidden)
        return [output, *statistics]

    def in_blocks(self, inputs: Sequence[Node], most_scores: int) -> list[Node]:
        plain = Attention(*[getattr(self, field.name) for field in fields(Attention)])
        output, *statistics = plain(*inputs).results()
        peak, inverse_sum = map(_per_query, statistics)
        given, total, added = self.named(inputs), widened(output), None
        if self.weighs_hidden:
            seen_share, hidden_weight = self._shares(given, StopGradient()(peak), inverse_sum)
            total = select(inverse_sum.equals(0), 0, total) * seen_share
            if not self.zeroes_hidden:
                added = hidden_weight * given.key.shape[1] * self._hidden_part_of_mean(given)
        if added is None and (self.masked or self.causal) and not self.cached:
            added = times_zero(given.value, output.shape[2])
        if added is not None:
            total += select(_is_finite(total), added, 0)
        if self.fill is not None and not self.weighs_hidden:
            is_undefined = inverse_sum.equals(0)
            if self.zeroes_hidden:
                is_undefined &= self._hidden_count(given) < given.key.shape[1]
            total += select(is_undefined, constant(math.nan, total.dtype), 0)
        return [cast(total, output.dtype), *statistics]

    def gradient(self, upstream: Any, result: Node, *inputs: Node) -> Gradients:
        return Composite.gradient(self, upstream, result, *inputs)

    def _shares(self, given: Operands, peak: Node, inverse_sum: Node) -> tuple[Node, Node]:
        """Return the weight of all the keys that a query sees, and that of each hidden one."""
        assert self.fill is not None
        count, sees_none = self._hidden_count(given), inverse_sum.equals(0)
        peak = select(sees_none, -math.inf, peak)
        fill = select(count > 0, constant(self.fill, peak.dtype), -math.inf)
        highest = Maximum()(peak, fill)
        seen, each = (
            Exp()(peak - highest),
            Exp()(fill - highest) * select(sees_none, 1, inverse_sum),
        )
        whole = seen + each * cast(count, each.dtype)
        return seen / whole, each / whole

    def _last_seen(self, given: Operands) -> Node:
        times = views.Iota(given.query.shape[1])()
        return times + given.offset if self.has_offset else times

    def _hidden(self, given: Operands) -> Node:
        """Return which keys are hidden, ready to broadcast against the scores."""
        keys = given.key.shape[1]
        seen = given.mask or views.full((1, 1, 1, keys), True, "bool")
        if self.causal:
            seen &= views.Iota(keys)() <= views.reshape(
                self._last_seen(given), (given.query.shape[1], 1)
            )
        return views.broadcast(~seen, (*seen.shape[:3], keys))

    def _hidden_count(self, given: Operands) -> Node:
        return _per_query(Reduce("sum", (3,))(cast(self._hidden(given), "int32")))

    def _hidden_part_of_mean(self, given: Operands) -> Node:
        """Return each query's hidden values, summed and divided by the number of keys."""
        (batch, queries, heads, _), (_, keys, groups, depth) = given.query.shape, given.value.shape
        value, mask = widened(given.value), given.mask
        if self.causal and queries != 1 and (mask is None or mask.shape[1:3] == (1, 1)):
            value, padding = value * (1 / keys), None
            if mask is not None:
                seen = views.transpose(mask, (0, 3, 1, 2))
                value, padding = select(seen, value, 0), along("sum", select(seen, 0, value), (1,))
            ending = views.place(
                views.reverse(value, [1]), (0, 1, 0, 0), (batch, keys + 1, groups, depth)
            )
            later = Gather(1)(
                CumulativeSum(1)(ending), clamp(keys - 1 - self._last_seen(given), 0, keys)
            )
            return per_head(later if padding is None else later + padding, heads)
        weights = cast(self._hidden(given), value.dtype) * (1 / keys)
        rows = weights.shape[2]
        if weights.shape[1] == 1:
            weights = views.broadcast(
                views.reshape(weights, (weights.shape[0], rows, keys)), (batch, rows, keys)
            )
            return per_head(Dot("bts", "bsgd", "btgd")(weights, value), heads)
        weights = views.broadcast(weights, (batch, heads, rows, keys))
        grouped = views.reshape(weights, (batch, groups, heads // groups, rows, keys))
        sums = Dot("bgrts", "bsgd", "btgrd")(grouped, value)
        return views.reshape(sums, (batch, rows, heads, depth))


def times_zero(value: Node, heads: int) -> Node:
    """Return the sum of all values with weights of 0, ready to broadcast against the output."""
    largest = along("max", Abs()(widened(StopGradient()(value))), (1,))
    return per_head(select(largest < math.inf, 0, constant(math.nan, largest.dtype)), heads)


def per_head(x: Node, heads: int) -> Node:
    """Give each head its key head's part of `(batch, time, key heads, depth)`."""
    batch, time, groups, depth = x.shape
    shared = views.reshape(x, (batch, time, groups, 1, depth))
    repeated = views.broadcast(shared, (batch, time, groups, heads // groups, depth))
    return views.reshape(repeated, (batch, time, heads, depth))


def _per_query(x: Node) -> Node:
    """Ready `(batch, heads, queries)` to broadcast against the output."""
    return views.transpose(views.reshape(x, (*x.shape, 1)), (0, 2, 1, 3))


def _is_finite(x: Node) -> Node:
    return Abs()(StopGradient()(x)) < math.inf
