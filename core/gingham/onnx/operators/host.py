"""Ops that NumPy runs between compiled stages: random ones, and those whose data sets a shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gingham import dtypes
from gingham.onnx.operators.indexing import checked
from gingham.onnx.operators.registry import integer, operator, values
from gingham.onnx.reading import DTYPES, constant
from gingham.onnx.structure import Call
from gingham.tensor import Tensor, arrays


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


@operator("NonMaxSuppression", on_host=True)
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    most_overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    one, other = np.split(values(boxes), 2, -1)
    if center_point_box:
        one, other = one - other / 2, one + other / 2
    lows, highs, all_scores = np.minimum(one, other), np.maximum(one, other), values(scores)
    limit = 0 if most_overlap is None else values(most_overlap).item()
    floor = -np.inf if least_score is None else values(least_score).item()
    chosen = []
    for batch, label in np.ndindex(all_scores.shape[:2]):
        own, low, high = all_scores[batch, label], lows[batch], highs[batch]
        areas, left = (high - low).prod(-1), np.flatnonzero(own > floor)
        left = left[np.argsort(-own[left], kind="stable")]
        for _ in range(min(0 if most is None else integer(most), len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            chosen.append((batch, label, best))
            sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
            shared = sides.clip(0).prod(-1)
            with np.errstate(invalid="ignore"):  # Boxes of no area suppress nothing.
                left = left[~(shared / (areas[left] + areas[best] - shared) > limit)]
    return _indices(np.reshape(chosen, (-1, 3)))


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
    numbers = _generator(call, seed).uniform(low, high, shape if like is None else like.shape)
    return _drawn(numbers, like, dtype)
