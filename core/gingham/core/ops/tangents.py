"""Forward-mode differentiation, from nodes to nodes.

An op needs no second rule. Its gradient is linear in the upstream, and the transpose of that map,
which is its gradient again, gives the tangent.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gingham.core import dtypes
from gingham.core.ops import views
from gingham.core.ops.autodiff import backpropagate
from gingham.core.ops.graph import ancestors
from gingham.core.ops.node import Node, Op, Result, Spec, on_behalf_of
from gingham.errors import GradientError


@dataclass(frozen=True)
class _Missing(Op):
    """A tangent that an op could not give. `stop_gradient` or a custom gradient may yet drop it."""

    spec: Spec
    reason: str

    def infer(self) -> Spec:
        return self.spec


def push_forward(
    outputs: Sequence[Node], tangents: Sequence[Node | None], sources: Sequence[Node]
) -> list[Node | None]:
    """Return the tangent of each output, or None where it does not depend on the sources."""
    known: dict[Node, Any] = dict(zip(sources, tangents, strict=True))
    oldest = min((source.serial for source in sources), default=0)
    for node in ancestors(outputs, lambda node: node in known or node.serial < oldest):
        given = [known.get(source) for source in node.inputs]
        if node in known or not any(given):
            continue
        if isinstance(node.op, Result):
            known[node] = known[node.inputs[0]][node.op.index]
        elif node.has_several_results:
            known[node] = on_behalf_of(node, _tangents, node, given)
        elif dtypes.is_float(node.dtype):
            (known[node],) = on_behalf_of(node, _tangents, node, given)
    found = [known.get(node) for node in outputs]
    for node in ancestors(filter(None, found), lambda node: node.serial < oldest):
        if isinstance(node.op, _Missing):
            raise GradientError(node.op.reason)
    return found


def _tangents(node: Node, given: list[Node | None]) -> list[Node | None]:
    try:
        found = node.op.tangent(given, node, *node.inputs)
        return _derived(node, given) if found is None else found
    except GradientError as error:
        return [
            _Missing(result.spec, str(error))() if dtypes.is_float(result.dtype) else None
            for result in node.results()
        ]


def _derived(node: Node, given: list[Node | None]) -> list[Node | None]:
    # Moving inputs get nodes of their own, so that one that is given twice counts as two.
    inputs = [
        views.Reshape(x.shape)(x) if t else x for x, t in zip(node.inputs, given, strict=True)
    ]
    results = node.with_inputs(tuple(inputs)).results()
    upstreams = [views.Reshape(result.shape)(views.zeros_like(result)) for result in results]
    moving = [(x, tangent) for x, tangent in zip(inputs, given, strict=True) if tangent]
    try:
        gradients = backpropagate(results, upstreams, [x for x, _ in moving])
        pairs = [(found, t) for found, (_, t) in zip(gradients, moving, strict=True) if found]
        return backpropagate([found for found, _ in pairs], [t for _, t in pairs], upstreams)
    except GradientError:
        if (parts := node.op.decompose(*inputs)) is None:
            raise
        outputs = parts if isinstance(parts, list) else [parts]
        return push_forward(outputs, [t for _, t in moving], [x for x, _ in moving])
