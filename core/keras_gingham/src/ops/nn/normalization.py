"""Statistics, and normalising by them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes

from gingham import dtypes
from gingham.tensor import Tensor, arithmetic, statistics
from keras_gingham.src.ops import numpy
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.nn.precision import floating, in_full_precision, widened


def moments(
    x: Any, axes: Any, keepdims: bool = False, synchronized: bool = False
) -> tuple[Tensor, Tensor]:
    if synchronized:
        raise NotImplementedError("Argument synchronized=True is not supported with gingham.")
    x = floating(x)
    axes = arithmetic.normalize_axes(axes, x.ndim)
    mean, variance = (_saturated(each, x.dtype) for each in statistics.moments(widened(x), axes))
    return (mean, variance) if keepdims else (mean.squeeze(axes), variance.squeeze(axes))


def _saturated(x: Tensor, dtype: dtypes.DType) -> Tensor:
    if x.dtype == dtype:
        return x
    largest = float(ml_dtypes.finfo(dtypes.numpy_dtype(dtype)).max)
    return numpy.clip(x, -largest, largest).astype(dtype)


def _along(x: Tensor, axes: Sequence[int], values: Any) -> Tensor:
    """Return values for the positions along `axes`, ready to broadcast against `x`."""
    values = convert_to_tensor(values, x.dtype)
    if values.ndim == x.ndim or list(axes) == list(range(x.ndim - len(axes), x.ndim)):
        return values
    return values.reshape([extent if axis in axes else 1 for axis, extent in enumerate(x.shape)])


@in_full_precision
def batch_normalization(
    x: Tensor,
    mean: Any,
    variance: Any,
    axis: int,
    offset: Any = None,
    scale: Any = None,
    epsilon: float = 1e-3,
) -> Tensor:
    """Centring comes first: with the mean folded into the offset, a large one would cancel."""
    axes = arithmetic.normalize_axes(axis, x.ndim)
    deviation = numpy.sqrt(_along(x, axes, variance) + epsilon)
    factor = (1 if scale is None else _along(x, axes, scale)) / deviation
    y = (x - _along(x, axes, mean)) * factor
    return y if offset is None else y + _along(x, axes, offset)


def _by_root_mean_square(x: Tensor, axes: Any, epsilon: float) -> Tensor:
    return x * (1 / numpy.sqrt((x * x).mean(axes, keepdims=True) + epsilon))


def layer_normalization(x: Tensor, gamma: Any, beta: Any, axis: Any, epsilon: float) -> Tensor:
    """A row stays in cache between its two passes, so this does without `moments`."""
    axes = arithmetic.normalize_axes(axis, x.ndim)
    y = _by_root_mean_square(x - x.mean(axes, keepdims=True), axes, epsilon)
    y = y if gamma is None else y * _along(x, axes, gamma)
    return y if beta is None else y + _along(x, axes, beta)


def rms_normalization(x: Tensor, scale: Any, axis: Any, epsilon: float) -> Tensor:
    y = _by_root_mean_square(x if x.ndim else x[None], axis, epsilon)
    return y if scale is None else y * scale
