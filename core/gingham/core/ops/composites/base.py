"""What all composite ops share: their decomposition is their definition."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.ops.autodiff import backpropagate
from gingham.core.ops.control import HigherOrder
from gingham.core.ops.elementwise import Gradients
from gingham.core.ops.graph import Graph
from gingham.core.ops.node import Node, Op, Spec, parameter
from gingham.core.ops.rewrite import rewrite
from gingham.core.ops.views import Reshape


@dataclass(frozen=True)
class Composite(Op):
    """A subclass writes `infer` and `decompose`, which give it a reference and a gradient.

    A device claims it for the shapes and dtypes that it does well, and gets its decomposition for
    the rest.
    """

    def decompose(self, *inputs: Any) -> Node | list[Node]:
        raise NotImplementedError

    def definition(self, *specs: Spec) -> Graph:
        """Return the decomposition as a graph."""
        inputs = list(map(parameter, specs))
        return Graph(inputs, _listed(self.decompose(*inputs)))

    def reference(self, *arrays: np.ndarray) -> Any:
        graph = self.definition(*[Spec(x.shape, dtypes.name_of(x.dtype)) for x in arrays])
        results = graph.evaluate(arrays)
        return results if isinstance(self.infer(*graph.inputs), list) else results[0]

    def gradient(self, upstream: Any, result: Node, *inputs: Any) -> Gradients:
        sources = [Reshape(x.shape)(x) for x in inputs]  # Distinct, even if two inputs are one.
        return tuple(backpropagate(_listed(self.decompose(*sources)), _listed(upstream), sources))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def decomposed(graph: Graph, is_kept: Callable[[Node], bool] = lambda node: False) -> Graph:
    """Replace composites by primitives, in loops and branches too, but for those `is_kept`."""

    def rule(node: Node) -> Node | list[Node] | None:
        if isinstance(node.op, HigherOrder):  # The node is the rewriter's own copy.
            node.op = node.op.with_graphs(*[decomposed(g, is_kept) for g in node.op.graphs])
        is_replaced = isinstance(node.op, Composite) and not is_kept(node)
        return node.op.decompose(*node.inputs) if is_replaced else None

    if not any(isinstance(node.op, Composite | HigherOrder) for node in graph.nodes):
        return graph
    return rewrite(graph, rule)
