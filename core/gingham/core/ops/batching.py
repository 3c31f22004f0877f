"""Vectorization, from nodes to nodes: give what was traced for one row a leading axis of rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gingham.core.ops.control import scan
from gingham.core.ops.graph import Graph, ancestors
from gingham.core.ops.node import Node, Result, Spec, on_behalf_of, parameter
from gingham.core.ops.views import broadcast, reshape


class Batcher:
    """The `Batch` that ops see. A value varies from row to row if it has gained an axis."""

    def __init__(self, count: int, values: Mapping[Node, Node]) -> None:
        self.count = count
        self._values: dict[Node, Any] = dict(values)

    def __getitem__(self, node: Node) -> Node:
        return self._values[node]

    def varies(self, node: Node) -> bool:
        return self[node].rank > node.rank

    def stacked(self, node: Node) -> Node:
        return broadcast(self[node], (self.count, *node.shape))

    def aligned(self, node: Node, rank: int) -> Node:
        if not self.varies(node):
            return self[node]
        return reshape(self[node], (self.count, *[1] * (rank - node.rank), *node.shape))

    def follow(self, outputs: Sequence[Node], first_serial: int = 0) -> list[Node]:
        """Nodes older than `first_serial` are the same for all rows, and are not looked into."""
        for node in ancestors(outputs, lambda n: n in self._values or n.serial < first_serial):
            if node not in self._values:
                is_older = node.serial < first_serial
                self._values[node] = node if is_older else on_behalf_of(node, self._value, node)
        return [self[node] for node in outputs]

    def graph(self, body: Graph, varying: Sequence[bool], stacked: Sequence[bool] = ()) -> Graph:
        inputs = [
            parameter(Spec((self.count, *node.shape), node.dtype) if varies else node.spec)
            for node, varies in zip(body.inputs, varying, strict=True)
        ]
        inner = Batcher(self.count, dict(zip(body.inputs, inputs, strict=True)))
        outputs = inner.follow(body.outputs)
        for index, is_stacked in enumerate(stacked):
            if is_stacked:
                outputs[index] = inner.stacked(body.outputs[index])
        return Graph(inputs, outputs)

    def _value(self, node: Node) -> Node | list[Node]:
        operands = tuple([self._values[source] for source in node.inputs])
        if all(new is old for new, old in zip(operands, node.inputs, strict=True)):
            return node
        if isinstance(node.op, Result) and isinstance(operands[0], list):
            return operands[0][node.op.index]
        if not any(map(self.varies, node.inputs)):
            return node.with_inputs(operands)
        if (value := node.op.vectorize(self, node, *node.inputs)) is not None:
            return value
        parts = node.op.decompose(*node.inputs)
        results = (
            self._row_by_row(node)
            if parts is None
            else self.follow(parts if isinstance(parts, list) else [parts])
        )
        return results if node.has_several_results else results[0]

    def _row_by_row(self, node: Node) -> list[Node]:
        """Loop over the rows for this one op."""
        inside = {source: parameter(source.spec) for source in node.inputs}
        varying = [source for source in inside if self.varies(source)]
        fixed = [source for source in inside if not self.varies(source)]
        results = node.op(*map(inside.__getitem__, node.inputs)).results()
        body = Graph(map(inside.__getitem__, varying + fixed), results)
        return scan(body, [], [self[n] for n in varying], [self[n] for n in fixed], self.count)
