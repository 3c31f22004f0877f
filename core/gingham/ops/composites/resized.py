"""A label on resized images, by which an exporter can write them as one op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from gingham.ops.composites.base import Composite
from gingham.ops.node import Node, Spec


@dataclass(frozen=True)
class Resized(Composite):
    """Images, `(batch, height, width, channels)`, at another `size`.

    Pixels' centres lie at halves, and what falls outside the image has no weight.
    """

    method: Literal["nearest", "bilinear", "bicubic"]
    antialias: bool
    size: tuple[int, ...]
    definition_of: Callable[[Node], Node] = field(compare=False, repr=False)
    """Called only if it is needed, since its weights are for one size."""

    def infer(self, images: Node) -> Spec:
        return Spec((images.shape[0], *self.size, images.shape[3]), images.dtype)

    def decompose(self, images: Node) -> Node:
        return self.definition_of(images)
