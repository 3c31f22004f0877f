"""Show long compiles on a terminal, and nothing in a log."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_PATIENCE_SECONDS = 1.5


def compiling(items: Sequence[Item]) -> Iterator[Item]:
    """Yield the items, with a bar that appears once they take long and is wiped afterwards."""
    start, done = time.monotonic(), 0
    while done < len(items) and time.monotonic() - start < _PATIENCE_SECONDS:
        yield items[done]
        done += 1
    if done < len(items):
        from rich import console, progress  # Only now, since it takes 30 ms.

        stderr = console.Console(stderr=True)
        title, is_hidden = "gingham: compiling kernels", not stderr.is_terminal
        yield from progress.track(
            items[done:], title, console=stderr, transient=True, disable=is_hidden
        )
