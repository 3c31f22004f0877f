"""The distributions that are a plain function of random bits."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from keras.src.backend.common import standardize_dtype

from gingham.core import dtypes, ops
from gingham.core.ops import Node
from gingham.core.ops.elementwise import cast, select
from gingham.errors import DTypeError
from gingham.numerics import arithmetic
from gingham.tensor import Tensor, apply, as_tensor, build
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.random.keys import Key, float_dtype, shape_of

_TRUNCATION = 2.0  # Keras's truncated normal ends this many standard deviations from the mean.


def uniform(
    shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    dtype = float_dtype(dtype)
    unit = Key.drawn(seed).uniform(shape_of(shape), dtype)
    low, high = (convert_to_tensor(end, unit.dtype) for end in (minval, maxval))
    values = (unit * (high - low) + low).astype(dtype)
    # Rounding can reach `maxval`, which the range leaves out.
    return arithmetic.where(values == high.astype(dtype), low.astype(dtype), values).astype(dtype)


def normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    dtype = float_dtype(dtype)
    return (Key.drawn(seed).normal(shape_of(shape), dtype) * stddev + mean).astype(dtype)


def truncated_normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    dtype = float_dtype(dtype)
    standard = Key.drawn(seed).normal(shape_of(shape), dtype, _TRUNCATION)
    return (standard * stddev + mean).astype(dtype)


def randint(shape: Any, minval: Any, maxval: Any, dtype: Any = "int32", seed: Any = None) -> Tensor:
    dtype = standardize_dtype(dtype or "int32")
    if not dtypes.is_integer(dtype):
        raise DTypeError(f"randint gives integers, so `dtype` cannot be {dtype}.")

    def within(words: Node, low: Node, high: Node) -> Node:
        # 64 random bits leave no bias that could be measured in a range of 32.
        span = cast(select(high > low, high - low, 1), "uint64")
        return cast(low + cast(ops.Remainder()(words, span), "int64"), dtype)

    ends = [convert_to_tensor(end, "int64") for end in (minval, maxval)]
    return build(within, Key.drawn(seed).bits(shape_of(shape), "uint64"), *ends)


def categorical(logits: Any, num_samples: int, dtype: Any = "int32", seed: Any = None) -> Tensor:
    """The Gumbel-max trick: the largest of the logits, each plus its own noise."""
    logits = convert_to_tensor(logits)
    unit = Key.drawn(seed).uniform((logits.shape[0], num_samples, logits.shape[1]), is_open=True)
    noisy = logits[:, None] - apply(ops.Log(), -apply(ops.Log(), unit))
    return apply(ops.ArgExtreme("max", (2,)), noisy).astype(standardize_dtype(dtype))


def dropout(
    inputs: Any, rate: Any, noise_shape: Sequence[int | None] | None = None, seed: Any = None
) -> Tensor:
    x = convert_to_tensor(inputs)
    is_fixed = isinstance(rate, numbers.Real)
    if is_fixed and rate in (0, 1):
        return x if rate == 0 else arithmetic.broadcast_to(as_tensor(0, x.dtype), x.shape)
    extents = x.shape if noise_shape is None else noise_shape
    shape = shape_of(x.shape[i - len(extents)] if n is None else n for i, n in enumerate(extents))
    key = Key.drawn(seed)
    if is_fixed:
        kept = key.bits(shape) >= int(rate * 2**32)
        scale = 1 / (1 - float(rate))
    else:
        kept = key.uniform(shape) >= rate
        scale = convert_to_tensor(1 / (1 - rate), dtypes.promote(x.dtype, float))
    return arithmetic.where(arithmetic.broadcast_to(kept, x.shape), x * scale, 0)


def shuffle(x: Any, axis: int = 0, seed: Any = None) -> Tensor:
    """Slices along `axis` move whole."""
    x = convert_to_tensor(x)
    axis = arithmetic.normalize_axis(axis, x.ndim)
    return apply(ops.Gather(axis), x, apply(ops.ArgSort(), Key.drawn(seed).bits((x.shape[axis],))))
