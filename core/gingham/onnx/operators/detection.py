"""The ops of detectors: suppression of boxes, regions' features, and deformable convolution."""

from __future__ import annotations

import functools
import itertools
import math
from operator import and_
from typing import Any, Literal

import numpy as np

from gingham.core import ops
from gingham.core.ops.composites.suppression import Suppress
from gingham.errors import ShapeError
from gingham.numerics import arithmetic, arrays
from gingham.numerics.arguments import positions, widened
from gingham.numerics.arithmetic import where
from gingham.numerics.subscripts import flat_index
from gingham.onnx.elements import constant
from gingham.onnx.operators.convolution import channels_first, channels_last, convolution_op
from gingham.onnx.operators.indexing import checked
from gingham.onnx.operators.registry import integer, operator, values
from gingham.onnx.operators.shapes import concatenate
from gingham.onnx.structure import Call
from gingham.tensor import Tensor, apply, scalar


@operator("gingham.Survivors")
def survivors(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    most_overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    """The part of NonMaxSuppression that has a fixed shape. `preparing` splits it off."""
    ends = arrays.swapaxes(boxes.astype("float32"), 1, 2)
    one, other = ends[:, :2], ends[:, 2:]
    one, other = (one - other / 2, one + other / 2) if center_point_box else (one, other)
    lows, highs = arithmetic.minimum(one, other), arithmetic.maximum(one, other)
    corners = concatenate([lows, highs, (highs - lows).prod(1, keepdims=True)], 1)
    floor = -math.inf if least_score is None else least_score.reshape(())
    marks = where(scores > floor, scores.astype("float32"), -math.inf)
    limit = scalar(0, "float32") if most_overlap is None else most_overlap.reshape(())
    count = 0 if most is None else min(max(integer(most), 0), scores.shape[2])
    return apply(Suppress(count), corners, marks, limit.astype("float32"))


@operator("NonMaxSuppression", on_host=True)
def listed(chosen: Tensor) -> Tensor:
    image, label, _ = places = np.nonzero(values(chosen) >= 0)
    return constant(np.array([image, label, values(chosen)[places]], "int64").T.copy())


def _corners(pixels: Tensor, images: Tensor, places: list[Tensor]) -> list[Tensor]:
    """Return the weighted corners around `places` in `[image, *space, channel]`. Outside is 0."""
    space, terms = pixels.shape[1:-1], []
    rows, floors = pixels.reshape(-1, pixels.shape[-1]), [apply(ops.Floor(), x) for x in places]
    for steps in itertools.product((0, 1), repeat=len(places)):
        near = [floor + step for floor, step in zip(floors, steps, strict=True)]
        inside = [(n >= 0) & (n < extent) for n, extent in zip(near, space, strict=True)]
        gaps = [1 - abs(place - n) for place, n in zip(places, near, strict=True)]
        index = flat_index([images, *[n.astype("int32") for n in near]], [*pixels.shape[:-1]])
        term = apply(ops.Gather(), rows, index) * math.prod(gaps[1:], start=gaps[0])[..., None]
        terms.append(where(functools.reduce(and_, inside)[..., None], term, 0))
    return terms


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: Literal["", "half_pixel", "output_half_pixel"] = "",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    call: Call,
) -> Tensor:
    """Samples are `[region, row, its sample, column, its sample]`, as many as any region needs."""
    usual = "half_pixel" if call.opset >= 16 else "output_half_pixel"
    is_centred = (coordinate_transformation_mode or usual) == "half_pixel"
    ends = widened(regions) * spatial_scale - 0.5 * is_centred
    places, insides, counted, count = [], [], [], 1
    for axis, (bins, extent) in enumerate(
        zip((output_height, output_width), x.shape[2:], strict=True)
    ):
        start, stop = (ends[:, n - axis].reshape(-1, 1, 1, 1, 1) for n in (1, 3))
        step = (stop - start if is_centred else arithmetic.maximum(stop - start, 1)) / bins
        samples: Any = sampling_ratio if sampling_ratio > 0 else apply(ops.Ceil(), step)
        most = max(int(np.nan_to_num(values(samples)).max(initial=0)), 1)
        if most > 64 * extent + sampling_ratio:
            raise ShapeError(f"A region is {most * bins:,} long, in an image of {extent}.")
        cell, sample = positions(bins, 3 - 2 * axis), positions(most, 2 - 2 * axis)
        place = start + cell.astype(step.dtype) * step + (sample + 0.5) * step / samples
        places.append(arrays.clip(place, 0, extent - 1))
        insides.append((place >= -1) & (place <= extent))
        counted.append(sample < samples)
        count = count * samples
    images = checked(images, x.shape[0]).reshape(-1, 1, 1, 1, 1)
    terms = _corners(channels_last(widened(x)), images, places)
    is_counted, is_inside = (functools.reduce(and_, each)[..., None] for each in (counted, insides))
    if mode == "max":  # Of the weighted corners, as in ONNX Runtime and the standard's reference.
        peaks = where(is_inside, functools.reduce(arithmetic.maximum, terms), 0)
        y = where(is_counted, peaks, -math.inf).max((2, 4))
        y = y if isinstance(count, int) else where(is_counted.any((2, 4)), y, 0)
    else:
        sums = where(is_counted & is_inside, sum(terms[1:], terms[0]), 0).sum((2, 4))
        y = sums / (count if isinstance(count, int) else arithmetic.maximum(count, 1)[:, :, 0])
    return channels_first(y.astype(x.dtype))


@operator("DeformConv", like=convolution_op)
def deformed_conv(
    x: Tensor,
    kernel: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    offset_group: int = 1,
    **window: Any,
) -> Tensor:
    """Samples are `[batch, *space, tap, group of offsets, channel]`."""
    op, (filters, channels, *sizes) = convolution_op(x, kernel, **window), kernel.shape
    batch, rank, space, taps = x.shape[0], len(sizes), offsets.shape[2:], math.prod(sizes)

    def by_tap(table: Tensor) -> Tensor:
        grouped = channels_last(widened(table)).reshape(batch, *space, offset_group, taps, -1)
        return arrays.swapaxes(grouped, -2, -3)

    places, moves = [], by_tap(offsets)
    for axis, tap in enumerate(np.indices(sizes, "int32").reshape(rank, taps, 1)):
        first = positions(space[axis], rank + 1 - axis) * op.strides[axis] - op.padding[axis][0]
        regular = first + constant(tap * op.dilations[axis])
        places.append(regular.astype(moves.dtype) + moves[..., axis])
    pixels = channels_last(widened(x).reshape(batch * offset_group, -1, *x.shape[2:]))
    images = positions(batch, rank + 2) * offset_group + positions(offset_group)
    terms = _corners(pixels, images, places)
    samples = sum(terms[1:], terms[0])
    samples = samples if mask is None else samples * by_tap(mask)
    y = apply(
        ops.Dot("ptgc", "gfct", "pgf"),
        samples.astype(x.dtype).reshape(-1, taps, op.groups, channels),
        kernel.reshape(op.groups, filters // op.groups, channels, taps),
    ).reshape(batch, *space, filters)
    return channels_first(y if bias is None else y + bias)
