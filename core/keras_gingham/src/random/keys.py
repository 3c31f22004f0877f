"""From a seed to random bits, and from bits to the standard distributions."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from keras.src.backend.common import standardize_dtype
from keras.src.random.seed_generator import draw_seed

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.extents import as_index
from gingham.core.ops import Shape
from gingham.errors import DTypeError, ShapeError
from gingham.tensor import Tensor, apply, as_tensor, scalar
from keras_gingham.src.ops import math as special

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_DRAWING, _BRANCHING = 0, 1  # The second word of the counter, so that keys are never values.
_LONGEST_RANGE, _ROW = 2**31, 2**20
_stream: ContextVar[int | None] = ContextVar("gingham_random_stream", default=None)


@contextlib.contextmanager
def separate_stream(number: int) -> Iterator[None]:
    """Make seed generators give values that depend on `number` too, while they move as ever."""
    token = _stream.set(number)
    try:
        yield
    finally:
        _stream.reset(token)


def seed_dtype() -> DType:
    return "uint32"


def shape_of(shape: Any) -> Shape:
    extents = tuple(map(as_index, shape))
    if any(extent < 0 for extent in extents):
        raise ShapeError(f"Random values cannot have the shape {extents}.")
    return extents


def float_dtype(dtype: Any) -> DType:
    name = standardize_dtype(dtype)
    if name not in dtypes.FLOATS:
        raise DTypeError(f"This distribution gives floats, so `dtype` cannot be {name}.")
    return name


class Key(NamedTuple):
    """Names an endless list of random words. Use each key for one draw only."""

    low: Tensor
    high: Tensor

    @classmethod
    def drawn(cls, seed: Any) -> Key:
        """Take the next key from a SeedGenerator, or the only one from an int or a pair."""
        key = cls(*as_tensor(seed if isinstance(seed, Tensor) else draw_seed(seed), "uint32"))
        stream = None if isinstance(seed, numbers.Integral) else _stream.get()
        return key if stream is None else key.branch(stream)

    def branch(self, number: int | Tensor) -> Key:
        """Return a key that is independent of this one, and of its other branches."""
        counter = as_tensor(number, "uint32") * 2
        return Key(*[self._words(counter + half, _BRANCHING) for half in range(2)])

    def _words(self, counter: Tensor, purpose: int | Tensor) -> Tensor:
        second = purpose if isinstance(purpose, Tensor) else scalar(purpose, "uint32")
        return apply(ops.RandomBits(), self.low, self.high, counter, second)

    def bits(self, shape: Shape, dtype: DType = "uint32") -> Tensor:
        """Return uint32 or uint64 words."""
        if dtype == "uint64":
            low, high = (self.branch(half).bits(shape).astype(dtype) for half in range(2))
            return apply(ops.Or(), low, apply(ops.ShiftLeft(), high, scalar(32, dtype)))
        if (size := math.prod(shape)) <= _LONGEST_RANGE:
            return self._words(apply(ops.Iota(size)).astype("uint32"), _DRAWING).reshape(shape)
        if max(shape) > _LONGEST_RANGE:
            return self.bits((-(-size // _ROW), _ROW)).reshape(-1)[:size].reshape(shape)
        positions = scalar(0, "int64")
        for extent in shape:
            positions = positions[..., None] * extent + apply(ops.Iota(extent)).astype("int64")
        laps = apply(ops.ShiftRight(), positions, scalar(32, "int64")).astype("uint32")
        counter = apply(ops.And(), positions, scalar(2**32 - 1, "int64")).astype("uint32")
        return self._words(counter, laps * 2 + _DRAWING)

    def uniform(self, shape: Shape, dtype: DType = "float32", is_open: bool = False) -> Tensor:
        """Return values in [0, 1), or (0, 1), that `dtype` holds exactly, in 32 bits or more."""
        width, kept = 64 if dtype == "float64" else 32, _SIGNIFICANT_BITS[dtype]
        words = self.bits(shape, f"uint{width}")
        words = apply(ops.ShiftRight(), words, scalar(width - kept, words.dtype))
        if is_open:
            words = apply(ops.Or(), words, scalar(1, words.dtype))
        # Processors convert signed integers to floats in one instruction, but not unsigned ones.
        whole = words.astype(f"int{width}").astype(f"float{width}")
        return apply(ops.Multiply(), whole, scalar(2.0**-kept, whole.dtype))

    def normal(self, shape: Shape, dtype: DType = "float32", bound: float = math.inf) -> Tensor:
        """Return standard normal values within `bound` of zero, in 32 bits or more."""
        centred = self.uniform(shape, dtypes.promote(dtype, "float32"), is_open=True) * 2 - 1
        return special.erfinv(centred * math.erf(bound / math.sqrt(2))) * math.sqrt(2)
