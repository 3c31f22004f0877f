"""Resampling on a regular grid, one axis at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham import dtypes, ops
from gingham.dtypes import DType
from gingham.errors import ShapeError
from gingham.ops import Node
from gingham.ops.composites.resized import Resized
from gingham.ops.reductions import accumulator
from gingham.tensor import Tensor, Trace, apply, is_tracing, scalar, untraced
from gingham.tensor.arithmetic import maximum, where
from gingham.tensor.context import context
from gingham.tensor.evaluation import SMALL_OP
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.image.layout import as_batch
from keras_gingham.src.ops.numpy.algebra import clip, floor
from keras_gingham.src.ops.numpy.elementary import sinc
from keras_gingham.src.ops.numpy.indexing import repeat
from keras_gingham.src.ops.numpy.joining import pad
from keras_gingham.src.ops.numpy.operands import (
    as_shape,
    floats,
    ordered_axes,
    positions,
    require_choice,
    sliced,
    widened,
)

_LEAST_TOTAL = 1e-4  # Weights that sum to less than this are only rounding errors.
_MOST_UNROLLED = 12  # With more taps, one gather and a reduction keep the graph smaller.


@dataclass(frozen=True)
class _Kernel:
    radius: int
    weight: Callable[[Tensor], Tensor]  # Of the distance, within the radius.


def _keys_cubic(distance: Tensor) -> Tensor:
    inner = (1.5 * distance - 2.5) * distance * distance + 1
    return where(distance < 1, inner, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2)


def _lanczos(radius: int) -> _Kernel:
    return _Kernel(radius, lambda distance: sinc(distance) * sinc(distance / radius))


_KERNELS = {
    **dict.fromkeys(("linear", "bilinear", "trilinear"), _Kernel(1, lambda distance: 1 - distance)),
    **dict.fromkeys(("cubic", "bicubic", "tricubic"), _Kernel(2, _keys_cubic)),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
}


def _taps(
    old: int, new: int, scale: Tensor, shift: Tensor, kernel: _Kernel, antialias: bool
) -> tuple[Tensor, Tensor]:
    """Return the positions that each new sample reads and their weights, both as `[tap, new]`."""
    centres = (positions(new).astype(scale.dtype) + 0.5 - shift) / scale - 0.5
    stretch = maximum(1 / scale, 1) if antialias else scalar(1, scale.dtype)
    reach = kernel.radius * stretch
    count = old if reach.traced_by else min(2 * math.ceil(min(float(reach), old)), old)
    first = clip(floor(centres - reach) + 1, 0, old - count).astype("int32")
    sources = first + positions(count, 1)
    distances = abs(centres - sources.astype(scale.dtype)) / stretch
    weights = where(distances < kernel.radius, kernel.weight(distances), 0)
    total = weights.sum(0)
    counts = (abs(total) > _LEAST_TOTAL) & (centres >= -0.5) & (centres <= old - 0.5)
    return sources, where(counts, weights / where(counts, total, 1), 0)


@functools.lru_cache(maxsize=256)
def _resizing_taps(
    old: int, new: int, method: str, antialias: bool, dtype: DType
) -> tuple[np.ndarray, ...]:
    """These depend on sizes alone, so a compiled step gets them as constants."""
    with untraced():
        scale, shift = scalar(new / old, dtype), scalar(0, dtype)
        return tuple(map(np.array, _taps(old, new, scale, shift, _KERNELS[method], antialias)))


def _blend(x: Tensor, axis: int, sources: Any, weights: Any, dtype: DType) -> Tensor:
    """Sum the weighted taps along an axis. Pixels become floats only once they are fetched."""
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))

    def weighted(tap: Any) -> Tensor:
        fetched = apply(ops.Gather(axis), x, convert_to_tensor(sources[tap]))
        return fetched.astype(dtype) * convert_to_tensor(weights[tap])

    if len(sources) > _MOST_UNROLLED:
        return weighted(...).sum(axis)
    return sum(map(weighted, range(1, len(sources))), weighted(0))


def _to_aspect_ratio(batch: Tensor, size: tuple[int, ...], fill_value: Any) -> Tensor:
    """Pad both ends of an axis with `fill_value`, or if that is None, crop them."""
    fitting = batch.shape[2] * size[0] // size[1], batch.shape[1] * size[1] // size[0]
    for axis, wanted in enumerate(fitting, 1):
        margin = abs(wanted - batch.shape[axis]) // 2
        if fill_value is None and wanted < batch.shape[axis]:
            start = (batch.shape[axis] - max(wanted, 1)) // 2
            batch = sliced(batch, axis, start, start + max(wanted, 1))
        elif fill_value is not None and wanted > batch.shape[axis]:
            widths = [(margin * (each == axis),) * 2 for each in range(4)]
            batch = pad(batch, widths, constant_values=fill_value)
    return batch


def resize(
    images: Any,
    size: Any,
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: Any = 0.0,
    data_format: str | None = None,
) -> Tensor:
    methods = ("bilinear", "nearest", "bicubic", "lanczos3", "lanczos5")
    require_choice("interpolation", interpolation, methods)
    require_choice("fill_mode", fill_mode, ("constant",))
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ValueError("Only one of `pad_to_aspect_ratio` & `crop_to_aspect_ratio` can be True.")
    (batch, layout), size = as_batch(images, data_format), as_shape(size)
    if len(size) != 2 or min(*size, *batch.shape[1:3]) < 1:
        raise ShapeError(f"Images of {batch.shape[1:3]} pixels cannot be resized to {size}.")
    if crop_to_aspect_ratio or pad_to_aspect_ratio:
        batch = _to_aspect_ratio(batch, size, fill_value if pad_to_aspect_ratio else None)
    dtype = batch.dtype if interpolation == "nearest" else dtypes.promote(batch.dtype, float)
    how = {"size": size, "interpolation": interpolation, "antialias": bool(antialias)}
    if context.is_exporting and not interpolation.startswith("lanczos"):
        op = Resized(interpolation, bool(antialias), size, functools.partial(_as_nodes, **how))  # type: ignore[arg-type]
        batch = apply(op, batch if interpolation == "nearest" else batch.astype(accumulator(dtype)))
    else:
        batch = _resized(batch, **how)
    return layout.restore(batch.astype(dtype))


def _as_nodes(images: Node, **how: Any) -> Node:
    with Trace().running() as trace:
        return _resized(Tensor(images, trace), **how).node


def _resized(batch: Tensor, size: tuple[int, ...], interpolation: str, antialias: bool) -> Tensor:
    # Rows are fetched whole, which is cheap, so that pass gets the larger of the two images.
    order = (1, 2) if size[0] < batch.shape[1] else (2, 1)
    changing = {axis: batch.shape[axis] for axis in order if batch.shape[axis] != size[axis - 1]}
    wide = accumulator(dtypes.promote(batch.dtype, float))
    batch = _on_common_canvas(batch, changing)
    for axis, old in changing.items():
        new = size[axis - 1]
        if interpolation == "nearest":
            batch = _nearest(batch, axis, old, new)
        else:
            taps = _resizing_taps(old, new, interpolation, antialias, wide)
            batch = _blend(batch, axis, taps[0], taps[1], wide)
    return batch


def _on_common_canvas(batch: Tensor, axes: Container[int]) -> Tensor:
    """Extend a single eager image along `axes` to powers of two, with pixels that are never read.

    Photographs come in thousands of sizes, and each would otherwise be compiled for.
    """
    is_on_host = batch.storage is not None and batch.storage.host is not None
    if len(batch) > 1 or batch.size <= SMALL_OP or not is_on_host or batch.is_taped or is_tracing():
        return batch
    extents = enumerate(batch.shape)
    spare = [(1 << (n - 1).bit_length()) - n if axis in axes else 0 for axis, n in extents]
    return convert_to_tensor(np.pad(batch, [(0, count) for count in spare]), batch.dtype)


def _nearest(batch: Tensor, axis: int, old: int, new: int) -> Tensor:
    if new % old == 0 and batch.shape[axis] == old:
        return repeat(batch, new // old, axis)
    sources = (2 * np.arange(new, dtype="int64") + 1) * old // (2 * new)
    return apply(ops.Gather(axis), batch, convert_to_tensor(sources))


def scale_and_translate(
    images: Any,
    output_shape: Any,
    scale: Any,
    translation: Any,
    spatial_dims: Any,
    method: str,
    antialias: bool = True,
) -> Tensor:
    require_choice("method", method, _KERNELS)
    (images,), shape = floats(images), as_shape(output_shape)
    result, axes = widened(images), ordered_axes(spatial_dims, images.ndim)
    scales, shifts = (convert_to_tensor(each, result.dtype) for each in (scale, translation))
    if len(shape) != images.ndim or not scales.shape == shifts.shape == (len(axes),):
        raise ShapeError(
            f"Scaling the axes {axes} of {images.shape} needs an extent for every axis, and a "
            f"scale and a translation for each of those: {shape}, {scales.shape}, {shifts.shape}."
        )
    for axis, factor, shift in zip(axes, scales, shifts, strict=True):
        taps = _taps(images.shape[axis], shape[axis], factor, shift, _KERNELS[method], antialias)
        result = _blend(result, axis, *taps, result.dtype)
    return result.astype(images.dtype)
