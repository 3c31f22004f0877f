"""Put numbers in the place of the symbols in a schedule, or in a part of one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gingham.compiler.program import Call
from gingham.compiler.reuse.symbols import Symbol
from gingham.core.ops import Graph, Node
from gingham.core.ops.node import on_behalf_of, parameter

Subject = TypeVar("Subject")
_Rebuild = Callable[[list[Any]], Any]


class Filler:
    """Makes copies of a value without its symbols. Parts that have none are shared.

    Nodes are left as they are, but for that of a call: a launch keeps its own only to be named by.
    """

    def __init__(self, value: Any) -> None:
        self._value = value
        self.symbols: list[Symbol] = []
        self._changes: dict[int, bool] = {}
        self._recipes: list[tuple[int, Sequence[Any], list[tuple[int, int]], _Rebuild]] = []
        self._visit(value)

    def _visit(self, value: Any) -> bool:
        """Return whether `value` holds a symbol, and if so, note how to make it from its parts."""
        if type(value) is int or type(value) is str or value is None:
            return False
        if (changes := self._changes.get(id(value))) is None:
            if type(value) is Symbol:
                self.symbols.append(value)
                changes = True
            else:
                parts, rebuild = _taken_apart(value)
                changed = [(at, id(part)) for at, part in enumerate(parts) if self._visit(part)]
                changes = bool(changed)
                if changes:
                    self._recipes.append((id(value), parts, changed, rebuild))
            self._changes[id(value)] = changes
        return changes

    def filled(self, values: dict[int, Any]) -> Any:
        """`values` has each symbol's, by its name."""
        made = dict(values)
        for name, parts, changed, rebuild in self._recipes:
            filled = list(parts)
            for at, part in changed:
                filled[at] = made[part]
            made[name] = rebuild(filled)
        return made.get(id(self._value), self._value)


def _taken_apart(value: Any) -> tuple[Sequence[Any], _Rebuild]:
    """Return the parts of a value, and the function that makes a like one from others."""
    kind = type(value)
    if isinstance(value, tuple):
        return value, functools.partial(tuple.__new__, kind)
    if kind is Call:
        node = value.node
        parts = (value.places, node.op, node.spec, *value.input_specs)
        return parts, lambda parts: Call(
            on_behalf_of(node, Node, parts[1], tuple(map(parameter, parts[3:])), parts[2]), parts[0]
        )
    if kind is Graph:
        raise TypeError("A graph that runs outside generated code must have true extents.")
    if dataclasses.is_dataclass(kind):
        names = [each.name for each in dataclasses.fields(kind)]
        return [getattr(value, name) for name in names], lambda parts: kind(
            **dict(zip(names, parts, strict=True))
        )
    return (value if kind is list else ()), list


def decided(
    choose: Callable[[Subject], Any], subject: Subject, size: Any, may_vary: bool = False
) -> Any:
    """Return a cost model's choice, guarding that alone and not each comparison on the way to it.

    `size` is a number of the subject's that changes if its extents do. With `may_vary`, the choice
    is a symbol, for a number that nothing but a kernel goes on to use.
    """
    if type(size) is not Symbol:
        return choose(subject)
    filler = Filler(subject)
    names = [symbol.name for symbol in filler.symbols]

    def choose_for(*values: Any) -> Any:
        return choose(filler.filled(dict(zip(names, values, strict=True))))

    record = size.recording.follow if may_vary else size.recording.look
    return record(choose_for, *filler.symbols)
