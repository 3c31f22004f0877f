"""Normalisation, attention and dropout."""

from __future__ import annotations

import math
from typing import Any

from gingham.core import ops
from gingham.errors import OnnxError
from gingham.library.norms import BatchNorm
from gingham.library.windows import Patches, Window
from gingham.numerics import arithmetic, arrays, functions
from gingham.numerics.arguments import widened
from gingham.onnx.elements import DTYPES
from gingham.onnx.operators.convolution import channels_first, channels_last
from gingham.onnx.operators.registry import operator, values
from gingham.onnx.operators.shapes import concatenate, full
from gingham.onnx.structure import Call
from gingham.tensor import Tensor, apply, as_tensor


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    """Without `spatial`, each position is a channel. A vector has one channel."""
    if x.ndim == 1 or (x.ndim > 2 and not spatial):
        rows = x.reshape(x.shape[0], math.prod(x.shape[1:]))
        flat = [each.flatten() for each in (scale, offset, mean, variance)]
        settings: Any = {"epsilon": epsilon, "momentum": momentum}
        y, *rest = batch_normalization(rows, *flat, **settings, training_mode=training_mode)
        return y.reshape(x.shape), *rest
    wide, running = channels_last(widened(x)), []
    if training_mode:
        axes = tuple(range(x.ndim - 1))
        before, (mean, variance) = (mean, variance), (wide.mean(axes), arrays.var(wide, axes))
        for old, new in zip(before, (mean, variance), strict=True):
            running.append((old * momentum + new * (1 - momentum)).astype(old.dtype))
    operands = arithmetic.unify(wide, scale, offset, mean, variance)
    y = apply(BatchNorm(epsilon, is_folded=True), *operands)
    return channels_first(y.astype(x.dtype)), *running


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """Statistics are in float32 at least, so only a request for float64 changes anything."""
    return x.astype("float64") if DTYPES.get(stash_type) == "float64" else x


def normalized(x: Tensor, axis: int, epsilon: float, centred: bool, *affine: Any) -> Tensor:
    op = ops.Normalize(
        tuple(range(arithmetic.normalize_axis(axis, x.ndim), x.ndim)), epsilon, centred
    )
    return apply(op, x, *[each.astype(x.dtype) for each in affine if each is not None])


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    call: Call,
) -> tuple[Tensor, ...]:
    y = normalized(_stashed(x, stash_type), axis, epsilon, True, scale, offset).astype(x.dtype)
    if not any(call.outputs[1:]):
        return (y,)
    wide, axes = widened(_stashed(x, stash_type)), range(axis % x.ndim, x.ndim)
    statistics = wide.mean(axes, True), 1 / functions.sqrt(arrays.var(wide, axes, True) + epsilon)
    return y, *[each.astype(DTYPES.get(stash_type, "float32")) for each in statistics]


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return normalized(_stashed(x, stash_type), axis, epsilon, False, scale).astype(scale.dtype)


@operator("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """The scale and the offset are for each group before opset 21, and then for each channel."""
    last = channels_last(_stashed(x, stash_type))
    grouped = last.reshape(x.shape[0], math.prod(x.shape[2:]), num_groups, x.shape[1] // num_groups)
    affine = [each.reshape(num_groups, -1).astype(last.dtype) for each in (scale, offset)]
    y = apply(ops.Normalize((1, 3), epsilon), grouped, *affine)
    return channels_first(y.reshape(last.shape).astype(x.dtype))


@operator("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, offset: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    op = ops.Normalize(tuple(range(1, x.ndim - 1)), epsilon)
    return channels_first(apply(op, channels_last(x), scale, offset))


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide, padding = channels_last(widened(x)), (((size - 1) // 2, size // 2),)
    squares = apply(Patches(Window(x.ndim - 1, (size,), (1,), (1,), padding)), wide * wide).sum(-1)
    return channels_first((wide * (bias + alpha / size * squares) ** -beta).astype(x.dtype))


@operator("Dropout", since=7)
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int = 0,
    call: Call,
) -> tuple[Tensor, Tensor]:
    if training_mode is not None and values(training_mode) and (ratio is None or values(ratio)):
        raise OnnxError(f"gingham does not support {call} in training mode. Export for inference.")
    return x, full(x.shape, 1, "bool" if call.opset >= 10 else x.dtype)


def by_head(x: Tensor, heads: int) -> Tensor:
    """Return `[batch, time, head, depth]`, from heads that are side by side or come before time."""
    if x.ndim == 3:
        return x.reshape(*x.shape[:2], heads, x.shape[2] // heads)
    return arrays.swapaxes(x, 1, 2)


def attended(
    *heads: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    offset: Tensor | int | None = None,
    scale: float | None = None,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """With an `offset`, it is causal. `sinks` has a score for each head that joins its softmax."""
    op = ops.Attention(
        1 / math.sqrt(heads[0].shape[3]) if scale is None else scale,
        causal=offset is not None,
        biased=bias is not None,
        masked=mask is not None,
        has_offset=isinstance(offset, Tensor) or bool(offset),
        soft_cap=soft_cap,
    )
    bias = None if bias is None else bias.astype(widened(heads[0]).dtype)
    extras = [x.reshape(*[1] * (4 - x.ndim), *x.shape) for x in (bias, mask) if x is not None]
    extras += [as_tensor(offset, "int32")] if op.has_offset else []
    y, peak, inverse_sum = apply(op, *heads, *extras)
    if sinks is None:
        return y
    share = 1 / (1 + functions.exp(widened(sinks)[:, None] - peak) * inverse_sum)
    return (y * arrays.swapaxes(share, 1, 2)[..., None]).astype(y.dtype)


@operator("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
    call: Call,
) -> Any:
    rank, past = query.ndim, 0 if past_key is None else past_key.shape[2]
    query = by_head(query, q_num_heads)
    key, value = by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    if past_key is not None and past_value is not None:
        key = concatenate([by_head(past_key, 0), key], 1)
        value = concatenate([by_head(past_value, 0), value], 1)
    if (
        any(call.outputs[3:])
        or key_counts is not None
        or max(left_window_size, right_window_size) >= 0
        or (mask is not None and (softcap or mask.shape[-1] != key.shape[1]))
        or value.dtype != query.dtype
    ):
        return NotImplemented

    is_masked = mask is not None and mask.dtype == "bool"
    extra = {"mask" if is_masked else "bias": mask}
    offset = past if is_causal else None
    y = attended(query, key, value, **extra, offset=offset, scale=scale, soft_cap=softcap)
    y = y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]) if rank == 3 else arrays.swapaxes(y, 1, 2)
    return y, arrays.swapaxes(key, 1, 2), arrays.swapaxes(value, 1, 2)
