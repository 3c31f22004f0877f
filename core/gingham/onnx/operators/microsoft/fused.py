"""Activations, norms and products that ONNX Runtime has joined with their neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from gingham.core import ops
from gingham.numerics import arithmetic, arrays, functions
from gingham.numerics.arguments import positions, widened
from gingham.onnx.operators import activations
from gingham.onnx.operators.convolution import conv, convolution_op
from gingham.onnx.operators.indexing import gather
from gingham.onnx.operators.layers import normalized, rms_normalization
from gingham.onnx.operators.recurrent import activation_named
from gingham.onnx.operators.reductions import gemm
from gingham.onnx.operators.registry import operator
from gingham.onnx.operators.shapes import full
from gingham.tensor import Tensor, apply


def total(x: Tensor, *others: Tensor | None) -> Tensor:
    """Return the sum of those that are given, in float32 at least."""
    return sum([widened(each) for each in others if each is not None], widened(x))


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(total(x, bias)).astype(x.dtype)


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(total(x, bias), approximate="tanh").astype(x.dtype)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return (widened(x) * apply(ops.Sigmoid(), widened(x) * alpha)).astype(x.dtype)


@operator("com.microsoft.BiasSplitGelu")
def gated_gelu(x: Tensor, bias: Tensor) -> Tensor:
    wide, half = total(x, bias), x.shape[-1] // 2
    return (wide[..., :half] * activations.gelu(wide[..., half:])).astype(x.dtype)


operator("com.microsoft.BiasAdd")(lambda x, bias, skip: total(x, bias, skip).astype(x.dtype))
operator("SimplifiedLayerNormalization")(rms_normalization)


def _skip_normalized(
    wide: Tensor, dtype: str, epsilon: float, centred: bool, *affine: Tensor | None
) -> tuple[Tensor, ...]:
    """Return the result, each row's mean and inverse deviation, and the sum."""
    mean = wide.mean(-1, True) if centred else full((*wide.shape[:-1], 1), 0, wide.dtype)
    inverse = 1 / functions.sqrt(((wide - mean) ** 2).mean(-1, True) + epsilon)
    y = normalized(wide, -1, epsilon, centred, *affine)
    return y.astype(dtype), mean, inverse, wide.astype(dtype)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    return _skip_normalized(total(x, bias, skip), x.dtype, epsilon, True, scale, offset)


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    return _skip_normalized(total(x, bias, skip), x.dtype, epsilon, False, scale)


@operator("com.microsoft.EmbedLayerNormalization")
def embed(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Any,
    scale: Tensor,
    offset: Tensor,
    mask: Tensor | None = None,
    place_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    """The second result is the length of each row, for `Attention`."""
    placed = gather(places, positions(ids.shape[1]) if place_ids is None else place_ids)
    segmented = None if segment_ids is None else gather(segments, segment_ids)
    wide = total(gather(words, ids), placed, segmented)
    lengths = full(ids.shape[:1], 0, "int32") if mask is None else (mask == 1).sum(1)
    y = normalized(wide, -1, epsilon, True, scale, offset)
    return y.astype(words.dtype), lengths.astype("int32"), wide.astype(words.dtype)


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Tensor:
    def turned(x: Tensor, matrices: int, batch: int) -> Tensor:
        x = arrays.moveaxis(x, 0, -2) if batch else x
        return arrays.swapaxes(x, -1, -2) if matrices and x.ndim > 1 else x

    y = arithmetic.matmul(turned(a, trans_a, trans_batch_a), turned(b, trans_b, trans_batch_b))
    return y if alpha == 1 else y * alpha


@operator("com.microsoft.FusedGemm", like=gemm)
def fused_gemm(
    *operands: Tensor,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float = 1.05070102,
    **settings: Any,
) -> Tensor:
    y = gemm(*operands, **settings)
    if activation == "Selu":
        return activations.selu(y, alpha=activation_alpha or 1.67326319, gamma=activation_gamma)
    given = [iter([] if each is None else [each]) for each in (activation_alpha, activation_beta)]
    return activation_named(activation, given)(y) if activation else y


@operator("com.microsoft.FusedConv", like=convolution_op)
def fused_conv(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: Literal["", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Clip"] = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    y = conv(x, kernel, bias, **window)
    y = y if skip is None else y + skip
    if activation == "Clip":
        return activations.clip(y, *activation_params)
    given = [iter(activation_params[n : n + 1]) for n in range(2)]
    return activation_named(activation, given)(y) if activation else y
