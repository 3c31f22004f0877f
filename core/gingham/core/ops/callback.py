"""The op that runs a user's Python inside a compiled step."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from gingham.core.ops.node import Fusion, Node, Op, Spec

_is_muted = ContextVar("gingham_is_muted", default=False)
_failures: dict[int, Exception] = {}
_numbers = itertools.cycle(range(1, 2**10))  # Far more than the steps that fail at one time.


@dataclass(frozen=True)
class Callback(Op):
    """Call `function` on copies of the values, unless the first input says that the step failed.

    A step cannot stop halfway, so an exception is kept. The result is its number, or else 0.
    """

    function: Callable[..., object]
    fusion = Fusion.HOST

    def infer(self, has_failed: Node, *values: Node) -> Spec:
        return Spec((), "int32")

    def reference(self, has_failed: np.ndarray, *values: np.ndarray) -> int:
        if has_failed or _is_muted.get():
            return 0
        try:
            self.function(*map(np.array, values))
        except Exception as error:
            _failures[number := next(_numbers)] = error
            return number
        return 0


def failure(number: int) -> Exception:
    """Return the exception that a `Callback` kept."""
    return _failures.pop(number)


@contextlib.contextmanager
def muted(is_muted: bool = True) -> Iterator[None]:
    """Skip the callbacks of a run that repeats a step, as a tool's does."""
    token = _is_muted.set(is_muted or _is_muted.get())
    try:
        yield
    finally:
        _is_muted.reset(token)
