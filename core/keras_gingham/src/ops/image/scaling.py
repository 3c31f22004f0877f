"""Resampling on a regular grid, one axis at a time."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.core.extents import example_of, is_open
from gingham.core.ops import Graph
from gingham.core.ops.reductions import accumulator
from gingham.errors import ShapeError
from gingham.library.resizing import Filter, Resize, nearest_sources
from gingham.numerics.arithmetic import maximum, where
from gingham.tensor import Tensor, apply, as_tensor, build, is_tracing, scalar
from gingham.tensor.context import context
from gingham.tensor.evaluation import SMALL_OP
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.image.layout import as_batch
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

_METHODS = {
    **dict.fromkeys(("linear", "bilinear", "trilinear"), "linear"),
    **dict.fromkeys(("cubic", "bicubic", "tricubic"), "cubic"),
    **{name: name for name in ("lanczos3", "lanczos5")},
}


@functools.lru_cache(maxsize=256)
def _tables(old: int, new: int, filter_: Filter, dtype: DType) -> list[np.ndarray]:
    if filter_.method == "nearest":
        return [Graph((), [nearest_sources(old, new)]).evaluate([])[0].astype("int32")]
    scale = np.dtype(dtype).type(new / old)
    return filter_.tables(old, (np.arange(new, dtype=dtype) + 0.5) / scale - 0.5, scale)


def _tables_for_any_size(old: int, new: int, filter_: Filter, dtype: DType) -> list[Tensor]:
    """As `_tables`, but worked out by the step."""
    if filter_.method == "nearest":
        return [build(lambda: nearest_sources(old, new)).astype("int32")]
    centres = (positions(new).astype(dtype) + 0.5) / scalar(new / old, dtype) - 0.5
    stretch = old / new if filter_.antialias and old > new else 1
    return apply(filter_.taps(old, stretch), centres.astype(dtype), scalar(stretch, dtype))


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
    if len(size) != 2 or any(extent < 1 for extent in (*size, *batch.shape[1:3])):
        raise ShapeError(f"Images of {batch.shape[1:3]} pixels cannot be resized to {size}.")
    if crop_to_aspect_ratio or pad_to_aspect_ratio:
        batch = _to_aspect_ratio(batch, size, fill_value if pad_to_aspect_ratio else None)
    dtype = batch.dtype if interpolation == "nearest" else dtypes.promote(batch.dtype, float)
    filter_ = Filter(_METHODS.get(interpolation, "nearest"), bool(antialias))
    return layout.restore(_resized(batch, size, filter_, accumulator(dtype)).astype(dtype))


def _resized(batch: Tensor, size: tuple[int, ...], filter_: Filter, dtype: DType) -> Tensor:
    may_vary = is_open(size, batch.shape[1:3]) if context.is_exporting else context.has_open_extents
    if may_vary and context.is_exporting and not filter_.method.startswith("lanczos"):
        # A file's Resize needs no tables.
        pixels = batch if filter_.method == "nearest" else batch.astype(dtype)
        return apply(Resize((1, 2), size, filter_, is_centred=True), pixels)
    # Rows are fetched whole, which is cheap, so that pass gets the larger of the two images.
    order = (1, 2) if example_of(size[0]) < example_of(batch.shape[1]) else (2, 1)
    news = {axis: size[axis - 1] for axis in order if batch.shape[axis] != size[axis - 1]}
    make = _tables_for_any_size if may_vary else _tables
    tables = [t for axis, n in news.items() for t in make(batch.shape[axis], n, filter_, dtype)]
    canvas, may_unroll = _on_common_canvas(batch, news), not (may_vary and filter_.antialias)
    op = Resize((*news,), (*news.values(),), filter_, canvas is batch, may_unroll)
    given = [as_tensor(table, dtypes.name_of(table.dtype)) for table in tables]
    return apply(op, canvas, *given) if news else batch


def _on_common_canvas(batch: Tensor, axes: Container[int]) -> Tensor:
    """Extend a single eager image along `axes` to powers of two, with pixels that are never read.

    Photographs come in thousands of sizes, and each would otherwise be compiled for.
    """
    is_on_host = batch.storage is not None and batch.storage.host is not None
    if is_tracing() or len(batch) > 1 or batch.size <= SMALL_OP or not is_on_host or batch.is_taped:
        return batch
    extents = enumerate(batch.shape)
    spare = [(1 << (n - 1).bit_length()) - n if axis in axes else 0 for axis, n in extents]
    return convert_to_tensor(np.pad(batch, [(0, count) for count in spare]), batch.dtype)


def scale_and_translate(
    images: Any,
    output_shape: Any,
    scale: Any,
    translation: Any,
    spatial_dims: Any,
    method: str,
    antialias: bool = True,
) -> Tensor:
    require_choice("method", method, _METHODS)
    (images,), shape = floats(images), as_shape(output_shape)
    result, axes = widened(images), ordered_axes(spatial_dims, images.ndim)
    scales, shifts = (convert_to_tensor(each, result.dtype) for each in (scale, translation))
    if len(shape) != images.ndim or not scales.shape == shifts.shape == (len(axes),):
        raise ShapeError(
            f"Scaling the axes {axes} of {images.shape} needs an extent for every axis, and a "
            f"scale and a translation for each of those: {shape}, {scales.shape}, {shifts.shape}."
        )
    filter_ = Filter(_METHODS[method], antialias)
    for axis, factor, shift in zip(axes, scales, shifts, strict=True):
        old, new = images.shape[axis], shape[axis]
        centres = (positions(new).astype(result.dtype) + 0.5 - shift) / factor - 0.5
        stretch = maximum(1 / factor, 1) if antialias else scalar(1, result.dtype)
        taps = filter_.taps(old, old if stretch.traced_by else float(stretch))
        sources, weights = apply(taps, centres, stretch)
        weights = where((centres >= -0.5) & (centres <= old - 0.5), weights, 0)
        result = apply(Resize((axis,), (new,), filter_), result, sources, weights)
    return result.astype(images.dtype)
