"""Integers that stand for floats, by a scale and a zero point."""

from __future__ import annotations

from typing import Any

from gingham.core import dtypes
from gingham.numerics import arithmetic, arrays
from gingham.numerics.arguments import widened
from gingham.numerics.arithmetic import where
from gingham.onnx.elements import DTYPES, NARROW_RANGES
from gingham.onnx.operators.convolution import channels_first, convolution_op
from gingham.onnx.operators.elementwise import converted
from gingham.onnx.operators.integers import Quantized, as_signed, convolved, multiplied, spread
from gingham.onnx.operators.registry import operator
from gingham.tensor import Tensor


def rounded_codes(steps: Tensor, zero: Tensor | int, dtype: dtypes.DType) -> Tensor:
    """Return `round(steps) + zero`, which saturates."""
    offset = zero.astype(steps.dtype) if isinstance(zero, Tensor) else zero
    if dtype == "int8":
        return as_signed((arrays.round(steps) + (offset + 128)).astype("uint8"))
    return (arrays.round(steps) + offset).astype(dtype)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    dtype = DTYPES.get(output_dtype, "uint8") if zero is None else zero.dtype
    divisor = spread(x, scale, axis, block_size).astype(DTYPES.get(precision, scale.dtype))
    y = widened(x.astype(divisor.dtype) / divisor)
    offset = 0 if zero is None else spread(x, zero, axis, block_size).astype(y.dtype)
    if not dtypes.is_integer(dtype):
        return converted(y if zero is None else y + offset, dtype, saturate)
    if output_dtype in NARROW_RANGES:
        return arrays.clip(arrays.round(y) + offset, *NARROW_RANGES[output_dtype]).astype(dtype)
    return rounded_codes(y, offset, dtype)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    if not dtypes.is_integer(x.dtype):  # Eight-bit floats have no offset to take out.
        x = x.astype("float32")
        x, zero = x if zero is None else x - spread(x, zero, axis, block_size).astype(x.dtype), None
    return Quantized(x, scale, zero, axis, block_size).floats(DTYPES.get(output_dtype, scale.dtype))


@operator("DynamicQuantizeLinear")
def quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = arithmetic.minimum(x.min(), 0), arithmetic.maximum(x.max(), 0)
    scale = where(low == high, 1, (high - low) / 255)
    zero = arrays.round(0 - low / scale).astype("uint8")
    return rounded_codes(x / scale, zero, "uint8"), scale, zero


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return multiplied(Quantized(a, None, a_zero, -2), Quantized(b, None, b_zero, -1))


@operator("ConvInteger", like=convolution_op)
def conv_integer(
    x: Tensor,
    kernel: Tensor,
    x_zero: Tensor | None = None,
    kernel_zero: Tensor | None = None,
    **window: Any,
) -> Tensor:
    operands = Quantized(x, None, x_zero, 1), Quantized(kernel, None, kernel_zero, 0)
    return channels_first(convolved(convolution_op(x, kernel, **window), *operands))


def requantized(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    return rounded_codes(sums.astype("float32") * factor, zero.reshape(()), zero.dtype)


@operator("QLinearMatMul")
def quantized_matmul(*operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    factor = widened(spread(a, a_scale, -2)) * spread(b, b_scale, -1) / scale.reshape(())
    return requantized(matmul_integer(a, b, a_zero, b_zero), factor, zero)


@operator("QLinearConv", "com.microsoft.QLinearConv", like=convolution_op)
def quantized_conv(*operands: Tensor, channels_last: int = 0, **window: Any) -> Tensor:
    x, x_scale, x_zero, kernel, kernel_scale, kernel_zero, scale, zero, *bias = operands
    sums = conv_integer(
        channels_first(x) if channels_last else x, kernel, x_zero, kernel_zero, **window
    )
    if bias and bias[0] is not None:
        sums = sums + spread(sums, bias[0], 1)
    factor = x_scale.reshape(()) * spread(sums, kernel_scale, 1) / scale.reshape(())
    y = requantized(sums, factor, zero)
    return arrays.moveaxis(y, 1, -1) if channels_last else y
