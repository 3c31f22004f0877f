"""Part a graph into its outline and its numbers, and put it together with other numbers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any

from gingham.compiler.lowered import Literal
from gingham.compiler.reuse.symbols import Symbol
from gingham.core.ops import Constant, Graph, Op
from gingham.core.ops.node import on_behalf_of, parameter


@functools.cache
def _attributes(kind: type) -> tuple[str, ...]:
    """Return the names of the fields by which instances of a dataclass are compared."""
    if not dataclasses.is_dataclass(kind) or kind.__eq__ is object.__eq__:
        return ()
    return tuple([each.name for each in dataclasses.fields(kind) if each.compare])


def outline(value: Any, numbers: list[Any]) -> Hashable:
    """Return what is left of a graph when its integers and constants are moved to `numbers`."""
    kind: Any = type(value)
    if kind is int or kind is bytes:
        numbers.append(value)
        return kind
    if kind is str:
        return value
    if isinstance(value, tuple):
        return tuple([outline(part, numbers) for part in value])
    if kind is Graph:
        if (known := vars(value).get("_outline")) is None:  # A body may serve many graphs.
            known = vars(value)["_outline"] = _graph_outline(value)
        numbers += known[1]
        return known[0]
    if names := _attributes(kind):
        return kind, *[outline(getattr(value, name), numbers) for name in names]
    return kind if isinstance(value, Op) and not vars(value) else value  # A class hashes sooner.


def _graph_outline(graph: Graph) -> tuple[Hashable, list[Any]]:
    numbers: list[Any] = []
    place = {node: index for index, node in enumerate((*graph.inputs, *graph.nodes))}
    inputs = tuple([outline(node.spec, numbers) for node in graph.inputs])
    nodes = tuple([(outline(n.op, numbers), *map(place.get, n.inputs)) for n in graph.nodes])
    return (inputs, nodes, tuple(map(place.get, graph.outputs))), numbers


def with_numbers(value: Any, numbers: Iterator[Any]) -> Any:
    """Return a copy with other numbers, which come in the order in which `outline` gives them."""
    kind: Any = type(value)
    if kind is int or kind is bytes:
        return next(numbers)
    if isinstance(value, tuple):
        return tuple.__new__(kind, [with_numbers(part, numbers) for part in value])
    if kind is Graph:
        copies = {node: parameter(with_numbers(node.spec, numbers)) for node in value.inputs}
        for node in value.nodes:
            op = with_numbers(node.op, numbers)
            if type(op) is Constant and type(op.bits) is Symbol:
                op = Literal(op.bits, op.dtype)
            copies[node] = on_behalf_of(node, op, *[copies[source] for source in node.inputs])
        return Graph(map(copies.__getitem__, value.inputs), map(copies.__getitem__, value.outputs))
    if names := _attributes(kind):
        parts = {name: with_numbers(getattr(value, name), numbers) for name in names}
        return dataclasses.replace(value, **parts)
    return value
