"""`gingham.callback` and `gingham.print`: Python on the values inside a compiled step.

Each callback reads the step's alarm and may set it. That keeps them in order, in loops and
branches too, and lets a step whose callback raised leave every variable as it was.
"""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from gingham.core.ops.callback import Callback, failure
from gingham.errors import GradientError
from gingham.tensor import trees
from gingham.tensor.context import context, untraced
from gingham.tensor.tensor import as_tensor

_refusing = ContextVar("gingham_refuses_callbacks", default="")


def callback(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Call `function(*args, **kwargs)` each time that this line runs, compiled or not.

    Tensors and variables, in any nest, reach it as NumPy arrays of its own. Other arguments are as
    they were when the line was traced. Its result is dropped.
    """
    if place := _refusing.get():
        raise GradientError(
            f"gingham.callback and gingham.print cannot be used in {place}. Use them on the "
            "gradients that gingham.grad or gingham.vjp returns."
        )
    leaves, structure = trees.flatten((args, kwargs))
    places = [at for at, leaf in enumerate(leaves) if hasattr(leaf, "__gingham_tensor__")]
    tensors = [as_tensor(leaves[at]) for at in places]
    others = [None if at in places else leaf for at, leaf in enumerate(leaves)]

    def call(*arrays: np.ndarray) -> None:
        given = dict(zip(places, arrays, strict=True))
        values = [given.get(at, other) for at, other in enumerate(others)]
        positional, named = trees.unflatten(structure, values)
        with untraced():
            function(*positional, **named)

    if context.trace is None:
        call(*[tensor.numpy() for tensor in tensors])
    elif (alarm := context.alarm) and not context.is_exporting:  # Inferring shapes has no alarm.
        number = Callback(call)(alarm.number(), *[tensor.node for tensor in tensors])
        alarm.set_if(number.differs(0), number, failure)


def print(*values: Any, **options: Any) -> None:
    """As Python's `print`, but it shows the values of traced tensors each time that they run."""
    callback(builtins.print, *values, **options)


@contextlib.contextmanager
def refused(place: str) -> Iterator[None]:
    """For a trace of which only the results are kept, so that a callback would be lost."""
    token = _refusing.set(place)
    try:
        yield
    finally:
        _refusing.reset(token)
