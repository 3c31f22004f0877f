"""Integers that stand for floats, by a scale and a zero point."""

from __future__ import annotations

from typing import Any

from gingham import dtypes
from gingham.onnx.operators.convolution import conv
from gingham.onnx.operators.elementwise import converted
from gingham.onnx.operators.registry import operator
from gingham.onnx.reading import DTYPES
from gingham.tensor import Tensor, arithmetic, arrays
from gingham.tensor.arguments import sliced, widened


def _spread(x: Tensor, setting: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Return a value for the tensor, for each position along `axis`, or for each block along it."""
    if setting.size == 1:
        return setting.reshape(())
    if block_size:
        return sliced(arrays.repeat(setting, block_size, axis), axis, 0, x.shape[axis])
    return (
        setting.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if setting.ndim == 1 else setting
    )


def _centred(
    x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0, dtype: str = "int32"
) -> Tensor:
    wide = x.astype(dtype)
    return wide if zero is None else wide - _spread(x, zero, axis, block_size).astype(wide.dtype)


@operator("QuantizeLinear")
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
    divisor = _spread(x, scale, axis, block_size).astype(DTYPES.get(precision, scale.dtype))
    y = widened(x.astype(divisor.dtype) / divisor)
    y = arrays.round(y) if dtypes.is_integer(dtype) else y
    y = y if zero is None else y + _spread(x, zero, axis, block_size).astype(y.dtype)
    return converted(y, dtype, saturate)


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    y = _centred(x, zero, axis, block_size, "float32") * _spread(x, scale, axis, block_size)
    return y.astype(DTYPES.get(output_dtype, scale.dtype))


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """The product is of the bytes as they are, which devices do fastest, and is then corrected."""
    if min(a.ndim, b.ndim) < 2:
        return arithmetic.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))
    shift = 128 if a.dtype == "uint8" else 0  # `ops.QuantizedDot` takes a signed left operand.
    left, right = (a.astype("int32") - shift).astype("int8").astype("int32"), b.astype("int32")
    left_zero = (0 if a_zero is None else _spread(a, a_zero, -2).astype("int32")) - shift
    sums = arithmetic.matmul(left, right) - left_zero * right.sum(-2, keepdims=True)
    if b_zero is None:
        return sums
    row_sums = left.sum(-1, keepdims=True) - left_zero * a.shape[-1]
    return sums - row_sums * _spread(b, b_zero, -1).astype("int32")


@operator("ConvInteger", like=conv)
def conv_integer(
    x: Tensor,
    kernel: Tensor,
    x_zero: Tensor | None = None,
    kernel_zero: Tensor | None = None,
    **window: Any,
) -> Tensor:
    return conv(_centred(x, x_zero, 1), _centred(kernel, kernel_zero, 0), **window)


def _requantized(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    y = arrays.round(sums.astype("float32") * factor) + zero.reshape(()).astype("float32")
    return y.astype(zero.dtype)


@operator("QLinearMatMul")
def quantized_matmul(*operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    factor = widened(_spread(a, a_scale, -2)) * _spread(b, b_scale, -1) / scale.reshape(())
    return _requantized(matmul_integer(a, b, a_zero, b_zero), factor, zero)


@operator("QLinearConv", like=conv)
def quantized_conv(*operands: Tensor, **window: Any) -> Tensor:
    x, x_scale, x_zero, kernel, kernel_scale, kernel_zero, scale, zero, *bias = operands
    sums = conv_integer(x, kernel, x_zero, kernel_zero, **window)
    if bias and bias[0] is not None:
        sums = sums + _spread(sums, bias[0], 1)
    factor = x_scale.reshape(()) * _spread(sums, kernel_scale, 1) / scale.reshape(())
    return _requantized(sums, factor, zero)
