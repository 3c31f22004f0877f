"""Batch callbacks, called only where someone listens: reading logs waits for the device."""

import math
import time
from collections.abc import Callable
from typing import Any

from keras.src.callbacks import Callback, CallbackList, ProgbarLogger
from keras.src.utils.python_utils import is_default, pythonify_logs

from keras_gingham.src.internals import inside

_DRAW_INTERVAL = 0.05  # Seconds: Keras's progress bar draws no more often.


class BatchHooks:
    """The batch hooks of one pass over the data, in the phase "train", "test" or "predict"."""

    def __init__(self, callbacks: CallbackList, phase: str) -> None:
        members = callbacks.callbacks if type(callbacks) is CallbackList else [callbacks]
        self._bars = [
            member
            for member in members
            if type(member) is ProgbarLogger
            and not (phase == "test" and inside(member).called_in_fit)
        ]
        others = [member for member in members if type(member) is not ProgbarLogger]
        self._begin = _overridden(others, phase, "begin")
        self._end = _overridden(others, phase, "end")
        self._phase = phase
        self._next_draw = -math.inf

    def begin(self, step: int) -> None:
        logs: dict[str, Any] = {}
        for hook in self._begin:
            hook(step, logs=logs)

    def end(self, step: int, logs: Any) -> None:
        if self._end:
            logs = pythonify_logs(logs)
            for hook in self._end:
                hook(step, logs=logs)
        for bar in self._bars:
            bar.seen = step + 1
            if time.monotonic() >= self._next_draw:
                shown = {} if self._phase == "predict" else pythonify_logs(logs)
                getattr(bar, f"on_{self._phase}_batch_end")(step, shown)
                self._next_draw = time.monotonic() + _DRAW_INTERVAL


def _overridden(callbacks: list[Callback], phase: str, moment: str) -> list[Callable[..., None]]:
    name = f"on_{phase}_batch_{moment}"
    names = [name, f"on_batch_{moment}"] if phase == "train" else [name]
    return [
        getattr(callback, name)
        for callback in callbacks
        if not all(is_default(getattr(callback, hook, None)) is True for hook in names)
    ]
