"""Run several builds at a time."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from gingham.compiler.progress import compiling

Source = TypeVar("Source")
Built = TypeVar("Built")


def build_in_parallel(
    build: Callable[[Source], Built], sources: Sequence[Source], threads: int
) -> list[Built]:
    """Return what each source builds. After an error or Ctrl-C, only the builds under way finish.

    A `ThreadPoolExecutor` would refuse a user's thread that outlives the main one.
    """
    futures: list[Future[Built]] = [Future() for _ in sources]
    waiting = deque(zip(sources, futures, strict=True))

    def work() -> None:
        with contextlib.suppress(IndexError):  # None is left.
            while True:
                source, future = waiting.popleft()
                try:
                    future.set_result(build(source))
                except BaseException as error:
                    future.set_exception(error)

    workers = [threading.Thread(target=work, name="gingham-build") for _ in sources[:threads]]
    try:
        for worker in workers:
            worker.start()
        return [future.result() for future in compiling(futures)]
    finally:
        waiting.clear()
        for worker in filter(threading.Thread.is_alive, workers):
            worker.join()
