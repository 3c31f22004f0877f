"""Rewrite a graph by a rule until the rule has nothing more to say, sharing equal nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gingham.core.ops.graph import Graph, ancestors
from gingham.core.ops.node import Node, Result, on_behalf_of

Rule = Callable[[Node], Node | list[Node] | None]
"""Sees a node whose inputs are final. Returns what replaces it, or None to keep it."""


def rewrite(graph: Graph, rule: Rule) -> Graph:
    final = set(graph.inputs)
    known: dict[tuple[Any, ...], Any] = {}

    def settle_all(outputs: Sequence[Node]) -> list[Any]:
        settled: dict[Node, Any] = {}
        for node in ancestors(outputs, final.__contains__):
            if node in final:
                settled[node] = node
                continue
            inputs = tuple([settled[source] for source in node.inputs])
            if isinstance(node.op, Result) and isinstance(inputs[0], list):
                settled[node] = inputs[0][node.op.index]
                continue
            key = (node.op, *inputs)
            if key not in known:
                known[key] = settle(node.with_inputs(inputs))
            settled[node] = known[key]
        return [settled[node] for node in outputs]

    def settle(node: Node) -> Node | list[Node]:
        replacement = on_behalf_of(node, rule, node)
        if replacement is None:
            final.add(node)
            return node
        if isinstance(replacement, list):
            return settle_all(replacement)
        return settle_all([replacement])[0]

    return Graph(graph.inputs, settle_all(graph.outputs))
