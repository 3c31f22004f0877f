"""The places that a trace has read, each with a copy of its value, and the test of them all."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from types import CellType
from typing import Any

from gingham.tensor.changes.snapshots import Copy, is_same

MISSING: Any = object()
_GONE = (AttributeError, LookupError, TypeError, ValueError)  # The last is for an empty cell.


@dataclass(eq=False, slots=True)
class Place:
    """An entry of a dict or a list, an attribute, the contents of a cell, or a length."""

    name: str  # For warnings.
    route: tuple[Any, ...]  # The id of an object, and the keys that lead from it to here.
    holder: Any
    read: Callable[[], Any]
    value: Any = None  # As it was last seen.
    kept: Any = None  # A snapshot, or `value` itself if only its parts are used.
    is_users: bool = False  # Whether the user's code read it, and not a library's.
    is_announced: bool = False  # Whether `note_edit` is called when it is assigned.
    is_polled: bool = True  # Whether its contents may change with no announcement, as arrays' may.

    @property
    def is_mutable(self) -> bool:
        return isinstance(self.kept, Copy) and self.kept.is_mutable

    @property
    def nbytes(self) -> int:
        return self.kept.nbytes if isinstance(self.kept, Copy) else 0

    def now(self) -> Any:
        try:
            return self.read()
        except _GONE:
            return MISSING

    def holds(self) -> bool:
        value = self.now()
        if value is self.value and not self.is_mutable:
            return True
        if holds := is_same(self.kept, value):
            self.value = value
        return holds

    def put_back(self) -> None:
        """Undo the assignment of a new number."""
        if isinstance(self.kept, int | float) and isinstance(self.holder, CellType):
            self.holder.cell_contents = self.kept
        elif isinstance(self.kept, int | float) and isinstance(self.holder, dict | list):
            self.holder[self.route[-1]] = self.kept

    def part(self, suffix: str, key: Any, take: Callable[[Any], Any]) -> Place:
        """Return the place of `take(value)`, whichever container is here at the time."""
        read = self.read
        return Place(self.name + suffix, (*self.route, key), self.now(), lambda: take(read()))


def entry(name: str, holder: dict[str, Any] | type, key: str) -> Place:
    get = (vars(holder) if isinstance(holder, type) else holder).get
    return Place(name, (id(holder), key), holder, partial(get, key, MISSING))


def attribute(name: str, holder: Any, key: str) -> Place:
    return Place(name, (id(holder), key), holder, partial(getattr, holder, key, MISSING))


class Poll:
    """Tests places. Those that still hold the very same object take some 40 ns each."""

    def __init__(self, places: Collection[Place], announced_too: bool = False) -> None:
        self._places = [each for each in places if announced_too or not each.is_announced]
        self._reads = [each.read for each in self._places]
        self._values = [each.value for each in self._places]
        mutable = [each for each in places if each.is_mutable]
        self._mutable = [x for x in mutable if announced_too or x.is_polled or x.nbytes]
        self.nbytes = sum(each.nbytes for each in self._mutable)

    def holds(self) -> bool:
        try:
            moved = [*map(operator.is_not, map(operator.call, self._reads), self._values)]
        except _GONE:
            moved = [True] * len(self._places)
        return all(map(Place.holds, [*itertools.compress(self._places, moved), *self._mutable]))
