"""Separable filters. What lies beyond an image's edge counts as zero."""

from __future__ import annotations

from typing import Any

from gingham.core import ops
from gingham.tensor import Tensor, apply
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.image.layout import as_batch
from keras_gingham.src.ops.numpy.elementary import exp
from keras_gingham.src.ops.numpy.joining import pad, stack
from keras_gingham.src.ops.numpy.operands import floats, integers, positions, widened


def _filtered(batch: Tensor, down: Tensor, across: Tensor) -> Tensor:
    for axis, weights in ((1, down), (2, across)):
        size = weights.shape[0]
        widths = [((size - 1) // 2, size // 2) if each == axis else (0, 0) for each in range(4)]
        windows = apply(ops.Windows(axis, size), pad(batch, widths))
        batch = (windows * weights.reshape(size, *[1] * (3 - axis))).sum(axis + 1)
    return batch


def bell(size: int, sigma: Tensor) -> Tensor:
    heights = exp(-0.5 * ((positions(size).astype(sigma.dtype) - (size - 1) / 2) / sigma) ** 2)
    return heights / heights.sum()


def gaussian_blur(
    images: Any, kernel_size: Any = (3, 3), sigma: Any = (1.0, 1.0), data_format: str | None = None
) -> Tensor:
    batch, layout = as_batch(images, data_format)
    wide, sizes = widened(floats(batch)[0]), integers(kernel_size)
    sigma = convert_to_tensor(sigma, wide.dtype).flatten()
    blurred = _filtered(wide, bell(sizes[0], sigma[0]), bell(sizes[-1], sigma[-1]))
    return layout.restore(blurred.astype(batch.dtype))


def sobel_edges(images: Any, data_format: str | None = None) -> Tensor:
    batch, layout = as_batch(images, data_format)
    (batch,) = floats(batch)
    wide = widened(batch)
    slope, smooth = (convert_to_tensor(taps, wide.dtype) for taps in ([-1, 0, 1], [1, 2, 1]))
    edges = stack([_filtered(wide, slope, smooth), _filtered(wide, smooth, slope)], 4)
    return layout.restore(edges.astype(batch.dtype))
