"""How array functions read their axes, counts and dtypes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from gingham.core import ops
from gingham.core.extents import as_index, is_open
from gingham.core.ops.reductions import accumulator
from gingham.errors import ShapeError, TracingError
from gingham.numerics import arithmetic
from gingham.tensor.tensor import Tensor, apply, open_numbers


def widened(x: Tensor) -> Tensor:
    """Return half floats as float32, so that a formula rounds to a half only once."""
    return x.astype(accumulator(x.dtype))


def known(value: Any, what: str) -> np.ndarray:
    """Return the values of something on which the shape of a result depends."""
    if isinstance(value, list | tuple):
        return np.array([known(each, what)[()] for each in value])
    if hasattr(value, "__gingham_tensor__") and value.__gingham_tensor__().traced_by is not None:
        raise TracingError(
            f"The shape of a result depends on the values of {what}, which are not known while a "
            "step is being compiled. Use an op whose shape is fixed, such as ops.where(condition, "
            "x1, x2), or compile the model with run_eagerly=True."
        )
    numbers = open_numbers(value) if type(value) is Tensor else None
    return np.asarray(value) if numbers is None or not is_open(numbers.flat) else numbers


def whole(value: Any, what: str) -> int:
    """`int`, which keeps an extent open."""
    return math.trunc(known(value, what).item())


def integers(value: Any) -> tuple[int, ...]:
    """Return an int, or a sequence or a tensor of them, as a tuple."""
    is_several = isinstance(value, Iterable) and getattr(value, "ndim", None) != 0
    return tuple(map(as_index, value if is_several else [value]))


def ordered_axes(axis: Any, rank: int) -> list[int]:
    """Return distinct axes, counted from the front, in the order given."""
    axes = [arithmetic.normalize_axis(each, rank) for each in integers(axis)]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"The axes {axis} have a repeated axis.")
    return axes


def along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Return `x` and an axis counted from the front. With no axis, `x` is flattened."""
    if axis is None:
        return x.flatten(), 0
    return x, arithmetic.normalize_axis(axis, x.ndim)


def sliced(x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
    return x[(*[slice(None)] * (axis % x.ndim), slice(start, stop, step))]


def positions(length: int, trailing: int = 0) -> Tensor:
    """Return 0 .. length - 1 as int32, followed by `trailing` axes of extent 1."""
    return apply(ops.Iota(length)).reshape(length, *[1] * trailing)


def require_rank(name: str, x: Tensor, least: int) -> None:
    if x.ndim < least:
        raise ShapeError(f"{name} needs at least {least} dimension(s), but the shape is {x.shape}.")
