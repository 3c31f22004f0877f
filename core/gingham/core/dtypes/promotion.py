"""Which dtype mixed operands give: Keras's lattice, in which Python scalars are weak."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache

from gingham.core.dtypes.catalog import DType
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
NARROWER: dict[Kind, DType] = {"int64": "int32", "uint64": "uint32", "float64": "float32"}

_default_float: Callable[[], DType] = lambda: "float32"  # noqa: E731
_always_wide: Callable[[], bool] = lambda: True  # noqa: E731
_keeps_64_bits = ContextVar("gingham_keeps_64_bits", default=False)
_operands_stay_wide = ContextVar("gingham_operands_stay_wide", default=False)


def default_float() -> DType:
    """Return the dtype of a Python float. While it is float64, 64-bit dtypes are kept."""
    return "float64" if _keeps_64_bits.get() else _default_float()


def narrows() -> bool:
    """Whether operands of 64 bits give results of 32, as in Keras's x64_mode "off"."""
    return not (_operands_stay_wide.get() or _always_wide() or default_float() == "float64")


@contextmanager
def _switched(switch: ContextVar[bool], value: bool) -> Iterator[None]:
    token = switch.set(value)
    try:
        yield
    finally:
        switch.reset(token)


def keeping_64_bits() -> AbstractContextManager[None]:
    """Narrow nothing inside the block, as a front end must whose every dtype is declared."""
    return _switched(_keeps_64_bits, True)


def keeping_operands_wide() -> AbstractContextManager[None]:
    """As `keeping_64_bits`, for the inside of one op: a Python float keeps its usual dtype."""
    return _switched(_operands_stay_wide, True)


def computing_in(dtype: DType | None) -> AbstractContextManager[None]:
    """Keep 64 bits inside a float64 layer or loss, and not inside one of another dtype."""
    is_wide = dtype == "float64" and _always_wide()
    return nullcontext() if is_wide == _keeps_64_bits.get() else _switched(_keeps_64_bits, is_wide)


def follow_wide_results(source: Callable[[], bool]) -> None:
    """Ask `source` from now on whether operands of 64 bits give results of 64."""
    global _always_wide
    _always_wide = source


def follow_default_float(source: Callable[[], DType]) -> None:
    """Ask `source` for the default float from now on."""
    global _default_float
    _default_float = source


def narrow(dtype: DType) -> DType:
    """Return the dtype that data of `dtype` gets when no dtype is asked for."""
    is_kept = dtype not in NARROWER or _operands_stay_wide.get() or default_float() == "float64"
    return dtype if is_kept else NARROWER[dtype]


def promote(*kinds: Kind) -> DType:
    """Return the dtype in which operands of these kinds are combined."""
    wide = not NARROWER.keys().isdisjoint(kinds) and not narrows()
    return _promote(kinds, default_float(), wide)


def promote_to_float(*kinds: Kind) -> DType:
    """Return the dtype of a quotient or a sine. Only float64 can stand for 64-bit integers."""
    common = promote(*kinds)
    return "float64" if common in NARROWER else promote(common, float)


@cache
def _reachable(kind: Kind) -> frozenset[Kind]:
    if kind not in _STEPS_UP:
        raise DTypeError(f"{kind} is never promoted. Cast it first, as in x.astype('float32').")
    return frozenset({kind}).union(*map(_reachable, _STEPS_UP[kind]))


@cache
def _promote(kinds: tuple[Kind, ...], python_float: DType, wide: bool) -> DType:
    operands = ["bool" if kind is bool else kind for kind in kinds]
    if not wide:
        operands = [NARROWER.get(kind, kind) for kind in operands]
    bounds = frozenset.intersection(*map(_reachable, operands))
    least = next(kind for kind in bounds if _reachable(kind) == bounds)
    if isinstance(least, str):
        return least if wide else NARROWER.get(least, least)
    return python_float if least is float else "int32"
