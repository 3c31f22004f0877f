"""Ops that rearrange elements without computing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gingham.core.dtypes import ALL, DType
from gingham.core.extents import identical, larger, same, smaller
from gingham.core.ops.elementwise import Gradients, broadcast_shapes, select
from gingham.core.ops.node import (
    REGISTRY,
    Batch,
    Fusion,
    Node,
    Op,
    Shape,
    Spec,
    constant,
    register_op,
)
from gingham.errors import LimitError, ShapeError


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides, in elements, of a dense array."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def replaced(values: Sequence[int], axis: int, *new: int) -> tuple[int, ...]:
    return (*values[:axis], *new, *values[axis + 1 :])


def require_axes(op: Op, x: Node, axes: Sequence[int]) -> None:
    if len(set(axes)) != len(axes) or any(not 0 <= axis < x.rank for axis in axes):
        raise ShapeError(f"{op.name} got the axes {tuple(axes)} for a tensor of shape {x.shape}.")


@dataclass(frozen=True)
class View(Op):
    """The result at `index` is the input's flat element `offset + index . strides`."""

    fusion = Fusion.VIEW

    def layout(self, shape: Shape) -> tuple[int, tuple[int, ...]]:
        """Return the offset and the strides, for a dense input of this shape."""
        raise NotImplementedError

    def tangent(self, tangents: list[Node], result: Node, x: Node) -> list[Node | None]:
        return [self(*tangents)]


@register_op
@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, x: Node) -> Spec:
        if math.prod(self.shape) != x.size or any(n < 0 for n in self.shape):
            raise ShapeError(f"A tensor of shape {x.shape} cannot be reshaped to {self.shape}.")
        return Spec(self.shape, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (reshape(upstream, x.shape),)

    def layout(self, shape: Shape) -> tuple[int, tuple[int, ...]]:
        return 0, row_major(self.shape)

    def vectorize(self, batch: Batch, result: Node, x: Node) -> Node:
        return reshape(batch[x], (batch.count, *self.shape))


@register_op
@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]

    def infer(self, x: Node) -> Spec:
        if sorted(self.axes) != list(range(x.rank)):
            raise ShapeError(f"{self.axes} is no order of the axes of a tensor of shape {x.shape}.")
        return Spec(tuple([x.shape[axis] for axis in self.axes]), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.axes)

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (transpose(upstream, [self.axes.index(axis) for axis in range(x.rank)]),)

    def layout(self, shape: Shape) -> tuple[int, tuple[int, ...]]:
        strides = row_major(shape)
        return 0, tuple([strides[axis] for axis in self.axes])

    def vectorize(self, batch: Batch, result: Node, x: Node) -> Node:
        return transpose(batch[x], (0, *[axis + 1 for axis in self.axes]))


@register_op
@dataclass(frozen=True)
class Broadcast(View):
    shape: Shape

    def infer(self, x: Node) -> Spec:
        negative = any(n < 0 for n in self.shape)
        if negative or broadcast_shapes(self.name, x.shape, self.shape) != self.shape:
            raise ShapeError(f"A tensor of shape {x.shape} cannot be broadcast to {self.shape}.")
        return Spec(self.shape, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape)

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (sum_to(upstream, x.shape),)

    def layout(self, shape: Shape) -> tuple[int, tuple[int, ...]]:
        pairs = zip(shape, row_major(shape), strict=True)
        own = [0 if extent == 1 else stride for extent, stride in pairs]
        return 0, (*[0] * (len(self.shape) - len(shape)), *own)

    def vectorize(self, batch: Batch, result: Node, x: Node) -> Node:
        return broadcast(batch.aligned(x, result.rank), (batch.count, *self.shape))


@register_op
@dataclass(frozen=True)
class Slice(View):
    """Along each axis, `shape` elements from `starts`, `steps` apart. Steps may be negative."""

    starts: tuple[int, ...]
    shape: Shape
    steps: tuple[int, ...]

    def infer(self, x: Node) -> Spec:
        axes = zip(self.starts, self.shape, self.steps, x.shape, strict=False)
        if len(self.shape) != x.rank or not all(
            count == 0 or (count > 0 and 0 <= start < end and 0 <= start + (count - 1) * step < end)
            for start, count, step, end in axes
        ):
            raise ShapeError(
                f"A slice of shape {self.shape} from {self.starts} does not fit in {x.shape}."
            )
        return Spec(self.shape, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        begun = x[tuple(map(slice, self.starts, [None] * x.ndim, self.steps))]
        return begun[tuple(map(slice, self.shape))]

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        if not upstream.size:
            return (None,)
        upstream = reverse(upstream, [axis for axis, step in enumerate(self.steps) if step < 0])
        spread = dilate(upstream, [abs(step) for step in self.steps])
        lows = [
            smaller(start, start + (count - 1) * step)
            for start, count, step in zip(self.starts, self.shape, self.steps, strict=True)
        ]
        return (place(spread, lows, x.shape),)

    def layout(self, shape: Shape) -> tuple[int, tuple[int, ...]]:
        strides = row_major(shape)
        offset = sum(start * stride for start, stride in zip(self.starts, strides, strict=True))
        return offset, tuple([a * b for a, b in zip(self.steps, strides, strict=True)])

    def vectorize(self, batch: Batch, result: Node, x: Node) -> Node:
        return Slice((0, *self.starts), (batch.count, *self.shape), (1, *self.steps))(batch[x])


@register_op
@dataclass(frozen=True)
class Windows(View):
    """Replace an axis by two: the windows along it, and the positions in a window."""

    axis: int
    size: int
    stride: int = 1
    dilation: int = 1

    def count(self, extent: int) -> int:
        return larger(0, (extent - (self.size - 1) * self.dilation - 1) // self.stride + 1)

    def infer(self, x: Node) -> Spec:
        require_axes(self, x, [self.axis])
        if min(self.size, self.stride, self.dilation) < 1:
            raise ShapeError(f"A window's size, stride and dilation must be positive: {self}.")
        count = self.count(x.shape[self.axis])
        return Spec(replaced(x.shape, self.axis, count, self.size), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        step = x.strides[self.axis]
        shape = replaced(x.shape, self.axis, self.count(x.shape[self.axis]), self.size)
        strides = replaced(x.strides, self.axis, step * self.stride, step * self.dilation)
        plain = x.view(f"u{x.itemsize}")  # as_strided knows only NumPy's own dtypes.
        return np.lib.stride_tricks.as_strided(plain, shape, strides, writeable=False).view(x.dtype)

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        if not upstream.size:
            return (None,)
        # Positions less than a stride apart never land on one element, so they go back together.
        axis, count, unmoved = self.axis, result.shape[self.axis], [0] * result.rank
        spread = dilate(upstream, replaced([1] * result.rank, axis + 1, self.dilation))
        terms = []
        for start in range(0, (self.size - 1) * self.dilation + 1, self.stride):
            group = narrow(
                spread, axis + 1, start, min(self.stride, spread.shape[axis + 1] - start)
            )
            filled = place(group, unmoved, replaced(result.shape, axis + 1, self.stride))
            flat = reshape(filled, replaced(x.shape, axis, count * self.stride))
            terms.append(place(flat, replaced(unmoved[1:], axis, start), x.shape))
        return (sum(terms[1:], terms[0]),)

    def layout(self, shape: Shape) -> tuple[int, tuple[int, ...]]:
        strides = row_major(shape)
        step = strides[self.axis]
        return 0, replaced(strides, self.axis, step * self.stride, step * self.dilation)

    def vectorize(self, batch: Batch, result: Node, x: Node) -> Node:
        return replace(self, axis=self.axis + 1)(batch[x])


@register_op
@dataclass(frozen=True)
class Pad(Op):
    """Surround the first input with the second, a scalar."""

    widths: tuple[tuple[int, int], ...]

    def infer(self, x: Node, fill: Node) -> Spec:
        if len(self.widths) != x.rank or fill.rank or any(a < 0 or b < 0 for a, b in self.widths):
            raise ShapeError(f"A tensor of shape {x.shape} cannot be padded by {self.widths}.")
        return Spec(self._padded(x.shape), self.require_dtype(ALL, x, fill))

    def _padded(self, shape: Shape) -> Shape:
        return tuple([extent + sum(pair) for extent, pair in zip(shape, self.widths, strict=True)])

    @property
    def starts(self) -> tuple[int, ...]:
        return tuple([low for low, _ in self.widths])

    def reference(self, x: np.ndarray, fill: np.ndarray) -> np.ndarray:
        padded = np.full(self._padded(x.shape), fill)
        inside = zip(self.starts, x.shape, strict=True)
        padded[tuple([slice(start, start + extent) for start, extent in inside])] = x
        return padded

    def gradient(self, upstream: Node, result: Node, x: Node, fill: Node) -> Gradients:
        border = self(full(x.shape, 0, x.dtype), constant(1, x.dtype))
        return box(upstream, self.starts, x.shape), sum_to(upstream * border, ())

    def vectorize(self, batch: Batch, result: Node, x: Node, fill: Node) -> Node:
        if batch.varies(fill):
            inside = self(full(x.shape, True, "bool"), constant(False, "bool"))
            return batch.follow([select(inside, self(x, constant(0, x.dtype)), fill)])[0]
        return Pad(((0, 0), *self.widths))(batch[x], batch[fill])


@register_op
@dataclass(frozen=True)
class Concatenate(Op):
    axis: int

    def infer(self, *parts: Node) -> Spec:
        require_axes(self, parts[0], [self.axis])
        others = [(part.rank, replaced(part.shape, self.axis)) for part in parts]
        if any(each != others[0] for each in others):
            shapes = ", ".join(str(part.shape) for part in parts)
            raise ShapeError(f"The shapes {shapes} cannot be joined along axis {self.axis}.")
        extent = sum(part.shape[self.axis] for part in parts)
        return Spec(replaced(parts[0].shape, self.axis, extent), self.require_dtype(ALL, *parts))

    def starts(self, parts: Sequence[Node]) -> list[int]:
        return [0, *itertools.accumulate(part.shape[self.axis] for part in parts[:-1])]

    def reference(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)

    def gradient(self, upstream: Node, result: Node, *parts: Node) -> Gradients:
        return tuple(
            narrow(upstream, self.axis, start, part.shape[self.axis])
            for start, part in zip(self.starts(parts), parts, strict=True)
        )

    def vectorize(self, batch: Batch, result: Node, *parts: Node) -> Node:
        return Concatenate(self.axis + 1)(*map(batch.stacked, parts))


@register_op
@dataclass(frozen=True)
class Iota(Op):
    """The int32 vector 0, 1, ..., length - 1."""

    length: int

    def infer(self) -> Spec:
        if not 0 <= self.length <= 2**31:
            raise LimitError(f"A range of {self.length:,} numbers does not fit in int32.")
        return Spec((self.length,), "int32")

    def reference(self) -> np.ndarray:
        return np.arange(self.length, dtype="int32")


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return x if same(x.shape, shape) else Reshape(tuple(shape))(x)


def transpose(x: Node, axes: Sequence[int]) -> Node:
    return x if list(axes) == list(range(x.rank)) else Transpose(tuple(axes))(x)


def move_axis(x: Node, source: int, target: int) -> Node:
    others = [axis for axis in range(x.rank) if axis != source]
    return transpose(x, [*others[:target], source, *others[target:]])


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    return x if same(x.shape, shape) else Broadcast(tuple(shape))(x)


def full(shape: Sequence[int], value: float, dtype: DType) -> Node:
    return broadcast(constant(value, dtype), shape)


def zeros_like(x: Node) -> Node:
    return full(x.shape, 0, x.dtype)


def positions(shape: Shape, axis: int) -> Node:
    """Return each element's index along `axis`, ready to broadcast to `shape`."""
    return reshape(Iota(shape[axis])(), replaced([1] * len(shape), axis, shape[axis]))


def box(x: Node, starts: Sequence[int], shape: Sequence[int]) -> Node:
    if identical((*x.shape, *starts), (*shape, *[0] * x.rank)):
        return x
    return Slice(tuple(starts), tuple(shape), (1,) * x.rank)(x)


def narrow(x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    """Slice one axis."""
    if same((start, count, step), (0, x.shape[axis], 1)):
        return x
    starts, steps = replaced([0] * x.rank, axis, start), replaced([1] * x.rank, axis, step)
    return Slice(starts, replaced(x.shape, axis, count), steps)(x)


def reverse(x: Node, axes: Sequence[int]) -> Node:
    for axis in axes:
        if x.shape[axis] not in (0, 1):
            x = narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    return parts[0] if len(parts) == 1 else Concatenate(axis)(*parts)


def place(x: Node, starts: Sequence[int], shape: Sequence[int], fill: float = 0) -> Node:
    """Put `x` at `starts` in a filled array, dropping what falls outside it."""
    lows = [larger(start, 0) for start in starts]
    highs = [smaller(s + n, end) for s, n, end in zip(starts, x.shape, shape, strict=True)]
    counts = [high - low for low, high in zip(lows, highs, strict=True)]
    if any(count <= 0 for count in counts):
        return full(shape, fill, x.dtype)
    kept = box(x, [low - start for low, start in zip(lows, starts, strict=True)], counts)
    if identical(kept.shape, shape):
        return kept
    widths = tuple([(low, end - high) for low, high, end in zip(lows, highs, shape, strict=True)])
    return Pad(widths)(kept, constant(fill, x.dtype))


def dilate(x: Node, steps: Sequence[int]) -> Node:
    """Follow each element with `step - 1` zeros along each axis."""
    inner, outer, merged = [], [], []
    for extent, step in zip(x.shape, steps, strict=True):
        inner += [extent, 1] if step > 1 else [extent]
        outer += [extent, step] if step > 1 else [extent]
        merged.append(extent * step)
    if inner == outer:
        return x
    return reshape(place(reshape(x, inner), [0] * len(outer), outer), merged)


def sum_to(x: Node, shape: Shape) -> Node:
    """Undo a broadcast from `shape` by summing."""
    aligned = (1,) * (x.rank - len(shape)) + shape
    axes = tuple([axis for axis in range(x.rank) if x.shape[axis] != aligned[axis]])
    return reshape(REGISTRY["reduce"]("sum", axes)(x) if axes else x, shape)  # type: ignore[call-arg]
