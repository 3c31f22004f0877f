"""The places that a trace has read, each with a copy of its value, and the test of them all."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from types import CellType
from typing import Any

from gingham.transforms.changes.snapshots import Copy, is_same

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

    def holding(self, value: Any, kept: Any, is_users: bool) -> Place:
        where = self.name, self.route, self.holder, self.read
        return Place(*where, value, kept, is_users, self.is_announced, self.is_polled)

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
        """Undo an assignment, or a change in place."""
        holder, key = self.holder, self.route[-1]
        if self.is_mutable and not self.kept.matches(self.kept.value):
            self.kept.restore()
        if self.value is MISSING:
            if isinstance(holder, dict):
                holder.pop(key, None)
        elif isinstance(holder, CellType):
            holder.cell_contents = self.value
        elif isinstance(holder, list) and key is len:
            list.__delitem__(holder, slice(self.value, None))
        elif isinstance(holder, dict | list) and key is not len:
            holder[key] = self.value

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
    """Tests places. Those that hold the very same objects are passed with no Python for each."""

    def __init__(self, places: Collection[Place], announced_too: bool = False) -> None:
        mutable = [x for x in places if x.is_mutable and (announced_too or x.is_polled or x.nbytes)]
        self._places = [*{*mutable, *[x for x in places if announced_too or not x.is_announced]}]
        self._reads = [each.read for each in self._places]
        self._values = [each.kept.value if each.is_mutable else each.value for each in self._places]
        self._arrays = [each for each in mutable if each.kept.has_arrays]
        self._nests = [each for each in mutable if not each.kept.has_arrays]
        views = [view for each in self._nests for view in each.kept.views()]
        self._views = [view for view, _ in views]
        self._lengths = [len(items) for _, items in views]
        self._items = [item for _, items in views for item in items]
        self.nbytes = sum(each.nbytes for each in self._arrays)

    def holds(self) -> bool:
        try:
            moved = map(operator.is_not, map(operator.call, self._reads), self._values)
            doubted = [*itertools.compress(self._places, moved), *self._arrays]
            if self._views and not self._items_are_in_place():
                doubted += self._nests
        except (*_GONE, RuntimeError):  # The last is for a dict that another thread changes.
            doubted = self._places
        return not doubted or all(map(Place.holds, doubted))

    def _items_are_in_place(self) -> bool:
        items = itertools.chain.from_iterable(self._views)
        return [*map(len, self._views)] == self._lengths and all(
            map(operator.is_, items, self._items)
        )
