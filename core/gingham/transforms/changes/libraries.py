"""Whose code and objects a search looks into."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import gc
import inspect
import io
import operator
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from gingham.errors import OWN_PACKAGES

# Their objects and globals hold no settings of the user's, but caches and handles.
_CLOSED = frozenset(
    {*sys.stdlib_module_names - {"__main__"}, *OWN_PACKAGES, "numpy", "pandas"}
    | {"jax", "jaxlib", "tensorflow", "torch", "matplotlib", "PIL", "h5py", "rich", "tqdm"}
)
# The samplers, scalers and matrices of these are looked into, like any other object.
_LIBRARIES = _CLOSED | {"keras_hub", "scipy", "sklearn"}
_DRAWING = ("pandas", "scipy", "sklearn")  # From NumPy's shared generator, unless given a seed.
# These may give something else each time, with no state that we can read.
_UNPREDICTABLE = tuple(
    f"{name}."
    for names in ("time datetime secrets uuid", "random numpy.random scipy.stats torch")
    for name in names.split()
)
# How to read what one of their objects holds for the user, by its package and class.
_CONTENTS: dict[str, Callable[[Any], Any]] = {
    "_contextvars.ContextVar": operator.methodcaller("get"),
    "_ctypes._SimpleCData": operator.attrgetter("value"),
    "multiprocessing.Event": operator.methodcaller("is_set"),
    "multiprocessing.Synchronized": operator.attrgetter("value"),
    "multiprocessing.SynchronizedArray": operator.itemgetter(slice(None)),
    "numpy.MaskedArray": operator.attrgetter("mask"),
    "numpy.poly1d": operator.attrgetter("coeffs"),
    "numpy.vectorize": operator.attrgetter("pyfunc"),
    "optparse.Values": vars,
    "threading.Event": operator.methodcaller("is_set"),
    "torch.Tensor": lambda tensor: tensor.is_inference() or tensor._version,
    "weakref.ReferenceType": operator.call,
}
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
ADDERS = ("append", "appendleft", "extend", "add")  # They do not read their container.


@dataclasses.dataclass
class Watched:
    """What front ends have asked for."""

    kinds: tuple[type, ...] = ()
    announcing: tuple[type, ...] = ()
    bookkeeping: frozenset[str] = frozenset({"__dict__", "__class__"})
    settings: tuple[tuple[ModuleType, str], ...] = ()


watched = Watched()


def watch(
    *kinds: type,
    announcing: Iterable[type] = (),
    bookkeeping: Iterable[str] = (),
    settings: Iterable[tuple[ModuleType, str]] = (),
) -> None:
    """Have every trace follow the objects of a library's classes, and its global `settings`.

    The `announcing` ones call `note_edit`, so that their attributes need no test on each call.
    `bookkeeping` names attributes that the library reads, but that decide nothing in a graph.
    """
    watched.kinds += kinds
    watched.announcing += tuple(announcing)
    watched.bookkeeping |= frozenset(bookkeeping)
    watched.settings += tuple(settings)


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_users(module: Any) -> bool:
    """Whether the code of the module with this name is searched."""
    return package_of(module) not in _LIBRARIES


def holds_settings(kind: type) -> bool:
    """Whether the attributes of such objects are followed, though no front end has asked."""
    is_open = package_of(kind.__module__) not in _CLOSED
    is_config = issubclass(kind, Mapping | argparse.Namespace) and not issubclass(kind, dict)
    is_config &= kind is not MappingProxyType
    is_config |= kind.__module__ == "types" and dataclasses.is_dataclass(kind)  # `make_dataclass`.
    return (is_open or is_config) and not issubclass(kind, watched.kinds)


def _module_of(value: Any) -> Any:
    if issubclass(kind := type(value), ModuleType):
        return value.__name__
    return (
        value if issubclass(kind, type | FunctionType | BuiltinFunctionType) else kind
    ).__module__


def is_unpredictable(value: Any) -> bool:
    is_stream = issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)
    return is_stream or value is os.urandom or f"{_module_of(value)}.".startswith(_UNPREDICTABLE)


def is_used_up(value: Any) -> bool:
    """Whether a value is an iterator or a queue, whose position cannot be read or put back."""
    kind = type(value)
    is_iterator = kind.__module__ in ("builtins", "itertools") and issubclass(kind, Iterator)
    return is_iterator or (kind.__name__.endswith("Queue") and not is_users(kind.__module__))


def contents_reader(value: Any) -> Callable[[], Any] | None:
    """Return a function that gives what a library's object holds at the time, if one is known."""
    for kind in type(value).__mro__:
        if read := _CONTENTS.get(f"{package_of(kind.__module__)}.{kind.__name__}"):
            return functools.partial(read, value)
    is_cache = type(value).__name__ == "_lru_cache_wrapper" and value.cache_info().currsize
    if is_cache and not inspect.signature(value).parameters:  # As in `get_config()["rate"]`.
        return value
    return None


def state_behind(value: Any) -> Any:
    """Return the shared object that a library's code uses unasked, or a method of it, or None."""
    if value is np.random or package_of(_module_of(value)) in _DRAWING:
        return np.random.rand
    return random.random if value is random else os.environ if value is os.getenv else None


def namespace_of(owner: Any) -> dict[str, Any] | None:
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None


def wrapped_by(value: Any) -> list[Any]:
    """Return the functions and objects that one of Python's or a library's wrappers uses."""
    if type(value) in _VIEWS:
        return gc.get_referents(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if not callable(value) or isinstance(value, watched.kinds):
        return []
    owner = getattr(value, "__self__", None)
    wrapped = (namespace_of(value) or {}).get("__wrapped__")
    is_adder = type(value) is BuiltinFunctionType and value.__name__ in ADDERS
    return [wrapped] if is_adder or isinstance(owner, ModuleType) else [wrapped, owner]
