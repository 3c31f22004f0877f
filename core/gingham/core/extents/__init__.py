"""Open extents: lengths that stand for every size of an axis.

An `Extent` computes as its example does, and keeps the `formula` that gives it from the axes. A
comparison that bounds cannot settle leaves a guard in its `Recording`. Wherever all the guards
hold, the same code would take the same path, and the formulas give the numbers that it would
reach. Code that takes a true int pins the extent, which costs reuse and never correctness.
"""

from gingham.core.extents.extent import (
    Extent,
    always,
    as_index,
    common_divisor,
    deferred,
    divided,
    divides,
    example_of,
    formula_of,
    identical,
    is_open,
    larger,
    same,
    smaller,
    utmost,
)
from gingham.core.extents.recording import REACH, Recording, Sizes
from gingham.core.extents.spans import Span

__all__ = [
    "REACH",
    "Extent",
    "Recording",
    "Sizes",
    "Span",
    "always",
    "as_index",
    "common_divisor",
    "deferred",
    "divided",
    "divides",
    "example_of",
    "formula_of",
    "identical",
    "is_open",
    "larger",
    "same",
    "smaller",
    "utmost",
]
