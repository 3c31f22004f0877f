"""The same elements under another shape or in another order."""

from __future__ import annotations

from typing import Any

from keras.src.backend.common.variables import standardize_dtype

from gingham.errors import ShapeError
from gingham.numerics import arithmetic, arrays
from gingham.numerics.arrays import merged_last as merged_last
from gingham.tensor import Tensor
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy.operands import (
    as_shape,
    converting,
    integers,
    ordered_axes,
)


def ndim(x: Any) -> int:
    return convert_to_tensor(x).ndim


def size(x: Any) -> int:
    return convert_to_tensor(x).size


def reshape(x: Any, newshape: Any) -> Tensor:
    return arithmetic.reshape(convert_to_tensor(x), as_shape(newshape))


def ravel(x: Any) -> Tensor:
    return convert_to_tensor(x).flatten()


def broadcast_to(x: Any, shape: Any) -> Tensor:
    return arithmetic.broadcast_to(convert_to_tensor(x), as_shape(shape))


expand_dims = converting(arrays.expand_dims)
tile = converting(arrays.tile)
squeeze = converting(arrays.squeeze)


def transpose(x: Any, axes: Any = None) -> Tensor:
    return arithmetic.transpose(convert_to_tensor(x), None if axes is None else integers(axes))


swapaxes = converting(arrays.swapaxes)


moveaxis = converting(arrays.moveaxis)


def flip(x: Any, axis: Any = None) -> Tensor:
    x = convert_to_tensor(x)
    axes = range(x.ndim) if axis is None else ordered_axes(axis, x.ndim)
    return x[tuple([slice(None, None, -1 if each in axes else 1) for each in range(x.ndim)])]


def rot90(array: Any, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    x = convert_to_tensor(array)
    if x.ndim < 2:
        raise ShapeError(f"Input array must have at least 2 dimensions. Received: shape={x.shape}")
    if len(axes) != 2 or axes[0] == axes[1]:
        raise ShapeError(f"Invalid axes: {axes}. Axes must be a tuple of two different dimensions.")
    first, second = ordered_axes(axes, x.ndim)
    turns = int(k) % 4
    flipped = flip(x, [(), second, (first, second), first][turns])
    return swapaxes(flipped, first, second) if turns % 2 else flipped


def view(x: Any, dtype: Any = None) -> Tensor:
    return arrays.view(convert_to_tensor(x), dtype and standardize_dtype(dtype))
