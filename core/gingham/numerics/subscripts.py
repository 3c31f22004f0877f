"""`tensor[key]`, with NumPy's rules."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.extents import Span, as_index, identical
from gingham.core.ops.indexing import clamp_index
from gingham.errors import DTypeError
from gingham.numerics import arithmetic
from gingham.tensor.checks import require_index, require_start
from gingham.tensor.tensor import Tensor, apply, as_tensor, build


def wrap_index(index: Tensor, extent: int) -> Tensor:
    """Count negative indices from the end."""
    if index.dtype in dtypes.UNSIGNED:
        return index
    if dtypes.itemsize(index.dtype) < 4:
        index = index.astype("int32")
    return apply(
        ops.Select(), index < 0, apply(ops.Add(), index, as_tensor(extent, index.dtype)), index
    )


def checked_index(index: Tensor, extent: int) -> Tensor:
    """Refuse an index of the user's that is out of range, and count negative ones from the end."""
    require_index(index, extent)
    return wrap_index(index, extent)


def checked_start(start: Tensor, length: int, extent: int) -> Tensor:
    """The same for the start of a window, which must not stick out."""
    require_start(start, length, extent)
    return wrap_index(start, extent)


def flat_index(indices: list[Tensor], extents: list[int]) -> Tensor:
    """Return the row-major position of indices, each wrapped and clamped to its own extent."""
    dtype = "int32" if math.prod(extents) < 2**31 else "int64"
    flat = None
    for index, extent in zip(indices, extents, strict=True):
        inside = build(partial(clamp_index, last=max(extent - 1, 0)), wrap_index(index, extent))
        if flat is None:
            flat = inside.astype(dtype)
        else:
            scaled = apply(ops.Multiply(), flat, as_tensor(extent, dtype))
            flat = apply(ops.Add(), scaled, inside.astype(dtype))
    assert flat is not None
    return flat


def _parts(key: Any) -> list[Any]:
    """Return the key as a list of None, Ellipsis, ints, slices and tensors."""
    basic = (slice, type(None), type(...))
    listed = isinstance(key, list) and any(isinstance(part, basic) for part in key)
    parts: list[Any] = []
    for part in key if isinstance(key, tuple) or listed else [key]:
        if isinstance(part, basic) or (
            isinstance(part, int | np.integer) and type(part) is not bool
        ):
            parts.append(part)
            continue
        index = as_tensor(part, "int32" if isinstance(part, list) and not part else None)
        if dtypes.is_float(index.dtype):
            raise DTypeError(f"An index must be an integer or a bool, but is {index.spec}.")
        parts.append(index)
    return parts


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == "bool"


def _axes_taken(part: Any) -> int:
    return part.ndim if _is_mask(part) else int(part is not None and part is not ...)


def _unmasked(x: Tensor, parts: list[Any]) -> tuple[Tensor, list[Any]]:
    """Merge the axes under each mask into one, and replace the mask by positions along it."""
    axis, plain = 0, []
    for part in parts:
        if _is_mask(part):
            before, after = x.shape[:axis], x.shape[axis + part.ndim :]
            if (covered := x.shape[axis : axis + part.ndim]) != part.shape:
                raise IndexError(f"A mask of shape {part.shape} does not fit the axes {covered}.")
            x = arithmetic.reshape(x, (*before, part.size, *after))
            part = as_tensor(np.flatnonzero(part.numpy()))
        plain.append(part)
        axis += part is not None
    return x, plain


def _window_length(part: Any) -> int | None:
    """Return `n` for the slice `i : i + n`, where `i` is traced and `n` is a number."""
    ends = (part.start, part.stop) if isinstance(part, slice) and part.step is None else (None,)
    if not all(isinstance(end, Tensor) and end.traced_by for end in ends):
        return None
    start, stop = part.start.node, part.stop.node
    lengths = [node.op for node in stop.inputs if isinstance(node.op, ops.Constant)]
    is_sum = isinstance(stop.op, ops.Add) and start in stop.inputs and lengths
    return int(lengths[0].value) if is_sum else None


def _reach(part: Any, extent: int) -> tuple[Any, int] | None:
    """Return the start and length of what a part takes, if that is one run."""
    if (length := _window_length(part)) is not None:
        return checked_start(part.start, length, extent), length
    if isinstance(part, Tensor):
        return None if part.ndim else (checked_index(part, extent), 1)
    if not isinstance(part, slice):
        return (as_index(part) % extent, 1) if -extent <= part < extent else None
    taken = Span.of_slice(part, extent)
    return taken[:2] if taken.length and taken.step == 1 else None


def _windowed(x: Tensor, parts: list[Any]) -> tuple[Tensor, list[Any]]:
    """Cut out one window, if it has a traced start.

    So `x[i, 0]` reads one element, where a slice and then a gather would pass over a column.
    """
    used = [part for part in parts if part is not None and not _is_whole(part)]
    scalars = [part for part in used if isinstance(part, Tensor) and part.traced_by]
    arrays = any(isinstance(part, Tensor) and part.ndim for part in used)
    if not any(_window_length(part) is not None for part in used) and (
        arrays or not scalars or len(used) < 2 or not x.size
    ):
        return x, parts
    shape, starts, rest = list(x.shape), [as_tensor(0)] * x.ndim, list(parts)
    for axis, position in enumerate(i for i, part in enumerate(parts) if part is not None):
        if reach := _reach(parts[position], shape[axis]):
            starts[axis], shape[axis] = as_tensor(reach[0]), reach[1]
            rest[position] = slice(None) if isinstance(parts[position], slice) else 0
    return apply(ops.DynamicSlice(tuple(shape)), x, *starts), rest


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


def subscript(x: Tensor, key: Any) -> Tensor:
    parts = _parts(key)
    named = sum(map(_axes_taken, parts))
    if named > x.ndim or sum(part is ... for part in parts) > 1:
        raise IndexError(f"Too many indices for a tensor of shape {x.shape}.")
    picking = [i for i, part in enumerate(parts) if isinstance(part, Tensor | int | np.integer)]
    together = not picking or picking[-1] - picking[0] == len(picking) - 1
    gap = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    parts[gap : gap + 1] = [slice(None)] * (x.ndim - named)
    x, parts = _windowed(*_unmasked(x, parts))
    advanced = any(isinstance(part, Tensor) for part in parts)

    spans: list[Span] = []
    shape: list[int] = []
    picks: dict[int, Tensor] = {}
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        extent = x.shape[len(spans)]
        if isinstance(part, slice):
            spans.append(Span.of_slice(part, extent))
        elif isinstance(part, Tensor):
            spans.append(Span(0, extent))
            picks[len(shape)] = part
        elif -extent <= (position := as_index(part)) < extent:
            spans.append(Span(position + extent if position < 0 else position, 1))
            if not advanced:
                continue
            picks[len(shape)] = as_tensor(0)
        else:
            raise IndexError(f"Index {part} is outside axis {len(spans)} of shape {x.shape}.")
        shape.append(spans[-1].length)
    if not all(identical(s, Span(0, n)) for s, n in zip(spans, x.shape, strict=True)):
        x = apply(ops.Slice(*zip(*spans, strict=True)), x)
    x = arithmetic.reshape(x, shape)
    return _gather(x, picks, min(picks) if together else 0) if picks else x


def _gather(x: Tensor, picks: dict[int, Tensor], axis: int) -> Tensor:
    others = [each for each in range(x.ndim) if each not in picks]
    extents = [x.shape[each] for each in picks]
    moved = arithmetic.transpose(x, [*others[:axis], *picks, *others[axis:]])
    merged = (*moved.shape[:axis], math.prod(extents), *moved.shape[axis + len(picks) :])
    indices = list(picks.values())
    for index, extent in zip(indices, extents, strict=True):
        require_index(index, extent)
    index = wrap_index(indices[0], extents[0]) if len(picks) == 1 else flat_index(indices, extents)
    return apply(ops.Gather(axis), arithmetic.reshape(moved, merged), index)
