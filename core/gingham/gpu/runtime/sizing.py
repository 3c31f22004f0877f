"""Give dispatches that were written with open extents the numbers of some sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from gingham.core import dtypes
from gingham.core.extents import example_of, is_open
from gingham.gpu.templates.launch import Dispatch
from gingham.kernel.statements import Argument

_WORD = 4  # Bytes.


class Sizing(NamedTuple):
    """All that may differ between two sizes of a program. The kernels and buffers never do."""

    groups: np.ndarray  # For each dispatch,
    cycles: np.ndarray
    arguments: np.ndarray  # and the values of all their arguments, one after another, as int64.

    def applied(self, dispatches: Sequence[Dispatch]) -> list[Dispatch]:
        values = iter(self.arguments.tolist())

        def given(arguments: Sequence[Argument]) -> tuple[Argument, ...]:
            pairs = zip(arguments, islice(values, len(arguments)), strict=True)
            return tuple([each._replace(value=value) for each, value in pairs])

        rows = zip(dispatches, self.groups.tolist(), self.cycles.tolist(), strict=True)
        return [replace(x, groups=n, cycles=c, arguments=given(x.arguments)) for x, n, c in rows]


Resize = Callable[[Sizing], None]


class OpenNumbers:
    """Those of a program's dispatches. A size needs to keep only the values of its `extents`."""

    def __init__(self, dispatches: Sequence[Dispatch]) -> None:
        rows = [[x.groups, *[each.value for each in x.arguments]] for x in dispatches]
        self.changing = [number for number, row in enumerate(rows) if is_open(row)]
        """The dispatches whose groups or arguments change."""
        numbers = [row[0] for row in rows] + [x.cycles for x in dispatches]
        numbers += [n for row in rows for n in row[1:]]
        self._count = len(dispatches)
        self._example = np.array([int(example_of(n)) for n in numbers], "int64")
        places = [at for at, n in enumerate(numbers) if is_open([n])]
        distinct: dict[float, int] = {}
        sources = [distinct.setdefault(numbers[at], len(distinct)) for at in places]
        self._places, self._sources = np.array(places, np.intp), np.array(sources, np.intp)
        self.extents = [*distinct]

    def sizing(self, values: np.ndarray | None = None) -> Sizing:
        """Return the numbers for these values of the `extents`, or else the example's."""
        numbers, count = self._example.copy(), self._count
        if values is not None:
            numbers[self._places] = values[self._sources]
        return Sizing(numbers[:count], numbers[count : 2 * count], numbers[2 * count :])


class Packing:
    """Where a launcher has packed arguments, in one little-endian table.

    A row has a dispatch's start in bytes, and those of its arguments that lie there without gaps.
    """

    def __init__(
        self, dispatches: Sequence[Dispatch], rows: Sequence[tuple[int, Sequence[Argument]]]
    ) -> None:
        places: list[int] = []
        sources: list[int] = []
        first = 0
        for dispatch, (start, packed) in zip(dispatches, rows, strict=True):
            numbers = {id(each): n for n, each in enumerate(dispatch.arguments, first)}
            words = [
                2 * numbers[id(each)] + half
                for each in packed
                for half in range(dtypes.itemsize(each.name.dtype) // _WORD)
            ]
            places += range(start // _WORD, start // _WORD + len(words))
            sources += words
            first += len(dispatch.arguments)
        self._places, self._sources = np.array(places, np.intp), np.array(sources, np.intp)

    def write(self, table: np.ndarray, sizing: Sizing) -> None:
        table.view("uint32")[self._places] = sizing.arguments.view("uint32")[self._sources]
