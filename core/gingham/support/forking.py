"""Locks that a fork waits for, so that the child never finds their work half done."""

from __future__ import annotations

import os
import threading

_locks: list[threading.RLock] = []
_held = threading.local()


def lock_that_fork_awaits() -> threading.RLock:
    """Return a new lock, which lasts as long as the process."""
    _locks.append(lock := threading.RLock())
    return lock


def _take_all() -> None:
    """Never wait for one while holding another: its holder may need that one to finish."""
    _held.locks = []
    while wanted := [lock for lock in _locks if lock not in _held.locks]:
        if not wanted[0].acquire(blocking=False):
            _release_all()
            wanted[0].acquire()
        _held.locks.append(wanted[0])


def _release_all() -> None:
    while _held.locks:
        _held.locks.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
