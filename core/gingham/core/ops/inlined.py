"""Composites that only name a formula: no device claims them, and no rule is written for them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.ops.autodiff import Termwise, gradient_terms
from gingham.core.ops.composites.base import Composite
from gingham.core.ops.elementwise import Elementwise
from gingham.core.ops.node import Node, Spec
from gingham.core.ops.terms import Terms

_definition = functools.lru_cache(256)(Composite.definition)  # For small eager calls.


class Inlined(Composite, Termwise):
    """Its gradient, and so its kernels, are those of its decomposition written out in its place.

    The passes and ONNX export see one node.
    """

    def decompose(self, *inputs: Any) -> Node:
        raise NotImplementedError

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        specs = [Spec(x.shape, dtypes.name_of(x.dtype)) for x in arrays]
        return _definition(self, *specs).evaluate(arrays)[0]

    def differentiated(self, *inputs: Any) -> Node:
        """Return the form whose gradient is taken."""
        return self.decompose(*inputs)

    def gradient_terms(self, upstream: list[Terms], result: Node, *inputs: Node) -> list[Terms]:
        found = gradient_terms([self.differentiated(*inputs)], upstream, inputs)
        return [terms if inputs.index(inputs[n]) == n else [] for n, terms in enumerate(found)]


class InlinedElementwise(Inlined, Elementwise):
    """Its operands broadcast, and it is computed in their dtype."""
