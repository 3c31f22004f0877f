"""The base of the ops that LAPACK runs on the host, and the algebra for their gradients.

Everything here is a batch of matrices `[batch, rows, columns]` or of vectors `[batch, length]`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.ops import Fusion, Node, Op, Spec, views
from gingham.core.ops.elementwise import cast, select
from gingham.core.ops.node import Batch, parameter
from gingham.errors import ShapeError


@dataclass(frozen=True)
class MatrixOp(Op):
    """Computed in float64. A matrix that is not finite, or on which LAPACK fails, gives NaN."""

    fusion = Fusion.HOST
    arity: ClassVar[int] = 1
    square: ClassVar[bool] = False
    takes_batches: ClassVar[bool] = True  # Whether `compute` does, or wants one matrix at a time.

    @classmethod
    def conformance_cases(cls) -> list[Any]:
        """Have each device show that it can hand this op to the host, mid-graph."""
        from gingham.testing import Case

        def build(inputs: Any) -> list[Node]:
            matrices = inputs.of([[[4, 1], [1, 3]], [[2, -1], [-1, 5]]])
            return [-result for result in cls()(*[matrices] * cls.arity).results()]

        return [Case(f"host/{cls.name}", build)]

    def shapes(self, rows: int, columns: int, *others: Node) -> list[tuple[int, ...]]:
        """Return the shape of each result for one matrix."""
        raise NotImplementedError

    def compute(self, *arrays: Any) -> Any:
        """Return a sequence of the results."""
        raise NotImplementedError

    def infer(self, x: Node, *others: Node) -> list[Spec]:
        dtype = self.require_dtype(("float32", "float64"), x, *others)
        if x.rank != 3 or (self.square and x.shape[1] != x.shape[2]):
            kind = "square matrices" if self.square else "matrices"
            raise ShapeError(f"{self.name} needs a batch of {kind}, but the shape is {x.shape}.")
        shapes = self.shapes(x.shape[1], x.shape[2], *others)
        return [Spec((x.shape[0], *shape), dtype) for shape in shapes]

    def reference(self, *arrays: np.ndarray) -> list[np.ndarray]:
        specs = self.infer(*[parameter(Spec(a.shape, dtypes.name_of(a.dtype))) for a in arrays])
        results = [np.full(spec.shape, np.nan) for spec in specs]
        wide = [array.astype("float64") for array in arrays]

        def succeeds(which: Any) -> bool:
            try:
                parts = self.compute(*[array[which] for array in wide])
            except np.linalg.LinAlgError:
                return False
            for result, part in zip(results, parts, strict=True):
                result[which] = part
            return True

        finite = np.flatnonzero(np.isfinite(wide[0]).all((1, 2)))
        if not (self.takes_batches and succeeds(finite)):
            for index in finite:
                succeeds(index)
        return results

    def work(self, result: Node) -> int:
        return 0  # Compiling gains nothing, whatever the size.

    def vectorize(self, batch: Batch, result: Node, *inputs: Node) -> list[Node]:
        total = batch.count * inputs[0].shape[0]
        merged = [views.reshape(batch.stacked(x), (total, *x.shape[1:])) for x in inputs]
        pairs = zip(self(*merged).results(), result.spec, strict=True)
        return [views.reshape(node, (batch.count, *spec.shape)) for node, spec in pairs]


def with_zeros(upstream: list[Node | None], results: list[Node]) -> list[Node]:
    """Give the results that went unused a gradient of zeros."""
    pairs = zip(upstream, results, strict=True)
    return [given or views.zeros_like(result) for given, result in pairs]


def turned(x: Node) -> Node:
    return views.transpose(x, (0, 2, 1))


def product(first: Node, *others: Node) -> Node:
    for other in others:
        first = ops.Dot("bik", "bkj", "bij")(first, other)
    return first


def as_row(vector: Node) -> Node:
    return views.reshape(vector, (vector.shape[0], 1, vector.shape[1]))


def offsets(x: Node) -> Node:
    """Return how far each element is above the main diagonal."""
    return views.positions(x.shape, 2) - views.positions(x.shape, 1)


def identity_like(x: Node) -> Node:
    return cast(offsets(x).equals(0), x.dtype)


def lower(x: Node, diagonal: int = 0) -> Node:
    return select(offsets(x) <= diagonal, x, 0)


def upper(x: Node) -> Node:
    return select(offsets(x) >= 0, x, 0)


def leading(x: Node, rows: int, columns: int) -> Node:
    """Return the top left corner, with zeros where it reaches beyond `x`."""
    return views.place(x, (0, 0, 0), (x.shape[0], rows, columns))


def reciprocal_or_zero(x: Node) -> Node:
    is_zero = x.equals(0)
    return select(is_zero, 0, 1 / select(is_zero, 1, x))


def inverse_gaps(values: Node) -> Node:
    """Return 1 / (values[j] - values[i]) at [i, j], and 0 where the two are equal."""
    return reciprocal_or_zero(as_row(values) - turned(as_row(values)))
