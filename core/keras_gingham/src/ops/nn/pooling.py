"""Keras's pools, over fixed windows or adaptive bins."""

from __future__ import annotations

from typing import Any

import numpy as np

from gingham.core import ops
from gingham.core.extents import same
from gingham.core.ops.views import replaced
from gingham.errors import ShapeError
from gingham.library.windows import AveragePool, MaxPool, Window
from gingham.numerics import arithmetic
from gingham.numerics.arguments import positions
from gingham.tensor import Tensor, apply, as_tensor
from gingham.tensor.context import context
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.nn.geometry import padding_for, per_axis, spatial_axes
from keras_gingham.src.ops.nn.precision import in_full_precision


def _window(
    x: Tensor, pool_size: Any, strides: Any, padding: str, data_format: str | None
) -> Window:
    axes = spatial_axes(x, data_format)
    sizes = per_axis("pool_size", pool_size, len(axes))
    strides = sizes if strides is None else per_axis("strides", strides, len(axes))
    widths = padding_for(padding, x.shape[axes.start : axes.stop], sizes, strides)
    return Window(axes.start, sizes, strides, (1,) * len(axes), widths)


def max_pool(
    inputs: Any,
    pool_size: Any,
    strides: Any = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    x = convert_to_tensor(inputs)
    return apply(MaxPool(_window(x, pool_size, strides, padding, data_format)), x)


@in_full_precision
def average_pool(
    x: Tensor,
    pool_size: Any,
    strides: Any = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    return apply(AveragePool(_window(x, pool_size, strides, padding, data_format)), x)


def _bins(x: Tensor, axis: int, count: int) -> tuple[Tensor, Any]:
    """Replace an axis by `count` bins and the positions in each, and return the bins' lengths.

    A bin that is shorter than the longest repeats its last element.
    """
    extent = x.shape[axis]
    if count < 1 or not extent:
        raise ShapeError(f"An axis of length {extent} cannot be pooled to the size {count}.")
    # Bins that suit any extent are worked out by the step. Others are constants.
    counted: Any = positions if context.has_open_extents else np.arange
    starts = counted(count) * extent // count
    lengths = ((counted(count) + 1) * extent + count - 1) // count - starts
    if same([extent % count], [0]):
        return x.reshape(replaced(x.shape, axis, count, extent // count)), lengths
    longest = (extent + count - 2) // count + 1 if context.has_open_extents else max(lengths)
    places = starts[:, None] + counted(longest).clip(None, lengths[:, None] - 1)
    return apply(ops.Gather(axis), x, as_tensor(places)), lengths


def adaptive_max_pool(inputs: Any, output_size: Any, data_format: str | None = None) -> Tensor:
    x = convert_to_tensor(inputs)
    axes = spatial_axes(x, data_format)
    counts = per_axis("output_size", output_size, len(axes))
    for axis, count in zip(axes[::-1], counts[::-1], strict=True):
        x = apply(ops.Reduce("max", (axis + 1,), first_wins=True), _bins(x, axis, count)[0])
    return x


@in_full_precision
def adaptive_average_pool(x: Tensor, output_size: Any, data_format: str | None = None) -> Tensor:
    axes = spatial_axes(x, data_format)
    for axis, count in zip(axes, per_axis("output_size", output_size, len(axes)), strict=True):
        bins, lengths = _bins(x, axis, count)
        trailing = (1,) * (x.ndim - axis - 1)
        is_own = positions(bins.shape[axis + 1]) < as_tensor(lengths[:, None], "int32")
        total = arithmetic.where(is_own.reshape(is_own.shape + trailing), bins, 0).sum(axis + 1)
        x = total / as_tensor(lengths.reshape(count, *trailing), total.dtype)
    return x
