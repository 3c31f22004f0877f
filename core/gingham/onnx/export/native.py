"""Nodes that stand for ONNX's own ops, in a graph that is on its way to a file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gingham.core import dtypes
from gingham.core.extents import is_open
from gingham.core.ops import Fusion, Gather, Node, Op, Spec, views
from gingham.core.ops.elementwise import cast
from gingham.library.windows import Padding, same_padding

WIDELY_RUN = (*dtypes.FLOATS, "int32", "int64")  # The dtypes that ONNX Runtime has all ops for.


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


def wider(dtype: dtypes.DType) -> dtypes.DType:
    return dtype if dtype in WIDELY_RUN else "int32" if dtypes.itemsize(dtype) < 4 else "int64"


def take(x: Node, indices: Node, axis: int) -> Node:
    spec = Gather(axis).infer(x, indices)
    return native("Gather", spec, x, cast(indices, wider(indices.dtype)), axis=axis)


def channel_axis(values: Node, x: Node) -> int | None:
    """Return the one axis of `x`, but for its first, along which `values` run, if there is one."""
    axes = [axis for axis, n in enumerate(values.shape, x.rank - values.rank) if n != 1]
    fits = len(axes) == 1 and values.rank <= x.rank and not is_open(values.shape)
    return axes[0] if fits and axes[0] and x.shape[axes[0]] == values.size else None


def with_channels_first(x: Node, axis: int, like: Node, make: Callable[[Node, Spec], Node]) -> Node:
    """Return what `make` gives for `x` with its channels, on `axis`, moved first and back."""
    first, spec = views.move_axis(x, axis, 1), views.move_axis(like, axis, 1).spec
    return views.move_axis(make(first, spec), 1, axis)


def is_same(
    padding: Padding, space: Sequence[int], reaches: Sequence[int], strides: Sequence[int]
) -> bool:
    """Whether ONNX's SAME_UPPER gives this padding. Past its window, a stride makes that crop."""
    is_dense = all(stride <= reach for stride, reach in zip(strides, reaches, strict=True))
    return is_dense and padding == same_padding(space, reaches, strides)
