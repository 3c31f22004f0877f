"""Nodes that stand for ONNX's own ops, in a graph that is on its way to a file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gingham.ops import Fusion, Node, Op, Spec, views
from gingham.tensor.windows import Padding, same_padding


@dataclass(frozen=True)
class Native(Op):
    type: str
    spec: Spec
    attributes: tuple[tuple[str, Any], ...] = ()

    def infer(self, *inputs: Node) -> Spec:
        return self.spec


@dataclass(frozen=True)
class Spatial(Native):
    """One whose channels come first. Padding that changes with the size is ONNX's SAME_UPPER."""

    padding: Padding = ()


@dataclass(frozen=True)
class Pointwise(Op):
    """One that works element by element, and so can change places with a transpose."""

    type: str
    attributes: tuple[tuple[str, Any], ...] = ()
    fusion = Fusion.ELEMENTWISE

    def infer(self, x: Node, *scalars: Node) -> Spec:
        return x.spec


def pointwise(type_: str, x: Node, *scalars: Node, **attributes: Any) -> Node:
    return Pointwise(type_, tuple(attributes.items()))(x, *scalars)


def native(type_: str, spec: Spec, *inputs: Node, **attributes: Any) -> Node:
    return Native(type_, spec, tuple(attributes.items()))(*inputs)


def moved(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return views.transpose(x, order)


def with_channels_first(x: Node, axis: int, like: Node, make: Callable[[Node, Spec], Node]) -> Node:
    """Return what `make` gives for `x` with its channels, on `axis`, moved first and back."""
    return moved(make(moved(x, axis, 1), moved(like, axis, 1).spec), 1, axis)


def is_same(
    padding: Padding, space: Sequence[int], reaches: Sequence[int], strides: Sequence[int]
) -> bool:
    """Whether ONNX's SAME_UPPER gives this padding. Past its window, a stride makes that crop."""
    is_dense = all(stride <= reach for stride, reach in zip(strides, reaches, strict=True))
    return is_dense and padding == same_padding(space, reaches, strides)
