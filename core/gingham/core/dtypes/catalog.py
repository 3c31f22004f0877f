"""The dtypes that a tensor can have. A dtype is its name, as in Keras."""

from typing import Any

import ml_dtypes
import numpy as np

from gingham.errors import DTypeError

DType = str

SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")  # For storage only: cast them to compute.
ALL = ("bool", *INTEGERS, *FLOATS, *FLOAT8)

_NUMPY_DTYPES: dict[DType, np.dtype] = {
    name: np.dtype(getattr(ml_dtypes, name, name)) for name in ALL
}
_NAMES: dict[Any, DType] = {dtype: name for name, dtype in _NUMPY_DTYPES.items()}


def numpy_dtype(dtype: DType) -> np.dtype:
    return _NUMPY_DTYPES[dtype]


def name_of(dtype: Any) -> DType:
    """Return the name of a dtype given as a name, a NumPy dtype or a NumPy scalar type."""
    if isinstance(dtype, np.dtype):
        name = _NAMES.get(dtype) or dtype.name
    else:
        name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in _NUMPY_DTYPES:
        raise DTypeError(f"A tensor cannot have dtype {name!r}. The dtypes are {', '.join(ALL)}.")
    return name


def itemsize(dtype: DType) -> int:
    return _NUMPY_DTYPES[dtype].itemsize


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS or dtype in FLOAT8


def is_integer(dtype: DType) -> bool:
    return dtype in INTEGERS
