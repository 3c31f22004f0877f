"""Ops that combine or order the elements along axes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gingham.core import dtypes
from gingham.core.dtypes import HALVES, DType
from gingham.core.extents import REACH, example_of, is_open, larger
from gingham.core.ops import views
from gingham.core.ops.control import scan
from gingham.core.ops.elementwise import COMBINING_UFUNCS, NUMBERS, ORDERED, Gradients, cast, select
from gingham.core.ops.graph import Graph
from gingham.core.ops.indexing import Gather
from gingham.core.ops.node import Batch, Node, Op, Shape, Spec, constant, parameter, register_op
from gingham.core.ops.views import broadcast, require_axes, reshape
from gingham.errors import ShapeError

Combiner = Literal["sum", "prod", "max", "min"]


def identity(kind: Combiner, dtype: DType) -> float:
    """Return the value that leaves any other unchanged."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    return dtypes.lowest(dtype) if kind == "max" else dtypes.highest(dtype)


def accumulator(dtype: DType) -> DType:
    return "float32" if dtype in HALVES else dtype


def _accumulable(array: np.ndarray) -> np.ndarray:
    return dtypes.convert(array, accumulator(dtypes.name_of(array.dtype)))


def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple([extent for axis, extent in enumerate(shape) if axis not in axes])


def _unreduce(reduced: Node, shape: Shape, axes: tuple[int, ...]) -> Node:
    """Put the reduced axes back, with extent 1."""
    return reshape(reduced, [1 if axis in axes else extent for axis, extent in enumerate(shape)])


def _flat_positions(shape: Shape, axes: tuple[int, ...]) -> Node:
    extents = [extent if axis in axes else 1 for axis, extent in enumerate(shape)]
    return reshape(views.Iota(math.prod(extents))(), extents)


def _all_but_own(factors: Node) -> Node:
    """Return the product of the rest of each factor's row. That of all may have underflowed."""
    rows, count = factors.shape
    if count == 1:
        return views.full(factors.shape, 1, factors.dtype)
    half = -(-count // 2)
    halves = reshape(views.place(factors, (0, 0), (rows, 2 * half), 1), (rows, 2, half))
    first, second = (reshape(views.narrow(halves, 1, at, 1), (rows, half)) for at in (0, 1))
    rest = _all_but_own(first * second)
    return views.narrow(views.concatenate([rest * second, rest * first], 1), 1, 0, count)


@register_op
@dataclass(frozen=True)
class Reduce(Op):
    """Combine along `axes`, which are dropped. On bool, "max" is any and "min" is all.

    Equal extremes share the gradient, or with `first_wins`, as in max pooling, the first gets it.
    """

    kind: Combiner
    axes: tuple[int, ...]
    first_wins: bool = False

    def infer(self, x: Node) -> Spec:
        require_axes(self, x, self.axes)
        allowed = NUMBERS if self.kind in ("sum", "prod") else ORDERED
        return Spec(_without(x.shape, self.axes), self.require_dtype(allowed, x))

    def reference(self, x: np.ndarray) -> np.ndarray:
        x = _accumulable(x)
        start = identity(self.kind, x.dtype.name)
        # NumPy sums outer axes one by one, which would lose more than a kernel does.
        wide = "float64" if self.kind == "sum" and x.dtype == "float32" else x.dtype
        return COMBINING_UFUNCS[self.kind].reduce(x, self.axes, wide, initial=start)

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        def spread(reduced: Node) -> Node:
            return _unreduce(reduced, x.shape, self.axes)

        upstream = spread(upstream)
        if self.kind == "sum" or not x.size:
            return (broadcast(upstream, x.shape),)
        if self.kind == "prod":
            return (upstream * cast(self._other_factors(cast(x, accumulator(x.dtype))), x.dtype),)
        if self.first_wins:
            winner = spread(ArgExtreme(self.kind, self.axes)(x))
            return (select(_flat_positions(x.shape, self.axes).equals(winner), upstream, 0),)
        wins, wide = x.equals(spread(result)) | x.differs(x), accumulator(x.dtype)
        share = cast(upstream, wide) / spread(Reduce("sum", self.axes)(cast(wins, wide)))
        return (select(wins, cast(share, x.dtype), 0),)

    def _other_factors(self, x: Node) -> Node:
        order = [*[axis for axis in range(x.rank) if axis not in self.axes], *self.axes]
        moved = views.transpose(x, order)
        count = math.prod(x.shape[axis] for axis in self.axes)
        others = _all_but_own(reshape(moved, (x.size // count, count)))
        return views.transpose(reshape(others, moved.shape), list(map(order.index, range(x.rank))))

    def vectorize(self, batch: Batch, result: Node, x: Node) -> Node:
        return replace(self, axes=tuple([axis + 1 for axis in self.axes]))(batch[x])


@register_op
@dataclass(frozen=True)
class ArgExtreme(Op):
    """The flat int32 position, within `axes`, of the first NaN or else of the first extreme."""

    kind: Literal["max", "min"]
    axes: tuple[int, ...]

    def infer(self, x: Node) -> Spec:
        require_axes(self, x, self.axes)
        self.require_dtype(ORDERED, x)
        if not all(x.shape[axis] for axis in self.axes):
            raise ShapeError(f"arg{self.kind} needs a value, but the shape is {x.shape}.")
        views.Iota(math.prod(x.shape[axis] for axis in self.axes)).infer()  # Positions must fit.
        return Spec(_without(x.shape, self.axes), "int32")

    def reference(self, x: np.ndarray) -> np.ndarray:
        last = np.moveaxis(_accumulable(x), sorted(self.axes), range(-len(self.axes), 0))
        length = math.prod(x.shape[axis] for axis in self.axes)
        flat = last.reshape(*_without(x.shape, self.axes), length)
        return flat.argmax(-1) if self.kind == "max" else flat.argmin(-1)

    def decompose(self, x: Node) -> Node:
        found = x.equals(_unreduce(Reduce(self.kind, self.axes)(x), x.shape, self.axes))
        if dtypes.is_float(x.dtype):
            found = found | x.differs(x)
        candidates = select(found, _flat_positions(x.shape, self.axes), dtypes.highest("int32"))
        return Reduce("min", self.axes)(candidates)

    def vectorize(self, batch: Batch, result: Node, x: Node) -> Node:
        return replace(self, axes=tuple([axis + 1 for axis in self.axes]))(batch[x])


@register_op
@dataclass(frozen=True)
class CumulativeSum(Op):
    axis: int

    def infer(self, x: Node) -> Spec:
        require_axes(self, x, [self.axis])
        return Spec(x.shape, self.require_dtype(NUMBERS, x))

    def reference(self, x: np.ndarray) -> np.ndarray:
        x = _accumulable(x)
        return np.cumsum(x, self.axis, "float64" if x.dtype == "float32" else x.dtype)

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (views.reverse(self(views.reverse(upstream, [self.axis])), [self.axis]),)

    def decompose(self, x: Node) -> Node:
        # Each round adds four shifted windows, so it covers four times the last one's reach.
        total, reach, extent = cast(x, accumulator(x.dtype)), 1, x.shape[self.axis]
        if is_open([extent]):
            return cast(self._at_any_length(total), x.dtype)
        while reach < extent:
            taps = -(-min(extent, 4 * reach) // reach)
            lead = (taps - 1) * reach
            starts = views.replaced([0] * x.rank, self.axis, lead)
            padded = views.place(total, starts, views.replaced(x.shape, self.axis, extent + lead))
            total = Reduce("sum", (self.axis + 1,))(
                views.Windows(self.axis, taps, 1, reach)(padded)
            )
            reach *= taps
        return cast(total, x.dtype)

    def _at_any_length(self, total: Node) -> Node:
        """The same rounds, and spare ones that add only zeros until the axis is far longer."""
        reach, extent = 1, total.shape[self.axis]
        starts = views.replaced([0] * total.rank, self.axis, extent)
        while reach < REACH * example_of(extent) or reach < extent:
            padded = views.place(total, starts, views.replaced(total.shape, self.axis, 2 * extent))
            for tap in (1, 2, 3):
                total += views.narrow(padded, self.axis, larger(extent - tap * reach, 0), extent)
            reach *= 4
        return total

    def vectorize(self, batch: Batch, result: Node, x: Node) -> Node:
        return replace(self, axis=self.axis + 1)(batch[x])


@register_op
class ArgSort(Op):
    """The int32 positions that sort the last axis: ascending, stable, and NaN last."""

    def infer(self, x: Node) -> Spec:
        require_axes(self, x, [x.rank - 1])
        self.require_dtype(ORDERED, x)
        views.Iota(x.shape[-1]).infer()  # Positions must fit.
        return Spec(x.shape, "int32")

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.argsort(_accumulable(x), kind="stable")

    def decompose(self, x: Node) -> Node:
        # A bitonic network whose every comparison sorts upward, so lengths need no rounding up.
        axis, length = x.rank - 1, x.shape[-1]
        own = views.Iota(length)()
        keys, order = parameter(x.spec), parameter(Spec(x.shape, "int32"))
        level, bit = (parameter(Spec((), "int32")) for _ in range(2))
        one = constant(1, "int32")
        partner = own ^ select(bit.equals(level), (one << (level + 1)) - 1, one << bit)
        other_keys, other_order = (Gather(axis)(node, partner) for node in (keys, order))
        earlier = _precedes(other_keys, other_order, keys, order)
        swap = earlier.equals(own < partner) & (partner < length)
        ends_level = bit.equals(0)
        carries = [
            select(swap, other_keys, keys),
            select(swap, other_order, order),
            select(ends_level, level + 1, level),
            select(ends_level, level + 1, bit - 1),
        ]
        levels = max(length - 1, 0).bit_length()
        first = [x, broadcast(own, x.shape), constant(0, "int32"), constant(0, "int32")]
        body = Graph([keys, order, level, bit], carries)
        return scan(body, first, [], [], levels * (levels + 1) // 2)[1]

    def vectorize(self, batch: Batch, result: Node, x: Node) -> Node:
        return self(batch[x])


def _precedes(key: Node, position: Node, other_key: Node, other_position: Node) -> Node:
    below, above = key < other_key, key > other_key
    if dtypes.is_float(key.dtype):
        is_nan, other_is_nan = key.differs(key), other_key.differs(other_key)
        below, above = below | (other_is_nan & ~is_nan), above | (is_nan & ~other_is_nan)
    return below | (~above & (position < other_position))
