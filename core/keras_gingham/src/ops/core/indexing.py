"""Windows and scatters at positions that may be computed."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any

from gingham.core import ops
from gingham.core.extents import Span, as_index
from gingham.errors import ShapeError
from gingham.numerics import arithmetic
from gingham.numerics.subscripts import checked_start, flat_index
from gingham.tensor import Tensor, apply, scalar
from gingham.tensor.checks import require_index
from keras_gingham.src.ops.core.tensors import convert_to_tensor

_SCATTER_KINDS: dict[str | None, Any] = {
    None: "replace",
    "add": "sum",
    "mul": "prod",
    "max": "max",
    "min": "min",
}


def scatter(indices: Any, values: Any, shape: Sequence[int]) -> Tensor:
    values = convert_to_tensor(values)
    zeros = arithmetic.broadcast_to(scalar(0, values.dtype), shape)
    return scatter_update(zeros, indices, values, "add")


def scatter_update(inputs: Any, indices: Any, updates: Any, reduction: str | None = None) -> Tensor:
    """Each row of `indices` names an element or a slice."""
    if reduction not in _SCATTER_KINDS:
        raise ValueError(f"Unsupported reduction: {reduction}. Use one of {list(_SCATTER_KINDS)}.")
    inputs, indices = convert_to_tensor(inputs), convert_to_tensor(indices)
    if not indices.ndim or not 0 < indices.shape[-1] <= inputs.ndim:
        raise ShapeError(
            f"The last axis of `indices` must hold 1 to {inputs.ndim} coordinates of a tensor of "
            f"shape {inputs.shape}, but `indices` has the shape {indices.shape}."
        )
    extents, rest = inputs.shape[: indices.shape[-1]], inputs.shape[indices.shape[-1] :]
    coordinates = unstack(indices, axis=-1)
    for coordinate, extent in zip(coordinates, extents, strict=True):
        require_index(coordinate, extent)
    rows = flat_index(coordinates, list(extents))
    updates = arithmetic.broadcast_to(convert_to_tensor(updates, inputs.dtype), rows.shape + rest)
    kind = _SCATTER_KINDS[reduction]
    if inputs.dtype == "bool":
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    target = inputs.reshape(math.prod(extents), *rest)
    return apply(ops.Scatter(kind), target, rows, updates).reshape(inputs.shape)


def _require_one_each(x: Tensor, entries: Any, name: str) -> None:
    if len(entries) != x.ndim:
        raise ShapeError(
            f"{name} needs one entry for each axis of the shape {x.shape}, but has {len(entries)}."
        )


def _start(start: Any, length: int, extent: int) -> int | Tensor:
    """Return a window's start, counting a negative one from the end."""
    if not hasattr(start, "__gingham_tensor__"):
        from_front = as_index(start) + extent * bool(start < 0)
        if 0 <= from_front <= extent - length:
            return from_front
    return checked_start(convert_to_tensor(start), length, extent)


def slice(inputs: Any, start_indices: Any, shape: Sequence[Any]) -> Tensor:
    """An extent of -1 takes all the rest."""
    x = convert_to_tensor(inputs)
    _require_one_each(x, start_indices, "`start_indices`")
    _require_one_each(x, shape, "The shape of a slice")
    extents = tuple(
        Span.of_slice(builtins.slice(start, None), whole).length
        if extent == -1
        else as_index(extent)
        for whole, start, extent in zip(x.shape, start_indices, shape, strict=True)
    )
    starts: Any = [_start(*each) for each in zip(start_indices, extents, x.shape, strict=True)]
    if any(isinstance(start, Tensor) for start in starts):
        return apply(ops.DynamicSlice(extents), x, *map(convert_to_tensor, starts))
    return apply(ops.Slice(tuple(starts), extents, (1,) * x.ndim), x)


def slice_update(inputs: Any, start_indices: Any, updates: Any) -> Tensor:
    x = convert_to_tensor(inputs)
    updates = convert_to_tensor(updates, x.dtype)
    _require_one_each(x, start_indices, "`start_indices`")
    _require_one_each(x, updates.shape, "The shape of `updates`")
    starts = [_start(*each) for each in zip(start_indices, updates.shape, x.shape, strict=True)]
    return apply(ops.DynamicUpdate(), x, updates, *map(convert_to_tensor, starts))


def unstack(x: Any, num: int | None = None, axis: int = 0) -> list[Tensor]:
    x = convert_to_tensor(x)
    axis = arithmetic.normalize_axis(axis, x.ndim)
    return list(x.transpose(axis, *[each for each in range(x.ndim) if each != axis]))
