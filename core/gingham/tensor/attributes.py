"""Remember the settings that a trace read from Python objects, to notice when they change.

A trace bakes in whatever numbers it meets. While it runs, the classes that a front end has named,
and those of the objects that they hold, report each attribute that is read.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import types
from collections import Counter, deque
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from gingham.errors import OWN_PACKAGES

_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.number, np.bool_)
_LIBRARIES = frozenset({*sys.stdlib_module_names - {"__main__"}, *OWN_PACKAGES, "numpy"})
_DEEPEST = 8  # Of containers in containers, which may also hold themselves.
_LARGEST_ARRAY = 2**20  # In bytes. Comparing more on every step would show in its time.
_MISSING = object()

_watched: list[type] = []
_ignored: list[type] = []
_recording: ContextVar[Readings | None] = ContextVar("gingham_readings", default=None)


def watch(*kinds: type, apart_from: tuple[type, ...] = ()) -> None:
    """Have compiled functions notice changes to these objects, and to others that they hold."""
    _watched.extend(kinds)
    _ignored.extend(apart_from)


def follow(value: Any) -> None:
    """Watch one more object, and what it holds, for the rest of the current trace."""
    if (readings := _recording.get()) is not None:
        readings.remembered(value)


class _Same:
    """Equal to one object alone, whatever that makes of `==`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return other is self._value


class _SameNumbers:
    def __init__(self, array: np.ndarray) -> None:
        self._contents = array.shape, array.dtype, array.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, np.ndarray) and _SameNumbers(other)._contents == self._contents


def _are_equal(remembered: Any, current: Any) -> bool:
    try:
        return bool(remembered == current)
    except (TypeError, ValueError):  # A number has become an array.
        return False


class Readings:
    """The attributes that some traces read, each with a copy of its value."""

    def __init__(self) -> None:
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._seen: dict[tuple[int, str], Any] = {}  # It holds the owners, so no id is used twice.
        self._reporting: set[type] = set()

    def _current(self) -> list[Any]:
        return list(map(_read, self._owners, self._names))

    def still_hold(self) -> bool:
        return _are_equal(self._values, self._current())

    def _unchanged(self) -> list[bool]:
        return [_are_equal([a], [b]) for a, b in zip(self._values, self._current(), strict=True)]

    def changes(self) -> list[str]:
        readings = zip(self._owners, self._names, self._unchanged(), strict=True)
        return [f"{type(owner).__name__}.{name}" for owner, name, same in readings if not same]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record a trace. What it changes itself, such as a count of its calls, is no setting."""
        token = _recording.set(self)
        try:
            for kind in _watched:
                self._intercept(kind)
            yield
        finally:
            _recording.reset(token)
            while self._reporting:
                _Reports.stop(self._reporting.pop())
            kept = self._unchanged()
            self._owners, self._names, self._values = (
                list(itertools.compress(each, kept))
                for each in (self._owners, self._names, self._values)
            )

    def _intercept(self, kind: type) -> None:
        if self._reporting.isdisjoint(kind.__mro__) and _Reports.start(kind):
            self._reporting.add(kind)

    def note(self, owner: Any, name: str, value: Any) -> None:
        if (id(owner), name) not in self._seen:
            self._seen[id(owner), name] = owner
            if _is_stored(owner, name):
                remembered = self.remembered(value)
                self._owners.append(owner)
                self._names.append(name)
                self._values.append(remembered)

    def remembered(self, value: Any, depth: int = _DEEPEST) -> Any:
        """Return something that equals `value` until it changes, and watch the objects in it."""
        copy = functools.partial(self.remembered, depth=depth - 1)
        if isinstance(value, _PLAIN) or not depth:
            return value if isinstance(value, _PLAIN) else _Same(value)
        if isinstance(value, dict):
            return {key: copy(item) for key, item in dict.items(value)}
        if isinstance(value, set):
            return set(value)
        if isinstance(value, types.SimpleNamespace):
            return types.SimpleNamespace(**copy(vars(value)))
        if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY:
            return _SameNumbers(value)
        for kind in (list, tuple, deque):
            if isinstance(value, kind):
                return kind(map(copy, value))
        self._look_into(value)
        return _Same(value)

    def _look_into(self, value: Any) -> None:
        held: list[tuple[Any, str]] = []
        if isinstance(value, functools.partial):
            held = [(value, name) for name in ("func", "args", "keywords")]
        elif isinstance(value, types.MethodType):
            held = [(value, "__self__")]
        elif isinstance(value, types.FunctionType):
            cells = value.__closure__ if _is_users(value) else None
            held = [(cell, "cell_contents") for cell in cells or ()]
        elif _is_users(type(value)) and not isinstance(value, tuple(_ignored)):
            self._intercept(type(value))
        for owner, name in held:
            self.note(owner, name, _read(owner, name))


def _read(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # The second is a closure's variable with no value yet.
        return _MISSING


def _is_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def _is_stored(owner: Any, name: str) -> bool:
    """Whether an attribute is a value, and no method or property that makes one from others."""
    declared = next((vars(k)[name] for k in type(owner).__mro__ if name in vars(k)), None)
    is_field = isinstance(declared, types.MemberDescriptorType | types.GetSetDescriptorType)
    is_computed = hasattr(type(declared), "__get__") and not is_field
    return not is_computed and name not in ("__dict__", "__class__")


class _Reports:
    """Makes classes report their instances' attributes, for as long as any thread records them."""

    _lock = threading.Lock()
    _users: Counter[type] = Counter()  # noqa: RUF012
    _own: dict[type, Any] = {}  # noqa: RUF012

    @classmethod
    def start(cls, kind: Any) -> bool:
        own = vars(kind).get("__getattribute__")

        def reporting(owner: Any, name: str) -> Any:
            value = _MISSING
            try:
                value = own(owner, name) if own else super(kind, owner).__getattribute__(name)
                return value
            finally:
                if (readings := _recording.get()) is not None:
                    readings.note(owner, name, value)

        with cls._lock:
            if not cls._users[kind]:
                try:
                    kind.__getattribute__ = reporting
                except (AttributeError, TypeError):  # It is written in C, or is sealed.
                    return False
                cls._own[kind] = own
            cls._users[kind] += 1
            return True

    @classmethod
    def stop(cls, kind: Any) -> None:
        with cls._lock:
            cls._users[kind] -= 1
            if not cls._users[kind]:
                del cls._users[kind], kind.__getattribute__
                if own := cls._own.pop(kind):
                    kind.__getattribute__ = own
