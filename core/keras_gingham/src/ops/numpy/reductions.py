"""Sums, extremes and moments along axes, and their running forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from keras.src.backend.common.variables import standardize_dtype

from gingham.core import dtypes
from gingham.errors import ShapeError
from gingham.numerics import arithmetic, arrays
from gingham.numerics.arithmetic import normalize_axes, normalize_axis
from gingham.tensor import Tensor
from gingham.tensor.widths import in_operands_width
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy.algebra import maximum, minimum
from keras_gingham.src.ops.numpy.operands import (
    converting,
    floats,
    integers,
    numbers,
    ordered_axes,
    sliced,
    widened,
)
from keras_gingham.src.ops.numpy.shapes import moveaxis


def reduced_axes(axis: Any, rank: int) -> tuple[int, ...]:
    return normalize_axes(None if axis is None else integers(axis), rank)


def _reduction(kind: str) -> Callable[..., Tensor]:
    def function(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
        x = convert_to_tensor(x)
        return arithmetic.reduce(kind, x, reduced_axes(axis, x.ndim), keepdims)

    return function


sum, mean, any, all = map(_reduction, ("sum", "mean", "any", "all"))


def prod(x: Any, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
    x = convert_to_tensor(x, dtype)
    product = _reduction("prod")(x, axis, keepdims)
    return product if dtype is None else product.astype(x.dtype)


def _extreme(kind: str, pairwise: Callable[[Any, Any], Tensor]) -> Callable[..., Tensor]:
    def function(x: Any, axis: Any = None, keepdims: bool = False, initial: Any = None) -> Tensor:
        x = convert_to_tensor(x)
        axes = reduced_axes(axis, x.ndim)
        result = arithmetic.reduce(kind, x, axes, keepdims)
        if initial is not None:
            return pairwise(result, convert_to_tensor(initial, x.dtype))
        if 0 in [x.shape[each] for each in axes]:
            raise ShapeError(f"Cannot compute the {kind} of an empty tensor without `initial`.")
        return result

    return function


max, min = _extreme("max", maximum), _extreme("min", minimum)


argmax, argmin = converting(arrays.argmax), converting(arrays.argmin)


def ptp(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return max(x, axis, keepdims) - min(x, axis, keepdims)


def count_nonzero(x: Any, axis: Any = None) -> Tensor:
    return sum(convert_to_tensor(x).astype("bool"), axis)


var = converting(arrays.var)


std = converting(arrays.std)


@in_operands_width
def average(x: Any, axis: Any = None, weights: Any = None) -> Tensor:
    if weights is None:
        return mean(x, axis)
    x, weights = floats(x, weights)
    if weights.shape != x.shape:
        axes = [] if axis is None else ordered_axes(axis, x.ndim)
        if weights.shape != tuple([x.shape[each] for each in axes]) or not axes:
            raise ShapeError(
                f"Weights of shape {weights.shape} fit neither {x.shape} nor its axis={axis}."
            )
        spread = weights.reshape(weights.shape + (1,) * (x.ndim - len(axes)))
        weights = moveaxis(spread, range(len(axes)), axes)
    weights = widened(weights)
    return (sum(x * weights, axis) / sum(weights, axis)).astype(x.dtype)


trace = converting(arrays.trace)


def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    return arrays.cumsum(convert_to_tensor(x), axis, dtype and standardize_dtype(dtype))


def cumprod(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    return arrays.cumprod(convert_to_tensor(x), axis, dtype and standardize_dtype(dtype))


@in_operands_width
def diff(a: Any, n: int = 1, axis: int = -1) -> Tensor:
    x = convert_to_tensor(a)
    if n < 0:
        raise ValueError(f"The order of a difference must not be negative, but n={n}.")
    axis = normalize_axis(axis, x.ndim)
    for _ in range(n):
        x = sliced(x, axis, 1, None) - sliced(x, axis, 0, -1)
    return x


@in_operands_width
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    (y,) = floats(y)
    heights = moveaxis(widened(y), axis, -1)
    if x is not None:
        (x,) = numbers(x)
        dx = diff(x if x.ndim == 1 else moveaxis(x, axis, -1))
    areas = arithmetic.multiply(heights[..., 1:] + heights[..., :-1], dx)
    dtype = y.dtype if x is None else dtypes.promote(y.dtype, x.dtype)
    return (sum(areas, -1) * 0.5).astype(dtype)
