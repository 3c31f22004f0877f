"""The largest few of each row, without sorting the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gingham.core import dtypes
from gingham.core.ops import views
from gingham.core.ops.composites.base import Composite
from gingham.core.ops.elementwise import cast
from gingham.core.ops.indexing import Gather
from gingham.core.ops.node import Batch, Node, Spec, register_op
from gingham.core.ops.reductions import ArgExtreme, ArgSort, Reduce
from gingham.errors import ShapeError

_NARROWEST_BLOCK = 8  # With narrower blocks, three short sorts cost as much as a long one.


@register_op
@dataclass(frozen=True)
class TopK(Composite):
    """The int32 positions of the `k` largest along the last axis, from the largest down.

    NaN is larger than any number, and of equal values the earliest comes first.
    """

    k: int

    def infer(self, x: Node) -> Spec:
        ArgSort().infer(x)
        if not 0 <= self.k <= x.shape[-1]:
            raise ShapeError(
                f"top_k cannot take k={self.k} values from the last axis of {x.shape}."
            )
        return Spec((*x.shape[:-1], self.k), "int32")

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        (x,) = arrays
        ascending = ArgSort().reference(x[..., ::-1])
        return x.shape[-1] - 1 - ascending[..., ::-1][..., : self.k]

    def decompose(self, x: Node) -> Node:
        *batch, length = x.shape
        last, shape = x.rank - 1, (*batch, self.k)
        if self.k == 1:
            return views.reshape(ArgExtreme("max", (last,))(x), shape)
        width = math.isqrt(length // self.k) if x.size and self.k else 0
        if width < _NARROWEST_BLOCK:
            descending = views.reverse(ArgSort()(views.reverse(x, [last])), [last])
            return length - 1 - views.narrow(descending, last, 0, self.k)
        return views.reshape(
            self._by_blocks(views.reshape(x, (x.size // length, length)), width), shape
        )

    def _by_blocks(self, x: Node, width: int) -> Node:
        """The k largest lie in the k blocks with the largest maxima, so only those are sorted."""
        rows, count = x.shape[0], -(-x.shape[1] // width)
        padded = views.place(x, (0, 0), (rows, count * width), dtypes.lowest(x.dtype))
        blocks = views.reshape(padded, (rows, count, width))
        best = self(Reduce("max", (2,))(blocks))
        chosen = _picked(best, ArgSort()(best))
        origins = views.reshape(chosen, (rows, self.k, 1)) * width + views.Iota(width)()
        origins, candidates = (
            views.reshape(each, (rows, self.k * width))
            for each in (origins, _picked(blocks, chosen))
        )
        return _picked(origins, self(candidates))

    def vectorize(self, batch: Batch, result: Node, x: Node) -> Node:
        return self(batch[x])


def _picked(x: Node, positions: Node) -> Node:
    """Return, for each row of `x`, its items at that row's positions."""
    rows, count, *item = x.shape
    dtype = "int32" if rows * count < 2**31 else "int64"
    starts = cast(views.positions(positions.shape, 0), dtype) * count
    return Gather()(views.reshape(x, (rows * count, *item)), starts + cast(positions, dtype))
