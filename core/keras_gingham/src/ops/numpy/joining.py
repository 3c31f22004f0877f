"""Join tensors, split them, and extend their ends."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from gingham.core import ops
from gingham.core.extents import is_open
from gingham.core.ops.views import replaced
from gingham.errors import ShapeError
from gingham.numerics import arithmetic
from gingham.numerics.arithmetic import normalize_axis
from gingham.tensor import Tensor, apply
from gingham.tensor.context import context
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy.operands import (
    along,
    integers,
    known,
    positions,
    require_choice,
    sliced,
    unified,
)
from keras_gingham.src.ops.numpy.shapes import expand_dims

_PADDING_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")


def _parts(xs: Iterable[Any]) -> list[Tensor]:
    if not (listed := list(xs)):
        raise ShapeError("At least one tensor is needed to concatenate or stack.")
    shared = {each.dtype if isinstance(each, Tensor) else None for each in listed}
    return listed if len(shared) == 1 and None not in shared else unified(*listed)


def concatenate(xs: Iterable[Any], axis: int | None = 0) -> Tensor:
    parts, axes = zip(*[along(part, axis) for part in _parts(xs)], strict=True)
    return parts[0] if len(parts) == 1 else apply(ops.Concatenate(axes[0]), *parts)


def append(x1: Any, x2: Any, axis: int | None = None) -> Tensor:
    return concatenate([x1, x2], axis)


def stack(x: Iterable[Any], axis: int = 0) -> Tensor:
    parts = _parts(x)
    if any(part.shape != parts[0].shape for part in parts):
        shapes = dict.fromkeys(part.shape for part in parts)
        raise ShapeError(f"stack needs tensors of the same shape, but got {list(shapes)}.")
    return concatenate([expand_dims(part, axis) for part in parts], axis)


def _with_rank(xs: Iterable[Any], rank: int) -> list[Tensor]:
    return [part.reshape((1,) * (rank - part.ndim) + part.shape) for part in _parts(xs)]


def dstack(xs: Iterable[Any]) -> Tensor:
    return concatenate([x[..., None] if x.ndim == 2 else x for x in _with_rank(xs, 2)], 2)


def hstack(xs: Iterable[Any]) -> Tensor:
    parts = _with_rank(xs, 1)
    return concatenate(parts, int(parts[0].ndim > 1))


def vstack(xs: Iterable[Any]) -> Tensor:
    return concatenate(_with_rank(xs, 2))


def column_stack(xs: Iterable[Any]) -> Tensor:
    return concatenate([x if x.ndim > 1 else x.reshape(x.size, 1) for x in _parts(xs)], 1)


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    x = convert_to_tensor(x)
    extent = x.shape[normalize_axis(axis, x.ndim)]
    given = known(indices_or_sections, "the places of a split")
    if given.ndim:
        cuts = list(integers(given))
    elif (count := int(given)) > 0 and extent % count == 0:
        cuts = [extent // count * index for index in range(1, count)]
    else:
        raise ShapeError(f"Axis {axis} of {x.shape} cannot be split into {count} equal parts.")
    return [sliced(x, axis, *ends) for ends in itertools.pairwise([0, *cuts, extent])]


def roll(x: Any, shift: Any, axis: Any = None) -> Tensor:
    x = convert_to_tensor(x)
    if axis is None:
        return roll(x.flatten(), shift, 0).reshape(x.shape)
    shifts, axes = convert_to_tensor(shift), integers(axis)
    shifts = shifts.flatten() if shifts.traced_by else known(shifts, "shift").ravel().tolist()
    for which, each in np.broadcast(np.arange(len(shifts)), axes):
        each = normalize_axis(each, x.ndim)
        extent, amount = x.shape[each], shifts[which]
        if isinstance(amount, Tensor):
            x = apply(ops.Gather(each), x, (positions(extent) - amount) % extent)
        elif extent and (cut := -math.trunc(amount) % extent):
            x = concatenate([sliced(x, each, cut, None), sliced(x, each, 0, cut)], each)
    return x


def _pairs(name: str, values: np.ndarray, x: Tensor) -> list[list[Any]]:
    """Return a value for each end of each axis."""
    try:
        return np.broadcast_to(values, (x.ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(
            f"`{name}` needs a (before, after) pair for each axis of {x.shape}, "
            f"but has the shape {values.shape}."
        ) from None


def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Tensor:
    x = convert_to_tensor(x)
    require_choice("mode", mode, _PADDING_MODES)
    if constant_values is not None and mode != "constant":
        raise ValueError(
            "Argument `constant_values` can only be provided when `mode == 'constant'`. "
            f"Received: mode={mode}"
        )
    widths = tuple(map(integers, _pairs("pad_width", known(pad_width, "pad_width"), x)))
    if any(width < 0 for pair in widths for width in pair):
        raise ShapeError(f"pad_width must not be negative, but is {widths}.")
    if mode == "constant":
        fill = convert_to_tensor(0 if constant_values is None else constant_values, x.dtype)
        return _pad_constant(x, widths, fill) if is_open(*widths) or any(map(any, widths)) else x
    for axis, (before, after) in enumerate(widths):
        if (before or after) and context.has_open_extents:
            x = apply(ops.Gather(axis), x, _mirrored(x.shape[axis], before, after, mode))
        elif before or after:
            sources = np.pad(np.arange(x.shape[axis]), (before, after), mode)  # type: ignore[call-overload]
            ends = sources[:before], sources[len(sources) - after :]
            x = concatenate([*_runs(x, axis, ends[0]), x, *_runs(x, axis, ends[1])], axis)
    return x


def _mirrored(extent: int, before: int, after: int, mode: str) -> Tensor:
    """Return the source of each element of a padded axis, by a formula for any extent."""
    places = positions(before + extent + after) - before
    if mode in ("edge", "wrap"):
        return places % extent if mode == "wrap" else places  # A gather takes the nearest end.
    last = 2 * extent - 1 if mode == "symmetric" else max(2 * extent - 2, 1)
    places = places % (last + (mode == "symmetric"))
    return arithmetic.minimum(places, last - places)


def _pad_constant(x: Tensor, widths: Any, fill: Tensor) -> Tensor:
    if not fill.ndim:
        return apply(ops.Pad(widths), x, fill)
    choices = _pairs("constant_values", np.arange(fill.size).reshape(fill.shape), x)
    for axis, end in itertools.product(range(x.ndim), range(2)):
        one_end = [[0, 0] for _ in x.shape]
        one_end[axis][end] = widths[axis][end]
        x = pad(x, one_end, constant_values=fill.flatten()[choices[axis][end]])
    return x


def _runs(x: Tensor, axis: int, sources: np.ndarray) -> list[Tensor]:
    """Return the elements at `sources` along an axis, as a few evenly stepped views."""
    runs = []
    while len(sources):
        steps = np.diff(sources)
        count = 1 + int(np.cumprod(steps == steps[:1]).sum())
        first, step = int(sources[0]), int(steps[0]) if count > 1 else 0
        run = sliced(sliced(x, axis, first, None, step or 1), axis, 0, count if step else 1)
        runs.append(arithmetic.broadcast_to(run, replaced(x.shape, axis, count)))
        sources = sources[count:]
    return runs
