"""Conversions between colour spaces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gingham.core import dtypes
from gingham.errors import DTypeError, ShapeError
from gingham.numerics.arithmetic import maximum, minimum, where
from gingham.tensor import Tensor
from keras_gingham.src.ops.image.layout import as_batch
from keras_gingham.src.ops.numpy.algebra import clip, floor
from keras_gingham.src.ops.numpy.joining import stack
from keras_gingham.src.ops.numpy.operands import floats, widened


def _convert(batch: Tensor, formula: Callable[..., list[Tensor]]) -> Tensor:
    if batch.shape[3] != 3:
        raise ShapeError(
            "Invalid channel size: expected 3 (RGB) or 1 (Grayscale). "
            f"The images have {batch.shape[3]} channels."
        )
    wide = widened(floats(batch)[0])
    return stack(formula(*[wide[..., channel] for channel in range(3)]), 3).astype(batch.dtype)


def _convert_floats(
    images: Any, data_format: str | None, formula: Callable[..., list[Tensor]]
) -> Tensor:
    batch, layout = as_batch(images, data_format)
    if not dtypes.is_float(batch.dtype):
        raise DTypeError(f"Invalid images dtype: expected float dtype. Received: {batch.dtype}")
    return layout.restore(_convert(batch, formula))


def _luma(red: Tensor, green: Tensor, blue: Tensor) -> list[Tensor]:
    return [0.2989 * red + 0.587 * green + 0.114 * blue]  # The weights of ITU-R BT.601.


def _hsv(red: Tensor, green: Tensor, blue: Tensor) -> list[Tensor]:
    value = maximum(maximum(red, green), blue)
    chroma = value - minimum(minimum(red, green), blue)
    unit = where(chroma > 0, chroma, 1)
    sixths = where(
        value == red,
        (green - blue) / unit,
        where(value == green, (blue - red) / unit + 2, (red - green) / unit + 4),
    )
    hue = where(chroma > 0, where(sixths < 0, sixths + 6, sixths) / 6, 0)
    return [hue, where(value > 0, chroma / where(value > 0, value, 1), 0), value]


def _rgb(hue: Tensor, saturation: Tensor, value: Tensor) -> list[Tensor]:
    sixths = (hue - floor(hue)) * 6
    pure = [abs(sixths - 3) - 1, 2 - abs(sixths - 2), 2 - abs(sixths - 4)]
    return [value * (1 - saturation + saturation * clip(level, 0, 1)) for level in pure]


def rgb_to_grayscale(images: Any, data_format: str | None = None) -> Tensor:
    batch, layout = as_batch(images, data_format)
    return layout.restore(batch if batch.shape[3] == 1 else _convert(batch, _luma))


def rgb_to_hsv(images: Any, data_format: str | None = None) -> Tensor:
    return _convert_floats(images, data_format, _hsv)


def hsv_to_rgb(images: Any, data_format: str | None = None) -> Tensor:
    return _convert_floats(images, data_format, _rgb)
