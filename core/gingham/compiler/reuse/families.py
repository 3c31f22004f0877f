"""The graphs of one outline, and what has been made of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gingham.compiler.reuse.filling import Filler
from gingham.compiler.reuse.outlines import outline, with_numbers
from gingham.compiler.reuse.symbols import Recording
from gingham.core.devices import Notes
from gingham.core.ops import Graph, Shape
from gingham.errors import give_up

Result = TypeVar("Result")

_MOST_OUTLINES = 16  # More means that a function's graph changes with its shapes.
_MOST_KEPT = 32  # Heuristics change their minds about a dozen times over a thousand lengths.
_FREE_TRIES = (
    4  # A run on symbols is slower, so past these each must have been paid for by a reuse.
)


class _Families(dict[Hashable, "_Family"]):
    """Those of one function, by their key and outline."""


def reusing(notes: Notes, key: Hashable, graph: Graph, make: Callable[[Graph], Result]) -> Result:
    """Return `make(graph)`, from what `notes` hold of earlier graphs with this `key` if it can."""
    numbers: list[Any] = []
    key = (key, outline(graph, numbers))
    families = notes.of(_Families)
    if (family := families.get(key)) is None:
        if len(families) >= _MOST_OUTLINES:
            families.clear()
        family = families[key] = _Family()
    return family.result(graph, numbers, make)


def _size(numbers: list[Any]) -> int:
    return sum(number for number in numbers if type(number) is int)


class _Family:
    def __init__(self) -> None:
        self._extremes: list[list[Any]] = []  # The numbers of the smallest and largest graph.
        self._general: list[tuple[Recording, Filler]] = []
        self._tries = _FREE_TRIES
        self._first_rows: list[Shape] | None = None  # The first graph's inputs, past axis 0.

    def result(self, graph: Graph, numbers: list[Any], make: Callable[[Graph], Result]) -> Result:
        for recording, filler in self._general:
            if (values := recording.replay(numbers)) is not None:
                self._tries += 1
                return filler.filled(values)
        seen = self._extremes
        self._extremes = [choose([numbers, *seen], key=_size) for choose in (min, max)]
        rows = [node.shape[1:] for node in graph.inputs]
        # A second shape is most often an epoch's short last batch, after which no other comes.
        is_short_batch = rows == self._first_rows
        self._first_rows = None if seen else rows
        if not seen or is_short_batch or self._tries <= 0:
            return make(graph)
        # A number that two samples share is pinned, as a count of tiles would be by near ones.
        others = max(seen, key=lambda sample: abs(_size(sample) - _size(numbers)))
        self._tries -= 1
        recording = Recording()
        try:
            filler = Filler(make(with_numbers(graph, iter(recording.inputs(numbers, others)))))
        except Exception as error:  # Code that takes no symbol. The graph's own is raised again.
            give_up("one plan for many shapes", error)
            return make(graph)
        self._general = [(recording, filler), *self._general][:_MOST_KEPT]
        return filler.filled({symbol.name: symbol.value for symbol in filler.symbols})
