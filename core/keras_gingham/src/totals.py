"""A metric's totals, which keep additions that are too small for their last digit.

What rounding leaves out of a total waits in a state of its own, and joins the next addition. That
state is no variable, so files and `metric.variables` are as on other backends.
"""

from __future__ import annotations

import math
from typing import Any

from gingham.core import dtypes
from gingham.numerics.arithmetic import broadcast_to, where
from gingham.tensor import State, Tensor, scalar, untraced
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy.algebra import floor

_PARTS = "_gingham_parts"


class Total:
    def __init__(self, state: State) -> None:
        self._state = state
        with untraced():
            self._zeros = broadcast_to(scalar(0, state.spec.dtype), state.spec.shape)
            self._remainder = State(self._zeros)

    def forget(self) -> None:
        """Drop the remainder, since the total has been replaced."""
        self._remainder.write(self._zeros)

    def mark(self, rounded: Tensor, addend: Any) -> None:
        """Note on a tensor that it is the total plus `addend`."""
        if dtypes.is_float(rounded.dtype) and rounded.shape == self._state.spec.shape:
            vars(rounded)[_PARTS] = self, self._state.read(), convert_to_tensor(addend)

    def has_marked(self, value: Any) -> bool:
        return type(value) is Tensor and vars(value).get(_PARTS, [None])[0] is self

    def take(self, marked: Tensor) -> Tensor:
        """Make a marked sum the total, without its rounding, and return that."""
        _, old, addend = vars(marked)[_PARTS]
        if dtypes.is_float(old.dtype):
            addend = addend.astype(old.dtype) + self._remainder.read()
            new = old + addend
            taken = new - old
            lost = (old - (new - taken)) + (addend - taken)  # Exact, whichever is the larger.
            self._remainder.write(where(abs(lost) < math.inf, lost, 0))
        else:  # The sum is truncated, as a cast would have it, but never passes through a float.
            whole = where(old + addend < 0, -floor(-addend), floor(addend))
            new = old + whole.astype(old.dtype)
        self._state.write(new)
        return new
