"""The discrete Fourier transform, defined by products with small matrices."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gingham.core.ops import views
from gingham.core.ops.composites.base import Composite
from gingham.core.ops.contraction import Dot
from gingham.core.ops.elementwise import Gradients, Remainder
from gingham.core.ops.indexing import Gather
from gingham.core.ops.node import Batch, Node, Spec, constant, register_op
from gingham.errors import ShapeError

LARGEST_PRIME = 512  # Up to here, a prime's own matrix costs less than Bluestein's transforms.
_LARGEST_RADIX = 64  # Up to here, a larger product costs less than another pass over the data.


def prime_factors(number: int) -> list[int]:
    """Return them in ascending order, with repeats."""
    factors = []
    for divisor in range(2, math.isqrt(number) + 1):
        while number % divisor == 0:
            factors.append(divisor)
            number //= divisor
    return [*factors, number] if number > 1 else factors


def roots_of_unity(length: int) -> np.ndarray:
    """Return the real and the imaginary parts of `exp(-2 pi i k / length)`, as two rows."""
    angles = -2 * np.pi / length * np.arange(length)
    roots = np.stack([np.cos(angles), np.sin(angles)])
    return np.where(abs(roots) < 1e-15, 0, roots)  # At quarter turns, pi's rounding would show.


@register_op
@dataclass(frozen=True)
class Fourier(Composite):
    """The first `count` frequencies along an axis, as their real and imaginary parts.

    The inputs are `roots_of_unity` for the axis's length, the real part, and the imaginary part
    unless it is zero. The roots are an input because no device could compute them as exactly. No
    prime factor of the length may be above `LARGEST_PRIME`.
    """

    axis: int
    count: int

    def infer(self, roots: Node, *parts: Node) -> list[Spec]:
        views.require_axes(self, parts[0], [self.axis])
        dtype, shape = self.require_dtype(("float32", "float64"), roots, *parts), parts[0].shape
        length = shape[self.axis]
        if roots.shape != (2, length) or parts[-1].shape != shape or not 0 < self.count <= length:
            shapes = [each.shape for each in (roots, *parts)]
            raise ShapeError(f"{self} cannot take roots and parts of the shapes {shapes}.")
        if max(prime_factors(length), default=1) > LARGEST_PRIME:
            raise ShapeError(f"The length {length} has a prime factor above {LARGEST_PRIME}.")
        return [Spec(views.replaced(shape, self.axis, self.count), dtype)] * 2

    def decompose(self, roots: Node, *parts: Node) -> list[Node]:
        length = roots.shape[1]
        factors = [n for n in range(2, math.isqrt(length) + 1) if length % n == 0]
        if length > _LARGEST_RADIX and factors:
            radix = max((n for n in factors if n <= _LARGEST_RADIX), default=factors[0])
            return self.split(radix, roots, *parts)
        labels = string.ascii_uppercase[: parts[0].rank]
        own = labels[self.axis]
        product = Dot(labels, f"{own}k", labels.replace(own, "k"))
        return _times(parts, _powers(roots, length, self.count), product)

    def split(self, radix: int, roots: Node, *parts: Node) -> list[Node]:
        """Take one of Cooley and Tukey's steps: transforms of length `radix`, then of the rest."""
        axis, shape, rest = self.axis, parts[0].shape, roots.shape[1] // radix
        grids = [views.reshape(x, views.replaced(shape, axis, radix, rest)) for x in parts]
        columns = Fourier(axis, radix)(views.narrow(roots, 1, 0, radix, rest), *grids).results()
        trailing = (1,) * (len(shape) - 1 - axis)
        twiddles = [views.reshape(x, (*x.shape, *trailing)) for x in _powers(roots, radix, rest)]
        turned = [
            views.move_axis(x, axis, axis + 1) for x in _times(columns, twiddles, Node.__mul__)
        ]
        second = Fourier(axis, -(-self.count // radix))
        found = second(views.narrow(roots, 1, 0, rest, radix), *turned).results()
        flat = views.replaced(shape, axis, second.count * radix)
        return [views.narrow(views.reshape(x, flat), axis, 0, self.count) for x in found]

    def gradient(self, upstream: Any, result: Node, roots: Node, *parts: Node) -> Gradients:
        shape = parts[0].shape
        real, imaginary = (
            views.place(x, [0] * len(shape), shape) if x else views.zeros_like(parts[0])
            for x in upstream
        )
        # Exchanging the parts before and after conjugates the matrix, which is symmetric.
        found = replace(self, count=shape[self.axis])(roots, imaginary, real).results()
        return None, *found[::-1][: len(parts)]

    def vectorize(self, batch: Batch, result: Node, roots: Node, *parts: Node) -> list[Node]:
        return replace(self, axis=self.axis + 1)(roots, *map(batch.stacked, parts)).results()


def _powers(roots: Node, rows: int, columns: int) -> list[Node]:
    """Return the matrix of the roots at `row * column`."""
    exponents = views.positions((rows, columns), 0) * views.Iota(columns)()
    if (rows - 1) * (columns - 1) >= roots.shape[1]:
        exponents = Remainder()(exponents, constant(roots.shape[1], "int32"))
    tables = [views.reshape(views.narrow(roots, 0, part, 1), roots.shape[1:]) for part in range(2)]
    return [Gather()(table, exponents) for table in tables]


def _times(
    parts: Sequence[Node], factor: Sequence[Node], product: Callable[..., Node]
) -> list[Node]:
    """Multiply complex numbers, of which the first may have no imaginary part."""
    real, imaginary = (product(parts[0], each) for each in factor)
    if len(parts) == 1:
        return [real, imaginary]
    return [real - product(parts[1], factor[1]), imaginary + product(parts[1], factor[0])]
