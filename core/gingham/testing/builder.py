"""A pool of nodes that grows by random moves, and the random choices that those make."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from random import Random

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.ops import Node, Shape, views
from gingham.core.ops.elementwise import NUMBERS, ORDERED, cast
from gingham.core.ops.graph import ancestors
from gingham.testing.cases import control
from gingham.testing.trial import Inputs

_SMALL_EXTENTS = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33)
_LARGE_EXTENTS = (2, 3, 15, 32, 63, 64, 65, 130, 257, 1031)
SMALL, LARGE = 3000, 200_000  # The most elements in an input. Kernels use threads for large ones.
_MOST_RANK = 6

Moves = Mapping[Callable[["Builder"], Node | list[Node]], int]


class Builder:
    """Grows a pool of nodes. In a body, where `depth` is not 0, it can make no new inputs."""

    def __init__(
        self,
        random: Random,
        inputs: Inputs,
        limit: int,
        moves: Moves,
        pool: Sequence[Node] = (),
        depth: int = 0,
    ) -> None:
        self.random, self.inputs, self.limit, self.depth = random, inputs, limit, depth
        self.moves, self.pool = moves, list(pool)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def some(self, count: int, low: int = 0) -> list[int]:
        """Return some of the numbers below `count`, in any order."""
        return self.random.sample(range(count), self.random.randint(low, count))

    def dtype(self, allowed: Sequence[DType] = ORDERED) -> DType:
        usual = [dtype for dtype in ("float32", "int32") if dtype in allowed]
        others = [dtype for dtype in allowed if dtype in self.inputs.dtypes]
        return usual[0] if self.chance(0.7) else self.random.choice(others)

    def extent(self, beside: int = 1) -> int:
        """Return the length of an axis for an array that has `beside` elements without it."""
        extents = _LARGE_EXTENTS if self.limit == LARGE else _SMALL_EXTENTS
        fitting = [extent for extent in extents if extent * beside <= self.limit] or [1]
        return 0 if self.chance(0.005) else self.random.choice(fitting)

    def shape(self, rank: int) -> Shape:
        extents: list[int] = []
        for _ in range(rank):
            extents.append(self.extent(max(1, math.prod(extents))))
        return tuple(self.random.sample(extents, rank))

    def pick(self) -> Node:
        """Return a node, more often a recent one."""
        return self.pool[-1 - int(self.random.expovariate(0.5)) % len(self.pool)]

    def operand(self, shape: Shape, dtype: DType) -> Node:
        """Return any value of this spec: a shared one, a new input, or one bent to fit."""
        alike = [node for node in self.pool if node.shape == shape]
        if alike and self.chance(0.6):
            return self.converted(self.random.choice(alike), dtype)
        if not self.depth and self.chance(0.8):
            return self.inputs.normal(shape, dtype)
        return self.fitted(self.pick(), shape, dtype)

    def fitted(self, x: Node, shape: Shape, dtype: DType) -> Node:
        size = math.prod(shape)
        if not x.size:
            return views.full(shape, 1, dtype)
        if x.size < size:
            x = views.broadcast(views.reshape(x, [x.size]), (-(-size // x.size), x.size))
        flat = views.narrow(
            views.reshape(x, [x.size]), 0, self.random.randint(0, x.size - size), size
        )
        return self.converted(views.reshape(flat, shape), dtype)

    def converted(self, x: Node, dtype: DType) -> Node:
        if dtypes.is_float(x.dtype) and dtype == "bool":
            return x > 0.25
        if dtypes.is_integer(x.dtype) and dtypes.is_float(dtype):
            x = x & 3
        return cast(x, dtype)

    def number(self, x: Node, allowed: Sequence[DType] = NUMBERS) -> Node:
        return x if x.dtype in allowed else self.converted(x, self.dtype(allowed))

    def indices(self, shape: Shape, extent: int) -> Node:
        dtype = self.dtype(dtypes.INTEGERS)
        if self.depth or self.chance(0.2):
            return self.operand(shape, dtype)
        return self.inputs.indices(shape, extent, dtype)

    def ranked(self) -> tuple[Node, int]:
        """Return a node and one of its axes."""
        x = self.pick()
        x = x if x.rank else views.reshape(x, [1])
        return x, self.random.randrange(x.rank)

    def grow(self, steps: int) -> None:
        for _ in range(steps):
            (move,) = self.random.choices(list(self.moves), list(self.moves.values()))
            made = move(self)
            for node in [made] if isinstance(made, Node) else made:
                if node.size <= 2 * self.limit and node.rank <= _MOST_RANK:
                    self.pool.append(node)

    def whole_graph(self) -> list[Node]:
        self.pool.append(self.inputs.normal(self.shape(self.random.randint(1, 4)), self.dtype()))
        self.grow(self.random.randint(2, 14))
        outputs = [self.pool[-1], *self.random.choices(self.pool, k=self.random.randint(0, 3))]
        if self.chance(0.5):
            for node in [node for node in ancestors(outputs) if node in self.inputs.arrays]:
                if self.chance(0.3):
                    self.inputs.fix(node)
                elif self.chance(0.4):
                    other = self.operand(node.shape, node.dtype)
                    nudged = node.dtype != "bool" and self.chance(0.5)
                    self.inputs.update(node, node - other if nudged else other)
        return outputs

    def body(self, like: Sequence[Node], extras: int = 0) -> control.Body:
        """Return a function that gives values of the specs of `like`, and `extras` others."""

        def function(*parameters: Node) -> list[Node]:
            inner = Builder(
                self.random, self.inputs, self.limit, self.moves, parameters, self.depth + 1
            )
            inner.grow(self.random.randint(1, 4))
            results = [inner.operand(node.shape, node.dtype) for node in like]
            results[0] = inner.fitted(inner.pool[-1], like[0].shape, like[0].dtype)
            squashed = [
                ops.Tanh()(node) if dtypes.is_float(node.dtype) else node for node in results
            ]
            kept = [node if node in parameters else squashed[i] for i, node in enumerate(results)]
            return kept + self.random.choices(inner.pool, k=extras)

        return function
