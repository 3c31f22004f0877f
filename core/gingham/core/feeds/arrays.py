"""The two ways in: convert a value at once, or check a data set that is converted by the batch."""

from collections.abc import Set
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.core.feeds import cells, containers, tables, values
from gingham.core.feeds.faults import FeedError, Index, Source

_NAMES = {dtypes.numpy_dtype(name): name for name in dtypes.ALL}
_ANONYMOUS = Source()
_SMALL = ("bool", "int8", "uint8")  # Cast on the device, which saves three quarters of an upload.

TEXT = "string"


class Wide(np.ndarray):
    """Data for a 64-bit input. Unlike other arrays, it is not narrowed when it becomes a tensor."""


@dataclass(frozen=True, slots=True)
class Checked:
    """Data whose every value fits `dtype`. It may be the caller's own array, in another dtype."""

    array: Any
    dtype: DType
    source: Source

    def take(self, rows: slice | np.ndarray | EllipsisType) -> np.ndarray:
        """Return some rows, copied only if their dtype or their layout must change."""
        if self.dtype == TEXT:
            return self.array[rows]
        return np.asarray(self.array[rows], dtypes.numpy_dtype(self.dtype), order="C")

    def batch(self, rows: slice | np.ndarray | EllipsisType) -> np.ndarray:
        """As `take`, for a compiled function, which would narrow a plain array."""
        taken = self.take(rows)
        return taken.view(Wide) if self.dtype in dtypes.NARROWER else taken

    def in_32_bits_if_it_fits(self) -> "Checked":
        """Halve an upload of ids, which a device without int64 can then take as well."""
        fits = values.first_misfit(self.array, "int32", exact=True) is None
        return replace(self, dtype="int32") if fits else self

    def require_ids(self, ids: values.IdRange) -> None:
        values.require_ids(self.array, ids, self.source)

    def first_gap(self, rows: range) -> Index | None:
        """Locate the first NaN or infinity in some rows."""
        if self.dtype == TEXT or self.array.dtype.kind not in "fV":
            return None
        if isinstance(self.array, containers.SparseRows):
            return self.array.first_gap(rows)
        if not self.array.ndim:
            return None if rows.start or np.isfinite(self.array) else ()
        part = self.array[rows.start : rows.stop]
        # A sum is the quickest pass, and einsum's holds no lock and needs no temporary.
        if part.dtype.char in "fd" and np.isfinite(np.einsum(part, range(part.ndim), [])):
            return None
        index = values.find(part, lambda block: ~np.isfinite(block))
        return index and (rows.start + index[0], *index[1:])


def to_array(value: Any, dtype: DType | None = None, name: str | None = None) -> np.ndarray:
    """Return any array-like as an array of `dtype`, or raise a FeedError that locates the fault.

    The result has native byte order and may be `value` itself. Without `dtype`, 64-bit data is
    narrowed as `gingham.core.dtypes.narrow` says. Fractions are truncated if `dtype` is an integer.
    """
    if type(value) is Wide:
        value, dtype = np.asarray(value), dtype or dtypes.name_of(value.dtype)
    if type(value) is np.ndarray and (held := _NAMES.get(value.dtype)):
        if held == (dtype or dtypes.narrow(held)):
            return value
    elif type(value) is float:
        dtype = dtype or dtypes.default_float()
        if dtype in dtypes.HALVES:  # Constants such as -1e9 stand for infinity in half floats.
            return dtypes.convert(np.array(value), dtype)
        if dtype in dtypes.FLOATS and abs(value) < 1e38:
            return np.array(value, dtype)
    elif type(value) is int and dtype in (None, "int32", "float32") and abs(value) < 2**31:
        return np.array(value, dtype or "int32")
    source = containers.describe(value, Source(name) if name else _ANONYMOUS)
    array = _numbers_in(value, source)
    dtype = dtypes.name_of(dtype) if dtype else _natural_dtype(array, value)
    values.require_fit(array, dtype, source, exact=False)
    if array.dtype not in _NAMES:  # Another byte order, or a long double.
        array = array.astype(_held_dtype(array))
    return dtypes.convert(array, dtype)


def check(
    value: Any,
    source: Source,
    dtype: DType | None = None,
    *,
    may_be_text: bool = False,
    is_quantity: bool = False,
    wide: Set[DType] = frozenset(),
) -> Checked:
    """Check a model's data without converting or copying what is already a numeric array.

    Unlike `to_array`, this refuses a fraction where `dtype` is an integer, and `dtype` may be
    "string". Without one, floats become the default float; so do the integers of a quantity,
    such as a target, that are too large for 32 bits. Floats and such integers become one of the
    dtypes in `wide` instead, if that is of their kind. A table's single column stays a column.
    """
    if type(value) is np.ndarray and not source.columns and _NAMES.get(value.dtype, "") == dtype:
        return Checked(value, dtype, source)
    source = containers.describe(value, source)
    tables.require_split(value, source)
    array: Any
    if dtype == TEXT or may_be_text:
        array = containers.cells_in(value, source)
        if dtype == TEXT or has_text(array):
            return Checked(_as_column(cells.require_text(array, source), value), TEXT, source)
    if containers.is_sparse(value):
        array = containers.SparseRows(value)
    else:
        array = _as_column(_numbers_in(value, source), value)
        tables.warn_of_empty_column(array, source)
    held = _held_dtype(array)
    if dtype is None:
        floats = "float64" if "float64" in wide else dtypes.default_float()
        dtype = floats if dtypes.is_float(held) else dtypes.narrow(held)
        may_widen = held != dtype != floats and (is_quantity or held in wide or floats in wide)
        if may_widen and values.first_misfit(array, dtype, exact=True) is not None:
            dtype = held if held in wide else floats
    elif held in _SMALL and dtypes.is_float(dtype):
        dtype = held
    try:
        values.require_fit(array, dtype, source, exact=True)
    except FeedError as error:
        raise tables.explained(error, value, source) from None
    return Checked(array, dtype, source)


def _numbers_in(value: Any, source: Source) -> np.ndarray:
    try:
        return containers.numbers_in(value, source)
    except FeedError as error:
        raise tables.explained(error, value, source) from None


def _as_column(array: np.ndarray, value: Any) -> np.ndarray:
    return array[:, None] if array.ndim == 1 and containers.is_series(value) else array


def has_text(array: np.ndarray) -> bool:
    if array.dtype == object:
        return any(isinstance(cell, str | bytes) for cell in array.flat)
    return array.dtype.kind in "UST"


def _held_dtype(array: np.ndarray) -> DType:
    return _NAMES.get(array.dtype) or _NAMES.get(array.dtype.newbyteorder(), "float64")


def _natural_dtype(array: np.ndarray, value: Any) -> DType:
    held = _held_dtype(array)
    if isinstance(value, int | list | tuple) and held == "float64":
        return dtypes.default_float()
    return dtypes.narrow(held)
