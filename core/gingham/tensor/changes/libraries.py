"""Whose code and objects a search looks into."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import io
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from gingham.errors import OWN_PACKAGES

# Their objects and globals hold no settings of the user's, but caches and handles.
_CLOSED = frozenset(
    {*sys.stdlib_module_names - {"__main__"}, *OWN_PACKAGES, "numpy", "scipy", "pandas", "sklearn"}
    | {"jax", "jaxlib", "tensorflow", "torch", "matplotlib", "PIL", "h5py", "rich", "tqdm"}
)
_LIBRARIES = _CLOSED | {"keras_hub"}  # Whose samplers, like any other object, are looked into.
# These may give something else each time, with no state that we can read.
_UNPREDICTABLE = tuple(
    f"{name}."
    for name in ("time", "datetime", "secrets", "uuid", "random", "numpy.random", "scipy.stats")
)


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


@functools.cache
def is_users(module: Any) -> bool:
    """Whether the code of the module with this name is searched."""
    return package_of(module) not in _LIBRARIES


def holds_settings(kind: type) -> bool:
    """Whether the attributes of such objects are followed, though no front end has asked."""
    is_open = package_of(kind.__module__) not in _CLOSED
    is_config = issubclass(kind, Mapping | argparse.Namespace)
    is_config |= kind.__module__ == "types" and dataclasses.is_dataclass(kind)  # `make_dataclass`.
    return (is_open or is_config) and not issubclass(kind, watched.kinds)


def is_unpredictable(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return f"{value.__name__}.".startswith(_UNPREDICTABLE)
    if issubclass(kind, type | FunctionType | BuiltinFunctionType):
        return f"{value.__module__}.".startswith(_UNPREDICTABLE)
    is_stream = issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)
    return is_stream or f"{kind.__module__}.".startswith(_UNPREDICTABLE)


def namespace_of(owner: Any) -> dict[str, Any] | None:
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None


def wrapped_by(value: Any) -> list[Any]:
    """Return the functions and objects that one of Python's or a library's wrappers calls."""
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
    return [wrapped] if isinstance(owner, ModuleType) else [wrapped, owner]
