"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import string
from typing import Any

from gingham.errors import ShapeError
from gingham.numerics import arithmetic, arrays
from gingham.numerics.einsum import einsum as contract
from gingham.tensor import Tensor
from gingham.tensor.widths import in_operands_width
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy.joining import pad, stack
from keras_gingham.src.ops.numpy.operands import numbers, ordered_axes, positions, unified
from keras_gingham.src.ops.numpy.reductions import cumprod
from keras_gingham.src.ops.numpy.shapes import flip, moveaxis


def widen_int8(*values: Any) -> list[Tensor]:
    """Keras has the products of int8 operands summed in int32."""
    tensors = [convert_to_tensor(value) for value in values]
    if all(each.dtype == "int8" for each in tensors):
        return [each.astype("int32") for each in tensors]
    return tensors


@in_operands_width
def einsum(subscripts: str, *operands: Any, **hints: Any) -> Tensor:
    """Other backends' hints, such as `optimize` and `precision`, change nothing here."""
    return contract(subscripts, *widen_int8(*operands))


@in_operands_width
def matmul(x1: Any, x2: Any) -> Tensor:
    return arithmetic.matmul(*widen_int8(x1, x2))


@in_operands_width
def tensordot(x1: Any, x2: Any, axes: Any = 2) -> Tensor:
    x1, x2 = unified(x1, x2)
    if isinstance(axes, int):
        axes = range(-axes, 0), range(axes)
    first, second = ordered_axes(axes[0], x1.ndim), ordered_axes(axes[1], x2.ndim)
    if [x1.shape[axis] for axis in first] != [x2.shape[axis] for axis in second]:
        raise ShapeError(
            f"The axes {first} of {x1.shape} do not match the axes {second} of {x2.shape}."
        )
    left = string.ascii_letters[: x1.ndim]
    right = list(string.ascii_letters[x1.ndim : x1.ndim + x2.ndim])
    for own, other in zip(second, first, strict=True):
        right[own] = left[other]
    both = left + "".join(right)
    out = "".join(label for label in both if both.count(label) == 1)
    return contract(f"{left},{''.join(right)}->{out}", x1, x2)


def dot(x1: Any, x2: Any) -> Tensor:
    return arrays.dot(*unified(x1, x2))


@in_operands_width
def inner(x1: Any, x2: Any) -> Tensor:
    x1, x2 = unified(x1, x2)
    return tensordot(x1, x2, (-1, -1)) if x1.ndim and x2.ndim else x1 * x2


@in_operands_width
def vdot(x1: Any, x2: Any) -> Tensor:
    return dot(*[each.flatten() for each in unified(x1, x2)])


@in_operands_width
def outer(x1: Any, x2: Any) -> Tensor:
    x1, x2 = unified(x1, x2)
    return x1.reshape(x1.size, 1) * x2.flatten()


@in_operands_width
def kron(x1: Any, x2: Any) -> Tensor:
    x1, x2 = unified(x1, x2)
    rank = max(x1.ndim, x2.ndim)
    left, right = ((1,) * (rank - each.ndim) + each.shape for each in (x1, x2))
    blocks = x1.reshape([n for extent in left for n in (extent, 1)])
    block = x2.reshape([n for extent in right for n in (1, extent)])
    return (blocks * block).reshape([a * b for a, b in zip(left, right, strict=True)])


@in_operands_width
def cross(
    x1: Any, x2: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    x1, x2 = unified(x1, x2)
    x1, x2 = moveaxis(x1, axisa, 0), moveaxis(x2, axisb, 0)
    if not {len(x1), len(x2)} <= {2, 3}:
        raise ShapeError(
            "Both input arrays must be (arrays of) 2 or 3-dimensional vectors, "
            f"but they are {len(x1)} and {len(x2)} dimensional instead."
        )
    if len(x1) == len(x2) == 2:
        return x1[0] * x2[1] - x1[1] * x2[0]
    u, v = (list(pad(x, [(0, 3 - len(x)), *[(0, 0)] * (x.ndim - 1)])) for x in (x1, x2))
    return stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axisc)


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    (x,) = numbers(x)
    if x.ndim != 1 or (N is not None and N < 0):
        raise ShapeError(f"vander needs a vector and N >= 0, but got the shape {x.shape}, N={N}.")
    factors = arithmetic.where(positions(x.shape[0] if N is None else N) == 0, 1, x[:, None])
    powers = cumprod(factors, 1)
    return powers if increasing else flip(powers, 1)


def slogdet(x: Any) -> tuple[Tensor, ...]:
    # Deferred, since linalg is written in this package's ops.
    from keras_gingham.src.ops.linalg.decompositions import signed_log_determinant

    return signed_log_determinant(x)
