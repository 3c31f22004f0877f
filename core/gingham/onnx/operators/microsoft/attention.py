"""ONNX Runtime's attentions and rotary embedding. Heads are `[batch, time, head, depth]`."""

from __future__ import annotations

import math
from typing import Any, Literal

from gingham.errors import OnnxError, ShapeError
from gingham.numerics import arithmetic, arrays
from gingham.numerics.arguments import positions, widened
from gingham.numerics.arithmetic import where
from gingham.onnx.operators.indexing import checked, gather
from gingham.onnx.operators.layers import attended, by_head, normalized
from gingham.onnx.operators.registry import integer, operator
from gingham.onnx.operators.shapes import concatenate, full, split_by, stack
from gingham.onnx.structure import Call
from gingham.tensor import Tensor
from gingham.tensor.checks import require_length, require_start

_FILTER_VALUE = -10000.0


def _padding_bias(mask: Tensor | None, batch: int, keys: int, value: float) -> Tensor | None:
    """A mask has flags for keys or for pairs, or each row's end, and then perhaps its start."""
    if mask is None:
        return None
    if mask.ndim == 1 and mask.shape[0] in (batch, 2 * batch):
        seen = positions(keys) < mask[:batch, None]
        seen = seen & (positions(keys) >= mask[batch:, None]) if mask.shape[0] > batch else seen
    elif mask.ndim in (2, 3):
        seen = mask > 0
    else:
        raise ShapeError(f"A mask of shape {mask.shape} is of no form that gingham knows.")
    return where(seen, 0.0, value).astype("float32").reshape(seen.shape[0], 1, -1, seen.shape[-1])


def _attend(
    heads: list[Tensor], mask: Any, bias: Any, filter_value: float, **settings: Any
) -> Tensor:
    query, key, _ = heads
    padding = _padding_bias(mask, query.shape[0], key.shape[1], filter_value)
    biases = [widened(each) for each in (padding, bias) if each is not None]
    y = attended(*heads, bias=sum(biases[1:], biases[0]) if biases else None, **settings)
    return y.reshape(*y.shape[:2], math.prod(y.shape[2:]))


def attend_projected(
    packed: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = _FILTER_VALUE,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: list[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor]:
    """`packed` has the queries, the keys and the values side by side."""
    parts = split_by(packed, qkv_hidden_sizes or [packed.shape[2] // 3] * 3, 2)
    query, *pair = (by_head(each, num_heads) for each in parts)
    if past is not None:
        pair = [concatenate([by_head(past[n], 0), each], 1) for n, each in enumerate(pair)]
    offset = pair[0].shape[1] - query.shape[1] if unidirectional else None
    y = _attend([query, *pair], mask, bias, mask_filter_value, scale=scale or None, offset=offset)
    is_even = pair[0].shape == pair[1].shape  # If not, there can be no cache.
    return y, stack([arrays.swapaxes(each, 1, 2) for each in pair], 0) if is_even else y


@operator("com.microsoft.Attention", like=attend_projected)
def attention(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    bias: Tensor | None = None,
    past_length: Tensor | None = None,
    **settings: Any,
) -> tuple[Tensor, Tensor]:
    packed = x @ weights if offsets is None else x @ weights + offsets
    return attend_projected(packed, mask, past, bias, **settings)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Any = None,
    value: Any = None,
    offsets: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Any = None,
    *shared_cache: Tensor | None,
    num_heads: int,
    mask_filter_value: float = _FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
    call: Call,
) -> tuple[Tensor, ...]:
    if any(each is not None for each in shared_cache):
        raise OnnxError(f"gingham does not support {call} with a cache that beams share.")
    is_projected = key is not None and key.ndim == 4  # Then its offsets are in it already.
    if key is None:
        heads = [query[:, :, :, n] for n in range(3)]
    else:
        pair = [key[:, :, :, n] for n in range(2)] if key.ndim == 5 else [key, value]
        heads = [by_head(query, num_heads), *[by_head(x, num_heads) for x in pair]]
        heads[1:] = pair if key.ndim == 5 else heads[1:]
    if offsets is not None:
        parts = split_by(offsets, [math.prod(each.shape[2:]) for each in heads], 0)
        for n in range(1 if is_projected else 3):
            heads[n] = heads[n] + parts[n].reshape(heads[n].shape[2:])
    past = 0 if past_key is None else past_key.shape[2]
    if past_key is not None:
        pairs = zip((past_key, past_value), heads[1:], strict=True)
        heads[1:] = [concatenate([by_head(old, 0), new], 1) for old, new in pairs]
    offset = past if unidirectional and query.shape[1] > 1 else None
    y = _attend(heads, mask, bias, mask_filter_value, scale=scale or None, offset=offset)
    return y, *[arrays.swapaxes(each, 1, 2) for each in heads[1:]]


def _rotated(x: Tensor, places: Tensor, cosines: Tensor, sines: Tensor, interleaved: int) -> Tensor:
    """Turn the first pairs of each head by the angles at `places`, `[batch or 1, time]`."""
    cosine, sine = (widened(gather(table, places))[:, :, None] for table in (cosines, sines))
    half, wide = cosine.shape[-1], widened(x)
    keys = [
        slice(n, 2 * half, 2) if interleaved else slice(n * half, (n + 1) * half) for n in (0, 1)
    ]
    first, second = (wide[..., key] for key in keys)
    pair = [first * cosine - second * sine, second * cosine + first * sine]
    parts = [stack(pair, 4).reshape(*x.shape[:3], 2 * half)] if interleaved else pair
    rest = [wide[..., 2 * half :]] if 2 * half < x.shape[3] else []
    return concatenate([*parts, *rest], 3).astype(x.dtype)


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    places: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """`places` has each token's position, or only the first's. `scale` is in the tables already."""
    heads = by_head(x, num_heads or x.shape[-1] // (2 * cosines.shape[1]))
    if places.ndim < 2:
        places = places.reshape(1, 1) + positions(heads.shape[1])
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    y = _rotated(heads, places, cosines[:, :half], sines[:, :half], interleaved)
    return y.reshape(x.shape) if x.ndim == 3 else arrays.swapaxes(y, 1, 2)


def _cached(past: Tensor | None, new: Tensor, starts: Tensor, length: int) -> Tensor:
    """Return `[batch, head, length, depth]`: the past up to each row's start, `new`, and zeros."""
    new, slots = arrays.swapaxes(new, 1, 2), positions(length, 1)
    own = slots - starts.reshape(-1, 1, 1, 1)
    cache = where(own < new.shape[2], _rows_at(new, own), 0)
    return cache if past is None or not past.size else where(own < 0, _rows_at(past, slots), cache)


def _rows_at(x: Tensor, places: Tensor) -> Tensor:
    places = arrays.clip(places.reshape(-1, 1, *places.shape[-2:]), 0, x.shape[2] - 1)
    return x if x.shape[2] == 1 else arrays.pick_along(x, places, 2)


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Any,
    value: Any,
    past_key: Tensor | None,
    past_value: Tensor | None,
    lasts: Tensor,
    total: Tensor,
    cosines: Any = None,
    sines: Any = None,
    places: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_gains: Tensor | None = None,
    key_gains: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: int = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Tensor, ...]:
    """`lasts` has the position of each row's last token, and `total` the longest row's length."""
    counts, (batch, time, _) = [num_heads, kv_num_heads, kv_num_heads], query.shape
    if key is None:
        depth = query.shape[2] // sum(counts)
        query, key, value = split_by(query, [count * depth for count in counts], 2)
    query, key, value = map(by_head, (query, key, value), counts)
    if query_gains is not None:
        pairs = (query, query_gains), (key, key_gains)
        query, key = (normalized(x, -1, qk_norm_epsilon, False, gains) for x, gains in pairs)
    is_prompt = integer(total) == time  # Whose rows may be padded at their ends.
    length = max(integer(total), 0 if past_key is None else past_key.shape[2])
    ends = checked(lasts.reshape(batch) + 1, length, check=require_length).astype("int32")
    starts = ends * 0 if is_prompt else checked(ends - time, time, length, check=require_start)
    own = starts[:, None] + positions(time)
    if do_rotary:
        places = where(own < ends[:, None], own, 1) if places is None else places
        query, key = (_rotated(x, places, cosines, sines, rotary_interleaved) for x in (query, key))
    caches = [_cached(*pair, starts, length) for pair in ((past_key, key), (past_value, value))]

    slots, own = positions(length), own[:, None, :, None]
    seen = slots < ends.reshape(batch, 1, 1, 1)
    seen = seen if batch == 1 else seen & (slots <= own)
    seen = seen & (slots > own - local_window_size) if local_window_size >= 0 else seen
    if bias is not None and bias.shape[3] < length:
        bias = arrays.pick_along(
            bias, arithmetic.minimum(slots, bias.shape[3] - 1)[None, None, None], 3
        )
    sinks = full((num_heads,), 0, "float32") if sinks is None and smooth_softmax == 1 else sinks
    y = attended(
        query,
        *[by_head(each, 0) for each in caches],
        bias=bias,
        mask=seen,
        offset=starts.reshape(()) if batch == 1 else None,
        scale=scale or None,
        soft_cap=softcap,
        sinks=sinks,
    )
    return y.reshape(batch, time, math.prod(y.shape[2:])), *caches
