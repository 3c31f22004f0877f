"""Where a thread's time goes while `gingham.profile` is open. Otherwise it costs one look-up."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from gingham.core.devices import Buffer, Device, Executable
from gingham.core.devices.device import StepProfile
from gingham.core.ops.callback import muted

Item = TypeVar("Item")
Operands = tuple[Sequence[Buffer], Sequence[Buffer], Sequence[Buffer]]
"""The arguments, the fixed inputs, and copies of the updated ones."""

COMPILING, RUNNING, WAITING = "compiling", "running", "waiting for data"
SAMPLING = "sampling"

_SPARSER = 4  # Kernels are timed on calls 1, 4, 16 and so on, so a long run pays almost nothing.


@dataclass
class Calls:
    """The runs of one executable."""

    function: str
    device: Device
    count: int = 0
    seconds: float = 0.0
    samples: list[list[StepProfile]] = field(default_factory=list)


class Timings:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        """By activity. The time of one that is inside another counts for the inner one alone."""
        self.calls: dict[int, tuple[Executable, Calls]] = {}
        self._counted = 0.0

    @contextlib.contextmanager
    def spent(self, activity: str) -> Iterator[None]:
        start = time.perf_counter() - self._counted
        try:
            yield
        finally:
            own = time.perf_counter() - self._counted - start
            self.seconds[activity] += own
            self._counted += own

    def run(
        self,
        function: str,
        device: Device,
        executable: Executable,
        operands: Callable[[], Operands],
        run: Callable[[], Item],
    ) -> Item:
        """Time `run()`. Timing kernels one by one would slow it, so that is done on copies."""
        _, calls = self.calls.setdefault(id(executable), (executable, Calls(function, device)))
        calls.count += 1
        if calls.count == _SPARSER ** len(calls.samples):
            with self.spent(SAMPLING), muted():
                calls.samples.append(executable.profile(*operands()))
                device.synchronize()
        before = self.seconds[RUNNING]
        with self.spent(RUNNING):
            result = run()
            device.synchronize()
        calls.seconds += self.seconds[RUNNING] - before
        return result


class _Current(threading.local):
    timings: Timings | None = None


current = _Current()


@contextlib.contextmanager
def spent(activity: str) -> Iterator[None]:
    """Count a block's time, or as a decorator a function's, if a profile is open."""
    with current.timings.spent(activity) if current.timings else contextlib.nullcontext():
        yield


def waiting_for(items: Iterable[Item]) -> Iterable[Item]:
    """Return the items, with the wait for each one counted if a profile is open."""

    def counted(remaining: Iterator[Item]) -> Iterator[Item]:
        while True:
            with spent(WAITING):
                try:
                    item = next(remaining)
                except StopIteration:
                    return
            yield item

    return items if current.timings is None else counted(iter(items))
