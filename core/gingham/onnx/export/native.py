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
    """One whose channels come first. Its padding may differ with the size, if it is always same."""

    padding: Padding = ()
    is_same: bool = False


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


def windowed(
    type_: str, spec: Spec, inputs: Sequence[Node], padding: Padding, **attributes: Any
) -> Node:
    """A convolution or a pool."""
    steps = attributes.get("dilations") or [1] * len(padding)
    reaches = [
        (n - 1) * step + 1 for n, step in zip(attributes["kernel_shape"], steps, strict=True)
    ]
    is_same = padding == same_padding(inputs[0].shape[2:], reaches, attributes["strides"])
    return Spatial(type_, spec, tuple(attributes.items()), padding, is_same)(*inputs)
