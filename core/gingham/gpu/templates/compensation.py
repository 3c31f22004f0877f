"""Long float sums that keep what rounding loses, by Knuth's two-sum."""

from __future__ import annotations

from collections.abc import Sequence

from gingham.kernel.builder import Builder
from gingham.kernel.values import Value, Variable, call, select


def add_compensated(
    code: Builder, totals: Sequence[Variable], errors: Sequence[Variable], terms: Sequence[Value]
) -> None:
    for total, error, term in zip(totals, errors, terms, strict=True):
        rounded = code.let(total + term)
        taken = code.let(rounded - total)
        code.assign(error, error + ((total - (rounded - taken)) + (term - taken)))
        code.assign(total, rounded)


def settle(code: Builder, totals: Sequence[Variable], errors: Sequence[Variable]) -> None:
    """Give the totals what they lost. Past an infinity that is NaN, and is left out."""
    for total, error in zip(totals, errors, strict=True):
        code.assign(total, select(call("is_nan", error), total, total + error))
