"""Graphs as text for people to read."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from gingham.core import ops
from gingham.core.ops import Graph, Node


def listing(graph: Graph) -> str:
    return "\n".join(_lines(graph, ""))


def _lines(graph: Graph, indent: str) -> Iterator[str]:
    names: dict[Node, str] = {node: f"in{index}" for index, node in enumerate(graph.inputs)}
    yield f"{indent}graph({', '.join(f'{name}: {node.spec}' for node, name in names.items())})"
    for index, node in enumerate(graph.nodes):
        if isinstance(node.op, ops.Constant):
            names[node] = f"{node.dtype}({node.op.value})"
            continue
        names[node] = f"v{index}"
        fields = {field.name: getattr(node.op, field.name) for field in dataclasses.fields(node.op)}
        settings = [f"{key}={value!r}" for key, value in fields.items() if key != "body"]
        arguments = ", ".join([*map(names.__getitem__, node.inputs), *settings])
        spec = "" if node.has_several_results else f": {node.spec}"
        yield f"{indent}  v{index}{spec} = {node.op.name}({arguments})"
        for inner in getattr(node.op, "graphs", ()):
            yield from _lines(inner, indent + "      ")
    yield f"{indent}  return {', '.join(map(names.__getitem__, graph.outputs))}"
