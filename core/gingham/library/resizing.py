"""Resampling on a regular grid, one axis at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gingham.core.extents import same
from gingham.core.ops import Composite, Floor, Gather, Node, Quotient, Reduce, Sin, Spec, views
from gingham.core.ops.elementwise import cast, clamp, select
from gingham.core.ops.inlined import Inlined
from gingham.core.ops.node import constant

_RADII = {"linear": 1, "cubic": 2, "lanczos3": 3, "lanczos5": 5}
_LEAST_TOTAL = 1e-4  # Weights that sum to less than this are only rounding errors.
_MOST_UNROLLED = 12  # With more taps, one gather and a reduction keep the graph smaller.


@dataclass(frozen=True)
class Filter:
    """How a new sample weighs the old ones near it. With `antialias`, it widens as images shrink.

    Past an edge it reads the edge again, unless it `excludes_outside`.
    """

    method: str  # "nearest", or one of `_RADII`.
    antialias: bool = False
    excludes_outside: bool = True
    cubic_slope: float = -0.5  # The `a` of Keys's kernel.

    def weight(self, distance: Node) -> Node:
        """Return the weight at a distance that is within the radius."""
        if self.method == "linear":
            return 1 - distance
        if self.method != "cubic":
            return _sinc(distance) * _sinc(distance / _RADII[self.method])
        a = self.cubic_slope
        inner = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        return select(distance < 1, inner, a * (((distance - 5) * distance + 8) * distance - 4))

    def taps(self, old: int, stretch: float) -> Taps:
        """Return the op for an axis of `old` samples, for a filter widened by up to `stretch`."""
        count = 2 * math.ceil(_RADII[self.method] * min(stretch, 2**31))
        return Taps(self, old, old if self.excludes_outside and old < count else count)

    def tables(self, old: int, centres: np.ndarray, scale: float) -> list[np.ndarray]:
        """Return what `Taps` gives, at once: a compiled step gets these as constants."""
        stretch = np.asarray(max(1 / scale, 1) if self.antialias else 1, centres.dtype)
        return self.taps(old, float(stretch)).reference(centres, stretch)


def nearest_sources(old: int, new: int) -> Node:
    """Return the old sample under the centre of each new one, with no rounding error."""
    centres = 2 * cast(views.Iota(new)(), "int64") + 1
    return Quotient()(centres * old, constant(2 * new, "int64"))


def _sinc(x: Node) -> Node:
    """Near zero, where the gradient of the quotient cancels badly, it is the start of a series."""
    angle = x * math.pi
    is_near, square = angle < 0.1, angle * angle
    far = select(is_near, 1, angle)
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72)))
    return select(is_near, series, Sin()(far) / far)


@dataclass(frozen=True)
class Taps(Composite):
    """The positions that each new sample reads and their weights, both as `[tap, new]`.

    The inputs say where in the old axis the samples lie, and how much the filter is widened.
    """

    filter: Filter
    old: int
    count: int

    def infer(self, centres: Node, stretch: Node) -> list[Spec]:
        return [Spec((self.count, centres.size), dtype) for dtype in ("int32", centres.dtype)]

    def decompose(self, centres: Node, stretch: Node) -> list[Node]:
        radius, last = _RADII[self.filter.method], self.old - 1
        first = cast(Floor()(centres - stretch * radius), "int32") + 1
        if self.filter.excludes_outside and same([self.count], [self.old]):
            first = views.zeros_like(first)
        sources = first + views.positions((self.count, 1), 0)
        inside = clamp(sources, 0, last)
        distances = abs(centres - cast(sources, centres.dtype)) / stretch
        is_read = distances < radius
        is_read = is_read & inside.equals(sources) if self.filter.excludes_outside else is_read
        weights = select(is_read, self.filter.weight(distances), 0)
        total = Reduce("sum", (0,))(weights)
        counts = abs(total) > _LEAST_TOTAL
        return [inside, select(counts, weights / select(counts, total, 1), 0)]


@dataclass(frozen=True)
class Resize(Inlined):
    """`x` with new `sizes` along `axes`, which are worked in that order.

    The other inputs are each axis's `Taps`, or for "nearest" its positions. If it `is_centred`, old
    and new samples span the same length, so an exporter needs no tables.
    """

    axes: tuple[int, ...]
    sizes: tuple[int, ...]
    filter: Filter
    is_centred: bool = False
    may_unroll: bool = True  # Not if the number of taps may follow from an open extent.

    def infer(self, x: Node, *tables: Node) -> Spec:
        sizes = dict(zip(self.axes, self.sizes, strict=True))
        shape = tuple([sizes.get(axis, extent) for axis, extent in enumerate(x.shape)])
        return Spec(shape, x.dtype if self.filter.method == "nearest" else (x, *tables)[-1].dtype)

    def decompose(self, x: Node, *tables: Node) -> Node:
        rest = iter(tables)
        for axis, new in zip(self.axes, self.sizes, strict=True):
            old, sources = x.shape[axis], next(rest)
            if self.filter.method != "nearest":
                x = _blended(x, axis, sources, next(rest), self.may_unroll)
            elif self.is_centred and same([new % old], [0]):
                apart = views.reshape(x, views.replaced(x.shape, axis, old, 1))
                copies = views.broadcast(apart, views.replaced(x.shape, axis, old, new // old))
                x = views.reshape(copies, views.replaced(x.shape, axis, new))
            else:
                x = Gather(axis)(x, sources)
        return x


def _blended(x: Node, axis: int, sources: Node, weights: Node, may_unroll: bool) -> Node:
    """Sum the weighted taps along an axis. Pixels become floats only once they are fetched."""

    def weighted(sources: Node, weights: Node) -> Node:
        aligned = views.reshape(weights, (*weights.shape, *[1] * (x.rank - 1 - axis)))
        return cast(Gather(axis)(x, sources), weights.dtype) * aligned

    def row(table: Node, tap: int) -> Node:
        return views.reshape(views.narrow(table, 0, tap, 1), table.shape[1:])

    if not may_unroll or sources.shape[0] > _MOST_UNROLLED:
        return Reduce("sum", (axis,))(weighted(sources, weights))
    terms = [weighted(row(sources, tap), row(weights, tap)) for tap in range(sources.shape[0])]
    return sum(terms[1:], terms[0])
