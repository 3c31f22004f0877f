"""Scans of numeric arrays for values that a dtype, a table or training cannot take."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import ml_dtypes
import numpy as np

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.core.feeds.cells import MISSING_FIX
from gingham.core.feeds.faults import (
    FeedError,
    FeedWarning,
    IdError,
    Index,
    Source,
    first_index,
    quote,
)
from gingham.core.ops import Op, Shape
from gingham.support.lru import cached_property

# A block's temporaries stay in the cache, and a memory map is never read into memory whole.
_BLOCK_ELEMENTS = 2**17


@dataclass(frozen=True)
class Positions:
    """The elements of an input that some views keep."""

    shape: Shape
    views: tuple[Op, ...]

    @cached_property
    def flags(self) -> np.ndarray:
        used = np.zeros(self.shape, bool)
        positions = np.arange(used.size).reshape(self.shape)
        for view in self.views:
            positions = view.reference(positions)
        used.flat[positions.ravel()] = True
        return np.atleast_1d(used)


@dataclass(frozen=True)
class IdRange:
    """The whole numbers that pick a row of a table, or a class."""

    count: int
    meaning: str = "an id"
    fix: str = ""
    lowest: int | None = 0
    ignored: tuple[float, ...] = ()
    """Further values that are allowed, such as a loss's `ignore_class`."""
    positions: Positions | None = None
    """The elements that are ids, which are the same in each row. None means all."""
    may_be_bins: bool = False
    """Whether a continuous quantity may be given, to be rounded down."""

    @property
    def flags(self) -> np.ndarray | bool:
        """`positions`, shaped as a batch of one row."""
        return True if self.positions is None else self.positions.flags[:1]


def find(array: np.ndarray, is_faulty: Callable[[np.ndarray], np.ndarray]) -> Index | None:
    """Return the index of the first element that `is_faulty` flags, a block of rows at a time."""
    rows = array if array.ndim else array[None]
    step = max(1, _BLOCK_ELEMENTS * len(rows) // max(1, rows.size))
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), step):
            flags = is_faulty(rows[start : start + step])
            if flags.any():
                row, *rest = first_index(flags)
                return (start + row, *rest)[: array.ndim]
    return None


def first_misfit(array: np.ndarray, dtype: DType, *, exact: bool) -> Index | None:
    """Locate a value that overflows `dtype` or, if `exact`, that it would truncate."""
    if _always_fits(array.dtype, dtype) or (dtype == "bool" and not exact):
        return None
    if dtypes.is_float(dtype):
        return find(array, partial(_overflows, target=dtypes.numpy_dtype(dtype)))
    low, high = int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))
    return find(array, partial(_outside, low=low, high=high, exact=exact))


def require_fit(array: np.ndarray, dtype: DType, source: Source, *, exact: bool) -> None:
    """Refuse the value that `first_misfit` finds."""
    if (index := first_misfit(array, dtype, exact=exact)) is None:
        return
    if dtypes.is_float(dtype):
        largest = float(ml_dtypes.finfo(dtypes.numpy_dtype(dtype)).max)
        expected, fix = f"at most {largest:.3g} in size", "Rescale or clip the values."
    else:
        low, high = int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))
        expected = f"a whole number from {low} to {high}"
        fix = "If these are quantities rather than ids, pass floats to an input of a float dtype."
        if dtype in ("int32", "uint32") and array.dtype.kind in "iu":
            fix += '\nTo keep them whole, give the input or the tensor dtype="int64".'
    raise source.fault(index, quote(array[index]), f"{expected}, to fit {dtype}", fix)


def require_ids(array: np.ndarray, ids: IdRange, source: Source) -> None:
    """Refuse numbers outside the range, and fractions, unless they are measurements."""
    last, exact = ids.count - 1, not _are_measurements(array, ids)

    def is_faulty(block: np.ndarray) -> np.ndarray:
        lowest = -(2**63) if ids.lowest is None else ids.lowest
        flags = _outside(block if exact else np.floor(block), lowest, last, exact=True)
        if ids.positions is not None:
            flags &= ids.flags
        return flags & ~np.isin(block, ids.ignored) if flags.any() else flags

    if (index := find(array, is_faulty)) is not None:
        value = array[index]
        expected = f"{ids.meaning}: a whole number from {ids.lowest or 0} to {last}"
        fix = MISSING_FIX if value != value else ids.fix if value >= ids.count else ""
        kind = IdError if np.isfinite(value) and value == np.floor(value) else FeedError
        raise source.fault(index, quote(value), expected, fix, kind)
    if not exact and (index := find(array, lambda block: _fractions(block, ids))) is not None:
        warnings.warn(
            f"In {source.locate(index)}: found {quote(array[index])}, and more fractions, which "
            "the model rounds down to use as ids.\nIf that is meant, pass x.astype(int).",
            FeedWarning,
            stacklevel=2,
        )


def _fractions(block: np.ndarray, ids: IdRange) -> np.ndarray:
    return (block != np.trunc(block)) & ids.flags


def _are_measurements(array: np.ndarray, ids: IdRange) -> bool:
    """Return whether the values are a quantity that a table cuts into bins, such as an age.

    A few fractions among whole numbers are damaged ids instead, and values that all lie below 2
    are ids that were rescaled.
    """
    if not ids.may_be_bins or array.dtype.kind != "f" or not array.ndim or not array.size:
        return False
    block = array[: max(1, _BLOCK_ELEMENTS * len(array) // array.size)]
    used = np.broadcast_to(ids.flags, block.shape)
    fractions = block[_fractions(block, ids)]
    return fractions.size > max(1, used.sum() / 2) and (fractions >= 2).any()


@cache
def _always_fits(held: np.dtype, dtype: DType) -> bool:
    if held.kind in "iu" and dtype in ("bfloat16", "float32"):
        return True
    return bool(np.can_cast(held, dtypes.numpy_dtype(dtype)))


def _overflows(block: np.ndarray, target: np.dtype) -> np.ndarray:
    flags = ~np.isfinite(block.astype(target))
    return flags & np.isfinite(block) if flags.any() else flags


def _outside(block: np.ndarray, low: int, high: int, exact: bool) -> np.ndarray:
    if block.dtype.kind in "biu":
        block = block.view("uint8") if block.dtype == bool else block
        return (block < low) | (block > high)
    wide = block.astype("float64", copy=False)
    whole = np.trunc(wide)
    flags = (whole < low) | (whole >= float(high + 1))
    return flags | (whole != wide) if exact else flags & np.isfinite(wide)
