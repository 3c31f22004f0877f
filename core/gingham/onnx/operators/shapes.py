"""Ops that make tensors, measure them, or rearrange their elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.extents import Span, is_open
from gingham.core.ops.elementwise import broadcast_shapes
from gingham.errors import ShapeError
from gingham.numerics import arithmetic, arrays
from gingham.numerics.arguments import positions, sliced
from gingham.numerics.arithmetic import broadcast_to, normalize_axis, where
from gingham.onnx.elements import DTYPES, constant
from gingham.onnx.limits import require_table
from gingham.onnx.operators.registry import Integers, integers, numbers, operator, values
from gingham.onnx.structure import Call
from gingham.onnx.tables import tables
from gingham.tensor import Tensor, apply, as_tensor, scalar

BlockMode = Literal["DCR", "CRD"]


def full(shape: Sequence[int], value: float, dtype: dtypes.DType) -> Tensor:
    return broadcast_to(scalar(value, dtype), shape)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = normalize_axis(axis, parts[0].ndim)
    return parts[0] if len(parts) == 1 else apply(ops.Concatenate(axis), *parts)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concatenate([unsqueeze(part, [axis]) for part in parts], axis)


@operator("Constant")
def literal(
    *,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    given = {"float32": (value_float, value_floats), "int64": (value_int, value_ints)}
    listed = [
        constant(np.array(x, dtype)) for dtype in given for x in given[dtype] if x is not None
    ]
    return next(each for each in (value, sparse_value, *listed) if each is not None)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    fill = scalar(0, "float32") if value is None else constant(values(value).reshape(()))
    return broadcast_to(fill, integers(shape))


@operator("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, end, step = (numbers(each)[0] for each in (start, limit, delta))
    if dtypes.is_integer(start.dtype) or (is_open([end]) and first % 1 == step % 1 == 0):
        last = math.ceil(end) if step > 0 else math.floor(end)
        span = Span.between(math.trunc(first), last, math.trunc(step))
        return (positions(span.length).astype("int64") * span.step + span.start).astype(start.dtype)
    require_table([math.ceil((end - first) / step)])
    return constant(np.arange(first, end, step).astype(dtypes.numpy_dtype(start.dtype)))


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return (positions(columns) - positions(rows, 1) == k).astype(DTYPES.get(dtype, x.dtype))


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonals = positions(x.shape[-1]) - positions(x.shape[-2], 1)
    first = 0 if k is None else k.reshape(())
    return where(diagonals >= first if upper else diagonals <= first, x, scalar(0, x.dtype))


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return as_tensor(x.shape[start:end], "int64")


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return scalar(x.size, "int64")


@operator("Reshape")
def reshape(x: Tensor, shape: Integers, *, allowzero: int = 0) -> Tensor:
    extents = enumerate(integers(shape))
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in extents])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    return arrays.squeeze(x, None if axes is None else integers(axes) or None)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    return arrays.expand_dims(x, integers(axes))


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return arithmetic.transpose(x, perm)


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return broadcast_to(x, broadcast_shapes("Expand", x.shape, tuple(integers(shape))))


@operator("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    if len(counts := integers(repeats)) != x.ndim:
        raise ShapeError(f"Tile needs a count for each axis of {x.shape}, but got {counts}.")
    return arrays.tile(x, counts)


@operator("Concat")
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    return concatenate(parts, axis)


def split_by(x: Tensor, lengths: Sequence[int], axis: int) -> list[Tensor]:
    if sum(lengths) != x.shape[axis] or min(lengths, default=0) < 0:
        raise ShapeError(f"An axis of {x.shape[axis]} cannot be split into {list(lengths)}.")
    ends = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [sliced(x, axis, start, stop) for start, stop in ends]


@operator("Split")
def split_evenly(
    x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0, call: Call
) -> tuple[Tensor, ...]:
    if split is None:
        count = len(call.outputs)  # Which `num_outputs` only repeats.
        each = -(-x.shape[axis] // count)
        split = [*[each] * (count - 1), x.shape[axis] - each * (count - 1)]
    return tuple(split_by(x, integers(split), axis))


@operator("Slice")
def slice_(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    key, firsts = [slice(None)] * x.ndim, integers(starts)
    along = range(len(firsts)) if axes is None else integers(axes)
    strides = [1] * len(firsts) if steps is None else integers(steps)
    for axis, start, end, step in zip(along, firsts, integers(ends), strides, strict=True):
        # Python finds nothing when it steps back from before the start. ONNX finds the first.
        # The largest integer means "to the end" even backwards, as in ONNX Runtime.
        stop = None if step < 0 and end in (2**31 - 1, 2**63 - 1) else end
        key[axis] = slice(max(start, -x.shape[axis]), stop, step)
    return x[tuple(key)]


@operator("Pad", since=2)
def pad(
    x: Tensor,
    pads: Integers,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    along, listed = range(x.ndim) if axes is None else integers(axes), integers(pads)
    widths = [(0, 0)] * x.ndim
    for axis, low, high in zip(along, listed[: len(along)], listed[len(along) :], strict=True):
        size, widths[axis] = x.shape[axis], (low, high)
        if low >= 0 and high >= 0:
            continue
        x = sliced(x, axis, max(-low, 0), max(size + min(high, 0), 0))
        # A cut that is longer than the axis goes on into the other end's padding.
        widths[axis] = max(low + min(size + high, 0), 0), max(high + min(size + low, 0), 0)
    if mode == "constant":
        fill = value.reshape(()) if isinstance(value, Tensor) else scalar(value or 0, x.dtype)
        may_pad = is_open(*widths) or any(map(any, widths))
        return apply(ops.Pad(tuple(widths)), x, fill) if may_pad else x
    for axis, pair in enumerate(widths):
        if is_open(pair) or any(pair):
            spec = ops.Spec((x.shape[axis] + sum(pair),), "int32")
            x = apply(
                ops.Gather(axis), x, *tables([spec], _padded_positions, x.shape[axis], *pair, mode)
            )
    return x


def _padded_positions(extent: int, low: int, high: int, mode: Any) -> list[np.ndarray]:
    return [np.pad(np.arange(extent, dtype="int32"), (low, high), mode)]


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: BlockMode = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    depth = channels // side**2
    if mode == "DCR":
        x = x.reshape(batch, side, side, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * side, width * side)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: BlockMode = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    x = x.reshape(batch, channels, height // side, side, width // side, side)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * side**2, height // side, width // side)
