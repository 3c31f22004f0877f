"""Put numbers in the place of the open extents in a graph, a schedule or a part of one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from gingham.core.extents import Extent, Recording, Sizes, formulas
from gingham.core.extents.formulas import Formula, Number
from gingham.core.ops.graph import Graph, ancestors
from gingham.core.ops.node import Constant, Node, Size, on_behalf_of
from gingham.support.lru import cached_property

KEPT = {"is_kept": True}
"""The metadata of a dataclass's field that only names things, and so is not filled."""

_Rebuild = Callable[[list[Any]], Any]
_PLAIN = frozenset({int, str, bool, float, bytes, type(None)})


class Filler:
    """Makes copies of a value for any sizes. Parts that have no open extent are shared.

    Make it while the extents are open. It looks inside tuples, lists, dataclasses and graphs.
    """

    def __init__(self, value: Any) -> None:
        self._value = value
        self._formulas: dict[Formula, int] = {}  # Their places among what a copy is made of.
        self._places: dict[int, Any] = {}  # By identity: a recipe's number, a formula, or None.
        self._recipes: list[tuple[Sequence[Any], list[tuple[int, Any]], _Rebuild]] = []
        self._examples: list[Any] = []
        self._seen: list[Any] = []
        whole = self._visit(value)
        self._whole = None if whole is None else self._position(whole)
        for _, changed, _ in self._recipes:
            changed[:] = [(at, self._position(place)) for at, place in changed]
        del self._places, self._seen

    @property
    def is_open(self) -> bool:
        return self._whole is not None

    def _position(self, place: Formula | int) -> int:
        return self._formulas[place] if isinstance(place, Formula) else len(self._formulas) + place

    def _visit(self, value: Any) -> Formula | int | None:
        """If `value` holds an open extent, note how to make it, and return where it will be."""
        if type(value) is Extent and value.recording.is_open:
            if value.formula not in self._formulas:
                self._formulas[value.formula] = len(self._formulas)
                self._examples.append(value.example)
            return value.formula
        if id(value) not in self._places:
            if type(value) is Node:  # In order, so that a long chain does not recurse.
                for node in ancestors(value.inputs, lambda node: id(node) in self._places):
                    self._visit(node)
            parts, rebuild = _taken_apart(value)
            kind: Any = type(value)
            kept = _kept_fields(kind)
            visited = [
                (at, self._visit(x))
                for at, x in enumerate(parts)
                if type(x) not in _PLAIN and at not in kept
            ]
            changed = [each for each in visited if each[1] is not None]
            self._places[id(value)] = len(self._recipes) if changed else None
            self._seen.append(value)
            if changed:
                self._recipes.append((parts, changed, rebuild))
        return self._places[id(value)]

    @cached_property
    def _evaluate(self) -> Callable[[Sizes], list[Any]]:
        return formulas.evaluator([*self._formulas])

    def __call__(self, sizes: Sizes) -> Any:
        return self._value if self._whole is None else self._made(self._evaluate(sizes))

    def example(self) -> Any:
        return self._made([*self._examples])

    def reopened(self, recording: Recording, axes: dict[Formula, Number]) -> Any:
        """Return a copy with another recording's extents, and other formulas for some `axes`."""
        known, values = dict(axes), self._evaluate(recording.sizes)
        new = [formulas.substituted(formula, known) for formula in self._formulas]
        pairs = zip(new, values, strict=True)
        return self._made([recording.extent(x, n) if type(x) is Formula else n for x, n in pairs])

    def _made(self, made: list[Any]) -> Any:
        for parts, changed, rebuild in self._recipes:
            filled = list(parts)
            for at, position in changed:
                filled[at] = made[position]
            made.append(rebuild(filled))
        return self._value if self._whole is None else made[self._whole]


def _taken_apart(value: Any) -> tuple[Sequence[Any], _Rebuild]:
    """Return the parts of a value, and the function that makes a like one from others."""
    kind: Any = type(value)
    if issubclass(kind, tuple):
        return value, _tuple_maker(kind)
    if kind is Node:
        return (value.op, value.inputs, value.spec), lambda x: on_behalf_of(value, Node, *x)
    if kind is Graph:
        return (value.inputs, value.outputs), lambda parts: Graph(*parts)
    if kind is Size:
        return (value.value, value.dtype), _scalar
    if not hasattr(kind, "__dataclass_fields__"):
        return (value if kind is list else ()), list
    names, make = _dataclass_maker(kind)
    return [getattr(value, name) for name in names], make


@functools.cache
def _tuple_maker(kind: type[tuple[Any, ...]]) -> _Rebuild:
    return functools.partial(tuple.__new__, kind)


@functools.cache
def _dataclass_maker(kind: Any) -> tuple[list[str], _Rebuild]:
    names = [each.name for each in dataclasses.fields(kind)]

    def make(parts: list[Any]) -> Any:
        copy = object.__new__(kind)
        vars(copy).update(zip(names, parts, strict=True))
        return copy

    return names, make


@functools.cache
def _kept_fields(kind: Any) -> frozenset[int]:
    """Return the positions of a dataclass's fields that are not filled."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return frozenset([at for at, each in enumerate(fields) if each.metadata == KEPT])


def _scalar(parts: list[Any]) -> Size | Constant:
    size = Size(*parts)
    return size if type(size.value) is Extent else Constant(size.reference().tobytes(), size.dtype)
