"""Normalisation by statistics that are given. `ops.Normalize` finds its own."""

from __future__ import annotations

from dataclasses import dataclass

from gingham.core.ops import Node, Sqrt, StopGradient
from gingham.core.ops.inlined import InlinedElementwise


@dataclass(frozen=True)
class BatchNorm(InlinedElementwise):
    """Centring comes first: with the mean folded into the offset, a large one would cancel.

    If it `is_folded` all the same, it is one multiply-add, and rounds as ONNX Runtime does.
    """

    epsilon: float
    is_folded: bool = False
    arity = 5

    def decompose(self, x: Node, scale: Node, offset: Node, mean: Node, variance: Node) -> Node:
        factor = scale / Sqrt()(variance + self.epsilon)
        if self.is_folded:
            return x * factor + (offset - mean * factor)
        return (x - mean) * factor + offset

    def differentiated(
        self, x: Node, scale: Node, offset: Node, mean: Node, variance: Node
    ) -> Node:
        """By way of the offset, the mean's gradient needs no sum of its own."""
        factor, centre = scale / Sqrt()(variance + self.epsilon), StopGradient()(mean)
        return (x - centre) * factor + (offset - (mean - centre) * factor)
