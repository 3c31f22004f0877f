"""Index arithmetic. Every view, and every access in a kernel, is an offset plus strides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from gingham.core.extents import divided, divides, example_of, identical, same
from gingham.core.ops.views import row_major

Extents = tuple[int, ...]


class Affine(NamedTuple):
    """The flat position `offset + index . strides`, in elements."""

    offset: int
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, extents: Sequence[int]) -> Affine:
        return cls(0, row_major(extents))


class NeedsSplit(Exception):
    """A composition would be affine if an axis were two, the inner one of this extent."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


def coalesce(
    extents: Sequence[int], strides: Iterable[Sequence[int]], kinds: Sequence[object] | None = None
) -> tuple[Extents, list[int]]:
    """Merge neighbouring axes of one kind that all of `strides` step through as one.

    Return the merged extents, and for each the old axis whose strides it has.
    """
    rows = list(strides)
    merged: list[int] = []
    axes: list[int] = []
    for axis, extent in enumerate(extents):
        if extent == 1:
            continue
        if (
            axes
            and (kinds is None or kinds[axes[-1]] == kinds[axis])
            and all(identical([row[axes[-1]]], [row[axis] * extent]) for row in rows)
        ):
            merged[-1] *= extent
            axes[-1] = axis
        else:
            merged.append(extent)
            axes.append(axis)
    return tuple(merged), axes


def compose(extents: Extents, at: Affine, shape: Sequence[int], view: Affine) -> Affine | None:
    """Follow an access to a view of `shape` through to the view's source.

    Return None if the result is not affine, and raise NeedsSplit if it could be.
    """
    sizes, axes = coalesce(shape, [view.strides])
    steps, units = [view.strides[axis] for axis in axes], row_major(sizes)
    lowest = [divided(divided(at.offset, u)[0], n)[1] for u, n in zip(units, sizes, strict=True)]
    highest = list(lowest)
    offset = view.offset + sum(start * step for start, step in zip(lowest, steps, strict=True))
    strides = []
    for axis, (extent, stride) in enumerate(zip(extents, at.strides, strict=True)):
        if extent == 1 or stride == 0:
            strides.append(0)
            continue
        along = next(index for index, unit in enumerate(units) if unit <= abs(stride))
        move, leftover = divided(stride, units[along])
        if leftover:
            return None
        if abs(move) * (extent - 1) >= sizes[along]:
            inner, leftover = divmod(sizes[along], abs(move))
            if not same((leftover, extent % inner if inner else 0), (0, 0)) or inner == 1:
                return None
            raise NeedsSplit(axis, inner)
        (highest if move > 0 else lowest)[along] += move * (extent - 1)
        strides.append(move * steps[along])
    if any(low < 0 or high >= size for low, high, size in zip(lowest, highest, sizes, strict=True)):
        return None
    return Affine(offset, tuple(strides))


def common_refinement(left: Extents, right: Extents) -> Extents | None:
    """Return the coarsest axes into which both of two equally large spaces split, if any do."""
    if left == right:
        return left
    size = row_major((1, *left))[0]
    cuts = sorted({1, size, *row_major(left), *row_major(right)}, key=example_of, reverse=True)
    if not all(divides(inner, outer) for outer, inner in pairwise(cuts)):
        return None
    return tuple([outer // inner for outer, inner in pairwise(cuts)])


def refinement(coarse: Extents, fine: Extents) -> list[tuple[int, int]]:
    """For each fine axis, return the coarse axis that it is part of, and its stride within that."""
    units = row_major(coarse)
    parts = []
    for unit in row_major(fine):
        axis = next(index for index, own in enumerate(units) if own <= unit)
        parts.append((axis, unit // units[axis]))
    return parts
