"""Resampling at computed coordinates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gingham.core import dtypes, ops
from gingham.core.ops.reductions import accumulator
from gingham.core.ops.views import row_major
from gingham.errors import ShapeError
from gingham.numerics.arithmetic import where
from gingham.numerics.einsum import einsum
from gingham.tensor import Tensor, apply, scalar
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.image.filters import gaussian_blur
from keras_gingham.src.ops.image.layout import as_batch
from keras_gingham.src.ops.numpy.algebra import clip, floor, trunc
from keras_gingham.src.ops.numpy.joining import pad
from keras_gingham.src.ops.numpy.operands import floats, positions, require_choice, widened
from keras_gingham.src.ops.numpy.products import cross

_INTERPOLATIONS = ("nearest", "bilinear")  # By their order.
_FILL_MODES = ("constant", "nearest", "wrap", "mirror", "reflect")


def _rounded(x: Tensor) -> Tensor:
    """Round halves away from zero."""
    return trunc(x + where(x < 0, -0.5, 0.5))


def _folded(place: Tensor, extent: int, fill_mode: str) -> Tensor:
    """Return the index that a whole-numbered float reads. Floats divide faster than integers."""
    periods = {"wrap": extent, "mirror": 2 * extent - 2, "reflect": 2 * extent}
    if period := periods.get(fill_mode):
        place = place - floor((place + 0.5) / period) * period
        if fill_mode != "wrap":
            place = where(place < extent, place, period - (fill_mode == "reflect") - place)
    return clip(place.astype("int32"), 0, extent - 1)


def _sample(
    batch: Tensor, coordinates: Sequence[Tensor], order: int, fill_mode: str, fill_value: Any
) -> Tensor:
    """Read `[batch, *space, channels]` at coordinates that broadcast to `[batch, *places]`."""
    require_choice("fill_mode", fill_mode, _FILL_MODES)
    space, strides = batch.shape[1:-1], row_major(batch.shape[:-1])
    pixels = batch.reshape(math.prod(batch.shape[:-1]), batch.shape[-1])
    dtype = accumulator(dtypes.promote(batch.dtype, float)) if order else batch.dtype
    fill = convert_to_tensor(fill_value, dtype)
    # The corners of the cell around each place: where each is stored, and whether it exists.
    corners = [
        (positions(batch.shape[0], coordinates[0].ndim - 1) * strides[0], scalar(True, "bool"))
    ]
    for place, extent, stride in zip(coordinates, space, strides[1:], strict=True):
        wholes = [floor(place), floor(place) + 1] if order else [_rounded(place)]
        sides = [(_folded(n, extent, fill_mode) * stride, (n >= 0) & (n < extent)) for n in wholes]
        corners = [(at + step, inside & fits) for at, inside in corners for step, fits in sides]
    values = []
    for at, inside in corners:
        value = apply(ops.Gather(), pixels, at).astype(dtype)
        values.append(where(inside[..., None], value, fill) if fill_mode == "constant" else value)
    for place in reversed(coordinates if order else []):
        share = (place - floor(place)).astype(dtype)[..., None]
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [before * (1 - share) + after * share for before, after in pairs]
    is_rounded = order and not dtypes.is_float(batch.dtype)
    return (_rounded(values[0]) if is_rounded else values[0]).astype(batch.dtype)


def map_coordinates(
    inputs: Any, coordinates: Any, order: int, fill_mode: str = "constant", fill_value: Any = 0.0
) -> Tensor:
    inputs, coordinates = convert_to_tensor(inputs), widened(floats(coordinates)[0])
    if coordinates.shape[:1] != (inputs.ndim,):
        raise ShapeError(
            "First dim of `coordinates` must be the same as the rank of `inputs`. "
            f"Received: inputs.shape={inputs.shape}, coordinates.shape={coordinates.shape}"
        )
    if coordinates.ndim < 2:
        raise ShapeError(f"Invalid coordinates: expected at least rank 2, not {coordinates.shape}.")
    require_choice("order", order, (0, 1))
    places = list(coordinates[:, None])
    return _sample(inputs[None, ..., None], places, order, fill_mode, fill_value)[0, ..., 0]


def _order_of(interpolation: str) -> int:
    require_choice("interpolation", interpolation, _INTERPOLATIONS)
    return _INTERPOLATIONS.index(interpolation)


def _grid(batch: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """Return each pixel's row and column."""
    return positions(batch.shape[1], 1).astype(dtype), positions(batch.shape[2]).astype(dtype)


def affine_transform(
    images: Any,
    transform: Any,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: Any = 0,
    data_format: str | None = None,
) -> Tensor:
    order, (batch, layout) = _order_of(interpolation), as_batch(images, data_format)
    transform = widened(floats(transform)[0])
    if transform.ndim not in (1, 2):
        raise ShapeError(
            "Invalid transform rank: expected rank 1 (single transform) or rank 2 (batch of "
            f"transforms). Received: transform.shape={transform.shape}"
        )
    if transform.shape[-1] != 8 or transform.size not in (8 * batch.shape[0], 8):
        raise ShapeError(
            "Invalid transform shape: expected the last dimension to be 8, for one image or for "
            f"each of the {len(batch)}. Received: transform.shape={transform.shape}"
        )
    a0, a1, a2, b0, b1, b2, c0, c1 = transform.reshape(-1, 8).T[..., None, None]
    y, x = _grid(batch, transform.dtype)
    depth = c0 * x + c1 * y + 1
    coordinates = (b0 * x + b1 * y + b2) / depth, (a0 * x + a1 * y + a2) / depth
    return layout.restore(_sample(batch, coordinates, order, fill_mode, fill_value))


def compute_homography_matrix(start_points: Any, end_points: Any) -> Tensor:
    """Return the eight numbers of the projective map that takes `end_points` to `start_points`."""
    start, end = (
        pad(widened(points), [*[(0, 0)] * (points.ndim - 1), (0, 1)], constant_values=1)
        for points in floats(start_points, end_points)
    )

    def basis(points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the dual basis of the first three points, and the fourth's coordinates in it."""
        dual = cross(points[..., [1, 2, 0], :], points[..., [2, 0, 1], :])
        return dual, (dual * points[..., 3:, :]).sum(-1, keepdims=True)

    (_, start_weights), (dual, end_weights) = basis(start), basis(end)
    matrix = einsum("...pi,...pj->...ij", start[..., :3, :], dual * (start_weights / end_weights))
    numbers = matrix.reshape(*matrix.shape[:-2], 9)
    return numbers[..., :8] / numbers[..., 8:]


def perspective_transform(
    images: Any,
    start_points: Any,
    end_points: Any,
    interpolation: str = "bilinear",
    fill_value: Any = 0,
    data_format: str | None = None,
) -> Tensor:
    batch, layout = as_batch(images, data_format)
    start, end = floats(start_points, end_points)
    for name, points in (("start_points", start), ("end_points", end)):
        if points.shape[-2:] != (4, 2) or points.ndim > 3:
            raise ShapeError(
                f"Invalid {name} shape: expected (4,2) for a single image or (N,4,2) for a batch. "
                f"Received: {points.shape}"
            )
    if start.shape != end.shape:
        raise ShapeError(
            f"start_points and end_points must have the same shape: {start.shape}, {end.shape}."
        )
    transform = compute_homography_matrix(start, end)
    return layout.restore(
        affine_transform(batch, transform, interpolation, "constant", fill_value, "channels_last")
    )


def elastic_transform(
    images: Any,
    alpha: Any = 20.0,
    sigma: Any = 5.0,
    interpolation: str = "bilinear",
    fill_mode: str = "reflect",
    fill_value: Any = 0.0,
    seed: Any = None,
    data_format: str | None = None,
) -> Tensor:
    from keras_gingham.src.random import normal  # Deferred, since it is written in these ops.

    order, (batch, layout) = _order_of(interpolation), as_batch(images, data_format)
    # RandomElasticTransform draws `sigma`. A kernel as wide as the image holds any that it draws.
    is_traced = isinstance(sigma, Tensor) and sigma.traced_by is not None
    width = min(batch.shape[1:3]) if is_traced else int(6 * float(sigma))
    noise = normal((2 * batch.shape[0], *batch.shape[1:3], 1), 0.0, sigma, "float32", seed)
    smooth = gaussian_blur(noise, width // 2 * 2 + 1, sigma, "channels_last")
    shifts = (smooth * convert_to_tensor(alpha)).reshape(2, *batch.shape[:3])
    y, x = _grid(batch, shifts.dtype)
    coordinates = y + shifts[0], x + shifts[1]
    return layout.restore(_sample(batch, coordinates, order, fill_mode, fill_value))
