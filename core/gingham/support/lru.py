"""Caches that several threads may share, and that go on working in a forked child."""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class LruCache(Generic[Value]):
    """Keeps the most recently used values. Threads that miss at once make a value only once."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._renew_locks()
        _caches.add(self)

    def _renew_locks(self) -> None:
        self._making = threading.RLock()
        self._using = threading.RLock()  # Held briefly, so that a hit never waits for `make`.

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        with self._using:
            try:
                self._values.move_to_end(key)
                return self._values[key]
            except KeyError:
                pass
        with self._making:
            if key in self._values:
                return self._values[key]
            value = make()
            with self._using:
                self._values[key] = value
                self._trim()
            return value

    def _trim(self) -> None:
        while len(self._values) > self._capacity:
            self._values.popitem(last=False)

    def values(self) -> list[Value]:
        with self._using:
            return list(self._values.values())

    def clear(self) -> None:
        with self._using:
            self._values.clear()


_caches: weakref.WeakSet[LruCache[Any]] = weakref.WeakSet()


def _renew_locks() -> None:
    """A thread that held a lock at the fork is not in the child to release it."""
    for cache in _caches:
        cache._renew_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


class cached_property(Generic[Value]):
    """As in `functools`, whose own holds a lock in Python 3.11. Of racing threads, one wins."""

    def __init__(self, make: Callable[[Any], Value]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._make.__name__, self._make(instance))
