"""What a cast does, including the cases that C and NumPy leave undefined."""

import numpy as np

from gingham.core.dtypes.catalog import HALVES, DType, is_float, is_integer, name_of, numpy_dtype


def lowest(dtype: DType) -> float:
    """Return the value that no other of `dtype` is below."""
    if is_float(dtype):
        return -np.inf
    return False if dtype == "bool" else np.iinfo(dtype).min


def highest(dtype: DType) -> float:
    """Return the value that no other of `dtype` is above."""
    if is_float(dtype):
        return np.inf
    return True if dtype == "bool" else np.iinfo(dtype).max


def convert(array: np.ndarray, dtype: DType) -> np.ndarray:
    """Cast as devices do.

    Floats become integers by truncating and saturating, and NaN becomes 0. Integers wrap.
    Half floats are reached through float32.
    """
    source = name_of(array.dtype)
    if source == dtype:
        return array
    with np.errstate(all="ignore"):
        if is_float(source) and is_integer(dtype):
            wide, low, high = array.astype("float64"), lowest(dtype), highest(dtype)
            inside = np.where((wide > low) & (wide < high), wide, 0).astype(dtype)
            ends = np.array([low, high], dtype)
            return np.where(wide >= high, ends[1], np.where(wide <= low, ends[0], inside))
        if dtype in HALVES or "float8" in source + dtype:
            array = array.astype("float32", copy=False)
        return array.astype(numpy_dtype(dtype))
