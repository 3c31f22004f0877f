"""Convolutions and pools. Each works with channels last, between two transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from gingham import dtypes, ops
from gingham.onnx.operators.indexing import scatter_elements
from gingham.onnx.operators.integers import Quantized, can_convolve, convolved
from gingham.onnx.operators.registry import integers, operator
from gingham.onnx.operators.shapes import full
from gingham.onnx.structure import Call
from gingham.tensor import Tensor, apply, arithmetic, arrays
from gingham.tensor.arguments import positions, widened
from gingham.tensor.windows import Padding, same_padding, windows

AutoPad = Literal["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
PerAxis = list[int] | None


def channels_last(x: Tensor) -> Tensor:
    return arrays.moveaxis(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return arrays.moveaxis(x, -1, 1)


@dataclass(frozen=True)
class _Window:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    @classmethod
    def of(
        cls, sizes: Sequence[int], strides: PerAxis, dilations: PerAxis, pads: PerAxis
    ) -> _Window:
        rank = len(sizes)
        padding = zip(pads[:rank], pads[rank:], strict=True) if pads else [(0, 0)] * rank
        ones = [1] * rank
        return cls(tuple(sizes), tuple(strides or ones), tuple(dilations or ones), tuple(padding))

    @property
    def reaches(self) -> list[int]:
        return [(n - 1) * step + 1 for n, step in zip(self.sizes, self.dilations, strict=True)]

    def padded(self, auto_pad: AutoPad, space: Sequence[int]) -> _Window:
        if not auto_pad.startswith("SAME"):
            return self
        padding = same_padding(space, self.reaches, self.strides)
        if auto_pad == "SAME_LOWER":
            padding = tuple([(high, low) for low, high in padding])
        return replace(self, padding=padding)

    def rounded_up(self, space: Sequence[int]) -> _Window:
        """Pad for a last window that sticks out, unless it would start in the padding."""
        padding = []
        for n, reach, stride, (low, high) in zip(
            space, self.reaches, self.strides, self.padding, strict=True
        ):
            last = -(-(n + low + high - reach) // stride) * stride
            last -= stride if last >= n + low else 0
            padding.append((low, max(last + reach - n - low, 0)))
        return replace(self, padding=tuple(padding))

    def over(self, x: Tensor, fill: float) -> tuple[Tensor, tuple[int, ...]]:
        """Return the windows of `x`, whose channels are last, and the axes within one."""
        axes = range(1, x.ndim - 1)
        view = windows(x, axes, self.sizes, self.strides, self.padding, fill, self.dilations)
        return view, tuple([2 * axis for axis in axes])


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
    window = _Window.of(kernel.shape[2:], strides, dilations, pads).padded(auto_pad, x.shape[2:])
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
    window, padding = _Window.of(sizes, strides, dilations, pads), []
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


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: PerAxis = None,
    pads: PerAxis = None,
    storage_order: int = 0,
    strides: PerAxis = None,
    call: Call,
) -> Tensor | tuple[Tensor, Tensor]:
    space = x.shape[2:]
    window = _Window.of(kernel_shape, strides, dilations, pads).padded(auto_pad, space)
    window = window.rounded_up(space) if ceil_mode else window
    view, inner = window.over(channels_last(x), dtypes.lowest(x.dtype))
    peaks = apply(ops.Reduce("max", inner, first_wins=True), view)
    if not any(call.outputs[1:]):
        return channels_first(peaks)
    places = positions(x.size).reshape(*x.shape[:2], *(space[::-1] if storage_order else space))
    places = places.transpose(0, 1, *range(x.ndim - 1, 1, -1)) if storage_order else places
    candidates = arrays.merged_last(window.over(channels_last(places), -1)[0], inner)
    is_peak = (arrays.merged_last(view, inner) == peaks[..., None]) & (candidates >= 0)
    chosen = arrays.pick_along(candidates, arrays.argmax(is_peak, -1, True), peaks.ndim)[..., 0]
    return channels_first(peaks), channels_first(chosen).astype("int64")


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Tensor:
    space = x.shape[2:]
    declared = _Window.of(kernel_shape, strides, dilations, pads).padded(auto_pad, space)
    window = counted = declared.rounded_up(space) if ceil_mode else declared
    view, inner = window.over(channels_last(widened(x)), 0)
    if count_include_pad:  # But not what rounding up has added.
        pairs = list(zip(space, declared.padding, window.padding, strict=True))
        space = tuple([n + min(sum(own), sum(whole)) for n, own, whole in pairs])
        added = [(0, max(whole[1] - own[1], 0)) for _, own, whole in pairs]
        counted = replace(window, padding=tuple(added))
    counts: Tensor | int = math.prod(kernel_shape)
    if any(map(any, counted.padding)):
        counts = counted.over(full((1, *space, 1), 1, view.dtype), 0)[0].sum(inner)
    return channels_first((view.sum(inner) / counts).astype(x.dtype))


@operator("LpPool", since=2)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: PerAxis = None,
    p: int = 2,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Tensor:
    window = _Window.of(kernel_shape, strides, dilations, pads).padded(auto_pad, x.shape[2:])
    window = window.rounded_up(x.shape[2:]) if ceil_mode else window
    view, inner = window.over(abs(channels_last(widened(x))) ** p, 0)
    return channels_first((view.sum(inner) ** (1 / p)).astype(x.dtype))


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
    window = _Window.of(kernel_shape, strides, None, pads)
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
    space, window = (
        integers(image_shape),
        _Window.of(integers(block_shape), strides, dilations, pads),
    )
    pixels, taps = math.prod(space), math.prod(window.sizes)
    view, inner = window.over(positions(pixels).reshape(1, *space, 1), -1)  # Padding is dropped.
    places = arrays.merged_last(view, inner).reshape(-1, taps).T
    blocks = x.reshape(len(x), -1, *places.shape)
    image = apply(
        ops.Scatter("sum", 2), full((*blocks.shape[:2], pixels), 0, x.dtype), places, blocks
    )
    return image.reshape(*image.shape[:2], *space)
