"""Convolutions as ONNX has them: channels first, and with their biases."""

from __future__ import annotations

from dataclasses import replace

from gingham.core import ops
from gingham.core.extents import is_open
from gingham.core.ops import Node, Spec, views
from gingham.onnx.export.native import Spatial, channel_axis, is_same, with_channels_first


def with_bias(y: Node, bias: Node) -> Node | None:
    """Return `y + bias` as one op, if `y` is a convolution's and `bias` is for its channels."""
    source, order = y, list(range(y.rank))
    while isinstance(source.op, ops.Transpose):
        source, order = source.inputs[0], [source.op.axes[axis] for axis in order]
    is_bare = isinstance(source.op, Spatial) and source.op.type.startswith("Conv")
    if not is_bare or source.inputs[2:] or channel_axis(bias, y) != order.index(1):
        return None
    return views.transpose(source.op(*source.inputs, views.reshape(bias, [bias.size])), order)


def convolution(node: Node) -> Node:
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
