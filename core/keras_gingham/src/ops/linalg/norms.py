"""Norms of vectors and of matrices. At zero, their gradient is zero."""

from __future__ import annotations

import math
from typing import Any

from gingham.errors import ShapeError
from gingham.numerics.arithmetic import where
from gingham.numerics.statistics import length
from gingham.tensor import Tensor
from gingham.tensor.widths import in_operands_width
from keras_gingham.src.ops.linalg.decompositions import svd
from keras_gingham.src.ops.numpy.operands import detached, floats, ordered_axes, widened
from keras_gingham.src.ops.numpy.shapes import expand_dims, moveaxis


@in_operands_width
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    (x,) = floats(x)
    wide, axes = widened(x), list(range(x.ndim)) if axis is None else ordered_axes(axis, x.ndim)
    if len(axes) not in (1, 2) and (ord, axis) != (None, None):
        raise ShapeError(f"A norm is taken over one axis or two, not axis={axis} of {x.shape}.")
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        result = length(wide, tuple(axes)).squeeze(axes)
    elif len(axes) == 1:
        result = _of_vectors(abs(wide), ord, axes[0])
    else:
        result = _of_matrices(moveaxis(wide, axes, (-2, -1)), ord)
    return (expand_dims(result, axes) if keepdims else result).astype(x.dtype)


def _of_vectors(sizes: Tensor, order: Any, axis: int) -> Tensor:
    if isinstance(order, str):
        raise ValueError(f"Invalid `ord` argument for vector norm. Received: ord={order}")
    if math.isinf(order):
        return sizes.max(axis) if order > 0 else sizes.min(axis)
    if order in (0, 1):
        return (sizes if order else sizes != 0).sum(axis)
    # In units of the value that counts most, so that the powers neither overflow nor vanish.
    leading = detached(sizes.max(axis, True) if order > 0 else sizes.min(axis, True))
    unit = where((leading > 0) & (leading < math.inf), leading, 1)
    total = ((sizes / unit) ** order).sum(axis)
    root = where(total == 0, 0, where(total == 0, 1, total) ** (1 / order))
    return root * unit.reshape(root.shape)


def _of_matrices(x: Tensor, order: Any) -> Tensor:
    if order == "nuc":
        return svd(x, compute_uv=False).sum(-1)
    if isinstance(order, str) or abs(order) not in (1, 2, math.inf):
        raise ValueError(f"Invalid `ord` argument for matrix norm. Received: ord={order}")
    if abs(order) == 2:
        sizes = svd(x, compute_uv=False)
    else:
        sizes = abs(x).sum(-2 if abs(order) == 1 else -1)
    return sizes.max(-1) if order > 0 else sizes.min(-1)
