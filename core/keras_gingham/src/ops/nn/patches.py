"""Moving values between space and channels."""

from __future__ import annotations

import math
from typing import Any

from gingham.core import ops
from gingham.errors import ShapeError
from gingham.library.windows import Patches, Window
from gingham.numerics import arithmetic
from gingham.tensor import Tensor, apply, scalar
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.nn.geometry import per_axis


def _patches(
    images: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any, fill: int
) -> Tensor:
    """From `(batch, channels, height, width)` to `(batch, channels, taps, places)`."""
    sizes, strides = per_axis("kernel_size", kernel_size, 2), per_axis("stride", stride, 2)
    widths = tuple([(width, width) for width in per_axis("padding", padding, 2)])
    dilations = per_axis("dilation", dilation, 2)
    view = apply(Patches(Window(2, sizes, strides, dilations, widths), fill), images)
    places = view.shape[2] * view.shape[4]
    return view.transpose(0, 1, 3, 5, 2, 4).reshape(*view.shape[:2], math.prod(sizes), places)


def unfold(
    input: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    patches = _patches(convert_to_tensor(input), kernel_size, dilation, padding, stride, 0)
    batch, channels, taps, places = patches.shape
    return patches.reshape(batch, channels * taps, places)


def fold(
    x: Any, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    """Add each value back to where `unfold` would have taken it from."""
    x, space = convert_to_tensor(x), per_axis("output_size", output_size, 2)
    pixels = apply(ops.Iota(math.prod(space))).reshape(1, 1, *space)
    sources = _patches(pixels, kernel_size, dilation, padding, stride, -1)[0, 0]
    taps, places = sources.shape
    if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != places:
        raise ShapeError(
            f"To fold into {space}, the input needs the shape (batch, channels * {taps}, "
            f"{places}), but has {x.shape}."
        )
    leading = (x.shape[0], x.shape[1] // taps)
    zeros = arithmetic.broadcast_to(scalar(0, x.dtype), (*leading, pixels.size))
    folded = apply(ops.Scatter("sum", 2), zeros, sources, x.reshape(*leading, taps, places))
    return folded.reshape(*leading, *space)


def depth_to_space(x: Any, block_size: int, data_format: str = "channels_last") -> Tensor:
    x, side = convert_to_tensor(x), block_size
    if data_format == "channels_last":
        batch, height, width, depth = x.shape
        blocks = x.reshape(batch, height, width, side, side, depth // side**2)
        return blocks.transpose(0, 1, 3, 2, 4, 5).reshape(
            batch, height * side, width * side, depth // side**2
        )
    batch, depth, height, width = x.shape
    blocks = x.reshape(batch, depth // side**2, side, side, height, width)
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(
        batch, depth // side**2, height * side, width * side
    )


def space_to_depth(x: Any, block_size: int, data_format: str = "channels_last") -> Tensor:
    x, side = convert_to_tensor(x), block_size
    if data_format == "channels_last":
        batch, height, width, depth = x.shape
        blocks = x.reshape(batch, height // side, side, width // side, side, depth)
        return blocks.transpose(0, 1, 3, 2, 4, 5).reshape(
            batch, height // side, width // side, depth * side**2
        )
    batch, depth, height, width = x.shape
    blocks = x.reshape(batch, depth, height // side, side, width // side, side)
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(
        batch, depth * side**2, height // side, width // side
    )
