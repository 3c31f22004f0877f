"""Convolutions and pools. Each works with channels last, between two transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from gingham.core import ops
from gingham.library.windows import AveragePool, MaxPool, Patches, Window, same_padding
from gingham.numerics import arithmetic, arrays
from gingham.numerics.arguments import positions, widened
from gingham.onnx.operators.indexing import scatter_elements
from gingham.onnx.operators.integers import Quantized, can_convolve, convolved
from gingham.onnx.operators.registry import integers, operator
from gingham.onnx.operators.shapes import full
from gingham.onnx.structure import Call
from gingham.tensor import Tensor, apply, scalar

AutoPad = Literal["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
PerAxis = list[int] | None


def channels_last(x: Tensor) -> Tensor:
    return arrays.moveaxis(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return arrays.moveaxis(x, -1, 1)


def _window(sizes: Sequence[int], strides: PerAxis, dilations: PerAxis, pads: PerAxis) -> Window:
    rank, ones = len(sizes), [1] * len(sizes)
    padding = zip(pads[:rank], pads[rank:], strict=True) if pads else [(0, 0)] * rank
    return Window(1, (*sizes,), (*(strides or ones),), (*(dilations or ones),), (*padding,))


def _padded(window: Window, auto_pad: AutoPad, x: Tensor) -> Window:
    if not auto_pad.startswith("SAME"):
        return window
    padding = same_padding(x.shape[2:], window.reaches, window.strides)
    if auto_pad == "SAME_LOWER":
        padding = tuple([(high, low) for low, high in padding])
    return replace(window, padding=padding)


def pool_window(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Window:
    """`ceil_mode` pads for a last window that sticks out, unless it would start in the padding."""
    window, padding = _padded(_window(kernel_shape, strides, dilations, pads), auto_pad, x), []
    if not ceil_mode:
        return window
    axes = zip(x.shape[2:], window.reaches, window.strides, window.padding, strict=True)
    for n, reach, stride, (low, high) in axes:
        last = -(-(n + low + high - reach) // stride) * stride
        last -= stride if last >= n + low else 0
        padding.append((low, max(last + reach - n - low, 0)))
    return replace(window, padding=tuple(padding))


def _taps(window: Window, x: Tensor, fill: float) -> Tensor:
    """Return the windows of `x`, whose channels are last, with what is in each on a last axis."""
    return arrays.merged_last(apply(Patches(window, fill), x), window.inner_axes)


def convolution_op(
    x: Tensor,
    kernel: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: PerAxis = None,
    group: int = 1,
    kernel_shape: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> ops.Conv:
    window = _padded(_window(kernel.shape[2:], strides, dilations, pads), auto_pad, x)
    return ops.Conv(window.strides, window.padding, window.dilations, (1,) * (x.ndim - 2), group)


@operator("Conv", like=convolution_op)
def conv(x: Tensor, kernel: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor:
    op, codes = convolution_op(x, kernel, **window), [*map(Quantized.behind, (x, kernel))]
    if codes[0] and codes[1] and can_convolve(*codes):
        factor = widened(codes[0].scale.reshape(())) * codes[1].scale.flatten()
        y = (convolved(op, codes[0], codes[1]).astype("float32") * factor).astype(x.dtype)
    else:
        y = apply(op, channels_last(x), kernel.transpose(*range(2, kernel.ndim), 1, 0))
    return channels_first(y if bias is None else y + bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: PerAxis = None,
    group: int = 1,
    kernel_shape: PerAxis = None,
    output_padding: PerAxis = None,
    output_shape: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Tensor:
    (channels, filters, *sizes), rank = kernel.shape, x.ndim - 2
    window, padding = _window(sizes, strides, dilations, pads), []
    for axis, (reach, stride) in enumerate(zip(window.reaches, window.strides, strict=True)):
        (low, high), extra = window.padding[axis], output_padding[axis] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else x.shape[2 + axis] * stride
            total = stride * (x.shape[2 + axis] - 1) + extra + reach - wanted
            low = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            high = total - low
        padding.append((reach - 1 - low, reach - 1 - high + extra))
    grouped = kernel.reshape(group, channels // group, filters, *sizes)
    turned = grouped.transpose(*range(3, grouped.ndim), 1, 0, 2)[(slice(None, None, -1),) * rank]
    op = ops.Conv((1,) * rank, tuple(padding), window.dilations, window.strides, group)
    y = apply(op, channels_last(x), turned.reshape(*sizes, channels // group, group * filters))
    return channels_first(y if bias is None else y + bias)


@operator("MaxPool", like=pool_window)
def max_pool(x: Tensor, *, storage_order: int = 0, call: Call, **settings: Any) -> Any:
    window, space, last = pool_window(x, **settings), x.shape[2:], channels_last(x)
    peaks = apply(MaxPool(window), last)
    if not any(call.outputs[1:]):
        return channels_first(peaks)
    places = positions(x.size).reshape(*x.shape[:2], *(space[::-1] if storage_order else space))
    places = places.transpose(0, 1, *range(x.ndim - 1, 1, -1)) if storage_order else places
    candidates = _taps(window, channels_last(places), -1)
    is_peak = (_taps(window, last, 0) == peaks[..., None]) & (candidates >= 0)
    chosen = arrays.pick_along(candidates, arrays.argmax(is_peak, -1, True), peaks.ndim)[..., 0]
    return channels_first(peaks), channels_first(chosen).astype("int64")


@operator("AveragePool", like=pool_window)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **settings: Any) -> Tensor:
    window, wide = pool_window(x, **settings), channels_last(widened(x))
    settings["ceil_mode"] = 0
    declared = pool_window(x, **settings).padding
    if count_include_pad and any(map(any, declared)):  # But not what `ceil_mode` has added.
        own = [min(pair) for pair in zip(declared, window.padding, strict=True)]
        wide = apply(ops.Pad(((0, 0), *own, (0, 0))), wide, scalar(0, wide.dtype))
        added = [(0, whole[1] - high) for whole, (_, high) in zip(window.padding, own, strict=True)]
        window = replace(window, padding=tuple(added))
    return channels_first(apply(AveragePool(window), wide).astype(x.dtype))


@operator("LpPool", since=2, like=pool_window)
def lp_pool(x: Tensor, *, p: int = 2, **settings: Any) -> Tensor:
    window = pool_window(x, **settings)
    total = apply(Patches(window), abs(channels_last(widened(x))) ** p).sum(window.inner_axes)
    return channels_first((total ** (1 / p)).astype(x.dtype))


def global_pool(kind: str, x: Tensor) -> Tensor:
    return channels_first(arithmetic.reduce(kind, channels_last(x), range(1, x.ndim - 1), True))


operator("GlobalAveragePool")(lambda x: global_pool("mean", x))
operator("GlobalMaxPool")(lambda x: global_pool("max", x))
operator("GlobalLpPool", since=2)(lambda x, p=2: global_pool("sum", abs(x) ** p) ** (1 / p))


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: list[int],
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Tensor:
    window = _window(kernel_shape, strides, None, pads)
    axes = zip(x.shape[2:], window.strides, window.sizes, window.padding, strict=True)
    shape = [*x.shape[:2], *[(n - 1) * stride + size - sum(pair) for n, stride, size, pair in axes]]
    shape = shape if output_shape is None else integers(output_shape)
    flat = scatter_elements(full([math.prod(shape)], 0, x.dtype), indices.flatten(), x.flatten())
    return flat.reshape(shape)


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Tensor:
    space, window = integers(image_shape), _window(integers(block_shape), strides, dilations, pads)
    pixels, taps = math.prod(space), math.prod(window.sizes)
    # Padding is dropped.
    places = _taps(window, positions(pixels).reshape(1, *space, 1), -1).reshape(-1, taps).T
    blocks = x.reshape(x.shape[0], -1, *places.shape)
    image = apply(
        ops.Scatter("sum", 2), full((*blocks.shape[:2], pixels), 0, x.dtype), places, blocks
    )
    return image.reshape(*image.shape[:2], *space)
