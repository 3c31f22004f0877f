"""Factors, solutions and determinants of tensors whose last two axes are matrices."""

from __future__ import annotations

import math
import operator
from typing import Any

from gingham.core.ops.elementwise import broadcast_shapes
from gingham.errors import DTypeError, ShapeError
from gingham.numerics import arithmetic
from gingham.tensor import Tensor, apply
from gingham.tensor.widths import in_operands_width
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.linalg import host_determinants, host_factors, host_solvers
from keras_gingham.src.ops.linalg.matrices import MatrixOp
from keras_gingham.src.ops.numpy.creation import eye
from keras_gingham.src.ops.numpy.indexing import tril, triu
from keras_gingham.src.ops.numpy.logic import isnan
from keras_gingham.src.ops.numpy.operands import (
    float_info,
    floats,
    require_rank,
    widened,
)
from keras_gingham.src.ops.numpy.shapes import swapaxes


def _run(op: MatrixOp, *values: Any) -> list[Tensor]:
    """Apply a host op, with the operands' leading axes broadcast and merged into one batch."""
    operands = floats(*values)
    for each in operands:
        require_rank(op.name, each, 2)
    batch = broadcast_shapes(op.name, *[each.shape[:-2] for each in operands])

    def merged(x: Tensor) -> Tensor:
        spread = arithmetic.broadcast_to(widened(x), batch + x.shape[-2:])
        return spread.reshape(math.prod(batch), *x.shape[-2:])

    results = apply(op, *map(merged, operands))
    return [each.reshape(batch + each.shape[1:]) for each in results]


def _run_as_given(op: MatrixOp, *values: Any) -> list[Tensor]:
    """As `_run`, giving half floats for half floats."""
    operands = floats(*values)
    return [each.astype(operands[0].dtype) for each in _run(op, *operands)]


def _failed(result: Tensor) -> bool:
    """In a compiled step this cannot be known, and the result's NaNs are the only sign."""
    return result.traced_by is None and bool(isnan(result).any())


def cholesky(a: Any, upper: bool = False) -> Tensor:
    (factor,) = _run_as_given(host_factors.Cholesky(), a)
    if _failed(factor):
        raise ValueError("The input is not a positive definite matrix.")
    return swapaxes(factor, -1, -2) if upper else factor


def cholesky_inverse(a: Any, upper: bool = False) -> Tensor:
    (a,) = floats(a)
    factor = swapaxes(a, -1, -2) if upper else a
    inverse = _solve(factor, eye(a.shape[-1], dtype=a.dtype), "lower")
    return swapaxes(inverse, -1, -2) @ inverse


def lu_factor(x: Any) -> tuple[Tensor, Tensor]:
    (x,) = floats(x)
    both, swaps, _ = _run(host_factors.LuFactor(), x)
    return both.astype(x.dtype), swaps.astype("int32")


def qr(x: Any, mode: str = "reduced") -> tuple[Tensor, ...]:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"Expected one of {{'reduced', 'complete'}}. Received: mode={mode}")
    return tuple(_run_as_given(host_factors.Qr(mode == "complete"), x))


def svd(x: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    parts = _run_as_given(host_factors.Svd(bool(full_matrices and compute_uv)), x)
    return tuple(parts) if compute_uv else parts[1]


def eigh(x: Any) -> tuple[Tensor, ...]:
    return tuple(_run_as_given(host_factors.Eigh(), x))


def eig(x: Any) -> tuple[Tensor, ...]:
    values, vectors = _run_as_given(host_factors.Eig(), x)
    if _failed(values):
        raise DTypeError(
            "The eigenvalues are not all real numbers, and gingham has no complex tensors. "
            "Use ops.eigh for a symmetric matrix, or numpy.linalg.eig."
        )
    return values, vectors


def _solve(a: Tensor, b: Tensor, part: host_solvers.Part) -> Tensor:
    if part != "whole":  # What lies outside the triangle may be anything, even NaN.
        a = tril(a) if part == "lower" else triu(a)
    return _run_as_given(host_solvers.Solve(part), a, b)[0]


def _solve_for(a: Any, b: Any, part: host_solvers.Part) -> Tensor:
    """`b` holds vectors if it has one axis, or one axis fewer than `a`."""
    a, b = floats(a, b)
    return (
        _solve(a, b[..., None], part)[..., 0] if b.ndim in (1, a.ndim - 1) else _solve(a, b, part)
    )


@in_operands_width
def solve(a: Any, b: Any) -> Tensor:
    return _solve_for(a, b, "whole")


@in_operands_width
def solve_triangular(a: Any, b: Any, lower: bool = False) -> Tensor:
    return _solve_for(a, b, "lower" if lower else "upper")


def inv(a: Any) -> Tensor:
    (a,) = floats(a)
    return _solve(a, eye(a.shape[-1], dtype=a.dtype), "whole")


def det(a: Any) -> Tensor:
    return _run_as_given(host_determinants.Determinant(), a)[0]


def signed_log_determinant(x: Any) -> tuple[Tensor, ...]:
    return tuple(_run_as_given(host_determinants.LogDeterminant(), x))


def _rounding_error(x: Tensor) -> float:
    """Return the size, relative to the largest, below which a singular value is noise."""
    return float(float_info(widened(x)).eps) * max(x.shape[-2:], default=1)


def pinv(x: Any, rcond: float | None = None) -> Tensor:
    (x,) = floats(x)
    cutoff = 10 * _rounding_error(x) if rcond is None else float(rcond)  # As in JAX.
    return _run_as_given(host_solvers.PseudoInverse(cutoff), x)[0]


def lstsq(a: Any, b: Any, rcond: float | None = None) -> Tensor:
    a, b = floats(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise ShapeError(
            f"lstsq needs a matrix and a value or a row for each of its rows: {a.shape}, {b.shape}."
        )
    return pinv(a, _rounding_error(a) if rcond is None or rcond < 0 else rcond) @ b


def matrix_rank(x: Any, tol: Any = None) -> Tensor:
    (x,) = floats(x)
    if x.ndim < 2:
        raise ShapeError(f"Expected input to have rank >= 2. Received the shape {x.shape}.")
    values = svd(x, compute_uv=False)
    least = (
        values[..., :1] * _rounding_error(x) if tol is None else convert_to_tensor(tol)[..., None]
    )
    return (values > least).sum(-1)


def matrix_power(a: Any, n: int) -> Tensor:
    a, n = convert_to_tensor(a), operator.index(n)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"matrix_power needs square matrices, but the shape is {a.shape}.")
    if not n:
        return arithmetic.broadcast_to(eye(a.shape[-1], dtype=a.dtype), a.shape)
    result = base = inv(a) if n < 0 else a
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result
