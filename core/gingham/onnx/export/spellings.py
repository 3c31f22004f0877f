"""The few layers that ONNX has an op for, but that Keras spells out where no backend sees them."""

from __future__ import annotations

import math
from typing import Any

from gingham.core import ops
from gingham.core.ops import Node, Spec, views
from gingham.core.ops.node import constant
from gingham.onnx.export.native import Spatial, pointwise

# A pattern is an op's name with patterns for its inputs, a number, or a name for any node.
_MISH = ("multiply", "x", ("tanh", ("Softplus", "x")))
_PRELU = ("add", ("relu", "x"), ("multiply", ("negative", "slope"), ("relu", ("negative", "x"))))


def match(node: Node, pattern: Any) -> dict[str, Node] | None:
    """Return the nodes that the pattern's names stand for, if it fits."""
    known: dict[str, Node] = {}

    def fits(node: Node, pattern: Any) -> bool:
        if isinstance(pattern, str):
            return known.setdefault(pattern, node) is node
        if not isinstance(pattern, tuple):
            return isinstance(node.op, ops.Constant) and node.op.value == pattern
        name = getattr(node.op, "type", node.op.name)
        return name == pattern[0] and all(map(fits, node.inputs, pattern[1:]))

    return known if fits(node, pattern) else None


def mish(node: Node) -> Node | None:
    found = match(node, _MISH)
    return pointwise("Mish", found["x"]) if found else None


def parametric_relu(node: Node) -> Node | None:
    found = match(node, _PRELU)
    fits = found and found["x"].shape == node.shape
    return pointwise("PRelu", found["x"], found["slope"]) if found and fits else None


def global_pool(node: Node) -> Node | None:
    """A maximum, or a sum over its count, of whole images."""
    is_mean = isinstance(node.op, ops.Divide)
    total = node.inputs[0] if is_mean else node
    total = total.inputs[0] if isinstance(total.op, ops.Reshape) else total
    if not isinstance(total.op, ops.Reduce) or total.op.kind != ("sum" if is_mean else "max"):
        return None
    (x,), axes = total.inputs, total.op.axes
    channels = {tuple(range(1, x.rank - 1)): x.rank - 1, tuple(range(2, x.rank)): 1}.get(axes)
    count = constant(math.prod(x.shape[axis] for axis in axes) * 1.0, x.dtype)
    if channels is None or len(axes) < 2 or (is_mean and node.inputs[1].op != count.op):
        return None
    first = views.move_axis(x, channels, 1)
    spec = Spec((*first.shape[:2], *[1] * len(axes)), x.dtype)
    pooled = Spatial("GlobalAveragePool" if is_mean else "GlobalMaxPool", spec)(first)
    return views.reshape(pooled, node.shape)
