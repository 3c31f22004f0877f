"""Tell the results that Winograd's method may have spoiled, as they leave its space.

A result's rounding error is in proportion to its tile's `size`: the sum of the magnitudes of the 36
products that it is made from. That is harmless while the result's own terms are of like size. So
the filters of a tile are summed directly

- all, if their sizes are not finite, or if their least results are far below those sizes. Some
  window then holds much less than the tile: it is blank, or it misses an outlier.
- a vector at a time, if a single result is no larger than its error may be, and so are its terms.
  That is a zero that comes of zeros in the filter. Where large terms merely cancel, the first few
  show it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gingham_llvm_cpu.body import first_lanes
from gingham_llvm_cpu.gemm.tiles import Tiles
from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Value, Variable
from gingham_llvm_cpu.winograd.transforms import (
    FLOAT,
    FROM_FILTER,
    FROM_OUTPUT,
    SPAN,
    Walker,
    both_axes,
    out_of_space,
)

_SOUND, _DOUBTFUL, _SPOILED = range(3)
_LARGEST = 2.0**120  # No result overflows on its way out of a tile of this size.
_AMPLE = (
    2**10
)  # Terms that come to so many times the worst error make it a rounding like any other.


class Limits(NamedTuple):
    """A transform out of Winograd's space, and two fractions of a tile's size."""

    matrix: np.ndarray
    error: float  # Twice the worst that was seen on 512 channels, or on 4,096 tiles.
    least: float  # A sixth to an eighth of a tile's least result, on data of one size.


OUTPUTS = Limits(FROM_OUTPUT, 2.0**-19, 2.0**-12)
FILTERS = Limits(FROM_FILTER, 2.0**-21, 2.0**-13)


class Results(NamedTuple):
    """A tile's results for some filters, of which the first `rows` and `columns` are wanted."""

    start: Value
    row_stride: Value  # In floats.
    column_stride: Value
    rows: Value
    columns: Value
    filters: Value

    def at(self, row: Value | int, column: Value | int, filter: Value | int) -> Value:
        return self.start.at(self.row_stride * row + self.column_stride * column + filter, FLOAT)


TakeTerms = Callable[[Value, Value, Value, Variable], None]
"""Given a result's row, column and filter, takes its terms' magnitudes off a number until that is
no longer positive."""


def magnitude(x: Value) -> Value:
    return x.function.intrinsic("fabs", x)


class Guard:
    def __init__(self, tiles: Tiles, limits: Limits, errors: Value) -> None:
        """`errors` has room for a float for each filter of a block."""
        self._lanes, self._errors = tiles.lanes, errors
        self._move_out = _write_move_out(tiles, limits)

    @contextlib.contextmanager
    def move_out(
        self, products: Value, stride: Value, results: Results, take_terms: TakeTerms
    ) -> Iterator[Value]:
        """Write the results, and loop over the first filters of the vectors that are spoiled."""
        function = products.function
        verdict = function.call(self._move_out, products, stride, self._errors, *results)
        with (
            function.when(verdict.differs(_SOUND)),
            function.loop(0, results.filters, self._lanes) as first,
        ):
            is_spoiled = function.variable(verdict.equals(_SPOILED))
            errors = self._errors.at(first, FLOAT)
            with function.loop(0, results.rows) as row, function.loop(0, results.columns) as column:
                found = results.at(row, column, first).load(FLOAT, self._lanes)
                doubts = function.variable(
                    (magnitude(found) < errors.load(FLOAT, self._lanes)).lane_bits()
                )
                with function.repeat(lambda: doubts.get().differs(0) & ~is_spoiled.get()):
                    bits = doubts.get()
                    lane = function.intrinsic("ctpop", (bits & -bits) - 1)
                    doubts.set(bits & (bits - 1))
                    lacking = function.variable(errors.at(lane, FLOAT).load(FLOAT) * _AMPLE)
                    take_terms(row, column, first + lane, lacking)
                    is_spoiled.set(lacking.get() > 0)
            with function.when(is_spoiled.get()):
                yield first


def _write_move_out(tiles: Tiles, limits: Limits) -> Function:
    """`move_out(products, stride, errors, *results)` also writes each filter's worst error."""
    parameters = POINTER, INDEX, POINTER, POINTER, *[INDEX] * 5
    function, lanes = tiles.module.function("move_out", *parameters, result=INDEX), tiles.lanes
    source, stride, errors, *rest = function.arguments
    results = Results(*rest)
    sizes, leasts = (function.variable(function.constant(0, FLOAT, lanes)) for _ in range(2))
    doubts = function.variable(function.constant(0, "bool", lanes))
    with function.loop(0, results.filters, lanes) as first:
        size, least = _move_vector(
            Walker(source.at(first, FLOAT), stride), limits, results, first, lanes
        )
        is_inside = first_lanes(results.filters - first, lanes)
        size, least = (function.select(is_inside, each, 0) for each in (size, least))
        errors.at(first, FLOAT).store(error := size * limits.error)
        doubts.set(doubts.get() | (least < error))
        sizes.set(sizes.get() + size)
        leasts.set(leasts.get() + least)
    size, least = (each.get().folded(operator.add) for each in (sizes, leasts))
    is_even = (size < _LARGEST) & (least >= size * limits.least)
    verdict = function.select(doubts.get().any(), _DOUBTFUL, _SOUND)
    function.return_(function.select(is_even, verdict, _SPOILED))
    return function


def _move_vector(
    walker: Walker, limits: Limits, results: Results, first: Value, lanes: int
) -> tuple[Value, Value]:
    """Write a vector of filters' results. Return their size, and their least wanted magnitude."""
    function = first.function
    sizes: dict[int, Value] = {}
    magnitudes = []

    def read(line: int, _: int) -> Value:
        size = magnitude(value := walker.load(lanes))
        sizes[line % 2] = sizes[line % 2] + size if line % 2 in sizes else size
        return value

    def write(column: int, row: int, value: Value) -> None:
        results.at(row, column, first).store(value)
        is_wanted = (results.rows > row) & (results.columns > column)
        unwanted = function.select(is_wanted, function.constant(0, "int32"), 0x7F800000)
        magnitudes.append(magnitude(value).bits_as("int32") | unwanted)

    both_axes(out_of_space, limits.matrix, SPAN, read, write)
    return sizes[0] + sizes[1], functools.reduce(function.least, magnitudes).bits_as(FLOAT)
