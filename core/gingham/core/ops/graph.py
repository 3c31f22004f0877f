"""Graphs of nodes: walking, comparing, inlining and evaluating them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.ops.node import Node, Parameter, parameter
from gingham.support.lru import cached_property


def ancestors(outputs: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Return all that `outputs` need, inputs first. Nodes that `stop` picks are kept as leaves."""
    seen = set(outputs)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if stop is None or not stop(node):
            for source in node.inputs:
                if source not in seen:
                    seen.add(source)
                    pending.append(source)
    return sorted(seen, key=attrgetter("serial"))


def substitute(outputs: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    """Return copies of `outputs` in which some of their ancestors are replaced."""
    copies = dict(replacements)
    for node in ancestors(outputs, replacements.__contains__):
        if node not in copies:
            copies[node] = node.with_inputs(tuple([copies[source] for source in node.inputs]))
    return [copies[node] for node in outputs]


class Graph:
    """A function from parameters to nodes. Graphs of the same structure are equal."""

    def __init__(self, inputs: Iterable[Node], outputs: Iterable[Node]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)

    @classmethod
    def between(cls, inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
        """Cut out the computation that leads from any nodes to `outputs`."""
        parameters = [parameter(node.spec) for node in inputs]
        return cls(parameters, substitute(outputs, dict(zip(inputs, parameters, strict=True))))

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes to compute, each after its inputs."""
        return [node for node in ancestors(self.outputs) if not isinstance(node.op, Parameter)]

    @cached_property
    def work(self) -> int:
        return sum(node.op.work(node) for node in self.nodes)

    @cached_property
    def _structure(self) -> tuple[Any, ...]:
        number = {node: index for index, node in enumerate((*self.inputs, *self.nodes))}
        return (
            tuple([node.spec for node in self.inputs]),
            tuple([(node.op, *[number[source] for source in node.inputs]) for node in self.nodes]),
            tuple([number[node] for node in self.outputs]),
        )

    @cached_property
    def _hash(self) -> int:
        return hash(self._structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self._structure == other._structure)

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes>"

    def inline(self, *operands: Node) -> list[Node]:
        """Return the outputs, computed from `operands`."""
        return substitute(self.outputs, dict(zip(self.inputs, operands, strict=True)))

    @cached_property
    def _last_uses(self) -> dict[Node, Node | None]:
        uses: dict[Node, Node | None] = {
            source: node for node in self.nodes for source in node.inputs
        }
        return uses | dict.fromkeys(self.outputs)

    def evaluate(
        self,
        arrays: Sequence[np.ndarray],
        compute: Callable[[Node, list[Any]], Any] | None = None,
    ) -> list[np.ndarray]:
        """Run each op's reference, or `compute` in its place. Results may be views of `arrays`."""
        compute = compute or run_reference
        values: dict[Node, Any] = dict(zip(self.inputs, arrays, strict=True))
        for node in self.nodes:
            values[node] = compute(node, [values[source] for source in node.inputs])
            for source in node.inputs:
                if self._last_uses[source] is node:
                    values.pop(source, None)
        return [values[node] for node in self.outputs]


def run_reference(node: Node, arrays: Sequence[Any]) -> Any:
    """Compute one node with NumPy. As on devices, overflow and NaN raise no warning."""
    with np.errstate(all="ignore"):
        value = node.op.reference(*arrays)
        if not node.has_several_results:
            return np.asarray(value, dtypes.numpy_dtype(node.dtype))
        return [
            np.asarray(part, dtypes.numpy_dtype(spec.dtype))
            for part, spec in zip(value, node.spec, strict=True)
        ]
