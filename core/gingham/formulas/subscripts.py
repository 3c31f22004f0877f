"""Affine subscripts, and the views that read a tensor through them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gingham.core.ops import Gather, Node, Windows, views
from gingham.core.ops.elementwise import cast, select
from gingham.core.ops.indexing import clamp_index
from gingham.core.ops.node import constant

Extents = Mapping[str, int]

# Padding a small tensor costs nothing, however little of it is read: this is a first cache's worth.
_FREE_PADDING = 2**13


@dataclass(frozen=True)
class Subscript:
    """A whole number plus whole multiples of indices. Equal subscripts compare equal."""

    steps: tuple[tuple[str, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, index: str) -> Subscript:
        return cls(((index, 1),))

    def __add__(self, other: Subscript) -> Subscript:
        steps = Counter(dict(self.steps))
        steps.update(dict(other.steps))
        moving = sorted(pair for pair in steps.items() if pair[1])
        return Subscript(tuple(moving), self.offset + other.offset)

    def __mul__(self, factor: int) -> Subscript:
        steps = [(index, step * factor) for index, step in self.steps if factor]
        return Subscript(tuple(steps), self.offset * factor)

    @property
    def indices(self) -> list[str]:
        return [index for index, _ in self.steps]

    @property
    def lone_index(self) -> str | None:
        """The index that is the whole subscript, if there is one."""
        return next((index for index in self.indices if self == Subscript.of(index)), None)

    def step(self, index: str) -> int:
        return dict(self.steps).get(index, 0)

    def limits(self, extents: Extents) -> tuple[int, int]:
        """Return the lowest and the highest value."""
        moves = [step * (extents[index] - 1) for index, step in self.steps]
        low, high = (sum(pick(move, 0) for move in moves) for pick in (min, max))
        return self.offset + low, self.offset + high

    def substituted(self, new: Mapping[str, Subscript]) -> Subscript:
        parts = [new.get(index, Subscript.of(index)) * step for index, step in self.steps]
        return sum(parts, Subscript((), self.offset))

    def values(self, space: Extents) -> Node:
        """Return the value at each point, ready to broadcast to the space."""
        reach = abs(self.offset) + sum(abs(step) * space[index] for index, step in self.steps)
        dtype = "int32" if reach < 2**31 else "int64"
        total = constant(self.offset, dtype)
        for index, step in self.steps:
            along = views.positions(tuple(space.values()), list(space).index(index))
            total = total + cast(along, dtype) * step
        return total


class Bound(NamedTuple):
    """A term counts only where the subscript lies in `range(extent)`."""

    subscript: Subscript
    extent: int

    def always_holds(self, extents: Extents) -> bool:
        low, high = self.subscript.limits(extents)
        return low >= 0 and high < self.extent

    def never_holds(self, extents: Extents) -> bool:
        low, high = self.subscript.limits(extents)
        return high < 0 or low >= self.extent or not self.extent


def masked(x: Node, bounds: Iterable[Bound], space: Extents, fill: float) -> Node:
    """Return `x`, which broadcasts to the space, with `fill` wherever a bound does not hold."""
    for bound in bounds:
        (low, high), at = bound.subscript.limits(space), bound.subscript.values(space)
        if low < 0:
            x = select(at >= 0, x, fill)
        if high >= bound.extent:
            x = select(at < bound.extent, x, fill)
    return x


class Read(NamedTuple):
    tensor: Node
    subscripts: tuple[Subscript, ...]
    is_weight: bool = False  # A filter that is learnt need not be convolved exactly: see `Conv`.

    @property
    def bounds(self) -> list[Bound]:
        return list(map(Bound, self.subscripts, self.tensor.shape))

    @property
    def indices(self) -> list[str]:
        """Each index, as often as there are axes that it moves."""
        return [index for subscript in self.subscripts for index in subscript.indices]

    def stride(self, index: str) -> int:
        axes = zip(self.subscripts, views.row_major(self.tensor.shape), strict=True)
        return sum(subscript.step(index) * stride for subscript, stride in axes)

    def is_view(self, extents: Extents) -> bool:
        """Whether windows on a padded tensor reach it: no diagonal, and no padding far outside."""
        limits = [subscript.limits(extents) for subscript in self.subscripts]
        padded = math.prod(high - low + 1 for low, high in limits)
        used = self.tensor.size + math.prod(extents[index] for index in self.indices)
        return len(set(self.indices)) == len(self.indices) and padded <= 2 * used + _FREE_PADDING

    def over(self, space: Extents, fill: float = 0) -> Node:
        """Return the element at each point, ready to broadcast to the space, or `fill` outside."""
        if not self.is_view(space):
            return masked(self._gathered(space), self.bounds, space, fill)
        limits = [subscript.limits(space) for subscript in self.subscripts]
        shape = [high - low + 1 for low, high in limits]
        x = views.place(self.tensor, [-low for low, _ in limits], shape, fill)
        found: list[str | None] = []
        for subscript in self.subscripts:
            x, indices = _unfolded(x, len(found), subscript, space)
            found += indices or [None]
        order = [found.index(index) for index in space if index in found]
        x = views.transpose(x, order + [axis for axis, index in enumerate(found) if index is None])
        return views.reshape(x, [n if index in found else 1 for index, n in space.items()])

    def _gathered(self, space: Extents) -> Node:
        dtype = "int32" if self.tensor.size < 2**31 else "int64"
        flat = constant(0, dtype)
        for bound, stride in zip(self.bounds, views.row_major(self.tensor.shape), strict=True):
            inside = clamp_index(bound.subscript.values(space), bound.extent - 1)
            flat = flat + cast(inside, dtype) * stride
        return Gather()(views.reshape(self.tensor, [self.tensor.size]), flat)


def _unfolded(
    x: Node, axis: int, subscript: Subscript, space: Extents
) -> tuple[Node, Sequence[str]]:
    """Replace an axis, just as long as the subscript's range, by one for each of its indices."""
    steps = {index: abs(step) for index, step in subscript.steps if space[index] > 1}
    # The index that goes furthest counts the windows, which keeps their gradient short.
    indices = sorted(steps, key=lambda index: -steps[index] * (space[index] - 1))
    for index in indices[:0:-1]:
        dilation = steps.pop(index)
        stride = math.gcd(*steps.values())
        x = Windows(axis, space[index], stride, dilation)(x)
        steps = {other: step // stride for other, step in steps.items()}
    for index, step in steps.items():
        x = views.narrow(x, axis, 0, space[index], step)
    backward = [at for at, index in enumerate(indices, axis) if subscript.step(index) < 0]
    return views.reverse(x, backward), indices
