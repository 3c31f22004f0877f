"""The host ops that take determinants."""

from __future__ import annotations

from typing import Any

import numpy as np

from gingham.core import ops
from gingham.core.ops import Node, Shape, register_op, views
from gingham.core.ops.elementwise import Gradients, select
from gingham.core.ops.reductions import accumulator
from keras_gingham.src.ops.linalg.host_factors import Svd
from keras_gingham.src.ops.linalg.host_solvers import solve_turned
from keras_gingham.src.ops.linalg.matrices import (
    MatrixOp,
    as_row,
    identity_like,
    offsets,
    product,
)


def _per_matrix(scalars: Node) -> Node:
    return views.reshape(scalars, (scalars.size, 1, 1))


@register_op
class Determinant(MatrixOp):
    square = True

    def shapes(self, rows: int, columns: int, *others: Node) -> list[Shape]:
        return [()]

    def compute(self, x: np.ndarray) -> Any:
        return [np.linalg.det(x)]

    def gradient(self, upstream: list[Node], result: Node, x: Node) -> Gradients:
        # Where there is no inverse, or the determinant is beyond the dtype's range, the cofactors
        # come from the singular values instead.
        (determinant,) = map(_per_matrix, result.results())
        size, smallest = ops.Abs()(determinant), float(np.finfo(accumulator(x.dtype)).tiny)
        singular = (size <= smallest) | size.equals(np.inf)
        unit = views.broadcast(identity_like(x), x.shape)
        by_inverse = determinant * solve_turned(select(singular, unit, x), unit)
        u, values, vh = Svd()(select(singular, x, unit)).results()
        others = ops.Reduce("prod", (2,))(select(offsets(x).equals(0), 1, as_row(values)))
        orientation = _per_matrix(self(product(u, vh)).results()[0])
        by_values = orientation * product(u * as_row(others), vh)
        return (_per_matrix(upstream[0]) * select(singular, by_values, by_inverse),)


@register_op
class LogDeterminant(MatrixOp):
    """The determinant's sign, and the logarithm of its magnitude."""

    square = True

    def shapes(self, rows: int, columns: int, *others: Node) -> list[Shape]:
        return [(), ()]

    def compute(self, x: np.ndarray) -> Any:
        return np.linalg.slogdet(x)

    def gradient(self, upstream: list[Node | None], result: Node, x: Node) -> Gradients:
        if upstream[1] is None:
            return (None,)
        return (solve_turned(x, identity_like(x) * _per_matrix(upstream[1])),)
