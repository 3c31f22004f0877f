"""What the current thread is in the middle of: a trace, a gradient, and unfinished eager work."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, Protocol

from gingham.core.devices import Notes


class Scope(Protocol):
    """Stands between the code and its variables. It gives and takes tensors."""

    def read(self, state: Any) -> Any: ...

    def write(self, state: Any, value: Any) -> None: ...


class Tracer(Protocol):
    """A `Trace`, as the tensors and variables that it records know it."""

    root: Any
    depth: int
    active: bool
    notes: Notes | None
    created: set[Any]

    def any_is_read(self, nodes: Any) -> bool: ...

    def note_created(self, state: Any, value: Any) -> None: ...


class Tape:
    """Marks the tensors whose history an eager gradient still needs."""

    def __init__(self, late_checks: Any) -> None:
        self.active = True
        self.late_checks = late_checks
        """See `gingham.transforms.late_checks`."""


class Context(threading.local):
    def __init__(self) -> None:
        self.scope: Scope | None = None
        self.trace: Tracer | None = None
        self.tape: Tape | None = None
        self.alarm: Any = None
        """What the checks in a trace report to. See `gingham.tensor.checks`."""
        self.pending: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.pending_inputs: MutableMapping[int, object] = weakref.WeakValueDictionary()
        self.pending_ops = 0
        self.pending_bytes = 0
        self.has_open_extents = False
        """Whether the trace stands for other sizes too, so that no size should choose its form."""
        self.is_exporting = False


context = Context()


def is_tracing() -> bool:
    return context.trace is not None


@contextlib.contextmanager
def entered(scope: Scope | None, trace: Tracer | None) -> Iterator[None]:
    before = context.scope, context.trace
    context.scope, context.trace = scope, trace
    try:
        yield
    finally:
        context.scope, context.trace = before


@contextlib.contextmanager
def opening() -> Iterator[None]:
    """Mark the traces in a block as standing for many sizes."""
    before, context.has_open_extents = context.has_open_extents, True
    try:
        yield
    finally:
        context.has_open_extents = before


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Keep what a block puts off out of the thread's backlog, so that it waits until it is read."""
    backlog = context.pending, context.pending_inputs, context.pending_ops, context.pending_bytes
    context.pending, context.pending_inputs = (weakref.WeakValueDictionary() for _ in range(2))
    context.pending_ops = context.pending_bytes = 0
    try:
        yield
    finally:
        context.pending, context.pending_inputs, context.pending_ops, context.pending_bytes = (
            backlog
        )


def untraced() -> contextlib.AbstractContextManager[None]:
    """Run a block eagerly, on the variables' real values, even inside a trace."""
    return entered(None, None)
