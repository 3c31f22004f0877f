"""Ops that NumPy runs between compiled stages: random ones, and those whose data sets a shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.numerics import arrays
from gingham.onnx.elements import DTYPES, constant
from gingham.onnx.limits import require_table
from gingham.onnx.operators.indexing import checked
from gingham.onnx.operators.registry import operator, values
from gingham.onnx.structure import Call
from gingham.tensor import Tensor


def _indices(array: Any) -> Tensor:
    return constant(np.array(array, "int64"))


@operator("NonZero", on_host=True)
def nonzero(x: Tensor) -> Tensor:
    return _indices(np.nonzero(np.atleast_1d(values(x))))


@operator("Compress", on_host=True)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    positions = np.flatnonzero(values(condition))
    checked(_indices(positions), x.size if axis is None else x.shape[axis])
    if x.traced_by is not None or x.is_taped:
        return arrays.take(x, _indices(positions), axis)
    return constant(np.take(values(x), positions, axis))


@operator("Unique", on_host=True)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    found, firsts, inverse, counts = np.unique(values(x), True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    parts = firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
    return constant(np.take(found, order, axis)), *map(_indices, parts)


def _generator(call: Call, seed: float | None) -> np.random.Generator:
    """A node keeps its generator: a seed fixes its numbers, and yet each run gets new ones."""
    bits = None if seed is None else int(np.float32(seed).view("uint32"))
    return vars(call).setdefault("generator", np.random.default_rng(bits))


def _drawn(numbers: np.ndarray, like: Tensor | None, dtype: int) -> Tensor:
    name = DTYPES.get(dtype) or ("float32" if like is None else like.dtype)
    return constant(dtypes.convert(numbers, name))


@operator("RandomNormal", "RandomNormalLike", is_random=True)
def normal(
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    call: Call,
) -> Tensor:
    require_table(shape)
    numbers = _generator(call, seed).normal(mean, scale, shape if like is None else like.shape)
    return _drawn(numbers, like, dtype)


@operator("RandomUniform", "RandomUniformLike", is_random=True)
def uniform(
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    call: Call,
) -> Tensor:
    require_table(shape)
    numbers = _generator(call, seed).uniform(low, high, shape if like is None else like.shape)
    return _drawn(numbers, like, dtype)
