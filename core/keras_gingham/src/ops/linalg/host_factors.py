"""The host ops that factor matrices.

Where values repeat, or a basis is completed, the vectors are not unique. The gradients are then
those of functions that do not depend on the choice.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.core import ops
from gingham.core.ops import Node, Shape, register_op, views
from gingham.core.ops.elementwise import Gradients, cast
from keras_gingham.src.ops.linalg.host_solvers import divide_by_turned, solve_turned
from keras_gingham.src.ops.linalg.matrices import (
    MatrixOp,
    as_row,
    identity_like,
    inverse_gaps,
    leading,
    lower,
    product,
    reciprocal_or_zero,
    turned,
    upper,
    with_zeros,
)

Upstream = list[Node | None]


def _columns(x: Node, count: int) -> tuple[Node, Node]:
    """Return the first `count` columns, and the others."""
    return views.narrow(x, 2, 0, count), views.narrow(x, 2, count, x.shape[2] - count)


def _reduced(basis: Node, to_basis: Node, count: int) -> tuple[Node, Node]:
    """Return the first `count` columns of a basis and their gradient. The others follow them."""
    (kept, rest), (to_kept, to_rest) = _columns(basis, count), _columns(to_basis, count)
    return kept, to_kept - product(rest, product(turned(to_rest), kept)) if rest.size else to_kept


@register_op
class Cholesky(MatrixOp):
    """The lower factor of the symmetric part."""

    square = True

    def shapes(self, rows: int, columns: int, *others: Node) -> list[Shape]:
        return [(rows, rows)]

    def compute(self, x: np.ndarray) -> Any:
        return [np.linalg.cholesky((x + x.mT) / 2)]

    def gradient(self, upstream: list[Node], result: Node, x: Node) -> Gradients:
        (factor,) = result.results()
        inner = lower(product(turned(factor), upstream[0]))
        symmetric = (inner + turned(lower(inner, -1))) * 0.5
        return (solve_turned(factor, turned(solve_turned(factor, symmetric, "lower")), "lower"),)


@register_op
class LuFactor(MatrixOp):
    """Both triangles in one matrix, LAPACK's row swaps, and the order of rows that they give."""

    takes_batches = False

    def shapes(self, rows: int, columns: int, *others: Node) -> list[Shape]:
        return [(rows, columns), (min(rows, columns),), (rows,)]

    def compute(self, x: np.ndarray) -> Any:
        from scipy.linalg.lapack import dgetrf

        both, swaps, _ = dgetrf(x)
        order = np.arange(len(x))
        for row, other in enumerate(swaps):
            order[[row, other]] = order[[other, row]]
        return both, swaps, order

    def gradient(self, upstream: Upstream, result: Node, x: Node) -> Gradients:
        if (given := upstream[0]) is None:
            return (None,)
        both, _, order = result.results()
        _, rows, columns = x.shape
        left, right = leading(both, rows, rows), leading(both, columns, columns)
        left = lower(left, -1) + identity_like(left)
        right = upper(right) + identity_like(right) * cast(
            views.positions(right.shape, 1) >= rows, x.dtype
        )
        inner = lower(product(turned(left), given), -1) + upper(product(given, turned(right)))
        swapped = solve_turned(left, divide_by_turned(inner, right, "upper"), "lower")
        unswap = cast(as_row(order), "int32").equals(views.positions(left.shape, 1))
        return (product(cast(unswap, x.dtype), swapped),)


@register_op
@dataclass(frozen=True)
class Qr(MatrixOp):
    complete: bool = False

    def shapes(self, rows: int, columns: int, *others: Node) -> list[Shape]:
        count = rows if self.complete else min(rows, columns)
        return [(rows, count), (count, columns)]

    def compute(self, x: np.ndarray) -> Any:
        return np.linalg.qr(x, "complete" if self.complete else "reduced")

    def gradient(self, upstream: Upstream, result: Node, x: Node) -> Gradients:
        (q, r), count = result.results(), min(x.shape[1:])
        to_q, to_r = with_zeros(upstream, [q, r])
        q, to_q = _reduced(q, to_q, count)
        triangle, (to_triangle, to_rest) = leading(r, count, count), _columns(to_r, count)
        if is_wide := x.shape[2] > count:
            to_q = to_q + product(_columns(x, count)[1], turned(to_rest))
        inner = product(triangle, turned(leading(to_triangle, count, count)))
        inner = inner - product(turned(to_q), q)
        mirrored = lower(inner) + turned(lower(inner, -1))
        to_x = divide_by_turned(to_q + product(q, mirrored), triangle, "upper")
        return (views.concatenate([to_x, product(q, to_rest)], 2) if is_wide else to_x,)


@register_op
@dataclass(frozen=True)
class Svd(MatrixOp):
    complete: bool = False

    def shapes(self, rows: int, columns: int, *others: Node) -> list[Shape]:
        count = min(rows, columns)
        left, right = (rows, columns) if self.complete else (count, count)
        return [(rows, left), (count,), (right, columns)]

    def compute(self, x: np.ndarray) -> Any:
        return np.linalg.svd(x, self.complete)

    def gradient(self, upstream: Upstream, result: Node, x: Node) -> Gradients:
        (u, values, vh), count = result.results(), min(x.shape[1:])
        to_u, to_values, to_vh = with_zeros(upstream, [u, values, vh])
        (u, to_u), (v, to_v) = _reduced(u, to_u, count), _reduced(turned(vh), turned(to_vh), count)
        to_x = product(u * as_row(to_values), turned(v))

        def through(basis: Node, to_basis: Node, other: Node) -> Node:
            inner = product(turned(basis), to_basis)
            turning = inverse_gaps(values * values) * (inner - turned(inner)) * as_row(values)
            moved = product(basis, turning)
            if basis.shape[1] > count:
                outside = to_basis - product(basis, inner)
                moved = moved + outside * as_row(reciprocal_or_zero(values))
            return product(moved, turned(other))

        if upstream[0] is not None:
            to_x = to_x + through(u, to_u, v)
        if upstream[2] is not None:
            to_x = to_x + turned(through(v, to_v, u))
        return (to_x,)


class Spectral(MatrixOp):
    """Eigenvalues, and the eigenvectors as columns of length one."""

    square = True

    def shapes(self, rows: int, columns: int, *others: Node) -> list[Shape]:
        return [(rows,), (rows, rows)]

    def in_eigenbasis(self, upstream: Upstream, values: Node, vectors: Node) -> Node:
        """Return the gradient for the matrix as it is written in the basis of `vectors`."""
        to_values, to_vectors = with_zeros(upstream, [values, vectors])
        lengthwise = as_row(ops.Reduce("sum", (1,))(vectors * to_vectors))
        turning = product(turned(vectors), to_vectors - vectors * lengthwise)
        return identity_like(vectors) * as_row(to_values) + inverse_gaps(values) * turning


@register_op
class Eigh(Spectral):
    """Of the symmetric part, in ascending order."""

    def compute(self, x: np.ndarray) -> Any:
        return np.linalg.eigh((x + x.mT) / 2)

    def gradient(self, upstream: Upstream, result: Node, x: Node) -> Gradients:
        values, vectors = result.results()
        to_x = product(vectors, self.in_eigenbasis(upstream, values, vectors), turned(vectors))
        return ((to_x + turned(to_x)) * 0.5,)


@register_op
class Eig(Spectral):
    """Values and vectors that are complex become NaN."""

    def compute(self, x: np.ndarray) -> Any:
        return [np.where(part.imag == 0, part.real, np.nan) for part in np.linalg.eig(x)]

    def gradient(self, upstream: Upstream, result: Node, x: Node) -> Gradients:
        values, vectors = result.results()
        inner = self.in_eigenbasis(upstream, values, vectors)
        return (solve_turned(vectors, product(inner, turned(vectors))),)
