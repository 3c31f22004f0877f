"""The library's composites as ONNX's own ops. A rule that gives None leaves the decomposition."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gingham.core import dtypes, ops
from gingham.core.extents import is_open
from gingham.core.ops import Node, Spec, views
from gingham.core.ops.elementwise import cast, select
from gingham.core.ops.node import constant
from gingham.library import activations
from gingham.library.norms import BatchNorm
from gingham.library.resizing import Resize, nearest_sources
from gingham.library.windows import AveragePool, MaxPool
from gingham.onnx.export import spellings
from gingham.onnx.export.native import (
    Spatial,
    channel_axis,
    is_same,
    native,
    pointwise,
    take,
    with_channels_first,
)

_Translation = Callable[[Node], Node | None]


def _number(node: Node) -> float:
    """Return a constant's value, or NaN, which passes no test."""
    return node.op.value if isinstance(node.op, ops.Constant) else math.nan


def _activation(type_: str, *names: str, **attributes: Any) -> _Translation:
    """The operands after the first become the attributes with these `names`."""

    def rule(node: Node) -> Node | None:
        x, *settings = node.inputs
        values = dict(zip(names, map(_number, settings), strict=False))
        is_known = all(map(math.isfinite, values.values()))
        return pointwise(type_, x, **values, **attributes) if is_known else None

    return rule


def _clip(node: Node) -> Node | None:
    x, *bounds = node.inputs
    bounds = bounds or [constant(n, x.dtype) for n in (0, 6)]
    return None if any(each.rank for each in bounds) else pointwise("Clip", x, *bounds)


def _threshold(node: Node) -> Node | None:
    return None if _number(node.inputs[2]) else _activation("ThresholdedRelu", "alpha")(node)


def _shrink(node: Node) -> Node | None:
    x, level = node.inputs[0], _number(node.inputs[1])
    bias = level if isinstance(node.op, activations.SoftShrink) else 0.0
    shrunk = pointwise("Shrink", x, lambd=level, bias=bias)
    return select(x.equals(x), shrunk, x) if level >= 0 else None  # It would make 0 of NaN.


def _softmax(node: Node) -> Node | None:
    type_, axes = type(node.op).__name__, node.op.axes
    return native(type_, node.spec, *node.inputs, axis=axes[0]) if len(axes) == 1 else None


def _batch_norm(node: Node) -> Node | None:
    x, *statistics = node.inputs
    axes = {channel_axis(each, x) for each in statistics if each.rank}
    if len(axes) != 1 or (axis := axes.pop()) is None:
        return None
    vectors = [views.broadcast(views.reshape(v, [v.size]), [x.shape[axis]]) for v in statistics]
    return _spatial("BatchNormalization", node, axis, *vectors, epsilon=node.op.epsilon)


def _pool(node: Node) -> Node | None:
    window, (x,) = node.op.window, node.inputs
    if is_open(window.sizes, window.strides) or len(window.sizes) != x.rank - 2:
        return None
    if is_open(*window.padding):
        space = x.shape[window.first : window.axes.stop]
        fits = is_same(window.padding, space, window.sizes, window.strides)
    else:
        fits = all(max(pair) < n for pair, n in zip(window.padding, window.sizes, strict=True))
    if not fits or max(window.dilations) > 1:
        return None
    settings = {"kernel_shape": window.sizes, "strides": window.strides, "padding": window.padding}
    channels = x.rank - 1 if window.first == 1 else 1
    return _spatial(type(node.op).__name__, node, channels, **settings)


def _spatial(
    type_: str, node: Node, axis: int, *more: Node, padding: Any = (), **named: Any
) -> Node:
    def make(x: Node, spec: Spec) -> Node:
        return Spatial(type_, spec, tuple(named.items()), padding)(x, *more)

    return with_channels_first(cast(node.inputs[0], node.dtype), axis, node, make)


def _resize(node: Node, opset: int) -> Node | None:
    op, x, filter_ = node.op, node.inputs[0], node.op.filter
    if not op.is_centred or filter_.method.startswith("lanczos"):
        return None
    if filter_.method == "nearest":
        return _nearest(node)
    if filter_.antialias and opset < 18:
        return None
    settings: dict[str, Any] = {"mode": filter_.method}
    settings |= {"antialias": 1, "exclude_outside": 1} if filter_.antialias else {}
    if filter_.method == "linear":
        return _spatial("Resize", node, 3, **settings)
    settings |= {"cubic_coeff_a": filter_.cubic_slope, "exclude_outside": 1}

    def make(first: Node, spec: Spec) -> Node:
        # ONNX Runtime would move the transposes inside, and has no cubic kernel for that order.
        planes = views.reshape(first, (1, math.prod(first.shape[:2]), *first.shape[2:]))
        shape = (*planes.shape[:2], *spec.shape[2:])
        resized = Spatial("Resize", Spec(shape, spec.dtype), tuple(settings.items()))(planes)
        return views.reshape(resized, spec.shape)

    return with_channels_first(cast(x, node.dtype), 3, node, make)


def _nearest(node: Node) -> Node:
    """Resize settles ties by the rounding of floats. Whole multiples have none."""
    x = node.inputs[0]
    pairs = zip(x.shape[1:3], node.shape[1:3], strict=True)
    if x.dtype == "float32" and all(new % old == 0 for old, new in pairs):
        return _spatial("Resize", node, 3, mode="nearest")
    for axis in node.op.axes:
        x = take(x, nearest_sources(x.shape[axis], node.shape[axis]), axis)
    return x


# With each, the first opset that has its op.
RULES: dict[type[ops.Op], tuple[int, _Translation]] = {
    activations.Celu: (12, _activation("Celu", "alpha")),
    activations.Clip: (13, _clip),
    activations.Elu: (6, _activation("Elu", "alpha")),
    activations.Gelu: (20, _activation("Gelu", approximate="none")),
    activations.HardShrink: (9, _shrink),
    activations.HardSigmoid: (6, _activation("HardSigmoid", alpha=1 / 6, beta=0.5)),
    activations.HardSilu: (14, _activation("HardSwish")),
    activations.LeakyRelu: (6, _activation("LeakyRelu", "alpha")),
    activations.LogSoftmax: (13, _softmax),
    activations.Relu6: (13, _clip),
    activations.Selu: (6, _activation("Selu", "alpha", "gamma")),
    activations.Silu: (24, _activation("Swish")),
    activations.SoftShrink: (9, _shrink),
    activations.Softplus: (1, _activation("Softplus")),
    activations.Softsign: (1, _activation("Softsign")),
    activations.TanhGelu: (20, _activation("Gelu", approximate="tanh")),
    activations.Threshold: (10, _threshold),
    ops.Add: (9, spellings.parametric_relu),
    ops.Divide: (1, spellings.global_pool),
    ops.Multiply: (18, spellings.mish),
    ops.Reduce: (1, spellings.global_pool),
    ops.Softmax: (13, _softmax),
    BatchNorm: (9, _batch_norm),
    AveragePool: (11, _pool),
    MaxPool: (11, _pool),
}


def as_layer(node: Node, opset: int) -> Node | None:
    if isinstance(node.op, Resize):
        return _resize(node, opset)
    since, rule = RULES.get(type(node.op), (math.inf, None))
    is_run = node.dtype != "float64" or isinstance(node.op, ops.Softmax | MaxPool)  # By runtimes.
    return (
        rule(node) if rule and opset >= since and dtypes.is_float(node.dtype) and is_run else None
    )
