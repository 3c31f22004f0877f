"""What every open GPU needs: a pool of memory, and a say in when the host starts its runs."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from gingham.errors import DeviceError, OutOfMemoryError
from gingham.support.interrupts import Uninterrupted

_SMALLEST_BYTES = 256
_SIZES_PER_DOUBLING = 8  # Rounding sizes up lets memory be reused, and wastes at most an eighth.
_LOOSE_BYTES = 2**16  # All the smaller sizes together take under a megabyte.
_LOOSENESS = 2  # Idle memory also serves sizes that it exceeds up to so many times.
_IDLE_SHARE = 8  # Once 1/8 of the device's memory lies idle, it is freed before more is taken.
_RUNS_AHEAD = 2  # Enough to keep the device busy, and few enough for Ctrl-C to act soon.
_SOON_SECONDS = 1e-3  # A loop that only cuts its next batch comes back within this.

Mark = Any
"""A driver's own name for a point in its queue."""

Opened = TypeVar("Opened")


@dataclass(eq=False, slots=True)
class Memory:
    handle: Any
    size: int
    last_use: Mark | None = None
    serial: int = field(default_factory=itertools.count().__next__)


class Buffer:
    """Memory on loan, which goes back to its session when this is dropped."""

    __slots__ = ("_session", "memory")

    def __init__(self, session: GpuSession, memory: Memory) -> None:
        self._session, self.memory = session, memory

    def __del__(self) -> None:
        self._session.take_back(self.memory)


class GpuSession(ABC):
    """One queue, whose work runs in order, and the memory that it works on."""

    def __init__(self, name: str, all_bytes: int, largest_bytes: int) -> None:
        self.name = name
        self._all_bytes, self._largest_bytes = all_bytes, largest_bytes
        self._idle: defaultdict[int, deque[Memory]] = defaultdict(deque)
        self._ends: deque[Mark] = deque(maxlen=_RUNS_AHEAD)
        self._last_end: Mark | None = None
        self._working = threading.RLock()
        self._held: Callable[[], None] | None = None
        self._expects_copy, self._submitted = False, -math.inf

    @abstractmethod
    def reserve(self, size: int) -> Any | None:
        """Return the driver's handle for new memory, or None if there is no room."""

    def release(self, handle: Any) -> None:  # noqa: B027
        """Free what `reserve` gave, if dropping it does not."""

    @abstractmethod
    def mark(self) -> Mark:
        """Start the work in the queue, and return the point at which it ends."""

    @abstractmethod
    def has_passed(self, mark: Mark) -> bool: ...

    @abstractmethod
    def wait_for(self, mark: Mark) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Wait for all the work in the queue."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> Buffer:
        """Return a new buffer with the values of `array`, without waiting for the queue."""

    def explaining(self) -> contextlib.AbstractContextManager[None]:
        """Turn the driver's errors into ours."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Surround work that is put in the queue, and start it."""
        with self._working, self.explaining():
            if len(self._ends) == _RUNS_AHEAD:
                self.wait_for(self._ends[0])
            try:
                yield
            finally:
                self._last_end = self.mark()
                self._ends.append(self._last_end)

    def submit(self, run: Callable[[], None], may_wait: bool) -> None:
        """Have `run` put its work in the queue, now or, if it `may_wait`, in `catch_up`.

        Launching a step takes the host about as long as copying a batch. So while each run is soon
        followed by a long copy, the next is held back, to be launched `while_copying`.
        """
        with self._working:
            self.catch_up()
            if may_wait and self._expects_copy:
                self._held = run
            else:
                run()
            self._expects_copy, self._submitted = False, time.perf_counter()

    def while_copying(self) -> None:
        """Make use of the time for which other threads copy an upload."""
        self._expects_copy |= time.perf_counter() - self._submitted < _SOON_SECONDS
        self.catch_up()

    def catch_up(self) -> None:
        """Start the run that is held back. Whatever reads, writes or waits must call this first."""
        if self._held:
            with self._working, Uninterrupted():
                try:
                    if self._held is not None:
                        self._held()
                finally:
                    self._held = None  # Only now, so that other threads wait for the lock.

    def take_back(self, memory: Memory) -> None:
        memory.last_use = self._last_end
        self._idle[memory.size].append(memory)

    def allocate(self, size: int, at_rest: bool = False, is_brief: bool = False) -> Buffer:
        """Return a buffer. Unless it is `at_rest`, work in the queue may still be using it.

        Larger idle memory may serve, and however large if it `is_brief`, as a run's arena is. New
        memory takes the place of a smaller one. So the pool follows the largest size, not all.
        """
        step = max(_SMALLEST_BYTES, (1 << size.bit_length()) // (2 * _SIZES_PER_DOUBLING))
        rounded = max(size, min(max(1, -(-size // step)) * step, self._largest_bytes))
        memory = self._taken(rounded, at_rest)
        if memory is None and rounded > _LOOSE_BYTES:
            memory = self._nearest(rounded, at_rest, math.inf if is_brief else _LOOSENESS)
        return Buffer(self, memory or self._new(rounded))

    def _taken(self, size: int, at_rest: bool) -> Memory | None:
        idle = self._idle[size]
        try:
            memory = idle.popleft() if at_rest else idle.pop()
        except IndexError:
            return None
        if at_rest and memory.last_use and not self.has_passed(memory.last_use):
            idle.appendleft(memory)
            return None
        return memory

    def _nearest(self, size: int, at_rest: bool, factor: float) -> Memory | None:
        """Return larger idle memory, within a factor. If there is none, free a smaller one."""
        lowest, highest = max(size / factor, _LOOSE_BYTES), size * factor
        near = sorted(n for n, pile in list(self._idle.items()) if pile and lowest < n <= highest)
        for larger in near:
            if larger > size and (memory := self._taken(larger, at_rest)):
                return memory
        for smaller in reversed(near):
            if smaller < size and (memory := self._taken(smaller, at_rest=False)):
                with self.explaining():
                    self.finish()
                    self.release(memory.handle)
                break
        return None

    def _new(self, size: int) -> Memory:
        if size > self._all_bytes:
            raise OutOfMemoryError.of(size, self.name)
        piles = list(self._idle.items())
        with self.explaining():
            if sum(each * len(pile) for each, pile in piles) * _IDLE_SHARE > self._all_bytes:
                self._free_idle()
            if (handle := self.reserve(size)) is None:
                self._free_idle()
                handle = self.reserve(size)
        if handle is None:
            error = OutOfMemoryError.of(size, self.name)
            if size > self._largest_bytes:
                limit = f"Its driver allows {self._largest_bytes / 2**20:,.0f} MB in one piece."
                raise OutOfMemoryError(f"{error} {limit}")
            raise error
        return Memory(handle, size)

    def _free_idle(self) -> None:
        self.finish()
        for pile in list(self._idle.values()):
            with contextlib.suppress(IndexError):  # Other threads take from it too.
                while True:
                    self.release(pile.pop().handle)


class OnFirstUse(Generic[Opened]):
    """Call it to get what `open` returns. That runs once, and only in the process that made it."""

    def __init__(self, name: str, open: Callable[[], Opened]) -> None:
        self._name, self._open = name, open
        self._process = os.getpid()
        self._opening = threading.Lock()
        self._opened: Opened | None = None

    def __call__(self) -> Opened:
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self._name} cannot be used after a fork: GPU drivers do not survive one. "
                'Start the process with multiprocessing.get_context("spawn") instead.'
            )
        if self._opened is None:
            with self._opening:
                if self._opened is None:
                    self._opened = self._open()
        return self._opened
