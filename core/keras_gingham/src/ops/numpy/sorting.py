"""Sorting, and what follows from it: order statistics, searches and distinct values."""

from __future__ import annotations

import itertools
from typing import Any

from gingham.core import dtypes, ops
from gingham.errors import ShapeError
from gingham.numerics import arrays
from gingham.numerics.arithmetic import where
from gingham.tensor import Tensor, apply, scalar
from gingham.tensor.widths import in_operands_width
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy import algebra, reductions
from keras_gingham.src.ops.numpy.creation import full, ones_like, zeros
from keras_gingham.src.ops.numpy.indexing import as_indices
from keras_gingham.src.ops.numpy.joining import pad
from keras_gingham.src.ops.numpy.logic import isnan
from keras_gingham.src.ops.numpy.operands import (
    along,
    converting,
    floats,
    known,
    numbers,
    positions,
    require_choice,
    unified,
    widened,
)
from keras_gingham.src.ops.numpy.shapes import merged_last, moveaxis

_MOST_COMPARED = 32  # Up to this many, comparing with each value is quicker than a binary search.


argsort = converting(arrays.argsort)


sort = converting(arrays.sort)


@in_operands_width
def quantile(
    x: Any, q: Any, axis: Any = None, method: str = "linear", keepdims: bool = False
) -> Tensor:
    require_choice("method", method, ("linear", "lower", "higher", "midpoint", "nearest"))
    (x,), (q,) = floats(x), floats(q)
    axes = reductions.reduced_axes(axis, x.ndim)
    extents = [1 if each in axes else extent for each, extent in enumerate(x.shape)]
    shape = [*q.shape, *[n for each, n in enumerate(extents) if keepdims or each not in axes]]
    ordered = sort(widened(merged_last(x, axes)))
    if not ordered.shape[-1]:
        return full(shape, float("nan"), x.dtype)
    place = widened(q).flatten() * (ordered.shape[-1] - 1)

    def at(whole: Tensor) -> Tensor:
        return apply(ops.Gather(ordered.ndim - 1), ordered, whole.astype("int32"))

    below, above = algebra.floor(place), algebra.ceil(place)
    if method in ("linear", "midpoint"):
        share = place - below if method == "linear" else 0.5
        result = where(below == above, at(below), at(below) * (1 - share) + at(above) * share)
    else:
        result = at({"lower": below, "higher": above, "nearest": algebra.round(place)}[method])
    undefined = isnan(ordered[..., -1:]) | (q.flatten() < 0) | (q.flatten() > 1)
    return moveaxis(where(undefined, float("nan"), result), -1, 0).reshape(shape).astype(x.dtype)


def percentile(
    x: Any, q: Any, axis: Any = None, method: str = "linear", keepdims: bool = False
) -> Tensor:
    return quantile(x, widened(floats(q)[0]) / 100, axis, method, keepdims)


def median(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return quantile(x, scalar(0.5, "float32"), axis, "midpoint", keepdims)


@in_operands_width
def searchsorted(sorted_sequence: Any, values: Any, side: str = "left") -> Tensor:
    require_choice("side", side, ("left", "right"))
    sequence, values = unified(sorted_sequence, values)
    if sequence.ndim != 1:
        raise ShapeError(
            "`searchsorted` only supports 1-D sorted sequences. "
            f"Received: sorted_sequence.shape={sequence.shape}"
        )

    def comes_first(element: Tensor, value: Tensor) -> Tensor:
        if side == "left":
            return (element < value) | (isnan(value) & ~isnan(element))
        return (element <= value) | isnan(value)

    length = sequence.shape[0]
    if length <= _MOST_COMPARED:
        return comes_first(sequence, values[..., None]).sum(-1)
    count = zeros(values.shape, "int32")
    bits = next(bits for bits in itertools.count() if length < 1 << bits)
    for bit in reversed(range(bits)):
        further = count + (1 << bit)
        last = apply(ops.Gather(), sequence, further - 1)
        count = where((further <= length) & comes_first(last, values), further, count)
    return count


@in_operands_width
def digitize(x: Any, bins: Any) -> Tensor:
    bins = convert_to_tensor(bins)
    if bins.size < 2:
        return searchsorted(bins, x, "right")
    falls = bins[0] > bins[-1]
    count = searchsorted(where(falls, bins[::-1], bins), x, "right")
    return where(falls, bins.shape[0] - count, count)


@in_operands_width
def isin(x1: Any, x2: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    values, members = unified(x1, x2)
    if members.size <= _MOST_COMPARED:
        found = (values[..., None] == members.flatten()).any(-1)
    else:
        members = sort(members, None)
        found = apply(ops.Gather(), members, searchsorted(members, values)) == values
    return ~found if invert else found


def bincount(x: Any, weights: Any = None, minlength: int = 0, sparse: bool = False) -> Tensor:
    x = as_indices(convert_to_tensor(x, sparse=sparse))
    values = known(x, "the argument of bincount")
    if x.ndim not in (1, 2) or values.min(initial=0) < 0:
        raise ValueError(f"bincount needs a vector or a matrix with nothing negative in {x.spec}.")
    weights = ones_like(x, "int32") if weights is None else numbers(weights)[0]
    length = max(int(values.max()) + 1 if x.size else 0, minlength)
    rows = x.shape[0] if x.ndim == 2 else 1
    bins = (x.astype("int32") + positions(rows, 1) * length).reshape(x.shape)
    counts = apply(ops.Scatter("sum"), zeros(rows * length, weights.dtype), bins, weights)
    return counts.reshape(*x.shape[:-1], length)


def unique(
    x: Any,
    sorted: bool = True,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    """The values always come sorted. With `size`, the shapes are fixed, so this can be compiled."""
    whole = convert_to_tensor(x)
    x, place = along(whole, axis)
    items = moveaxis(x, place, 0)
    rows, count = merged_last(items, tuple(range(1, x.ndim))), len(items)
    order = positions(count)
    for column in reversed(range(rows.shape[1])):
        order = order[argsort(rows[:, column][order])]
    ordered = rows[order]
    begins = pad((ordered[1:] != ordered[:-1]).any(1), (min(count, 1), 0), constant_values=True)
    groups = reductions.cumsum(begins) - 1
    if size is None:
        size = int(known(begins, "the argument of unique, which was given no `size`").sum())

    def by_group(kind: Any, start: int, values: Tensor) -> Tensor:
        return apply(ops.Scatter(kind), full(size, start, "int32"), groups, values)

    counts = by_group("sum", 0, ones_like(order))
    firsts = by_group("min", dtypes.highest("int32"), order)  # type: ignore[arg-type]
    firsts = where(counts > 0, firsts, firsts[:1])
    values = items[firsts] if count else zeros((size, *items.shape[1:]), x.dtype)
    if fill_value is not None:
        present = (counts > 0).reshape(size, *[1] * (x.ndim - 1))
        values = where(present, values, convert_to_tensor(fill_value, x.dtype))
    results = [moveaxis(values, 0, place)]
    if return_index:
        results.append(firsts)
    if return_inverse:
        inverse = apply(ops.Scatter("replace"), order, order, groups)
        results.append(inverse.reshape(whole.shape) if axis is None else inverse)
    if return_counts:
        results.append(counts)
    return tuple(results) if len(results) > 1 else results[0]
