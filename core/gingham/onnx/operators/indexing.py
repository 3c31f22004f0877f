"""Gathers, scatters, and the other ops whose positions come from data."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

from gingham.core import dtypes, ops
from gingham.errors import ShapeError
from gingham.numerics import arithmetic, arrays
from gingham.numerics.arguments import positions
from gingham.numerics.arithmetic import normalize_axis, where
from gingham.numerics.subscripts import flat_index, wrap_index
from gingham.onnx.operators.registry import integer, operator
from gingham.onnx.operators.shapes import full, unsqueeze
from gingham.tensor import Tensor, apply
from gingham.tensor.checks import require_index, require_length, require_start
from gingham.tensor.context import context, untraced

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_SCATTERS: dict[str, Any] = {"none": "replace", "add": "sum", "mul": "prod"}


def checked(indices: Tensor, *limits: int, check: Callable[..., None] = require_index) -> Tensor:
    """Refuse what is out of range: at once if it is known, and else in each run."""
    may_be_open = context.has_open_extents and indices.storage is None
    with nullcontext() if indices.traced_by or may_be_open else untraced():
        check(indices, *limits)
    return indices


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    checked(indices, x.shape[axis])
    if indices.storage is not None and not indices.ndim:
        return x[(*[slice(None)] * axis, integer(indices))]
    return apply(ops.Gather(axis), x, wrap_index(indices, x.shape[axis]))


def _element_positions(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Return the flat position in `x` that each index picks, along `axis` of its own place."""
    axis = normalize_axis(axis, x.ndim)
    pairs = enumerate(zip(indices.shape, x.shape, strict=True))
    if any(count > extent for each, (count, extent) in pairs if each != axis):
        raise ShapeError(f"Indices of shape {indices.shape} stick out of the data, {x.shape}.")
    parts = [positions(n, indices.ndim - 1 - each) for each, n in enumerate(indices.shape)]
    parts[axis] = checked(indices, x.shape[axis])
    return flat_index(parts, list(x.shape))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return apply(ops.Gather(), x.flatten(), _element_positions(x, indices, axis))


def _rows(x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, Tensor]:
    """Return `x` with the indexed axes merged, and the row that each tuple of indices picks."""
    parts = [positions(x.shape[axis], indices.ndim - 2 - axis) for axis in range(batch_dims)]
    parts += [checked(indices[..., i], x.shape[batch_dims + i]) for i in range(indices.shape[-1])]
    extents = list(x.shape[: len(parts)])
    return x.reshape(math.prod(extents), *x.shape[len(parts) :]), flat_index(parts, extents)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return apply(ops.Gather(), *_rows(x, indices, batch_dims))


def _scattered(reduction: str, x: Tensor, places: Tensor, updates: Tensor) -> Tensor:
    if reduction != "mean":
        return apply(ops.Scatter(_SCATTERS.get(reduction, reduction)), x, places, updates)
    ones = [full(each.shape, 1, x.dtype) for each in (x, updates)]  # `x` counts as one.
    counts = _scattered("add", ones[0], places, ones[1])
    sums = _scattered("add", x, places, updates)
    return sums / counts if dtypes.is_float(x.dtype) else sums // counts


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    places = _element_positions(x, indices, axis)
    return _scattered(reduction, x.flatten(), places, updates).reshape(x.shape)


@operator("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    return _scattered(reduction, *_rows(x, indices), updates).reshape(x.shape)


@operator("TensorScatter")
def update_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = normalize_axis(axis, cache.ndim)
    places = positions(update.shape[axis], cache.ndim - 1 - axis)
    if starts is not None and mode == "linear":
        checked(starts, update.shape[axis], cache.shape[axis], check=require_start)
    if starts is not None:
        places = places + starts.reshape(-1, *[1] * (cache.ndim - 1))
    places = places % cache.shape[axis] if mode == "circular" else places
    return scatter_elements(cache, arithmetic.broadcast_to(places, update.shape), update, axis=axis)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, choices: Tensor, *, axis: int = -1) -> Tensor:
    count, axis = integer(depth), normalize_axis(axis, indices.ndim + 1)
    indices = indices.astype("int64") if dtypes.is_float(indices.dtype) else indices
    is_hot = unsqueeze(wrap_index(indices, count), [axis]) == positions(count, indices.ndim - axis)
    return where(is_hot, choices[1], choices[0])


@operator("TopK")
def top_k(
    x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    axis, keys = normalize_axis(axis, x.ndim), arrays.moveaxis(x, axis, -1)
    if not largest:
        keys = -keys if dtypes.is_float(x.dtype) else ~keys
    order = arrays.moveaxis(apply(ops.TopK(integer(k)), keys), -1, axis)
    return arrays.pick_along(x, order, axis), order.astype("int64")


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    times = positions(x.shape[time_axis], x.ndim - 1 - time_axis)
    checked(lengths, x.shape[time_axis], check=require_length)
    lengths = lengths.reshape(-1, *[1] * (x.ndim - 1 - batch_axis))
    return arrays.pick_along(x, where(times < lengths, lengths - 1 - times, times), time_axis)
