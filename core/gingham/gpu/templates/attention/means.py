"""The step by which a running softmax takes more keys into its weighted mean."""

from __future__ import annotations

import functools
import math

from gingham.kernel.builder import Builder
from gingham.kernel.values import Value, call, select

higher = functools.partial(call, "max_or_nan")


def base_of(code: Builder, peak: Value) -> Value:
    """Return what to subtract from scores: their peak, or 0 while all are minus infinity."""
    return code.let(select(peak.equals(-math.inf), 0.0, peak))


def inverse_of(code: Builder, total: Value) -> Value:
    return code.let(select(total.equals(0), 0.0, call("fast_reciprocal", total)))


def statistics_of(code: Builder, peak: Value, total: Value) -> tuple[Value, Value]:
    """Return those that `Attention` defines."""
    return select(total.equals(total), base_of(code, peak), total), inverse_of(code, total)


def share_of(code: Builder, part: Value, total: Value, inverse: Value) -> Value:
    """Return `part / total` with its last digit mended, or a mean would drift from turn to turn."""
    rough = code.let(part * inverse)
    return code.let(call("fma", call("fma", -rough, total, part), inverse, rough))
