"""Statistics that Keras would otherwise compute itself, in the data's own or a narrower dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gingham.core import ops
from gingham.errors import ShapeError
from gingham.numerics import arrays, statistics
from gingham.numerics.arithmetic import where
from gingham.tensor import Tensor, apply
from gingham.tensor.widths import in_operands_width
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy import reductions
from keras_gingham.src.ops.numpy.algebra import sqrt
from keras_gingham.src.ops.numpy.creation import linspace, ones_like, zeros
from keras_gingham.src.ops.numpy.operands import floats, widened
from keras_gingham.src.ops.numpy.sorting import searchsorted


def _without_nan(statistic: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @in_operands_width
    def function(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
        x = convert_to_tensor(x)
        axes = reductions.reduced_axes(axis, x.ndim)
        result = statistic(x, axes).astype(floats(x)[0].dtype)
        return result if keepdims else result.squeeze(axes)

    return function


def _present(x: Tensor) -> tuple[Tensor, Tensor]:
    return widened(floats(x)[0]), x == x


@_without_nan
def nanmean(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    values, counted = _present(x)
    return statistics.mean(values, axes, counted)


@_without_nan
def nanvar(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    values, counted = _present(statistics.from_least(x, axes))
    variance, unit = statistics.scaled_variance(values, axes, counted)
    return variance * unit * unit


@_without_nan
def nanstd(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    values, counted = _present(statistics.from_least(x, axes))
    variance, unit = statistics.scaled_variance(values, axes, counted)
    return statistics.length_of(variance) * unit


def _position_among_numbers(position: Callable[..., Tensor], worst: float) -> Callable[..., Tensor]:
    @in_operands_width
    def function(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
        x = convert_to_tensor(x)
        if "float" not in x.dtype:
            return position(x, axis, keepdims)
        found = position(where(x != x, worst, x), axis, keepdims)
        return where(reductions.all(x != x, axis, keepdims), -1, found)

    return function


nanargmax = _position_among_numbers(arrays.argmax, -math.inf)
nanargmin = _position_among_numbers(arrays.argmin, math.inf)


def _covariances(x: Tensor) -> Tensor:
    if x.ndim > 2:
        raise ShapeError(f"Input tensor must have at most 2 dimensions, but is {x.spec}.")
    rows = x if x.ndim == 2 else x.reshape(1, x.size)
    values = widened(floats(statistics.from_least(rows, (1,)))[0])
    for _ in range(2):  # The second pass removes what rounding the first mean left.
        values = values - values.mean(1, keepdims=True)
    return values @ values.T / (rows.shape[1] - 1)


def _as_given(matrix: Tensor, x: Tensor) -> Tensor:
    return (matrix.reshape(()) if matrix.size == 1 else matrix).astype(floats(x)[0].dtype)


@in_operands_width
def cov(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return _as_given(_covariances(x), x)


@in_operands_width
def corrcoef(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    covariances = _covariances(x)
    deviations = sqrt(arrays.diagonal(covariances))
    return _as_given(arrays.clip(covariances / deviations / deviations[:, None], -1, 1), x)


@in_operands_width
def histogram(x: Any, bins: int = 10, range: Any = None) -> tuple[Tensor, Tensor]:
    """It counts in integers: a float stops growing by one at 256, 2,048 or 16,777,216."""
    (x,) = floats(x)
    values = widened(x)
    ends = (values.min(), values.max()) if range is None else range
    low, high = (convert_to_tensor(end, values.dtype) for end in ends)
    margin = where(low == high, 0.5, 0).astype(values.dtype)
    edges = linspace(low - margin, high + margin, bins + 1, dtype=values.dtype)
    found = where(values == edges[-1], bins, searchsorted(edges, values, "right")) - 1
    counts = apply(ops.Scatter("sum"), zeros(bins, "int32"), found, ones_like(found))
    return counts.astype(x.dtype), edges.astype(x.dtype)
