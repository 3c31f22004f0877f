"""Copy memory with several threads: one core moves a tenth of what the bus to a GPU can carry.

A batch takes a few hundred microseconds, to which the locks of a `ThreadPoolExecutor` add half.
"""

from __future__ import annotations

import itertools
import os
import threading
from queue import SimpleQueue

import numpy as np

_MOST_THREADS = min(8, os.cpu_count() or 1)  # More take longer to wake than they save.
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


def copy_in_threads(target: np.ndarray, source: np.ndarray) -> None:
    """Copy one vector of bytes to another."""
    count = max(1, min(_MOST_THREADS, source.size // _SHARE_BYTES))
    while len(_helpers) < count - 1:
        jobs = _Jobs()
        threading.Thread(target=_help, args=(jobs,), name="gingham-upload", daemon=True).start()
        _helpers.append(jobs)
    cuts = [source.size * number // count for number in range(count + 1)]
    own, *rest = itertools.starmap(slice, itertools.pairwise(cuts))
    done: SimpleQueue[Exception | None] = SimpleQueue()
    for jobs, share in zip(_helpers, rest, strict=False):
        jobs.put((target[share], source[share], done))
    target[own] = source[own]
    for _ in rest:
        if error := done.get():
            raise error
