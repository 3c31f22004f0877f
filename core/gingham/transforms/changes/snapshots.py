"""Copies of Python values, just deep enough to tell later whether they are still the same."""

from __future__ import annotations

import array
import copy
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

PLAIN = (bool, int, float, complex, str, bytes, type(None), np.number, np.bool_)
_NESTS = (list, tuple, dict, set, frozenset, deque, SimpleNamespace)
_BUFFERS = (np.ndarray, bytearray, array.array)
_DEEPEST = 8  # Of containers in containers.


class Copy:
    """Stands for a container. Any other value stands for itself."""

    value: Any  # What was copied.
    is_mutable = True
    has_arrays = True
    nbytes = 0  # Of those arrays.

    def matches(self, value: Any) -> bool:
        raise NotImplementedError

    def restore(self) -> None:
        """Give the container its old contents."""
        raise NotImplementedError


def is_same(kept: Any, value: Any) -> bool:
    if isinstance(kept, Copy):
        return kept.matches(value)
    if kept is value:
        return True
    is_equal = isinstance(kept, PLAIN) and isinstance(value, PLAIN) and kept == value
    # `x * 1` and `x * 1.0` may have different dtypes.
    return is_equal and all(isinstance(kept, x) == isinstance(value, x) for x in (bool, float))


def snapshot(value: Any, meet: Callable[[Any], None], within: tuple[int, ...] = ()) -> Any:
    """Return what `is_same` needs, and call `meet` on each other object inside `value`."""
    if isinstance(value, PLAIN) or value is sys.modules:  # Which leads to all that there is.
        return value
    if type(value) not in (*_NESTS, *_BUFFERS):  # A subclass too may have attributes and code.
        meet(value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        snapshot(value.tolist(), meet)
    if holds_numbers(value):
        return _Table(value) if is_table(value) else _Numbers(value)
    if isinstance(value, _NESTS) and len(within) < _DEEPEST and id(value) not in within:
        within += (id(value),)
        return _Nest(value, [snapshot(item, meet, within) for item in items_of(value)])
    return value


def items_of(value: Any) -> Sequence[Any]:
    """Return what a container holds, a mapping's keys included, or nothing for any other value."""
    if isinstance(value, SimpleNamespace):
        value = vars(value)
    if isinstance(value, dict):
        return (*dict.keys(value), *dict.values(value))
    return tuple(value) if isinstance(value, _NESTS) else ()


class _Nest(Copy):
    def __init__(self, value: Any, parts: list[Any]) -> None:
        self._kind = next(kind for kind in _NESTS if isinstance(value, kind))
        self.value, self._items, self._parts = value, items_of(value), parts
        self._may_change = [isinstance(part, Copy) and part.is_mutable for part in parts]
        self._mutable = [*itertools.compress(parts, self._may_change)]
        self.is_mutable = self._kind not in (tuple, frozenset) or bool(self._mutable)
        self.has_arrays = any(part.has_arrays for part in self._mutable)
        self.nbytes = sum(part.nbytes for part in self._mutable)

    def views(self) -> list[tuple[Collection[Any], Sequence[Any]]]:
        """Return a live view of each container in it that may change, and the items it had."""
        value = vars(self.value) if self._kind is SimpleNamespace else self.value
        own: list[tuple[Any, Sequence[Any]]] = [(value, self._items)]
        if isinstance(value, dict):
            half = len(self._items) // 2
            own = [(dict.keys(value), self._items[:half]), (dict.values(value), self._items[half:])]
        return [*own, *[view for part in self._mutable for view in part.views()]]

    def matches(self, value: Any) -> bool:
        if not isinstance(value, self._kind) or len(items := items_of(value)) != len(self._items):
            return False
        if not all(map(operator.is_, items, self._items)):
            return all(map(is_same, self._parts, items))
        return all(map(is_same, self._mutable, itertools.compress(items, self._may_change)))

    def restore(self) -> None:
        value = vars(self.value) if self._kind is SimpleNamespace else self.value
        if isinstance(value, dict):
            half = len(self._items) // 2
            dict.clear(value)
            dict.update(value, zip(self._items[:half], self._items[half:], strict=True))
        elif self._kind in (list, set, deque):  # A subclass may track or refuse what is added.
            kind: Any = self._kind
            kind.clear(value)
            (kind.update if kind is set else kind.extend)(value, self._items)
        for part in self._mutable:
            if not part.matches(part.value):
                part.restore()


def is_table(value: Any) -> bool:
    kinds = ("DataFrame", "Series", "Index")
    return isinstance(value, tuple([getattr(sys.modules.get("pandas"), x, ()) for x in kinds]))


def holds_numbers(value: Any) -> bool:
    return isinstance(value, _BUFFERS) or is_table(value)


class _Table(Copy):
    def __init__(self, value: Any) -> None:
        self.value, self._copy, self.nbytes = value, copy.deepcopy(value), 8 * value.size

    def matches(self, value: Any) -> bool:
        return type(value) is type(self._copy) and self._copy.equals(value)

    def restore(self) -> None:
        if self.value.shape == self._copy.shape:
            self.value.iloc[:] = self._copy


def _contents(value: Any) -> tuple[Any, Any]:
    numbers = np.ascontiguousarray(value)
    if numbers.dtype.hasobject:
        return (np.shape(value), repr(numbers.tolist())), b""
    return (np.shape(value), numbers.dtype), numbers.reshape(-1).view("uint8").data


class _Numbers(Copy):
    def __init__(self, value: Any) -> None:
        self.value, (self._form, bits) = value, _contents(value)
        self._bits = bytearray(bits)  # It compares with any buffer, by memcmp.
        self.nbytes = len(self._bits)

    def matches(self, value: Any) -> bool:
        return isinstance(value, _BUFFERS) and (self._form, self._bits) == _contents(value)

    def restore(self) -> None:
        if self._bits and (numbers := np.asarray(self.value)).shape == self._form[0]:
            numbers[...] = np.frombuffer(self._bits, self._form[1]).reshape(numbers.shape)
