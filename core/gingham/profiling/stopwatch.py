"""How `gingham bench`, `gingham explain` and the benchmarks time a call."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def repeated(call: Callable[[], object], budget: float = 0, runs: int = 3) -> list[float]:
    """Return the seconds of `runs` calls, and of more until they add up to `budget`."""
    times, total = list[float](), 0.0
    while len(times) < runs or total < budget:
        times.append(seconds(call))
        total += times[-1]
    return times


def median_seconds(call: Callable[[], object], budget: float = 0, runs: int = 3) -> float:
    """One call before them is not counted: some backends tune themselves on their second."""
    call()
    return statistics.median(repeated(call, budget, runs))
