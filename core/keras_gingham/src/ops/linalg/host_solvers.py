"""The host ops that solve systems."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gingham.core.ops import Node, Shape, register_op
from gingham.core.ops.elementwise import Gradients
from gingham.errors import ShapeError
from keras_gingham.src.ops.linalg.matrices import (
    MatrixOp,
    lower,
    product,
    turned,
    upper,
)

Part = Literal["whole", "lower", "upper"]


@register_op
@dataclass(frozen=True)
class Solve(MatrixOp):
    """The `x` for which `a @ x == b`, reading only one `part` of `a`."""

    part: Part = "whole"
    arity, square = 2, True

    @property
    def takes_batches(self) -> bool:  # type: ignore[override]
        return self.part == "whole"

    def shapes(self, rows: int, columns: int, b: Node) -> list[Shape]:  # type: ignore[override]
        if b.rank != 3 or b.shape[1] != rows:
            raise ShapeError(f"A system of {rows} equations cannot be solved for {b.shape}.")
        return [b.shape[1:]]

    def compute(self, a: np.ndarray, b: np.ndarray) -> Any:
        from scipy.linalg import solve_triangular

        if self.part == "whole":
            return [np.linalg.solve(a, b)]
        return [solve_triangular(a, b, lower=self.part == "lower", check_finite=False)]

    def gradient(self, upstream: list[Node], result: Node, a: Node, b: Node) -> Gradients:
        to_b = solve_turned(a, upstream[0], self.part)
        to_a = -product(to_b, turned(result.results()[0]))
        if self.part != "whole":
            to_a = lower(to_a) if self.part == "lower" else upper(to_a)
        return to_a, to_b


def solve_turned(a: Node, b: Node, part: Part = "whole") -> Node:
    """Return `inverse(a).T @ b`."""
    mirrored: Part = "whole" if part == "whole" else "upper" if part == "lower" else "lower"
    return Solve(mirrored)(turned(a), b).results()[0]


def divide_by_turned(b: Node, a: Node, part: Part) -> Node:
    """Return `b @ inverse(a).T`."""
    return turned(Solve(part)(a, turned(b)).results()[0])


@register_op
@dataclass(frozen=True)
class PseudoInverse(MatrixOp):
    """Singular values up to `cutoff` times the largest count as zero."""

    cutoff: float = 0.0

    def shapes(self, rows: int, columns: int, *others: Node) -> list[Shape]:
        return [(columns, rows)]

    def compute(self, x: np.ndarray) -> Any:
        return [np.linalg.pinv(x, self.cutoff)]

    def gradient(self, upstream: list[Node], result: Node, x: Node) -> Gradients:
        # Golub and Pereyra's, which holds where singular values repeat, unlike the SVD's own.
        inverse, given = result.results()[0], turned(upstream[0])
        back = turned(inverse)
        off_range = given - product(x, product(inverse, given))
        off_domain = given - product(given, inverse, x)
        within = product(back, product(upstream[0], back))
        return (
            product(off_range, product(inverse, back))
            + product(back, product(inverse, off_domain))
            - within,
        )
