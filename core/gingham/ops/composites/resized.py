"""A label on resized images, by which an exporter can write them as one op."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gingham.ops.composites.base import Composite
from gingham.ops.node import Node, Spec


@dataclass(frozen=True)
class Resized(Composite):
    """The second input, which is the first, `(batch, height, width, channels)`, at another size.

    Pixels' centres lie at halves, and what falls outside the image has no weight.
    """

    method: Literal["nearest", "bilinear", "bicubic"]
    antialias: bool

    def infer(self, images: Node, resized: Node) -> Spec:
        return resized.spec

    def decompose(self, images: Node, resized: Node) -> Node:
        return resized
