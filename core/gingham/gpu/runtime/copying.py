"""Copy memory with several threads: one core moves a tenth of what the bus to a GPU can carry.

A batch takes a few hundred microseconds, to which the locks of a `ThreadPoolExecutor` add half.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from gingham.support.processors import processor_count

_MOST_THREADS = min(8, processor_count())  # More take longer to wake than they save.
_SHARE_BYTES = 3 * 2**18  # Less than this is copied sooner than a thread wakes.

_Jobs = SimpleQueue[tuple[np.ndarray, np.ndarray, SimpleQueue[Exception | None]]]
_helpers: list[_Jobs] = []


def _copy(target: np.ndarray, source: np.ndarray, done: SimpleQueue[Exception | None]) -> None:
    try:
        target[:] = source
    except Exception as error:
        done.put(error)
    else:
        done.put(None)


def _help(jobs: _Jobs) -> None:
    while True:
        _copy(*jobs.get())


def copy_in_threads(target: np.ndarray, source: np.ndarray, meanwhile: Callable[[], None]) -> None:
    """Copy one vector of bytes to another. If it is long, this thread runs `meanwhile` instead."""
    count = min(_MOST_THREADS, source.size // _SHARE_BYTES)
    if count < 2:
        target[:] = source
        return
    while len(_helpers) < count:
        jobs = _Jobs()
        threading.Thread(target=_help, args=(jobs,), name="gingham-upload", daemon=True).start()
        _helpers.append(jobs)
    cuts = [source.size * number // count for number in range(count + 1)]
    done: SimpleQueue[Exception | None] = SimpleQueue()
    for jobs, (start, stop) in zip(_helpers, itertools.pairwise(cuts), strict=False):
        jobs.put((target[start:stop], source[start:stop], done))
    meanwhile()
    for _ in range(count):
        if error := done.get():
            raise error
