"""Every convolution is one `Conv`: depthwise by its groups, and transposed by its spread."""

from __future__ import annotations

from typing import Any

from keras.src.backend.common import backend_utils, standardize_data_format

from gingham.core import ops
from gingham.errors import ShapeError
from gingham.numerics import arithmetic
from gingham.numerics.weights import is_weight
from gingham.tensor import Tensor, apply
from keras_gingham.src.ops.nn.geometry import padding_for, per_axis, spatial_axes


def _operands(inputs: Any, kernel: Any, data_format: str | None) -> tuple[Tensor, Tensor]:
    """Return the input with its channels last, and the kernel."""
    x, kernel = arithmetic.unify(inputs, kernel)
    axes = spatial_axes(x, data_format)
    if kernel.ndim != x.ndim:
        raise ShapeError(
            f"An input of shape {x.shape} needs a kernel of {x.ndim} axes, not {kernel.shape}."
        )
    return (x if axes.start == 1 else x.transpose(0, *axes, 1)), kernel


def _in_format(y: Tensor, data_format: str | None) -> Tensor:
    axes = spatial_axes(y, data_format)
    return y if axes.start == 1 else y.transpose(0, -1, *range(1, y.ndim - 1))


def conv(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    exact = not is_weight(kernel)
    x, kernel = _operands(inputs, kernel, data_format)
    rank, channels, per_group = x.ndim - 2, x.shape[-1], kernel.shape[-2]
    if not per_group or channels % per_group:
        raise ShapeError(
            "The number of input channels must be evenly divisible by kernel's in_channels, "
            f"but the input has {channels} and the kernel {per_group}."
        )
    strides = per_axis("strides", strides, rank)
    dilations = per_axis("dilation_rate", dilation_rate, rank)
    reaches = [(size - 1) * step + 1 for size, step in zip(kernel.shape, dilations, strict=False)]
    widths = padding_for(padding, x.shape[1:-1], reaches, strides)
    op = ops.Conv(strides, widths, dilations, (1,) * rank, channels // per_group, exact)
    y = apply(op, x, kernel)
    if x.size and not y.size:
        raise ShapeError(
            f"The convolution operation resulted in an empty output: its kernel spans {reaches}, "
            f"but the input is only {list(x.shape[1:-1])}. Use a larger input or padding='same'."
        )
    return _in_format(y, data_format)


def depthwise_conv(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    x, kernel = arithmetic.unify(inputs, kernel)
    backend_utils.check_conv_input_channels(x, kernel, standardize_data_format(data_format))
    *window, channels, multiplier = kernel.shape
    grouped = kernel.reshape(*window, 1, channels * multiplier)
    return conv(x, grouped, strides, padding, data_format, dilation_rate)


def separable_conv(
    inputs: Any,
    depthwise_kernel: Any,
    pointwise_kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    x = depthwise_conv(inputs, depthwise_kernel, strides, padding, data_format, dilation_rate)
    return conv(x, pointwise_kernel, data_format=data_format)


def conv_transpose(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    output_padding: Any = None,
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    exact = not is_weight(kernel)
    x, kernel = _operands(inputs, kernel, data_format)
    backend_utils.check_conv_transpose_input_channels(x, kernel, "channels_last")
    rank = x.ndim - 2
    spread = per_axis("strides", strides, rank)
    dilations = per_axis("dilation_rate", dilation_rate, rank)
    widths = backend_utils.compute_conv_transpose_padding_args_for_jax(
        x.shape, kernel.shape, spread, padding, output_padding, dilations
    )
    turned = kernel[(slice(None, None, -1),) * rank].transpose(*range(rank), -1, -2)
    y = apply(ops.Conv((1,) * rank, tuple(widths), dilations, spread, exact=exact), x, turned)
    return _in_format(y, data_format)
