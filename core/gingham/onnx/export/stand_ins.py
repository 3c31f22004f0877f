"""Builtins that can take and give an `Extent`, and that shadow the real ones during an export.

Python insists on a true int from `len`, `int` and `operator.index`, which would fix an open axis at
one size. For any other argument, and in any other thread, each of these is the real thing.
"""

from __future__ import annotations

import contextlib
import linecache
import math
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.extents import Extent, Span, as_index, is_open, larger, smaller
from gingham.numerics import arithmetic
from gingham.onnx.export.guards import RECORDING, Pin
from gingham.tensor import Tensor, scalar
from gingham.tensor.tensor import open_numbers

_OWN_MODULES = (
    *("gingham.core.ops.", "gingham.library.", "gingham.tensor.", "keras_gingham.src."),
    *("gingham.numerics.", "gingham.transforms."),
    *[f"gingham.onnx.export.{name}" for name in ("convolutions", "layers", "lowering")],
    "gingham.compiler.passes.layout",
)
_lock = threading.RLock()


class _Range:
    """`range`, for bounds that may be extents."""

    __class__ = range  # type: ignore[assignment]

    def __init__(self, start: Any, count: Any, step: Any) -> None:
        self.start, self.count, self.step, self.stop = start, count, step, start + count * step

    @classmethod
    def between(cls, *bounds: Any) -> _Range:
        given = map(as_index, (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3])
        return cls(*Span.between(*given))

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice):
            return self._plain()[key]
        return _Range(*Span(self.start, self.count, self.step).part(Span.of_slice(key, self.count)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, range):
            return NotImplemented
        if not is_open(*[(x.start, x.stop, x.step) for x in (self, other)]):
            return self._plain() == range(other.start, other.stop, other.step)
        return (self.start, self.count, self.step) == (other.start, _length(other), other.step)

    def _plain(self) -> range:
        return range(self.start, self.stop, self.step)

    def __hash__(self) -> int:
        return hash(self._plain())

    def __bool__(self) -> bool:
        return bool(self.count)

    def __len__(self) -> int:
        return operator.index(self.count)

    def __iter__(self) -> Iterator[int]:
        return iter(self._plain())

    def index(self, value: int) -> int:
        return self._plain().index(value)


def as_number(x: Any) -> Any:
    """Return a tensor of one element as an `Extent` if it follows from sizes, or else `x`."""
    numbers = open_numbers(x) if type(x) is Tensor else None
    return x if numbers is None or numbers.size != 1 else numbers.item()


def _length(x: Any) -> Any:
    return x.count if type(x) is _Range else x.shape[0] if type(x) is Tensor and x.ndim else len(x)


def _limit(real: Callable[..., Any], symbolic: Callable[..., Any], *given: Any, **more: Any) -> Any:
    values = list(given[0]) if len(given) == 1 else given
    if "key" in more or not is_open(values):
        return real(values, **more)
    return reduce(symbolic, map(as_number, values))


def _keeping(real: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def function(*given: Any, **more: Any) -> Any:
        numbers = list(map(as_number, given))
        return symbolic(*numbers) if is_open(numbers) else real(*given, **more)

    return function


def _array(x: Any, *given: Any, **more: Any) -> Any:
    numbers = open_numbers(x) if type(x) is Tensor and RECORDING.get() else None
    return (
        np.asarray(x, *given, **more) if numbers is None or not is_open(numbers.flat) else numbers
    )


def _filled(real: Callable[..., Any], value: float, shape: Any, dtype: Any = float) -> Any:
    extents = list(shape) if isinstance(shape, tuple | list) else [shape]
    if not is_open(extents):
        return real(shape, dtype)
    name = dtypes.name_of(np.dtype(dtype))
    return arithmetic.broadcast_to(scalar(value, dtypes.NARROWER.get(name, name)), extents)


class _Like(type):
    """A class that is called in place of another, and passes for it otherwise."""

    real: Any
    call: Any

    def __call__(cls, *given: Any, **more: Any) -> Any:
        return (cls.real if RECORDING.get() is None else cls.call)(*given, **more)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.real)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.real)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)

    def __getitem__(cls, key: Any) -> Any:
        return cls.real[key]

    def __getattr__(cls, name: str) -> Any:
        return np.dtype(cls.real) if name == "dtype" else getattr(cls.real, name)


def _like(real: type, call: Callable[..., Any]) -> type:
    return _Like(real.__name__, (), {"real": real, "call": staticmethod(call)})


class _Module:
    def __init__(self, real: Any, **own: Any) -> None:
        vars(self).update(own, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


_MATH = {
    "sqrt": _keeping(math.sqrt, Extent.sqrt),
    "exp": _keeping(math.exp, Extent.exp),
    "log": _keeping(math.log, lambda x, base=None: x.log() / math.log(base) if base else x.log()),
    "pow": _keeping(math.pow, lambda x, y: (x + 0.0) ** y),
}
_IMPORTED = {  # By the id of what they replace, under whatever name.
    id(operator): _Module(operator, index=as_index),
    id(np): _Module(np, asarray=_array),
    id(math): _Module(math, **_MATH),
    **{id(getattr(math, name)): function for name, function in _MATH.items()},
}
_NUMPY = _Module(np, zeros=partial(_filled, np.zeros, 0), ones=partial(_filled, np.ones, 1))
_BUILTINS = {
    "len": _length,
    "max": partial(_limit, max, larger),
    "min": partial(_limit, min, smaller),
    "range": _like(range, _Range.between),
}
# These only where they are needed, since `type(n) is int` is false while they are in place.
_CONVERSIONS = {
    "int": _like(int, _keeping(int, math.trunc)),
    "float": _like(float, _keeping(float, Extent.as_float)),
}


def _is_changeable(namespace: dict[str, Any]) -> bool:
    package = str(namespace.get("__name__")).partition(".")[0]
    return package == "__main__" or package not in ("numpy", *sys.stdlib_module_names)


class StandIns:
    """Puts them among the globals of gingham's modules, and of others that turn out to need it."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        undo.enter_context(_lock)
        for name, module in list(sys.modules.items()):
            if name.startswith(_OWN_MODULES):
                self._shadow(vars(module), _BUILTINS, _IMPORTED)

    def relieve(self, pin: Pin) -> bool:
        """Shadow what may have taken a size as a number. Return whether any of that is new."""
        is_new = False
        for namespace in filter(_is_changeable, pin.namespaces):
            is_new |= self._shadow(namespace, _BUILTINS, _IMPORTED | {id(np): _NUMPY})
        if pin.converter is not None and _is_changeable(pin.converter):
            source = "".join(linecache.getlines(pin.converter.get("__file__", "")))
            if not re.search(r"\bis (not )?(int|float)\b", source):
                is_new |= self._shadow(pin.converter, _CONVERSIONS, {})
        return is_new

    def _shadow(
        self, namespace: dict[str, Any], builtins: dict[str, Any], imported: dict[int, Any]
    ) -> bool:
        added = {name: each for name, each in builtins.items() if name not in namespace}
        replaced = {name: each for name, each in namespace.items() if id(each) in imported}
        for name in added:
            self._undo.callback(namespace.pop, name, None)
        self._undo.callback(namespace.update, replaced)
        namespace.update(added | {name: imported[id(each)] for name, each in replaced.items()})
        return bool(added or replaced)
