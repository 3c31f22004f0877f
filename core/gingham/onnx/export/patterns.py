"""Find the layers that ONNX has ops for, where a trace spells them out in primitives."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from gingham import dtypes, ops
from gingham.onnx.export.extents import Size, is_open
from gingham.onnx.export.native import Spatial, is_same, pointwise, with_channels_first
from gingham.ops import Node, Spec, views
from gingham.ops.node import Parameter, constant
from gingham.tensor.windows import Padding

# A pattern is an op's name with patterns for its inputs, a number, or a name for any node.
_GELU = ("multiply", "x", ("add", 0.5, ("multiply", 0.5, "odd")))
_CUBIC = ("multiply", "x", ("add", 1, ("multiply", 0.044715, ("multiply", "x", "x"))))
_ODD_PARTS = {
    "none": ("erf", ("multiply", "x", math.sqrt(0.5))),
    "tanh": ("tanh", ("multiply", _CUBIC, math.sqrt(2 / math.pi))),
}
_CAPPED_RELU = ("select", ("less_equal", "cap", "positive"), "cap", "positive")
_LEAKY_RELU = ("select", ("less_equal", 0, "x"), "x", ("multiply", "x", "slope"))
_STANDARDIZED = ("multiply", ("subtract", "x", "mean"), "factor")
_FACTOR = ("divide", "scale", ("sqrt", ("add", "variance", "epsilon")))


def match(node: Node, pattern: Any, **known: Node) -> dict[str, Node] | None:
    """Return the nodes that the pattern's names stand for, if it fits."""

    def fits(node: Node, pattern: Any) -> bool:
        if isinstance(pattern, str):
            return known.setdefault(pattern, node) is node
        if not isinstance(pattern, tuple):
            return math.isclose(number(node), pattern, rel_tol=1e-7)
        return node.op.name == pattern[0] and all(map(fits, node.inputs, pattern[1:]))

    return known if fits(node, pattern) else None


def number(node: Node) -> float:
    """Return a constant's value, or NaN, which passes no test."""
    return node.op.value if isinstance(node.op, ops.Constant) else math.nan


class Patterns:
    """A rule for `rewrite`."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._fixed: set[Node] = set()  # What follows from weights and constants alone.

    def __call__(self, node: Node) -> Node | None:
        is_input = isinstance(node.op, Parameter | Size) or is_open(node.shape)
        if self._fixed.issuperset(node.inputs) and not is_input:
            self._fixed.add(node)
        if isinstance(node.op, ops.Conv):
            return _convolution(node)
        if node in self._fixed or node.dtype not in dtypes.FLOATS:
            return None
        return self._activation(node) or _pool(node) or self._batch_norm(node) or self._bias(node)

    def _activation(self, node: Node) -> Node | None:
        if self._opset >= 20 and (found := match(node, _GELU)):
            for name, pattern in _ODD_PARTS.items():
                if match(found["odd"], pattern, x=found["x"]):
                    return pointwise("Gelu", found["x"], approximate=name)
        if (found := match(node, _LEAKY_RELU)) and math.isfinite(slope := number(found["slope"])):
            return pointwise("LeakyRelu", found["x"], alpha=slope)
        found = match(node, _CAPPED_RELU)
        if found and isinstance(found["positive"].op, ops.Relu) and number(found["cap"]) > 0:
            zero = constant(0, node.dtype)
            return pointwise("Clip", found["positive"].inputs[0], zero, found["cap"])
        return None

    def _channel_axis(self, values: Node, x: Node) -> int | None:
        """Return the axis of `x`, if there is one, for which `values` are fixed numbers."""
        axes = [axis for axis, n in enumerate(values.shape, x.rank - values.rank) if n != 1]
        fits = values in self._fixed and len(axes) == 1 and values.rank <= x.rank
        return axes[0] if fits and axes[0] and x.shape[axes[0]] == values.size else None

    def _batch_norm(self, node: Node) -> Node | None:
        if not (found := match(node, _STANDARDIZED)):
            return None
        x, mean, factor = found["x"], found["mean"], found["factor"]
        axis = self._channel_axis(mean, x)
        if axis is None or axis != self._channel_axis(factor, x):
            return None
        parts = match(factor, _FACTOR)
        if parts and number(parts["epsilon"]) >= 0:
            scale, variance, epsilon = parts["scale"], parts["variance"], number(parts["epsilon"])
        else:
            scale, variance, epsilon = factor, constant(1, x.dtype), 0.0
        vectors = [
            views.reshape(views.broadcast(each, factor.shape), [mean.size])
            for each in (scale, views.reshape(mean, factor.shape), variance)
        ]
        vectors.insert(1, views.full([mean.size], 0, x.dtype))

        def make(first: Node, spec: Spec) -> Node:
            return Spatial("BatchNormalization", spec, (("epsilon", epsilon),))(first, *vectors)

        return with_channels_first(x, axis, node, make)

    def _bias(self, node: Node) -> Node | None:
        """Give a convolution, or a batch norm, what is added to each of its channels."""
        if not isinstance(node.op, ops.Add):
            return None
        y, bias = node.inputs
        source, order = y, list(range(y.rank))
        while isinstance(source.op, ops.Transpose):
            source, order = source.inputs[0], [source.op.axes[axis] for axis in order]
        kind = source.op.type if isinstance(source.op, Spatial) else ""
        if not kind.startswith(("Conv", "Batch")) or self._channel_axis(bias, y) != order.index(1):
            return None
        vector, inputs = views.reshape(bias, [bias.size]), source.inputs
        if inputs[2:] and match(inputs[2], ("broadcast", 0)) is None:
            vector = inputs[2] + vector
        result = source.op(*inputs[:2], vector, *inputs[3:])
        return views.transpose(result, order)


def _convolution(node: Node) -> Node:
    op, (x, kernel) = node.op, node.inputs
    rank, channels = len(op.strides), x.rank - 1
    window = {"kernel_shape": kernel.shape[:rank], "dilations": op.dilations, "group": op.groups}
    reaches = [(n - 1) * step + 1 for n, step in zip(kernel.shape, op.dilations, strict=False)]
    cuts = [(n - 1 - low, n - 1 - high) for n, (low, high) in zip(reaches, op.padding, strict=True)]
    is_transposed = max(op.spread) > 1 and max(op.strides) == op.groups == 1
    pairs = zip(cuts, op.spread, strict=True)
    is_fixed = not is_open(*op.padding)
    if is_transposed and is_fixed and all(low >= 0 and high > -step for (low, high), step in pairs):
        type_, padding = "ConvTranspose", tuple([(low, max(high, 0)) for low, high in cuts])
        window |= {"strides": op.spread, "output_padding": tuple([max(-h, 0) for _, h in cuts])}
        kernel = views.transpose(views.reverse(kernel, range(rank)), (rank, rank + 1, *range(rank)))
    elif max(op.spread) > 1 or (
        min(map(min, op.padding)) < 0
        if is_fixed
        else max(op.dilations) > 1 or not is_same(op.padding, x.shape[1:-1], reaches, op.strides)
    ):
        spans = zip(x.shape[1:-1], op.spread, op.padding, strict=True)
        shape = (x.shape[0], *[(n - 1) * step + 1 + sum(p) for n, step, p in spans], x.shape[-1])
        starts = (0, *[low for low, _ in op.padding], 0)
        placed = views.place(views.dilate(x, (1, *op.spread, 1)), starts, shape)
        return replace(op, padding=((0, 0),) * rank, spread=(1,) * rank)(placed, kernel)
    else:
        type_, padding = "Conv", op.padding
        window["strides"] = op.strides
        kernel = views.transpose(kernel, (rank + 1, rank, *range(rank)))

    def make(first: Node, spec: Spec) -> Node:
        return Spatial(type_, spec, tuple(window.items()), padding)(first, kernel)

    return with_channels_first(x, channels, node, make)


def _windows_under(node: Node, kind: str) -> tuple[Node, list[ops.Windows]] | None:
    """Return the input and the windows of a reduction over one window on each spatial axis."""
    if not (isinstance(node.op, ops.Reduce) and node.op.kind == kind):
        return None
    x, windows = node.inputs[0], list[ops.Windows]()
    while isinstance(x.op, ops.Windows):
        x, windows = x.inputs[0], [x.op, *windows]
    if any(is_open((each.size, each.stride)) for each in windows):
        return None
    if not windows or len(windows) != x.rank - 2 or windows[0].axis not in (1, 2):
        return None
    axes = tuple(range(windows[0].axis + 1, windows[0].axis + 2 * len(windows), 2))
    is_plain = all(w.dilation == 1 and w.axis + 1 == a for w, a in zip(windows, axes, strict=True))
    return (x, windows) if is_plain and node.op.axes == axes else None


def _pool(node: Node) -> Node | None:
    if found := _windows_under(node, "max"):
        return _pooled("MaxPool", node, *found, fill=dtypes.lowest(node.dtype))
    if not isinstance(node.op, ops.Multiply | ops.Divide):
        return None
    if not (found := _windows_under(node.inputs[0], "sum")):
        return None
    (x, windows), other = found, node.inputs[1]
    if isinstance(node.op, ops.Multiply):
        is_mean = match(other, 1 / math.prod(window.size for window in windows)) is not None
        return _pooled("AveragePool", node, x, windows, fill=math.nan) if is_mean else None
    ones, own_windows = _windows_under(other, "sum") or (other, [])
    if isinstance(ones.op, ops.Pad) and ones.op == x.op and number(ones.inputs[1]) == 0:
        ones, fill = ones.inputs[0], 0.0
    else:
        fill = math.nan
    if own_windows != windows or match(ones, ("broadcast", 1)) is None:
        return None
    return _pooled("AveragePool", node, x, windows, fill)


def _pooled(
    type_: str, node: Node, x: Node, windows: list[ops.Windows], fill: float
) -> Node | None:
    """Padding with `fill`, which takes no part in the result, becomes the pool's own."""
    first, sizes = windows[0].axis, tuple([window.size for window in windows])
    strides = tuple([window.stride for window in windows])
    padding: Padding = ((0, 0),) * len(windows)
    if isinstance(x.op, ops.Pad) and number(x.inputs[1]) == fill:
        own = x.op.widths[first : first + len(windows)]
        if is_open(*own):
            fits = is_same(own, x.inputs[0].shape[first : first + len(windows)], sizes, strides)
        else:
            fits = all(max(pair) < size for pair, size in zip(own, sizes, strict=True))
        if not fits or sum(map(sum, own)) != sum(map(sum, x.op.widths)):
            return None
        x, padding = x.inputs[0], own

    def make(source: Node, spec: Spec) -> Node:
        settings = ("kernel_shape", sizes), ("strides", strides)
        return Spatial(type_, spec, settings, padding)(source)

    return with_channels_first(x, x.rank - 1 if first == 1 else 1, node, make)
