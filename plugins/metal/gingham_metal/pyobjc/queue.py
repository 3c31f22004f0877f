"""Gather launches into command buffers that each end long before macOS's watchdog would act.

The watchdog times whole command buffers, and a cost model may be far out on a GPU that nobody has
measured. So a launch has a command buffer to itself until the GPU's own timer has said how long it
takes, and from then on shares one.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gingham.plugin import DeviceError
from gingham.plugin.support import Uninterrupted
from gingham_metal.binding import Gpu
from gingham_metal.pyobjc import api
from gingham_metal.pyobjc.api import CommandBuffer, Launch

MOST_SECONDS = 0.015  # A frame of the display, which shares the GPU.
MOST_LAUNCHES = 64  # So that the GPU starts on a step while the host encodes the rest.
_MOST_IN_FLIGHT = 48  # Under Metal's 64, at which it would block where Ctrl-C cannot reach.
_OVERRUN = 3  # A command buffer that takes so many times its share has its launches timed again.


@dataclass(slots=True)
class Duration:
    """How long a launch took when it last had a command buffer to itself."""

    seconds: float = math.inf


class _Flight(NamedTuple):
    commands: CommandBuffer
    durations: list[Duration]
    started: float


class Queue:
    """Command buffers are numbered from 1. After one has failed, every call raises."""

    def __init__(self, gpu: Gpu, stopped: Callable[[str], DeviceError]) -> None:
        self._gpu, self._queue, self._stopped = gpu, api.new_queue(gpu), stopped
        self._lock = threading.RLock()
        self._gathered: list[tuple[Launch, Duration]] = []
        self._seconds = 0.0
        self._flights: deque[_Flight] = deque()
        self._ended = 0
        self._failure: str | None = None

    @property
    def latest(self) -> int:
        """The command buffer that has the last launch so far, or is going to."""
        with self._lock:
            return self._ended + len(self._flights) + bool(self._gathered)

    def add(self, launch: Launch, duration: Duration) -> None:
        with self._lock:
            if self._seconds + duration.seconds > MOST_SECONDS:
                self.commit()
            self._gathered.append((launch, duration))
            self._seconds += duration.seconds
            if self._seconds > MOST_SECONDS or len(self._gathered) >= MOST_LAUNCHES:
                self.commit()

    def commit(self) -> int:
        """Start what has been gathered, and return the `latest`."""
        with self._lock:
            if self._gathered:
                self.wait(self.latest - _MOST_IN_FLIGHT)
                with Uninterrupted():
                    gathered, self._gathered, self._seconds = self._gathered, [], 0.0
                    self._start(gathered)
            return self.latest

    def _start(self, gathered: list[tuple[Launch, Duration]]) -> None:
        launches, durations = zip(*gathered, strict=True)
        try:
            commands = api.commit(self._gpu, self._queue, launches)
        except BaseException as error:  # Earlier launches of their step may have run.
            self._failure = str(error) or type(error).__name__
            raise
        self._flights.append(_Flight(commands, list(durations), time.perf_counter()))

    def has_ended(self, number: int) -> bool:
        with self._lock:
            while self._flights and (outcome := api.outcome(self._flights[0].commands)):
                self._note(self._flights[0], outcome)
                # With no call between these two, Ctrl-C cannot part them.
                del self._flights[0]
                self._ended += 1
            if self._failure is not None:
                self._gathered.clear()
                raise self._stopped(f"did not finish its work ({self._failure})")
            return number <= self._ended

    def _note(self, flight: _Flight, outcome: api.Outcome) -> None:
        self._failure = self._failure or outcome.failure  # The first is the cause of the others.
        if len(flight.durations) == 1:
            is_timed = outcome.seconds > 0  # If not, the host's clock errs on the long side.
            seconds = outcome.seconds if is_timed else time.perf_counter() - flight.started
            flight.durations[0].seconds = seconds
        elif outcome.seconds > _OVERRUN * MOST_SECONDS:
            for duration in flight.durations:
                duration.seconds = math.inf

    def wait(self, number: int) -> None:
        """Wait for the command buffers up to one that has been committed."""
        while True:
            with self._lock:
                if self.has_ended(number):
                    return
                oldest = self._flights[0].commands
            api.wait(oldest)  # One at a time, so that Ctrl-C acts soon.
