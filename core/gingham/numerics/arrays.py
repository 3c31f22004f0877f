"""The array functions that are also a tensor's methods, with NumPy's meaning."""

from __future__ import annotations

import math
import string
from typing import Any, Literal

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.ops.views import replaced, row_major
from gingham.errors import DTypeError, ShapeError
from gingham.numerics import arithmetic
from gingham.numerics.arguments import (
    along,
    integers,
    known,
    ordered_axes,
    positions,
    require_rank,
    sliced,
    widened,
)
from gingham.numerics.arithmetic import normalize_axes, normalize_axis
from gingham.numerics.statistics import from_least, length_of, scaled_variance
from gingham.numerics.subscripts import checked_index
from gingham.tensor.tensor import Tensor, apply, as_tensor, scalar
from gingham.tensor.widths import in_operands_width


def squeeze(x: Tensor, axis: Any = None) -> Tensor:
    if axis is None:
        # Not `!=`: ONNX export takes that for a shortcut, and would not branch on an open axis.
        return x.reshape([extent for extent in x.shape if extent > 1 or extent < 1])
    axes = ordered_axes(axis, x.ndim)
    if any(x.shape[each] != 1 for each in axes):
        raise ShapeError(f"Cannot squeeze axis={axis} of {x.shape}: its extent is not 1.")
    return x.reshape([extent for each, extent in enumerate(x.shape) if each not in axes])


def expand_dims(x: Tensor, axis: Any) -> Tensor:
    shape = list(x.shape)
    for new in sorted(ordered_axes(axis, x.ndim + len(integers(axis)))):
        shape.insert(new, 1)
    return x.reshape(shape)


def tile(x: Tensor, repeats: Any) -> Tensor:
    counts = integers(repeats)
    rank = max(x.ndim, len(counts))
    counts, shape = ((1,) * (rank - len(each)) + each for each in (counts, x.shape))
    pairs = list(zip(counts, shape, strict=True))
    spaced = x.reshape([n for _, extent in pairs for n in (1, extent)])
    copies = arithmetic.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return copies.reshape([count * extent for count, extent in pairs])


def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    order = list(range(x.ndim))
    first, second = normalize_axis(axis1, x.ndim), normalize_axis(axis2, x.ndim)
    order[first], order[second] = second, first
    return arithmetic.transpose(x, order)


def moveaxis(x: Tensor, source: Any, destination: Any) -> Tensor:
    sources, destinations = ordered_axes(source, x.ndim), ordered_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"The axes {source} and their destinations {destination} must pair up.")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return arithmetic.transpose(x, order)


def merged_last(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Return `x` with `axes` moved to the end and merged into one."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*[x.shape[axis] for axis in kept], math.prod(x.shape[axis] for axis in axes)]
    return arithmetic.transpose(x, [*kept, *axes]).reshape(shape)


def diagonal(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    require_rank("diagonal", x, 2)
    axes = tuple(ordered_axes((axis1, axis2), x.ndim))
    rows, columns = (x.shape[axis] for axis in axes)
    row, column = max(-offset, 0), max(offset, 0)
    count = max(0, min(rows - row, columns - column))
    return merged_last(x, axes)[..., row * columns + column :: columns + 1][..., :count]


def trace(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return diagonal(x, offset, axis1, axis2).sum(-1)


def view(x: Tensor, dtype: Any = None) -> Tensor:
    """Read the bytes of `x`, the least significant first, as another dtype."""
    dtype = x.dtype if dtype is None else dtypes.name_of(dtype)
    if dtype == x.dtype:
        return x
    if "bool" in (x.dtype, dtype):
        return view(x.astype("uint8"), dtype) if x.dtype == "bool" else view(x, "uint8") != 0
    old, new = 8 * dtypes.itemsize(x.dtype), 8 * dtypes.itemsize(dtype)
    if old == new:
        return apply(ops.Bitcast(dtype), x)
    if not x.ndim or x.shape[-1] * old % new:
        raise ShapeError(f"The last axis of {x.spec} is not a whole number of {dtype} values.")
    narrow, wide = sorted((old, new))
    shifts = (positions(wide // narrow) * narrow).astype(f"uint{wide}")
    bits = apply(ops.Bitcast(f"uint{old}"), x).astype(shifts.dtype)
    shape = replaced(x.shape, x.ndim - 1, x.shape[-1] * old // new)
    if old > new:
        bits = apply(ops.ShiftRight(), bits[..., None], shifts).astype(f"uint{new}").reshape(shape)
    else:
        parts = apply(ops.ShiftLeft(), bits.reshape(*shape, new // old), shifts)
        bits = apply(ops.Reduce("sum", (x.ndim,)), parts)
    return apply(ops.Bitcast(dtype), bits)


def as_indices(value: Any) -> Tensor:
    indices = as_tensor(value)
    if indices.dtype == "bool" or not indices.size:
        return indices.astype("int32")
    if not dtypes.is_integer(indices.dtype):
        raise DTypeError(
            f"Indices must be integers, but are {indices.spec}. Use ops.cast(indices, 'int32')."
        )
    return indices


def take(x: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    x, axis = along(x, axis)
    return apply(ops.Gather(axis), x, checked_index(as_indices(indices), x.shape[axis]))


def pick_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take_along_axis` for indices that are known to be in range."""
    # The trailing axes that the indices do not vary along are fetched as whole rows.
    rank = 1 + max([axis, *[each for each, extent in enumerate(indices.shape) if extent != 1]])
    strides, rows = row_major(x.shape[:rank]), math.prod(x.shape[:rank])
    # Kept by `apply`, where operators would narrow it.
    dtype = "int32" if rows < 2**31 else "int64"

    def offset(index: Tensor, stride: int) -> Tensor:
        index = index.astype(dtype)
        return index if stride == 1 else apply(ops.Multiply(), index, scalar(stride, dtype))

    flat = offset(indices.reshape(indices.shape[:rank]), strides[axis])
    for each in range(rank):
        if each != axis and x.shape[each] != 1:
            own = positions(x.shape[each], rank - 1 - each)
            flat = apply(ops.Add(), flat, offset(own, strides[each]))
    return apply(ops.Gather(), x.reshape(rows, *x.shape[rank:]), flat)


def repeat(x: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    (x, axis), counts = along(x, axis), known(repeats, "`repeats`")
    if counts.size != 1:
        return take(x, np.repeat(np.arange(x.shape[axis]), counts), axis)
    extent, (count,) = x.shape[axis], integers(counts.ravel())
    spaced = x.reshape(replaced(x.shape, axis, extent, 1))
    copies = arithmetic.broadcast_to(spaced, replaced(x.shape, axis, extent, count))
    return copies.reshape(replaced(x.shape, axis, extent * count))


def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    return tuple(map(as_tensor, np.nonzero(known(x, "the argument of nonzero or where"))))


def argsort(x: Tensor, axis: int | None = -1) -> Tensor:
    x, axis = along(x, axis if x.ndim else None)
    return moveaxis(apply(ops.ArgSort(), moveaxis(x, axis, -1)), -1, axis)


def sort(x: Tensor, axis: int | None = -1) -> Tensor:
    """Return a sorted copy, as JAX does."""
    x, axis = along(x, axis)
    return pick_along(x, argsort(x, axis), axis)


def _axes(axis: Any, rank: int) -> tuple[int, ...]:
    return normalize_axes(None if axis is None else integers(axis), rank)


def _position_of(kind: Literal["max", "min"], x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    axes = _axes(axis, x.ndim) if x.ndim else ()
    if not axes:
        return as_tensor(0)
    position = apply(ops.ArgExtreme(kind, axes), x)
    kept = [1 if each in axes else extent for each, extent in enumerate(x.shape)]
    return position.reshape(kept) if keepdims else position


def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _position_of("max", x, axis, keepdims)


def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _position_of("min", x, axis, keepdims)


@in_operands_width
def _spread(x: Tensor, axis: Any, keepdims: bool, ddof: float, root: bool) -> Tensor:
    axes = _axes(axis, x.ndim)
    (x,) = arithmetic.unify(from_least(x, axes), floating=True)
    variance, unit = scaled_variance(widened(x), axes)
    if ddof:
        count = math.prod(x.shape[each] for each in axes)
        variance = variance * count / max(count - ddof, 0)
    result = ((length_of(variance) if root else variance * unit) * unit).astype(x.dtype)
    return result if keepdims else squeeze(result, axes)


def var(x: Tensor, axis: Any = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    return _spread(x, axis, keepdims, ddof, root=False)


def std(x: Tensor, axis: Any = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    return _spread(x, axis, keepdims, ddof, root=True)


def _counted(x: Tensor) -> Tensor:
    return x.astype("int32") if x.dtype == "bool" else x


def cumsum(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    x, axis = along(_counted(x if dtype is None else x.astype(dtype)), axis)
    return apply(ops.CumulativeSum(axis), x)


def cumprod(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    # Doubling the reach needs no division, so the gradient is right at zeros.
    x, axis = along(_counted(x if dtype is None else x.astype(dtype)), axis)
    product, reach = widened(x), 1
    while reach < x.shape[axis]:
        widths = tuple([(reach if each == axis else 0, 0) for each in range(x.ndim)])
        earlier = apply(ops.Pad(widths), sliced(product, axis, 0, -reach), scalar(1, product.dtype))
        product, reach = apply(ops.Multiply(), product, earlier), 2 * reach
    return product.astype(x.dtype)


@in_operands_width
def clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    (x,) = arithmetic.unify(_counted(x))
    for limit, bound in ((arithmetic.maximum, low), (arithmetic.minimum, high)):
        if bound.__class__ is int and dtypes.is_integer(x.dtype):
            bound = min(max(bound, dtypes.lowest(x.dtype)), dtypes.highest(x.dtype))
        x = x if bound is None else limit(x, bound)
    return x


def round(x: Tensor, decimals: int = 0) -> Tensor:
    if not dtypes.is_float(x.dtype):
        return x if decimals >= 0 else _nearest_multiple(x, 10**-decimals)
    if not decimals:
        return apply(ops.Round(), x)
    factor = 10.0 ** abs(decimals)
    if decimals > 0:
        return (apply(ops.Round(), widened(x) * factor) / factor).astype(x.dtype)
    return (apply(ops.Round(), widened(x) / factor) * factor).astype(x.dtype)


@in_operands_width
def _nearest_multiple(x: Tensor, unit: int) -> Tensor:
    if unit > dtypes.highest(x.dtype):
        return x * False
    count, rest = x // unit, x % unit
    rounds_up = (rest > unit // 2) | ((rest == unit // 2) & (count & 1 == 1))
    return (count + rounds_up) * unit


@in_operands_width
def dot(left: Any, right: Any) -> Tensor:
    """Sum over the last axis of `left`, and the last but one, or the only one, of `right`."""
    left, right = arithmetic.unify(left, right)
    if not left.ndim or not right.ndim:
        return left * right
    summed = max(right.ndim - 2, 0)
    if left.shape[-1] != right.shape[summed]:
        raise ShapeError(f"dot cannot multiply the shapes {left.shape} and {right.shape}.")
    if left.dtype == "bool":
        return dot(_counted(left), _counted(right)) != 0
    first = string.ascii_letters[: left.ndim]
    free = string.ascii_letters[left.ndim : left.ndim + right.ndim - 1]
    second = free[:summed] + first[-1] + free[summed:]
    return apply(ops.Dot(first, second, first[:-1] + free), left, right)
