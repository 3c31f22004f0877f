"""Make classes report each attribute that is read, for as long as any thread listens."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from gingham.support.forking import lock_that_fork_awaits

_lock = lock_that_fork_awaits()
_listeners: Counter[type] = Counter()
_replaced: dict[type, Any] = {}
_hear: ContextVar[Callable[[Any, str], None] | None] = ContextVar("gingham_hear", default=None)


@contextlib.contextmanager
def listening(hear: Callable[[Any, str], None]) -> Iterator[Callable[[type], None]]:
    """Give a function that takes a class. `hear(owner, name)` then precedes this thread's reads."""
    kinds: set[type] = set()

    def listen_to(kind: type) -> None:
        if kinds.isdisjoint(kind.__mro__) and _start(kind):
            kinds.add(kind)

    token = _hear.set(hear)
    try:
        yield listen_to
    finally:
        _hear.reset(token)
        while kinds:
            _stop(kinds.pop())


def _start(kind: Any) -> bool:
    listener = _hear.get

    def reporting(owner: Any, name: str) -> Any:
        if (hear := listener()) is not None:
            hear(owner, name)
        return own(owner, name) if own else super(kind, owner).__getattribute__(name)

    with _lock:
        if not _listeners[kind]:
            own = vars(kind).get("__getattribute__")
            try:
                kind.__getattribute__ = reporting
            except (AttributeError, TypeError):  # It is written in C, or is sealed.
                return False
            _replaced[kind] = own
        _listeners[kind] += 1
        return True


def _stop(kind: Any) -> None:
    with _lock:
        _listeners[kind] -= 1
        if not _listeners[kind]:
            del _listeners[kind], kind.__getattribute__
            if own := _replaced.pop(kind):
                kind.__getattribute__ = own
