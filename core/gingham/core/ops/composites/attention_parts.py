"""Join attentions that each saw some of the keys, as when a long cache is shared out."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gingham.core.ops import views
from gingham.core.ops.elementwise import Add, Exp, Maximum, select
from gingham.core.ops.node import Node
from gingham.core.ops.reductions import Reduce


class AttentionPart(NamedTuple):
    """Each is float32 (batch, queries, heads, n), or several parts' stacked on a first axis."""

    mean: Node  # Of the values, by their weights.
    peak: Node  # The highest score, or minus infinity.
    total: Node  # The sum of `exp(score - peak)`.


def joined_attention(parts: Sequence[AttentionPart]) -> list[Node]:
    """Return the results of `Attention`, in float32.

    Parts that are not stacked are joined by elementwise ops, which can fuse with what follows.
    """
    highest = _across("max", [part.peak for part in parts])
    sees_none = highest.equals(-math.inf)
    peak = select(sees_none, 0, highest)
    totals = [part.total * Exp()(part.peak - peak) for part in parts]
    inverse_sum = select(sees_none, 0, 1 / _across("sum", totals))
    terms = [part.mean * (total * inverse_sum) for part, total in zip(parts, totals, strict=True)]
    peak = select(inverse_sum.equals(inverse_sum), peak, math.nan)
    statistics = [views.reshape(x, x.shape[:3]) for x in (peak, inverse_sum)]
    return [_across("sum", terms), *[views.transpose(x, (0, 2, 1)) for x in statistics]]


def _across(kind: Literal["sum", "max"], terms: Sequence[Node]) -> Node:
    unstacked = [Reduce(kind, (0,))(x) if x.rank > 4 else x for x in terms]
    return functools.reduce(Add() if kind == "sum" else Maximum(), unstacked)
