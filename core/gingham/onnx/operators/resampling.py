"""Resizing, and sampling at given coordinates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce
from operator import and_
from typing import Any, Literal, NamedTuple

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.extents import deferred, example_of, is_open
from gingham.errors import LimitError
from gingham.library.resizing import Filter, Resize
from gingham.numerics import arrays
from gingham.numerics.arguments import ordered_axes, positions, widened
from gingham.numerics.arithmetic import where
from gingham.numerics.subscripts import flat_index
from gingham.onnx.limits import MOST_CORNERS
from gingham.onnx.operators.convolution import channels_first, channels_last
from gingham.onnx.operators.registry import integers, operator, values
from gingham.onnx.structure import Call
from gingham.onnx.tables import tables
from gingham.tensor import Tensor, apply
from gingham.tensor.tensor import build

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_TIE = 1e-6  # A scale such as 0.3 was rounded to float32, which moves a tie by about so much.
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _centres(mode: Coordinates, old: int, new: int, scale: float, crop: np.ndarray) -> np.ndarray:
    """Return where in the old axis each new element lies."""
    own = np.arange(new)
    match mode:
        case "pytorch_half_pixel" if new == 1:
            return np.zeros(1)
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + (own + 0.5) / scale - 0.5
        case "align_corners":
            return own * (old - 1) / max(new - 1, 1)
        case "asymmetric":
            return own / scale
        case "tf_half_pixel_for_nn":
            return (own + 0.5) / scale
        case "tf_crop_and_resize":
            return (np.linspace(crop[0], crop[1], new) if new > 1 else crop.mean(keepdims=True)) * (
                old - 1
            )
    return (own + 0.5) / scale - 0.5


class _Sampling(NamedTuple):
    """All that the tables for one axis depend on, but its extents and scale."""

    coordinates: Coordinates
    crop: tuple[float, float]
    filter: Filter
    rounding: Rounding
    dtype: dtypes.DType


def _tables(old: int, new: int, factor: float, how: _Sampling) -> list[np.ndarray]:
    """Return which new elements lie inside the old ones, and then the tables of `Resize`."""
    centres = _centres(how.coordinates, old, new, factor, np.array(how.crop))
    inside = (centres >= 0) & (centres <= old - 1)
    if how.filter.method == "nearest":
        return [inside, _ROUNDINGS[how.rounding](centres.astype("float32")).astype("int32")]
    sources, weights = how.filter.tables(old, centres, factor)
    return [inside, sources, weights.astype(how.dtype)]


def _table_specs(old: int, new: int, factor: float, how: _Sampling) -> list[ops.Spec]:
    if how.filter.method == "nearest":
        return [ops.Spec((new,), "bool"), ops.Spec((new,), "int32")]
    stretch = max(1 / factor, 1) if how.filter.antialias else 1
    shape = how.filter.taps(old, stretch).count, new
    return [ops.Spec((new,), "bool"), ops.Spec(shape, "int32"), ops.Spec(shape, how.dtype)]


def _moves_nothing(old: int, new: int, factor: float, how: _Sampling) -> bool:
    extent, scale = example_of(old), example_of(factor)
    centres = partial(_centres, how.coordinates, extent, extent, scale, np.array(how.crop))
    return old == new and np.array_equal(centres(), np.arange(extent))


def _for_weighing(x: Tensor) -> Tensor:
    """Return floats that hold every value of `x`."""
    if dtypes.is_float(x.dtype):
        return widened(x)
    return x.astype("float32" if x.itemsize < 4 else "float64")


def _rounded(x: Tensor, dtype: dtypes.DType) -> Tensor:
    """Return the nearest value of `dtype`. A cast saturates."""
    is_cut = dtypes.is_float(x.dtype) and not dtypes.is_float(dtype)
    return (arrays.round(x) if is_cut else x).astype(dtype)


def _scaled(old: int, factor: float) -> int:
    """In float32, as in ONNX Runtime. Where that is exact, an open extent keeps a plain formula."""
    times, parts = factor.as_integer_ratio()
    if is_open([old]) and old * times < 2**24 and min(times, parts) == 1:
        return old * times // parts
    return deferred(_in_float32, old, factor)


def _in_float32(old: int, factor: float) -> int:
    return int(np.float32(old) * np.float32(factor))


def _sizes_and_scales(
    olds: list[int], scales: Any, sizes: Tensor | None, policy: str
) -> tuple[list[int], list[float]]:
    if sizes is None or not sizes.size:
        factors = values(scales).astype("float32").tolist()
        return [_scaled(*pair) for pair in zip(olds, factors, strict=True)], factors
    news = integers(sizes)
    factors = [1.0 if new is old else new / old for new, old in zip(news, olds, strict=True)]
    if policy == "stretch":
        return news, factors
    factor = (min if policy == "not_larger" else max)(factors)
    return [math.trunc(old * factor + 0.5) for old in olds], [factor] * len(olds)


@operator("Resize", "Upsample", since=7)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Any = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    call: Call,
) -> Tensor:
    coordinates, dtype = coordinate_transformation_mode, x.dtype
    if is_old := call.opset < 11:
        scales, coordinates = roi if scales is None else scales, "asymmetric"
    along = ordered_axes(range(x.ndim) if axes is None else axes, x.ndim)
    olds = [x.shape[axis] for axis in along]
    news, factors = _sizes_and_scales(olds, scales, sizes, keep_aspect_ratio_policy)
    is_cropped = coordinates == "tf_crop_and_resize"
    if (mode == "linear" or coordinates == "asymmetric") and not is_cropped and news == olds:
        return x  # PyTorch and ONNX Runtime ignore a scale that is too near 1 to add a pixel.
    crops = values(roi if is_cropped else [0, 0] * len(along))
    if mode != "nearest":
        x = _for_weighing(x)
    filter_, inside = Filter(mode, bool(antialias), bool(exclude_outside), cubic_coeff_a), []
    plans = list(zip(along, olds, news, factors, crops.reshape(2, -1).T.tolist(), strict=True))
    # As in Pillow and ONNX Runtime, antialiased integers are rounded along each axis, last first.
    rounds_each = antialias and mode != "nearest" and not dtypes.is_float(dtype)
    for axis, old, new, factor, crop in sorted(plans)[::-1] if rounds_each else plans:
        is_shrunk = is_old and factor < 1
        rounding: Rounding = "ceil" if is_shrunk else "floor" if is_old else nearest_mode
        given = old, new, factor, _Sampling(coordinates, tuple(crop), filter_, rounding, x.dtype)
        if _moves_nothing(*given):
            continue
        flags, *taps = tables(_table_specs(*given), _tables, *given)
        if is_cropped:
            inside.append(flags.reshape(-1, *[1] * (x.ndim - 1 - axis)))
        may_unroll = not is_open(taps[0].shape[:-1])
        x = apply(Resize((axis,), (new,), filter_, may_unroll=may_unroll), x, *taps)
        x = apply(ops.Floor(), x + 0.5).astype(dtype).astype(x.dtype) if rounds_each else x
    for flags in inside:
        x = where(flags, x, extrapolation_value)
    return _rounded(x, dtype)


def _reflected(x: Tensor, low: float, high: float) -> Tensor:
    span = high - low
    return high - abs(abs(x - low) % (2 * span) - span) if span else x * 0


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    batch, channels, *space = x.shape
    margin, is_cubic = 0 if align_corners else 0.5, mode.endswith("cubic")
    filter_ = Filter(mode.removeprefix("bi"), cubic_slope=-0.75)

    def folded(place: Tensor, extent: int) -> Tensor:
        if padding_mode == "reflection":
            place = _reflected(place, -margin, extent - 1 + margin)
        return place if padding_mode == "zeros" else arrays.clip(place, 0, extent - 1)

    def taps(place: Tensor, extent: int) -> list[tuple[Tensor, Tensor, Tensor]]:
        place = (place + 1) * ((extent - 1) / 2 + margin) - margin
        place = place if is_cubic else folded(place, extent)
        if mode == "nearest":
            weighted = [(arrays.round(place), place * 0 + 1)]
        else:
            near = [apply(ops.Floor(), place) + n for n in ((-1, 0, 1, 2) if is_cubic else (0, 1))]
            gaps = [abs(place - each) for each in near]
            weights = [build(filter_.weight, gap) for gap in gaps]
            weighted = [(folded(n, extent), w) for n, w in zip(near, weights, strict=True)]
        return [(n.astype("int32"), w, (n >= 0) & (n < extent)) for n, w in weighted]

    pixels, rows = channels_last(x).reshape(-1, channels), positions(batch, len(space))
    per_axis = [taps(widened(grid)[..., -1 - axis], n) for axis, n in enumerate(space)]
    if (corners := math.prod(map(len, per_axis))) > MOST_CORNERS:
        raise LimitError(f"A sample weighs {corners:,} pixels. gingham's limit is {MOST_CORNERS}.")
    total: Any = 0
    for corner in itertools.product(*per_axis):
        places, weights, insides = zip(*corner, strict=True)
        fetched = apply(ops.Gather(), pixels, flat_index([rows, *places], [batch, *space]))
        term = math.prod([each[..., None] for each in weights], start=fetched)
        total = total + where(reduce(and_, insides)[..., None], term, 0)
    return channels_first(total.astype(x.dtype))
