"""Hold Ctrl-C back while variables are half updated."""

from __future__ import annotations

import _signal as signal  # The public wrappers spend 15 microseconds a step making enums.
import threading
from typing import Any


class Uninterrupted:
    """Inside this block, SIGINT waits. Its handler runs when the block ends."""

    def __enter__(self) -> None:
        self._held: tuple[Any, ...] | None = None
        self._handler = None
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._hold)

    def _hold(self, *arguments: Any) -> None:
        if self._held and self._handler:  # A second Ctrl-C is for a step that will not end.
            self._handler(*arguments)
        self._held = arguments

    def __exit__(self, *exception: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)
            if self._held:
                self._handler(*self._held)
