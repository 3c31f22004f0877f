"""The dtypes, their promotion lattice, and the one meaning that a cast has on every device."""

from gingham.dtypes.casts import convert, highest, lowest
from gingham.dtypes.catalog import (
    ALL,
    FLOAT8,
    FLOATS,
    HALVES,
    INTEGERS,
    SIGNED,
    UNSIGNED,
    DType,
    is_float,
    is_integer,
    itemsize,
    name_of,
    numpy_dtype,
)
from gingham.dtypes.promotion import (
    Kind,
    default_float,
    follow_default_float,
    keeping_64_bits,
    narrow,
    promote,
)

__all__ = [
    "ALL",
    "FLOAT8",
    "FLOATS",
    "HALVES",
    "INTEGERS",
    "SIGNED",
    "UNSIGNED",
    "DType",
    "Kind",
    "convert",
    "default_float",
    "follow_default_float",
    "highest",
    "is_float",
    "is_integer",
    "itemsize",
    "keeping_64_bits",
    "lowest",
    "name_of",
    "narrow",
    "numpy_dtype",
    "promote",
]
