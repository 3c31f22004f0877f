"""Composites that only name a formula: no device claims them, and no rule is written for them."""

from __future__ import annotations

from typing import Any

from gingham.ops.autodiff import Termwise, gradient_terms
from gingham.ops.composites.base import Composite
from gingham.ops.elementwise import Elementwise
from gingham.ops.node import Node
from gingham.ops.terms import Terms


class Inlined(Composite, Termwise):
    """Its gradient, and so its kernels, are those of its decomposition written out in its place.

    The passes and ONNX export see one node.
    """

    def decompose(self, *inputs: Any) -> Node:
        raise NotImplementedError

    def differentiated(self, *inputs: Any) -> Node:
        """Return the form whose gradient is taken."""
        return self.decompose(*inputs)

    def gradient_terms(self, upstream: list[Terms], result: Node, *inputs: Node) -> list[Terms]:
        found = gradient_terms([self.differentiated(*inputs)], upstream, inputs)
        return [terms if inputs.index(inputs[n]) == n else [] for n, terms in enumerate(found)]


class InlinedElementwise(Inlined, Elementwise):
    """Its operands broadcast, and it is computed in their dtype."""
