"""Search training data for NaN and infinity, ahead of the steps that use it."""

import contextlib
import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue

import numpy as np

from gingham.core.devices import current_device
from gingham.core.feeds import Checked
from gingham.core.feeds.faults import Index
from gingham.support.helpers import Helpers

_PART_ELEMENTS = 2**21  # About 0.3 ms of searching, against a tenth to wake a thread.
_BESIDE_STEPS = 4  # Threads that search while steps run. More would slow the copies of batches.
_helpers = Helpers("gingham-search")

_Part = tuple[Checked, range, Future[Index | None]]


class GapSearch:
    """Threads go through some arrays, or their first `rows`, a part at a time and in order.

    A GPU takes in data nearly as fast as it can be read, so its steps wait only for their own rows.
    Those of the `first` step are searched while it is got ready, and the others once it has begun.
    """

    def __init__(
        self, leaves: Sequence[Checked], rows: int | None = None, first: float = np.inf
    ) -> None:
        self._found: dict[int, str] = {}
        self._first = np.inf if current_device().shares_host_memory else first
        parts = [part for leaf in leaves for part in _parts_of(leaf, rows, self._first)]
        self._unread = deque(sorted(parts, key=lambda part: part[1].start))
        self._waiting = deque(part for part in self._unread if part[1].start < self._first)
        if len(parts) > len(leaves):
            _start(self._waiting, Helpers.most)
        if len(parts) <= len(leaves) or current_device().shares_host_memory:  # It needs the cores.
            _search(self._waiting)

    def __del__(self) -> None:
        self._waiting.clear()

    def gaps(self, before: float = np.inf) -> list[str]:
        """Say where each array's first gap is, if that is before a row, or in the same part."""
        if before > self._first:
            self._waiting.extend(part for part in self._unread if part[1].start >= self._first)
            self._first = np.inf
            _start(self._waiting, min(Helpers.most, _BESIDE_STEPS))
        while self._unread and self._unread[0][1].start < before:
            leaf, _, future = self._unread[0]
            if (index := future.result()) is not None and id(leaf) not in self._found:
                kind = "NaN (a missing value)" if np.isnan(leaf.array[index]) else "infinity"
                self._found[id(leaf)] = f"In {leaf.source.locate(index)}: found {kind}"
            self._unread.popleft()
        return [*self._found.values()]


def _parts_of(leaf: Checked, rows: int | None, first: float) -> list[_Part]:
    """The first step's rows make a part for each thread, if those are about the usual size."""
    length = len(leaf.array) if leaf.array.ndim else 1
    step = max(1, _PART_ELEMENTS * length // max(leaf.array.size, 1))
    if step < first < 4 * step * Helpers.most:
        step = max(step // 2, math.ceil(first / Helpers.most))
    every = range(rows or length)
    return [(leaf, every[start : start + step], Future()) for start in every[::step]]


def _start(waiting: deque[_Part], threads: int) -> None:
    """Wait for the threads to wake. They could not take the GIL while this one went on."""
    awake: SimpleQueue[None] = SimpleQueue()

    def work() -> None:
        awake.put(None)
        _search(waiting)

    _helpers.start(*[work] * (count := min(len(waiting), threads)))
    for _ in range(count):
        awake.get()


def _search(waiting: deque[_Part]) -> None:
    with contextlib.suppress(IndexError):  # None is left.
        while True:
            leaf, rows, future = waiting.popleft()
            try:
                future.set_result(leaf.first_gap(rows))
            except Exception as error:
                future.set_exception(error)
