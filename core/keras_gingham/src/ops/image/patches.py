"""Cut images and volumes into patches, and put them back, by moving values and not by products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from keras.src.backend.config import standardize_data_format

from gingham.core import dtypes, ops
from gingham.errors import ShapeError
from gingham.library.windows import Patches, Window
from gingham.tensor import Tensor, apply
from keras_gingham.src.ops import numpy
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.nn.geometry import padding_for, per_axis
from keras_gingham.src.ops.numpy.operands import positions, widened


def _cut(x: Tensor, size: Any, strides: Any, dilation: Any, padding: str, fill: int) -> Tensor:
    """From `(batch, *space, channels)` to `(batch, *places, taps * channels)`."""
    rank, space = x.ndim - 2, x.shape[1:-1]
    sizes, steps = per_axis("size", size, rank), per_axis("strides", strides or size, rank)
    dilations = per_axis("dilation_rate", dilation, rank)
    reaches = [(count - 1) * step + 1 for count, step in zip(sizes, dilations, strict=True)]
    window = Window(1, sizes, steps, dilations, padding_for(padding, space, reaches, steps))
    view = apply(Patches(window, fill), x)
    if x.size and not view.size:
        raise ShapeError(
            f"A patch spans {reaches}, but the input is only {list(space)}. Use a smaller size or "
            "padding='same'."
        )
    view = view.transpose(0, *[axis - 1 for axis in window.inner_axes], *window.inner_axes, -1)
    return view.reshape(*view.shape[: rank + 1], math.prod(sizes) * x.shape[-1])


def extract(
    rank: int,
    images: Any,
    size: Any,
    strides: Any = None,
    dilation_rate: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """Take `rank` spatial axes, with or without a batch axis."""
    if not isinstance(size, int) and len(size) != rank:
        raise TypeError(
            f"Invalid `size` argument. Expected an int or a tuple of length {rank}. "
            f"Received: size={size}"
        )
    images = convert_to_tensor(images)
    if images.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"Patches of {rank} dimensions are cut from an input of {rank + 1}, or a batch of "
            f"those, but its shape is {images.shape}."
        )
    is_single = images.ndim == rank + 1
    channels = 1 if standardize_data_format(data_format) == "channels_first" else -1
    batch = numpy.moveaxis(images[None] if is_single else images, channels, -1)
    patches = numpy.moveaxis(_cut(batch, size, strides, dilation_rate, padding, 0), -1, channels)
    return patches[0] if is_single else patches


def reconstruct(
    patches: Any,
    size: Sequence[int],
    output_size: Sequence[int],
    strides: Sequence[int],
    padding: str,
    reduction: str,
    channels: int,
) -> Tensor:
    """Add each value to the pixel that it was cut from. The channels are last."""
    patches, pixels = convert_to_tensor(patches), math.prod(output_size)
    sources = _cut(positions(pixels).reshape(1, *output_size, 1), size, strides, 1, padding, -1)[0]

    def placed(values: Tensor) -> Tensor:
        zeros = numpy.zeros((values.shape[0], pixels, values.shape[-1]), values.dtype)
        return apply(ops.Scatter("sum", 1), zeros, sources, values)

    is_float, batch = dtypes.is_float(patches.dtype), patches.shape[0]
    values = (
        widened(patches) if is_float else patches.astype(dtypes.promote(patches.dtype, "int32"))
    )
    image = placed(values.reshape(batch, *sources.shape, channels))
    if reduction == "mean":
        image = image / numpy.maximum(placed(numpy.ones((1, *sources.shape, 1), "int32")), 1)
        image = image if is_float else numpy.round(image)
    return image.astype(patches.dtype).reshape(batch, *output_size, channels)
