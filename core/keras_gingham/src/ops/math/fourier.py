"""Fourier transforms of (real, imaginary) pairs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from gingham.core import dtypes
from gingham.errors import DTypeError, ShapeError
from gingham.numerics.fourier import Pair, inverse, inverse_of_half, transform
from gingham.numerics.fourier import resized as resized
from gingham.tensor import Tensor
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy.operands import floats, require_rank, widened
from keras_gingham.src.ops.numpy.shapes import swapaxes


def complex_pair(x: Any) -> Pair:
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise ValueError(
            "Input `x` should be a tuple of two tensors - real and imaginary. "
            f"Received: {type(x).__name__}"
        )
    real, imaginary = map(convert_to_tensor, x)
    if real.shape != imaginary.shape:
        raise ShapeError(
            "Both the real and imaginary parts should have the same shape. "
            f"Received: x[0].shape = {real.shape}, x[1].shape = {imaginary.shape}"
        )
    if not (dtypes.is_float(real.dtype) and dtypes.is_float(imaginary.dtype)):
        raise DTypeError(
            "At least one tensor in input `x` is not of type float. "
            f"Received: {real.dtype} and {imaginary.dtype}"
        )
    real, imaginary = map(widened, floats(real, imaginary))
    return real, imaginary


def _get_complex_tensor_from_tuple(x: Any) -> NoReturn:
    """Keras calls this, by this name, for the result of `ops.polar`."""
    raise DTypeError(
        "The result would be complex, and gingham has no complex tensors. "
        "Keep the real and imaginary parts as two tensors, as ops.fft does."
    )


def _turned(x: Tensor) -> Tensor:
    require_rank("A 2-D Fourier transform", x, 2)
    return swapaxes(x, -1, -2)


def _across(function: Callable[..., Pair], real: Tensor, imaginary: Tensor) -> Pair:
    """Apply a transform to the axis before the last."""
    real, imaginary = function(_turned(real), _turned(imaginary))
    return _turned(real), _turned(imaginary)


def fft(x: Any) -> Pair:
    return transform(*complex_pair(x))


def fft2(x: Any) -> Pair:
    return _across(transform, *fft(x))


def ifft2(x: Any) -> Pair:
    return _across(inverse, *inverse(*complex_pair(x)))


def rfft(x: Any, fft_length: int | None = None) -> Pair:
    x = widened(floats(x)[0])
    require_rank("A Fourier transform", x, 1)
    x = x if fft_length is None else resized(x, fft_length)
    return transform(x, None, x.shape[-1] // 2 + 1)


def irfft(x: Any, fft_length: int | None = None) -> Tensor:
    real, imaginary = complex_pair(x)
    require_rank("irfft", real, 1)
    length = 2 * (real.shape[-1] - 1) if fft_length is None else fft_length
    return inverse_of_half(real, imaginary, length)
