"""Means, variances and lengths that keep their digits, whatever the data's offset and size."""

from __future__ import annotations

import math

from gingham.core import dtypes, ops
from gingham.numerics.arithmetic import where
from gingham.tensor.context import context
from gingham.tensor.tensor import Tensor, apply, scalar

Axes = tuple[int, ...]

# The mean of one value in k lies within sqrt(k) deviations of the mean of all, whatever the data.
# So measuring from it costs at most a factor of k + 1 in accuracy, and saves most of a pass.
_SAMPLE_STEP = 8
_FEWEST_SAMPLED = 2**15  # Fewer values than this are still in the cache for a second pass.


def _detached(x: Tensor) -> Tensor:
    return apply(ops.StopGradient(), x)


def _sample(x: Tensor, axes: Axes) -> Tensor:
    outer = [axis for axis in axes if axis < x.ndim - 1]
    if context.has_open_extents or x.size < _FEWEST_SAMPLED or not outer:
        return x
    longest = max(outer, key=x.shape.__getitem__)
    return x[(*[slice(None)] * longest, slice(None, None, _SAMPLE_STEP))]


def from_least(x: Tensor, axes: Axes) -> Tensor:
    """Measure integers from the least of them. As floats, large ones would lose their gaps."""
    if not (dtypes.is_integer(x.dtype) and x.size):
        return x
    gaps = apply(ops.Subtract(), x, x.min(axes, keepdims=True))
    return gaps.astype(f"uint{8 * dtypes.itemsize(x.dtype)}")


def mean(x: Tensor, axes: Axes, counted: Tensor | None = None) -> Tensor:
    """Return the mean of wide floats, or of the `counted` ones, with `axes` kept."""
    if counted is None:
        return x.mean(axes, keepdims=True)
    return where(counted, x, 0).sum(axes, keepdims=True) / counted.sum(axes, keepdims=True)


def _origin(x: Tensor, axes: Axes, counted: Tensor | None = None) -> Tensor:
    middle = mean(_detached(x), axes, counted)
    return where(abs(middle) < math.inf, middle, 0)


def _about_zero(
    offsets: Tensor, axes: Axes, counted: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    drift = mean(offsets, axes, counted)
    return drift, apply(ops.Relu(), mean(offsets * offsets, axes, counted) - drift * drift)


def moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of wide floats, with `axes` kept, in little over a pass."""
    origin = _origin(_sample(x, axes), axes)
    drift, variance = _about_zero(x - origin, axes)
    return origin + drift, variance


def _unit(x: Tensor, axes: Axes) -> Tensor:
    """Return a power of two, in which the squares of `x` neither overflow nor vanish."""
    step = 2.0 ** (10 if x.dtype == "float32" else 80)  # A thirteenth of the largest exponent.
    largest = abs(_detached(x)).max(axes, keepdims=True)
    large, one, small = (scalar(step**power, x.dtype) for power in (8, 0, -8))
    return where(largest > step**5, large, where(largest < step**-3, small, one))


def scaled_variance(x: Tensor, axes: Axes, counted: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return `variance / unit ** 2` and `unit`, with `axes` kept."""
    x = x if counted is None else where(counted, x, 0)
    unit = _unit(x, axes)
    return _about_zero((x - _origin(x, axes, counted)) * (1 / unit), axes, counted)[1], unit


def length_of(squares: Tensor) -> Tensor:
    """Return the root of a sum of squares, with the gradient 0 where the sum is 0."""
    is_zero = squares == 0
    positive = where(is_zero, 1, squares)
    floats = positive if dtypes.is_float(positive.dtype) else positive.astype(float)
    return where(is_zero, 0, apply(ops.Sqrt(), floats))


def length(x: Tensor, axes: Axes) -> Tensor:
    """Return the Euclidean norm of wide floats, with `axes` kept."""
    unit = _unit(x, axes)
    scaled = x * (1 / unit)
    return length_of((scaled * scaled).sum(axes, keepdims=True)) * unit
