"""Keep what was made from Python values only for as long as they stay the same."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from gingham.errors import ImpureError, warn
from gingham.transforms.changes import reports
from gingham.transforms.changes.libraries import watched
from gingham.transforms.changes.places import Poll
from gingham.transforms.changes.search import Effects, Findings, Search, is_setting

Product = TypeVar("Product")

_CHANGES_BEFORE_WARNING = 8
_BYTES_BEFORE_WARNING = 2**24  # Comparing them takes a millisecond.

_search: ContextVar[Search | None] = ContextVar("gingham_search", default=None)
_last_edit = [object()]  # Replaced at every edit, so that one comparison rules them all out.


def follow(value: Any) -> None:
    """Have the current trace, if there is one, depend on an object and what it leads to."""
    if (search := _search.get()) is not None:
        search.follow(value)


def note_read(owner: Any, name: str) -> None:
    """Report a read from an object whose class does not report them all."""
    if (search := _search.get()) is not None:
        search.hear(owner, name)


def note_edit(owner: Any, name: str, may_be_scratch: bool = False) -> None:
    """Announce an assignment. What a trace assigns before it reads it is scratch, not a setting."""
    if name not in watched.bookkeeping:
        _last_edit[0] = object()
        if may_be_scratch and (search := _search.get()) is not None:
            search.ignore(owner, name)


@contextlib.contextmanager
def _searching(findings: Findings, roots: Iterable[Any], is_deep: bool = True) -> Iterator[Effects]:
    search = Search(findings, is_deep)
    token, is_refused = _search.set(search), False
    try:
        with reports.listening(search.hear) as listen_to:
            search.begin(listen_to, roots)
            yield search.effects
    except ImpureError:
        is_refused = True
        raise
    finally:
        _search.reset(token)
        search.end()
        if is_refused:
            search.effects.undo()
            search.effects.rewind()


def effects_of(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Effects]:
    """Call a function, and return its result and what else its Python did."""
    with _searching(Findings(), [function]) as effects:
        return function(*arguments), effects


class Outdated(Exception):
    """A trace has changed a value that earlier ones baked in, so it belongs to a new version."""


class Readings:
    """All that some traces have read."""

    def __init__(self) -> None:
        self._findings = Findings()
        self._usual = self._thorough = Poll(())
        self._edit_seen: object = None

    def hold(self) -> bool:
        if (edit := _last_edit[0]) is self._edit_seen:
            return self._usual.holds()
        holds = self._thorough.holds()
        self._edit_seen = edit if holds else None
        return holds

    def changes(self) -> list[str]:
        return sorted({each.name for each in [*self._findings.places.values()] if not each.holds()})

    @contextlib.contextmanager
    def recording(self, *roots: Any, is_deep: bool = True) -> Iterator[Effects]:
        """Add what a block reads, and what `roots` lead to, apart from what the block changes.

        Unless it `is_deep`, that is the attributes of watched classes, and not where they lead.
        """
        try:
            with _searching(self._findings, roots, is_deep) as effects:
                yield effects
        finally:
            before, places = self._usual.nbytes, self._findings.places.values()
            self._poll_anew()
            if before < _BYTES_BEFORE_WARNING <= self._usual.nbytes:
                warn(
                    f"A compiled function reads {max(places, key=lambda each: each.nbytes).name}, "
                    f"so each call compares {self._usual.nbytes >> 20:,} MB of arrays with a copy, "
                    "to notice changes. Hold a large constant in a tensor or a keras.Variable."
                )

    @contextlib.contextmanager
    def extending(self) -> Iterator[None]:
        """Around the recordings of one trace, which forget the places that they change."""
        earlier = dict(self._findings.places)
        try:
            yield
        finally:
            now = self._findings.places
            lost = {key: x for key, x in earlier.items() if now.get(key) is not x and is_setting(x)}
            if lost:
                now.update(lost)
                self._poll_anew()
                self._edit_seen = None
        if not all(each.holds() for each in lost.values()):
            raise Outdated(", ".join(self.changes()))

    def _poll_anew(self) -> None:
        places = self._findings.places.values()
        self._usual, self._thorough = Poll(places), Poll(places, announced_too=True)


class Tracked(Generic[Product]):
    """Holds `make(readings)`, made again when anything that is recorded in `readings` changes.

    The version before is kept too, since training loops switch `trainable` back and forth. With a
    `name`, a value that keeps changing gets a warning.
    """

    def __init__(self, make: Callable[[Readings], Product], name: str = "") -> None:
        self._make, self._name = make, name
        self._versions: list[tuple[Readings, Product]] = []
        self.changes = 0

    @classmethod
    def made_by(cls, make: Callable[[], Product]) -> Tracked[Product]:
        """For a product that depends on the attributes that `make` itself reads."""

        def recorded(readings: Readings) -> Product:
            with readings.recording(is_deep=False):
                return make()

        return cls(recorded)

    def current(self) -> Product:
        versions = self._versions
        if versions and versions[0][0].hold():
            return versions[0][1]
        version = next((each for each in versions[1:] if each[0].hold()), None)
        if version is None:
            if versions:
                self._count_change(versions[0][0])
            version = (readings := Readings()), self._make(readings)
        self._versions = [version, *versions[:1]]
        return version[1]

    def _count_change(self, outdated: Readings) -> None:
        self.changes += 1
        if self.changes == _CHANGES_BEFORE_WARNING and self._name:
            warn(
                f"{self._name} is compiled again whenever a value that it reads changes, which is "
                f"slow, and this keeps happening to {', '.join(outdated.changes())}. Keep a "
                "changing number in a keras.Variable."
            )
