"""Which dtype mixed operands give: Keras's lattice, in which Python scalars are weak."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from gingham.dtypes.catalog import DType
from gingham.errors import DTypeError

Kind = DType | type
"""A dtype, or the type of a Python scalar, which adopts the width of the other operands."""

_STEPS_UP: dict[Kind, tuple[Kind, ...]] = {
    "bool": (int,),
    int: ("uint8", "int8"),
    "uint8": ("uint16", "int16"),
    "uint16": ("uint32", "int32"),
    "uint32": ("uint64", "int64"),
    "uint64": (float,),
    "int8": ("int16",),
    "int16": ("int32",),
    "int32": ("int64",),
    "int64": (float,),
    float: ("float16", "bfloat16"),
    "float16": ("float32",),
    "bfloat16": ("float32",),
    "float32": ("float64",),
    "float64": (),
}
_NARROWER: dict[Kind, DType] = {"int64": "int32", "uint64": "uint32", "float64": "float32"}

_default_float: Callable[[], DType] = lambda: "float32"  # noqa: E731
_keeps_64_bits = ContextVar("gingham_keeps_64_bits", default=False)


def default_float() -> DType:
    """Return the dtype of a Python float. While it is float64, 64-bit dtypes are kept."""
    return "float64" if _keeps_64_bits.get() else _default_float()


@contextmanager
def keeping_64_bits() -> Iterator[None]:
    """Narrow nothing inside the block, as a front end must whose every dtype is declared."""
    token = _keeps_64_bits.set(True)
    try:
        yield
    finally:
        _keeps_64_bits.reset(token)


def follow_default_float(source: Callable[[], DType]) -> None:
    """Ask `source` for the default float from now on."""
    global _default_float
    _default_float = source


def narrow(dtype: DType) -> DType:
    """Return the dtype that data of `dtype` gets when no dtype is asked for."""
    return dtype if default_float() == "float64" else _NARROWER.get(dtype, dtype)


def promote(*kinds: Kind) -> DType:
    """Return the dtype in which operands of these kinds are combined."""
    return _promote(kinds, default_float())


@cache
def _reachable(kind: Kind) -> frozenset[Kind]:
    if kind not in _STEPS_UP:
        raise DTypeError(f"{kind} is never promoted. Cast it first, as in x.astype('float32').")
    return frozenset({kind}).union(*map(_reachable, _STEPS_UP[kind]))


@cache
def _promote(kinds: tuple[Kind, ...], python_float: DType) -> DType:
    wide = python_float == "float64" and any(kind in _NARROWER for kind in kinds)
    operands = ["bool" if kind is bool else kind for kind in kinds]
    if not wide:
        operands = [_NARROWER.get(kind, kind) for kind in operands]
    bounds = frozenset.intersection(*map(_reachable, operands))
    least = next(kind for kind in bounds if _reachable(kind) == bounds)
    if isinstance(least, str):
        return least if wide else _NARROWER.get(least, least)
    return python_float if least is float else "int32"
