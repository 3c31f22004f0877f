"""Ops whose positions come from data. No index, however wrong, reaches outside an array."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gingham.core import dtypes
from gingham.core.dtypes import ALL, INTEGERS
from gingham.core.ops import views
from gingham.core.ops.elementwise import (
    COMBINING_UFUNCS,
    NUMBERS,
    ORDERED,
    Gradients,
    Maximum,
    Minimum,
    cast,
    select,
)
from gingham.core.ops.node import REGISTRY, Batch, Node, Op, Shape, Spec, constant, register_op
from gingham.core.ops.views import replaced, require_axes, zeros_like
from gingham.errors import ShapeError


def clamp_index(index: Node, last: int) -> Node:
    """Limit an index of any integer dtype to 0..last."""
    high = constant(min(last, dtypes.highest(index.dtype)), index.dtype)
    return Minimum()(Maximum()(index, constant(0, index.dtype)), high)


def _clamped(index: np.ndarray, last: int) -> np.ndarray:
    return np.clip(index, 0, min(last, np.iinfo(index.dtype).max)).astype(np.intp)


def _end_to_end(tables: Node, axis: int) -> Node:
    """Join the tables along the first axis of `tables` into one, along its `axis`."""
    count, *shape = tables.shape
    joined = replaced(shape, axis, count * shape[axis])
    return views.reshape(views.move_axis(tables, 0, axis), joined)


def _joined_positions(indices: Node, extent: int) -> Node:
    """Turn each row's indices into those of its table among the joined ones."""
    dtype = "int32" if indices.shape[0] * extent < 2**31 else "int64"
    return cast(indices, dtype) + cast(views.positions(indices.shape, 0), dtype) * extent


@register_op
@dataclass(frozen=True)
class Gather(Op):
    """`numpy.take` along `axis`. An index out of range reads the nearest end."""

    axis: int = 0

    def infer(self, table: Node, indices: Node) -> Spec:
        require_axes(self, table, [self.axis])
        self.require_dtype(INTEGERS, indices)
        spec = Spec(replaced(table.shape, self.axis, *indices.shape), table.dtype)
        if spec.size and not table.size:
            raise ShapeError(f"Nothing can be taken from an empty tensor of shape {table.shape}.")
        return spec

    def reference(self, table: np.ndarray, indices: np.ndarray) -> np.ndarray:
        if not table.size:
            return np.empty(replaced(table.shape, self.axis, *indices.shape), table.dtype)
        return np.take(table, _clamped(indices, table.shape[self.axis] - 1), self.axis)

    def gradient(self, upstream: Node, result: Node, table: Node, indices: Node) -> Gradients:
        if not table.size:
            return None, None
        rows = clamp_index(indices, table.shape[self.axis] - 1)
        return Scatter("sum", self.axis)(zeros_like(table), rows, upstream), None

    def work(self, result: Node) -> int:
        return result.size

    def vectorize(self, batch: Batch, result: Node, table: Node, indices: Node) -> Node:
        axis, extent = self.axis, table.shape[self.axis]
        if not batch.varies(indices):
            return Gather(axis + 1)(batch[table], batch[indices])
        if not batch.varies(table):
            return views.move_axis(self(batch[table], batch[indices]), axis, 0)
        joined = _joined_positions(clamp_index(batch[indices], extent - 1), extent)
        return views.move_axis(self(_end_to_end(batch[table], axis), joined), axis, 0)


def last_alike(indices: Node, extent: int) -> Node:
    """Return the position of the last index that equals each one in range."""
    order = views.Iota(indices.size)()
    if indices.size**2 > extent:
        return Gather()(Scatter("max")(views.full([extent], -1, "int32"), indices, order), indices)
    alike = views.reshape(indices, (indices.size, 1)).equals(indices)
    return REGISTRY["reduce"]("max", (1,))(select(alike, order, -1))  # type: ignore[call-arg]


@register_op
@dataclass(frozen=True)
class Scatter(Op):
    """Combine `updates`, shaped as `Gather` would give them, into a copy of `target`.

    Updates apply in the order of the indices. One whose index is out of range is dropped.
    """

    kind: Literal["replace", "sum", "prod", "max", "min"]
    axis: int = 0

    def infer(self, target: Node, indices: Node, updates: Node) -> Spec:
        require_axes(self, target, [self.axis])
        self.require_dtype(INTEGERS, indices)
        expected = replaced(target.shape, self.axis, *indices.shape)
        if updates.shape != expected:
            raise ShapeError(f"scatter needs updates of shape {expected}, but got {updates.shape}.")
        allowed = NUMBERS if self.kind in ("sum", "prod") else ORDERED
        return Spec(target.shape, self.require_dtype(allowed, target, updates))

    def reference(self, target: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        result = target.astype("float32" if target.dtype.name in dtypes.HALVES else target.dtype)
        valid = ((indices >= 0) & (indices < target.shape[self.axis])).ravel()
        before = (slice(None),) * self.axis
        values = updates.reshape(replaced(target.shape, self.axis, indices.size))
        where: Any = (*before, indices.ravel()[valid].astype(np.intp))
        values = values[(*before, valid)]
        if self.kind == "replace":
            result[where] = values
        else:
            COMBINING_UFUNCS[self.kind].at(result, where, values.astype(result.dtype))
        return result

    def gradient(
        self, upstream: Node, result: Node, target: Node, indices: Node, updates: Node
    ) -> Gradients:
        """Only the rows that are updated are touched, so a loop of scatters stays linear."""
        if not target.size or not indices.size:
            return upstream, None, None
        extent, take, shape = target.shape[self.axis], Gather(self.axis), updates.shape
        indices = views.reshape(indices, [indices.size])
        updates = views.reshape(updates, replaced(target.shape, self.axis, indices.size))
        counts = self._per_update(clamp_index(indices, extent - 1).equals(indices), updates)
        to_target, to_updates = upstream, take(upstream, indices)
        if self.kind == "replace":
            is_last = last_alike(indices, extent).equals(views.Iota(indices.size)())
            counts = counts & self._per_update(is_last, updates)
            to_target = self(upstream, indices, zeros_like(updates))
        elif self.kind == "prod":
            to_target = self(upstream, indices, updates)
            to_updates *= take(target, indices) * self._other_factors(indices, updates)
        elif self.kind != "sum":
            extreme, group = take(result, indices), last_alike(indices, extent)
            kept, counts = take(target, indices).equals(extreme), counts & updates.equals(extreme)
            wins = Scatter("sum", self.axis)(zeros_like(updates), group, cast(counts, result.dtype))
            to_updates /= take(wins, group) + cast(kept, result.dtype)
            share = select(kept, to_updates, 0)
            to_target = Scatter("replace", self.axis)(upstream, indices, share)
        return to_target, None, views.reshape(select(counts, to_updates, 0), shape)

    def _per_update(self, flags: Node, updates: Node) -> Node:
        return views.reshape(flags, flags.shape + (1,) * (updates.rank - self.axis - 1))

    def _other_factors(self, indices: Node, updates: Node) -> Node:
        """Return, for each update, the product of the others to its row, with no division."""
        take, count = Gather(self.axis), indices.size
        order, own = REGISTRY["arg_sort"]()(indices), views.Iota(count)()
        rows, factors = Gather()(indices, order), take(updates, order)

        def neighbours(values: Node, reach: int) -> Node:
            at = own + reach
            alike = (at >= 0) & (at < count) & Gather()(rows, at).equals(rows)
            return select(self._per_update(alike, updates), take(values, at), 1)

        before, after = neighbours(factors, -1), neighbours(factors, 1)
        for reach in [1 << bit for bit in range(max(count - 2, 0).bit_length())]:
            before, after = before * neighbours(before, -reach), after * neighbours(after, reach)
        return Scatter("replace", self.axis)(zeros_like(updates), order, before * after)

    def vectorize(
        self, batch: Batch, result: Node, target: Node, indices: Node, updates: Node
    ) -> Node:
        axis, extent = self.axis, target.shape[self.axis]
        targets, values = batch.stacked(target), batch.stacked(updates)
        if not extent:
            return targets
        if not batch.varies(indices):
            return Scatter(self.kind, axis + 1)(targets, batch[indices], values)
        inside = clamp_index(batch[indices], extent - 1)
        joined = select(inside.equals(batch[indices]), _joined_positions(inside, extent), -1)
        whole = self(_end_to_end(targets, axis), joined, views.move_axis(values, 0, axis))
        parted = views.reshape(whole, replaced(target.shape, axis, batch.count, extent))
        return views.move_axis(parted, axis, 0)


def _require_window(op: Op, x: Node, shape: Shape, starts: tuple[Node, ...]) -> None:
    fits = len(shape) == x.rank and all(0 <= a <= b for a, b in zip(shape, x.shape, strict=True))
    if not fits:
        raise ShapeError(f"A slice of shape {shape} does not fit in a tensor of shape {x.shape}.")
    if len(starts) != x.rank or any(start.rank for start in starts):
        raise ShapeError(f"{op.name} needs one scalar start for each axis of {x.shape}.")
    for start in starts:
        op.require_dtype(INTEGERS, start)


def _window(whole: Shape, part: Shape, starts: tuple[np.ndarray, ...]) -> tuple[slice, ...]:
    firsts = [min(max(int(s), 0), a - b) for s, a, b in zip(starts, whole, part, strict=True)]
    return tuple([slice(first, first + count) for first, count in zip(firsts, part, strict=True)])


def window_offset(whole: Shape, part: Shape, starts: tuple[Node, ...]) -> Node:
    """Return the flat position at which a dynamic window begins."""
    dtype = "int32" if math.prod(whole) < 2**31 else "int64"
    offset = constant(0, dtype)
    for start, extent, count, stride in zip(
        starts, whole, part, views.row_major(whole), strict=True
    ):
        if extent > count:
            offset = offset + cast(clamp_index(start, extent - count), dtype) * stride
    return offset


def window_positions(whole: Shape, part: Shape, starts: tuple[Node, ...]) -> Node:
    """Return the flat position of each element of a dynamic window."""
    found = window_offset(whole, part, starts)
    for axis, stride in enumerate(views.row_major(whole)):
        found = found + cast(views.positions(part, axis), found.dtype) * stride
    return found


@register_op
@dataclass(frozen=True)
class DynamicSlice(Op):
    """A window at scalar starts, which are moved as far as it takes for the window to fit."""

    shape: Shape

    def infer(self, x: Node, *starts: Node) -> Spec:
        _require_window(self, x, self.shape, starts)
        return Spec(self.shape, x.dtype)

    def reference(self, x: np.ndarray, *starts: np.ndarray) -> np.ndarray:
        return x[_window(x.shape, self.shape, starts)]

    def gradient(self, upstream: Node, result: Node, x: Node, *starts: Node) -> Gradients:
        return DynamicUpdate()(zeros_like(x), upstream, *starts), *[None] * len(starts)

    def vectorize(self, batch: Batch, result: Node, x: Node, *starts: Node) -> Node:
        if any(map(batch.varies, starts)):
            where = window_positions(x.shape, self.shape, starts)
            return batch.follow([Gather()(views.reshape(x, [x.size]), where)])[0]
        firsts = constant(0, "int32"), *[batch[start] for start in starts]
        return DynamicSlice((batch.count, *self.shape))(batch[x], *firsts)


@register_op
class DynamicUpdate(Op):
    """A copy of `x` with a window, placed as by `DynamicSlice`, replaced."""

    def infer(self, x: Node, update: Node, *starts: Node) -> Spec:
        _require_window(self, x, update.shape, starts)
        return Spec(x.shape, self.require_dtype(ALL, x, update))

    def reference(self, x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
        result = x.copy()
        result[_window(x.shape, update.shape, starts)] = update
        return result

    def gradient(
        self, upstream: Node, result: Node, x: Node, update: Node, *starts: Node
    ) -> Gradients:
        to_update = DynamicSlice(update.shape)(upstream, *starts)
        return self(upstream, zeros_like(update), *starts), to_update, *[None] * len(starts)

    def vectorize(self, batch: Batch, result: Node, x: Node, update: Node, *starts: Node) -> Node:
        if any(map(batch.varies, starts)):
            where = window_positions(x.shape, update.shape, starts)
            flat = Scatter("replace")(views.reshape(x, [x.size]), where, update)
            return batch.follow([views.reshape(flat, x.shape)])[0]
        firsts = constant(0, "int32"), *[batch[start] for start in starts]
        return self(batch.stacked(x), batch.stacked(update), *firsts)
