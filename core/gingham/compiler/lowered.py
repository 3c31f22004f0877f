"""The few ops that remain of the primitives once a graph is lowered."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gingham.compiler.affine import Affine, NeedsSplit, coalesce, compose
from gingham.compiler.kernels import CompositeKernel, Nest, View
from gingham.core.dtypes import HALVES, DType, is_float
from gingham.core.extents import identical
from gingham.core.ops import Cast, Fusion, Node, Op, Shape, Spec
from gingham.core.ops.elementwise import cast
from gingham.core.ops.node import next_serial
from gingham.core.ops.reductions import accumulator
from gingham.core.ops.views import reshape, row_major, transpose


@dataclass(frozen=True)
class Strided(Op):
    """Any view. An axis of extent 1 has stride 0."""

    shape: Shape
    layout: Affine
    fusion = Fusion.VIEW

    def infer(self, x: Node) -> Spec:
        return Spec(self.shape, x.dtype)


def _canonical(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return tuple([0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True)])


def strided(x: Node, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Node:
    return Strided(tuple(shape), Affine(offset, _canonical(shape, strides)))(x)


def is_reshape(node: Node) -> bool:
    return (
        isinstance(node.op, Strided)
        and identical([node.size], [node.inputs[0].size])
        and node.op.layout == (0, _canonical(node.shape, row_major(node.shape)))
    )


def unreshaped(node: Node) -> Node:
    """Return the node whose memory `node` can share."""
    while is_reshape(node):
        node = node.inputs[0]
    return node


def source_and_layout(node: Node) -> tuple[Node, Affine]:
    """See any node as a view."""
    if isinstance(node.op, Strided):
        return node.inputs[0], node.op.layout
    return node, Affine(0, _canonical(node.shape, row_major(node.shape)))


@dataclass(frozen=True)
class Literal(Op):
    """A constant that changes with the shape, so that no pass may fold it or look at it."""

    bits: bytes
    dtype: DType

    def infer(self) -> Spec:
        return Spec((), self.dtype)


@dataclass(frozen=True)
class Shifted(Op):
    """A view of the first input, moved by the second: gathers and dynamic slices."""

    shape: Shape
    layout: Affine

    def infer(self, x: Node, shift: Node) -> Spec:
        return Spec(self.shape, x.dtype)


@dataclass(frozen=True)
class Assemble(Op):
    """An array tiled by its inputs, each at its start. Their producers write it directly."""

    shape: Shape
    starts: tuple[tuple[int, ...], ...]

    def infer(self, *regions: Node) -> Spec:
        return Spec(self.shape, regions[0].dtype)


@dataclass(frozen=True)
class Dense(Op):
    """Its input, laid out in memory of its own."""

    def infer(self, x: Node) -> Spec:
        return x.spec


@dataclass(frozen=True)
class Copy(Dense):
    """Memory that the one op using it may overwrite, so never shared with an equal copy."""

    serial: int = field(default_factory=next_serial)


@dataclass(frozen=True)
class Overwrite(Op):
    """Write the second input into the first, a `Copy`, at the flat position in the third."""

    def infer(self, target: Node, update: Node, shift: Node) -> Spec:
        return target.spec


@dataclass(frozen=True)
class Anchor(Op):
    """An op with a kernel of the device's own, onto which elementwise work is fused.

    Its inputs are dense, and the last axis of its result has more than one element.
    """


@dataclass(frozen=True)
class Claimed(Op):
    """A composite that the device runs whole. Its inputs are the arrays that it views."""

    kernel: CompositeKernel

    def infer(self, *sources: Node) -> list[Spec]:
        return list(self.kernel.results)


def composite_kernel(node: Node) -> CompositeKernel:
    """Describe a composite whose inputs are lowered, reading any views among them in place."""
    views = [View(x.shape, x.dtype, *source_and_layout(x)[1]) for x in node.inputs]
    results = node.spec if node.has_several_results else [node.spec]
    return CompositeKernel(node.op, tuple(views), tuple(results))


class Axis(NamedTuple):
    """An axis of a contraction, with its stride in each operand."""

    extent: int
    left: int
    right: int


@dataclass(frozen=True)
class Contract(Anchor):
    """`result[part, b, m, n] = sum over k of left[b, m, k] * right[b, k, n]`.

    Each index runs, row-major, through a group of strided axes, which may be empty. That makes one
    kernel serve all matrix products, all convolutions of padded inputs, and their gradients. The
    device cuts `k` into `parts` ranges, any way it likes. Half floats give float32,
    and bytes int32.

    With a `prologue`, the right operand is never in memory. It is what that map would store, in its
    last instruction, from the inputs after the left. Only a device whose costs ask for it gets one.
    A device that makes the contraction itself may describe the prologue in its own terms.
    """

    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    left_offset: int = 0
    right_offset: int = 0
    parts: int = 1
    prologue: Nest | Any = field(default=None, kw_only=True)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The lengths of b, m, n and k."""
        groups = (self.batch, self.rows, self.columns, self.depth)
        return tuple([math.prod(axis.extent for axis in group) for group in groups])

    def infer(self, left: Node, *right: Node) -> Spec:
        dtype = accumulator(left.dtype) if is_float(left.dtype) else "int32"
        return Spec((self.parts, *self.sizes[:3]), dtype)


class MatrixProduct(NamedTuple):
    """A `Dot` of floats as `left @ right`, where `right` is a view with two strides."""

    node: Node
    left: Node
    right: Node

    @classmethod
    def of(cls, node: Node) -> MatrixProduct | None:
        dot, (x, weights) = node.op, node.inputs
        batch, rows, columns, _ = dot.groups()
        if batch or node.dtype not in ("float32", *HALVES):
            return None
        depth = "".join(label for label in dot.right if label in dot.left)
        right = _matrix_view(weights, *[list(map(dot.right.index, g)) for g in (depth, columns)])
        if right is None:
            return None
        x = transpose(x, [dot.left.index(label) for label in rows + depth])
        return cls(node, reshape(x, (math.prod(x.shape[: len(rows)]), right.shape[0])), right)

    def result(self, matrix: Node) -> Node:
        """Return the product of the two matrices as the `Dot` gives it."""
        dot, extents = self.node.op, dict(zip(self.node.op.out, self.node.shape, strict=True))
        order = "".join(dot.groups()[1:3])
        whole = reshape(cast(matrix, self.node.dtype), [extents[label] for label in order])
        return transpose(whole, [order.index(label) for label in dot.out])


def _matrix_view(node: Node, first: Sequence[int], second: Sequence[int]) -> Node | None:
    """See two groups of a node's axes as a matrix, if each steps evenly through memory.

    Half floats that were widened are seen as they were.
    """
    source, layout = source_and_layout(node)
    if isinstance(source.op, Cast) and source.inputs[0].dtype in HALVES and node.dtype == "float32":
        narrow, inner = source_and_layout(source.inputs[0])
        with contextlib.suppress(NeedsSplit):
            if (followed := compose(node.shape, layout, source.shape, inner)) is not None:
                source, layout = narrow, followed
    shape, strides = [], []
    for axes in (first, second):
        steps = [layout.strides[axis] for axis in axes]
        extents, kept = coalesce([node.shape[axis] for axis in axes], [steps])
        if len(extents) != 1:
            return None
        shape.append(extents[0])
        strides.append(steps[kept[0]])
    return strided(source, shape, strides, layout.offset)
