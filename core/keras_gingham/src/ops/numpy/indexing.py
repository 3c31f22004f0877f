"""Choose elements by position or by condition."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gingham.core import ops
from gingham.core.feeds.gathers import note_lookup
from gingham.core.ops.elementwise import broadcast_shapes
from gingham.core.ops.views import replaced, row_major
from gingham.errors import ShapeError
from gingham.numerics import arithmetic, arrays
from gingham.numerics.arrays import pick_along
from gingham.numerics.subscripts import checked_index, flat_index, wrap_index
from gingham.tensor import Tensor, apply, scalar
from gingham.tensor.checks import require_index
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy.creation import diagonal_offsets
from keras_gingham.src.ops.numpy.joining import pad
from keras_gingham.src.ops.numpy.operands import (
    along,
    as_shape,
    converting,
    operand,
    require_rank,
)

as_indices = converting(arrays.as_indices)


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    return arrays.take(convert_to_tensor(x), convert_to_tensor(indices), axis)


def take_along_axis(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    (x, axis), indices = along(convert_to_tensor(x), axis), as_indices(indices)
    if indices.ndim != x.ndim:
        raise ShapeError(
            "take_along_axis needs `x` and `indices` to have the same number of dimensions, "
            f"but their shapes are {x.shape} and {indices.shape}."
        )
    broadcast_shapes("take_along_axis", replaced(x.shape, axis, 1), indices.shape)
    require_index(indices, x.shape[axis])
    if indices.traced_by is not None:
        note_lookup(wrap_index(indices, x.shape[axis]).node, x.shape[axis])
    return pick_along(x, flat_index([indices], [x.shape[axis]]), axis)


repeat = converting(arrays.repeat)


nonzero = converting(arrays.nonzero)


def where(condition: Any, x1: Any = None, x2: Any = None) -> Any:
    if x1 is None and x2 is None:
        return nonzero(condition)
    if x1 is None or x2 is None:
        raise ValueError("`x1` and `x2` either both should be `None` or both should have a value.")
    return arithmetic.where(operand(condition), operand(x1), operand(x2))


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ShapeError(
            "select needs one or more conditions and a choice for each, "
            f"but got {len(condlist)} and {len(choicelist)}."
        )
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = where(condition, choice, default)
    return default


def unravel_index(indices: Any, shape: Any) -> tuple[Tensor, ...]:
    indices, shape = as_indices(indices), as_shape(shape)
    count = math.prod(shape)
    flat = checked_index(indices, count).astype("int32" if count < 2**31 else "int64")
    pairs = zip(row_major(shape), shape, strict=True)
    return tuple([(flat // stride % extent).astype(indices.dtype) for stride, extent in pairs])


def _masked(name: str, x: Any, keep: Any) -> Tensor:
    x = convert_to_tensor(x)
    require_rank(name, x, 1)
    kept = keep(diagonal_offsets(x.shape[-min(x.ndim, 2)], x.shape[-1]))
    return apply(ops.Select(), kept, x, scalar(0, x.dtype))


def tril(x: Any, k: Any = 0) -> Tensor:
    return _masked("tril", x, lambda offsets: offsets <= operand(k))


def triu(x: Any, k: Any = 0) -> Tensor:
    return _masked("triu", x, lambda offsets: offsets >= operand(k))


diagonal = converting(arrays.diagonal)


def diag(x: Any, k: int = 0) -> Tensor:
    x = convert_to_tensor(x)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag needs a vector or a matrix, but the shape is {x.shape}.")
    columns = pad(x, [(max(k, 0), max(-k, 0))])
    return _masked("diag", columns, lambda offsets: offsets == k)
