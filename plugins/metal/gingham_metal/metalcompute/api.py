"""Every call to metalcompute."""

from __future__ import annotations

import re
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import metalcompute
import numpy as np

from gingham_metal.binding import Gpu

Handle = Any
"""A buffer in memory that the host and the GPU share."""
Function = Any

Error = metalcompute.error
_IN_FLIGHT = 64  # A queue has this many command buffers, so older launches have ended anyway.


def gpus() -> list[Gpu]:
    return [
        Gpu(
            found.deviceName,
            found.recommendedWorkingSetSize,
            # The binding does not give Metal's limit on a buffer. It is seldom under half.
            found.recommendedWorkingSetSize // 2,
            found.hasUnifiedMemory,
            # It tells no families either. Matrices cannot just be tried: it leaves an encoder open
            # when it cannot make a pipeline, and Metal may answer that by ending the process.
            bool(re.match(r"Apple [AM]\d", found.deviceName)),
            index,
        )
        for index, found in enumerate(metalcompute.get_devices())
    ]


def contents(handle: Handle) -> np.ndarray:
    """Return a buffer's own bytes, whether or not a launch is still using them."""
    return np.frombuffer(handle, np.uint8)


def word_in(handle: Handle) -> int:
    return int(contents(handle).view(np.uint32)[0])


class Queue:
    """Launches in order, in groups of whatever size each kernel's pipeline allows.

    The binding waits for a launch when the object that it returned is destroyed, and in no other
    way. So those objects live in `_runs` alone, and are never given a name that could keep them.
    """

    leaked = 0
    """The launches of all the queues in this process, none of which the binding ever forgets."""

    def __init__(self, gpu: Gpu) -> None:
        self._device = metalcompute.Device(gpu.handle)
        self._runs: deque[object] = deque()
        self._lock = threading.RLock()
        self.started = 0
        self.ended = 0
        """How many of the launches that were started are known to have ended."""

    def buffer(self, size: int) -> Handle:
        """Return at least one byte, since Metal has no empty buffers."""
        return self._device.buffer(max(int(size), 1))  # A NumPy integer would be taken as data.

    def constant(self, data: bytes) -> Handle:
        return self._device.buffer(data)

    def compile(self, text: str, names: Iterable[str]) -> dict[str, Function]:
        library = self._device.kernel(text)
        return {name: library.function(name) for name in names}

    def run(self, function: Function, threads: int, buffers: Sequence[Handle]) -> None:
        """Launch and wait, apart from those that are started."""
        Queue.leaked += 1
        function(threads, *buffers)

    def start(self, function: Function, threads: int, buffers: Sequence[Handle]) -> None:
        with self._lock:
            self.wait(self.started - _IN_FLIGHT + 1)
            Queue.leaked += 1
            self._runs.append(function(threads, *buffers))
            self.started += 1  # If Ctrl-C loses this count, `wait` errs on the long side.

    def wait(self, count: int) -> None:
        """Wait for the first `count` launches."""
        with self._lock:
            while len(self._runs) > self.started - count:
                self._runs.popleft()
            self.ended = max(self.ended, count)
