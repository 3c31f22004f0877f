"""Reductions by segment, in log space and by rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gingham.core import ops
from gingham.core.extents import as_index
from gingham.core.ops.reductions import Combiner, identity
from gingham.errors import ShapeError
from gingham.numerics.arithmetic import where
from gingham.numerics.statistics import length_of
from gingham.tensor import Tensor, apply, scalar
from gingham.tensor.widths import in_operands_width
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy import reductions
from keras_gingham.src.ops.numpy.creation import full
from keras_gingham.src.ops.numpy.elementary import exp, log
from keras_gingham.src.ops.numpy.indexing import as_indices, pick_along, take_along_axis
from keras_gingham.src.ops.numpy.logic import isfinite, isnan
from keras_gingham.src.ops.numpy.operands import (
    detached,
    floats,
    known,
    require_rank,
    widened,
)
from keras_gingham.src.ops.numpy.products import slogdet


def _by_segment(kind: Combiner) -> Callable[..., Tensor]:
    def function(
        data: Any, segment_ids: Any, num_segments: int | None = None, sorted: bool = False
    ) -> Tensor:
        data, ids = convert_to_tensor(data), as_indices(segment_ids)
        if num_segments is None:
            values = known(ids, f"the ids of segment_{kind}, which was given no `num_segments`")
            num_segments = max(int(values.max()) + 1, 0) if ids.size else 0
        neutral = scalar(identity(kind, data.dtype), data.dtype)
        start = full((num_segments, *data.shape[ids.ndim :]), neutral, data.dtype)
        return apply(ops.Scatter(kind), start, ids, data)

    return function


segment_sum, segment_prod = _by_segment("sum"), _by_segment("prod")
segment_max, segment_min = _by_segment("max"), _by_segment("min")


@in_operands_width
def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    (x,) = floats(x)
    wide, axes = widened(x), reductions.reduced_axes(axis, x.ndim)
    largest = detached(wide.max(axes, keepdims=True))
    shift = where(isfinite(largest), largest, 0)
    total = exp(wide - shift).sum(axes, keepdims)
    return (log(total) + shift.reshape(total.shape)).astype(x.dtype)


def logdet(x: Any) -> Tensor:
    return slogdet(x)[1]


@in_operands_width
def cdist(x: Any, y: Any) -> Tensor:
    x, y = floats(x, y)
    if min(x.ndim, y.ndim) < 2:
        raise ShapeError(f"`cdist` inputs must have rank >= 2, but got {x.shape} and {y.shape}.")
    if x.shape[-1] != y.shape[-1]:
        raise ShapeError(f"Last dimension of inputs to `cdist` must match: {x.shape}, {y.shape}.")
    gaps = widened(x)[..., None, :] - widened(y)[..., None, :, :]
    return length_of((gaps * gaps).sum(-1)).astype(x.dtype)


def top_k(x: Any, k: int, sorted: bool = True, is_stable: bool = True) -> tuple[Tensor, Tensor]:
    """The result is always sorted, with NaN first, and of equal values the earliest first."""
    x, k = convert_to_tensor(x), as_index(k)
    require_rank("top_k", x, 1)
    indices = apply(ops.TopK(k), x)
    return pick_along(x, indices, x.ndim - 1), indices


def in_top_k(targets: Any, predictions: Any, k: Any) -> Tensor:
    """A target that is no class, such as one that the loss ignores, is a miss. So is a NaN."""
    predictions, targets = convert_to_tensor(predictions), as_indices(targets)
    nearest = targets.clip(0, predictions.shape[-1] - 1)
    own = take_along_axis(predictions, nearest[..., None], -1)
    return ((predictions > own).sum(-1) < k) & (nearest == targets) & ~isnan(own[..., 0])
