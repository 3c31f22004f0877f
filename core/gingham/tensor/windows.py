"""The sliding windows of convolutions, pools and patches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gingham import ops
from gingham.ops.graph import ancestors
from gingham.tensor.state import state_of
from gingham.tensor.tensor import Tensor, apply, scalar

Padding = tuple[tuple[int, int], ...]


def same_padding(space: Sequence[int], reaches: Sequence[int], strides: Sequence[int]) -> Padding:
    """Return the padding that gives one window for each stride. An odd element goes at the end."""
    totals = [
        max(reach - 1 - (extent - 1) % stride, 0)
        for extent, reach, stride in zip(space, reaches, strides, strict=True)
    ]
    return tuple([(total // 2, total - total // 2) for total in totals])


def windows(
    x: Tensor,
    axes: range,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    fill: float,
    dilations: Sequence[int] | None = None,
) -> Tensor:
    """Replace each of `axes` by two: the windows along it, and the positions in a window."""
    if any(map(any, padding)):
        widths = ((0, 0),) * axes.start + padding + ((0, 0),) * (x.ndim - axes.stop)
        x = apply(ops.Pad(widths), x, scalar(fill, x.dtype))
    settings = zip(sizes, strides, dilations or [1] * len(axes), strict=True)
    for number, setting in enumerate(settings):
        x = apply(ops.Windows(axes.start + 2 * number, *setting), x)
    return x


def is_weight(kernel: Any) -> bool:
    """Whether a filter is learnt. Others, such as a box of ones, often look for exact zeros."""
    if not isinstance(kernel, Tensor):
        return state_of(kernel) is not None
    if kernel.is_taped or kernel.traced_by is None:
        return kernel.is_taped
    return kernel.traced_by.any_is_read(ancestors([kernel.node]))
