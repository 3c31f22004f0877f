"""ONNX Runtime's own ops on quantized tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from gingham.core import ops
from gingham.numerics import arrays
from gingham.numerics.arithmetic import where
from gingham.onnx.operators import activations, convolution, recurrent
from gingham.onnx.operators.indexing import gather
from gingham.onnx.operators.integers import block_numbers, by_blocks, derived, spread
from gingham.onnx.operators.microsoft.attention import attend_projected
from gingham.onnx.operators.microsoft.fused import embed
from gingham.onnx.operators.quantization import (
    dequantize,
    matmul_integer,
    quantize,
    quantize_by_range,
    requantized,
)
from gingham.onnx.operators.registry import operator
from gingham.onnx.operators.shapes import concatenate, flatten
from gingham.tensor import Tensor, apply, scalar


def _unpacked(x: Any, bits: int, count: int) -> Any:
    """Return the first `count` codes along the last axis of some bytes, the low bits first."""
    shifts = np.arange(0, 8, bits, dtype="uint8")
    codes = (x[..., None] >> shifts) & (2**bits - 1)
    return codes.reshape(*x.shape[:-1], x.shape[-1] * 8 // bits)[..., :count]


@operator("com.microsoft.MatMulNBits")
def matmul_by_blocks(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`accuracy_level` is the least precision that `x` may be given. It keeps its own."""
    codes, scales = codes.reshape(n, -1), scales.reshape(n, -1)
    if zeros is None:
        zeros = scalar(2 ** (bits - 1), "uint8")
    elif zeros.dtype == "uint8":
        blocks = scales.shape[1]
        zeros = derived(zeros, (n, bits), lambda x: _unpacked(x.reshape(n, -1), bits, blocks).T)
    else:
        zeros = zeros.reshape(n, -1).T
    groups = block_numbers(k, block_size) if groups is None else groups[:k]
    codes = _unpacked(codes, 2, k) if bits == 2 else codes[:, : -(-k * bits // 8)]
    y = by_blocks(x, codes.T, scales.T, zeros, groups, is_packed=bits == 4)
    return y if bias is None else y + bias


@operator("com.microsoft.GatherBlockQuantized")
def gather_by_blocks(
    codes: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    is_narrow: bool = False,
) -> Tensor:
    """The codes are of a narrow type, or else packed in bytes along the last axis."""

    def restored(codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
        if not is_narrow:
            codes = _unpacked(codes, bits, codes.shape[-1] * 8 // bits)
            middle = scalar(2 ** (bits - 1), "uint8")
            zeros = middle if zeros is None else _unpacked(zeros, bits, scales.shape[-1])
        return dequantize(codes, scales, zeros, axis=axis, block_size=block_size)

    given = [each for each in (codes, scales, zeros) if each is not None]
    axis, along = quantize_axis % codes.ndim, gather_axis % codes.ndim
    if axis == along:
        return gather(restored(*given), indices, axis=along)
    axis += indices.ndim - 1 if axis > along else 0
    return restored(*[gather(each, indices, axis=along) for each in given])


@operator("com.microsoft.MatMulIntegerToFloat")
def scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    factor = spread(a, a_scale, -1).astype("float32") * spread(b, b_scale, -1)
    y = matmul_integer(a, b, a_zero, b_zero).astype("float32") * factor
    return (y if bias is None else y + bias).astype(a_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantize_by_range(x)
    return scaled_matmul(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("com.microsoft.DynamicQuantizeLSTM", like=recurrent.recur)
def dynamic_lstm(*operands: Any, input_forget: int = 0, **settings: Any) -> tuple[Tensor, ...]:
    """Its weights are transposed, and each product quantizes its own input."""
    x, weights, again, *rest = operands[:8]
    stored = (weights, *operands[8:10]), (again, *operands[10:12])

    def multiply(x: Tensor, which: int, number: int, rows: slice) -> Tensor:
        return dynamic_matmul(x, *[each[number] for each in stored[which]])

    turned = [arrays.swapaxes(each, 1, 2) for each in (weights, again)]
    settings |= {"input_forget": input_forget, "_multiply": multiply}
    return recurrent.lstm(x, *turned, *rest, **settings)


@operator("com.microsoft.QAttention", like=attend_projected)
def quantized_attention(*operands: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    x, weights, bias, x_scale, scale, mask, x_zero, zero, past = recurrent.padded(operands, 9)
    packed = scaled_matmul(x, weights, x_scale, scale, x_zero, zero, bias)
    return attend_projected(packed, mask, past, None, **settings)


@operator("com.microsoft.QEmbedLayerNormalization")
def quantized_embed(*operands: Any, epsilon: float = 1e-12) -> tuple[Tensor, ...]:
    stored = zip(operands[2:7], operands[8:13], operands[13:18], strict=True)
    tables: Any = [None if each[0] is None else dequantize(*each) for each in stored]
    given = [*operands[:2], *tables, operands[7]]
    return embed(*given, epsilon=epsilon)[:2]


@operator("com.microsoft.QGemm")
def quantized_gemm(
    *operands: Any, alpha: float = 1.0, trans_a: int = 0, trans_b: int = 0
) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = recurrent.padded(operands, 9)
    sums = matmul_integer(a.T if trans_a else a, b.T if trans_b else b, a_zero, b_zero)
    sums, factor = sums if bias is None else sums + bias, alpha * a_scale.reshape(()) * b_scale
    if scale is None:
        return sums.astype("float32") * factor
    return requantized(sums, factor / scale.reshape(()), zero)


def _through_floats(
    count: int, function: Callable[..., Tensor], *operands: Any, **settings: Any
) -> Tensor:
    """Each of `count` inputs comes with its scale and zero. The result's scale and zero follow."""
    *given, scale, zero = recurrent.padded(operands, 3 * count + 2)
    y = function(*[dequantize(*given[n : n + 3]) for n in range(0, 3 * count, 3)], **settings)
    return quantize(y, scale, scalar(0, given[0].dtype) if zero is None else zero)


def _pooled(
    pool: Callable[..., Tensor], x: Tensor, *, channels_last: int = 0, **more: Any
) -> Tensor:
    if channels_last:
        return convolution.channels_last(pool(convolution.channels_first(x), **more))
    return pool(x, **more)


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    if opset < 13:
        return apply(ops.Softmax((1,)), flatten(x, axis=axis)).reshape(x.shape)
    return apply(ops.Softmax((axis % x.ndim,)), x)


_QUANTIZED: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "Add": (2, lambda a, b: a + b),
    "Mul": (2, lambda a, b: a * b),
    "LeakyRelu": (1, activations.leaky_relu),
    "Sigmoid": (1, lambda x: apply(ops.Sigmoid(), x)),
    "Softmax": (1, _softmax),
    "ReduceMean": (1, lambda x, axes, keepdims: x.mean(tuple(axes), bool(keepdims))),
}
for _name, (_count, _function) in _QUANTIZED.items():
    operator(f"com.microsoft.QLinear{_name}", like=_function)(
        partial(_through_floats, _count, _function)
    )


@operator("com.microsoft.QLinearAveragePool", like=convolution.pool_window)
def quantized_pool(
    *operands: Any, channels_last: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    mean = partial(convolution.average_pool, count_include_pad=count_include_pad, **window)
    return _through_floats(1, partial(_pooled, mean, channels_last=channels_last), *operands)


@operator("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_pool(*operands: Any, channels_last: int = 0) -> Tensor:
    mean = partial(convolution.global_pool, "mean")
    return _through_floats(1, partial(_pooled, mean, channels_last=channels_last), *operands)


@operator("com.microsoft.QLinearWhere")
def quantized_where(condition: Tensor, *operands: Any) -> Tensor:
    return _through_floats(2, partial(where, condition), *operands)


@operator("com.microsoft.QLinearConcat")
def quantized_concat(scale: Tensor, zero: Tensor, *operands: Any, axis: int) -> Tensor:
    parts = [dequantize(*operands[n : n + 3]) for n in range(0, len(operands), 3)]
    return concatenate([quantize(part, scale, zero) for part in parts], axis)
