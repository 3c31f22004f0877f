"""Structural similarity, from variances that keep their digits whatever the images' offset."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from keras.src.backend.config import standardize_data_format

from gingham.tensor import Tensor
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.image.filters import bell
from keras_gingham.src.ops.nn import conv
from keras_gingham.src.ops.numpy.operands import detached, floats, widened
from keras_gingham.src.ops.numpy.shapes import moveaxis


def ssim(
    original: Callable[..., Any],
    image1: Any,
    image2: Any,
    *,
    max_val: float,
    filter_size: int,
    filter_sigma: float,
    k1: float,
    k2: float,
    data_format: str | None,
) -> Tensor:
    images = floats(image1, image2)
    if any(each.ndim not in (3, 4) for each in images):
        return original(image1, image2)  # It refuses.
    is_last = standardize_data_format(data_format) == "channels_last"
    x, y = (widened(moveaxis(each, -1, -3) if is_last else each) for each in images)
    weights = bell(filter_size, convert_to_tensor(filter_sigma, x.dtype))

    def local_mean(planes: Tensor) -> Tensor:
        batch = planes.reshape(-1, *planes.shape[-2:], 1)
        for shape in (-1, 1, 1, 1), (1, -1, 1, 1):
            batch = conv(batch, weights.reshape(shape), data_format="channels_last")
        return batch.reshape(*planes.shape[:-2], *batch.shape[1:3])

    x_origin, y_origin = (detached(each).mean((-2, -1), keepdims=True) for each in (x, y))
    x, y = x - x_origin, y - y_origin
    x_mean, y_mean = local_mean(x), local_mean(y)
    variances = local_mean(x * x + y * y) - (x_mean * x_mean + y_mean * y_mean)
    covariance = local_mean(x * y) - x_mean * y_mean
    x_mean, y_mean = x_mean + x_origin, y_mean + y_origin
    c1, c2 = (k1 * max_val) ** 2, (k2 * max_val) ** 2
    brightness = (2 * x_mean * y_mean + c1) / (x_mean * x_mean + y_mean * y_mean + c1)
    structure = (2 * covariance + c2) / (variances + c2)
    return (brightness * structure).mean((-3, -2, -1)).astype(images[0].dtype)
