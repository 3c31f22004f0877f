"""Fourier transforms of (real, imaginary) pairs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gingham import dtypes, ops
from gingham.errors import DTypeError, ShapeError
from gingham.ops.composites.fourier import LARGEST_PRIME, prime_factors, roots_of_unity
from gingham.tensor import Tensor, apply
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy.joining import pad
from keras_gingham.src.ops.numpy.operands import floats, positions, require_rank, widened
from keras_gingham.src.ops.numpy.shapes import swapaxes

Pair = tuple[Tensor, Tensor]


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


def _times(real: Tensor, imaginary: Tensor | None, constant: np.ndarray) -> Pair:
    cosine, sine = (convert_to_tensor(part, real.dtype) for part in (constant.real, constant.imag))
    if imaginary is None:
        return real * cosine, real * sine
    return real * cosine - imaginary * sine, real * sine + imaginary * cosine


def _transform(real: Tensor, imaginary: Tensor | None, count: int | None = None) -> Pair:
    """Return the first `count` frequencies of the last axis, or all of them."""
    require_rank("A Fourier transform", real, 1)
    length = real.shape[-1]
    if not length:
        raise ShapeError(f"A Fourier transform needs values, but the shape is {real.shape}.")
    if max(prime_factors(length), default=1) > LARGEST_PRIME:
        real, imaginary = _by_convolution(real, imaginary)
        return real[..., :count], imaginary[..., :count]
    roots = convert_to_tensor(roots_of_unity(length), real.dtype)
    parts = [real] if imaginary is None else [real, imaginary]
    real, imaginary = apply(ops.Fourier(real.ndim - 1, count or length), roots, *parts)
    return real, imaginary


def _by_convolution(real: Tensor, imaginary: Tensor | None) -> Pair:
    """Bluestein's transform of any length, as a convolution whose length is a power of two."""
    length = real.shape[-1]
    size = 1 << (2 * length - 2).bit_length()
    chirp = np.exp(-1j * np.pi / length * (np.arange(length, dtype="int64") ** 2 % (2 * length)))
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    real, imaginary = (resized(part, size) for part in _times(real, imaginary, chirp))
    real, imaginary = _inverse(*_times(*_transform(real, imaginary), np.fft.fft(kernel)))
    return _times(real[..., :length], imaginary[..., :length], chirp)


def _inverse(real: Tensor, imaginary: Tensor) -> Pair:
    # Exchanging the parts before and after reverses the direction.
    imaginary, real = _transform(imaginary, real)
    return real / real.shape[-1], imaginary / real.shape[-1]


def _turned(x: Tensor) -> Tensor:
    require_rank("A 2-D Fourier transform", x, 2)
    return swapaxes(x, -1, -2)


def _across(transform: Callable[..., Pair], real: Tensor, imaginary: Tensor) -> Pair:
    """Apply a transform to the axis before the last."""
    real, imaginary = transform(_turned(real), _turned(imaginary))
    return _turned(real), _turned(imaginary)


def resized(x: Tensor, length: int) -> Tensor:
    """Cut the last axis to `length`, or extend it with zeros."""
    require_rank("A Fourier transform", x, 1)
    return pad(x[..., :length], [*[(0, 0)] * (x.ndim - 1), (0, max(length - x.shape[-1], 0))])


def fft(x: Any) -> Pair:
    return _transform(*complex_pair(x))


def fft2(x: Any) -> Pair:
    return _across(_transform, *fft(x))


def ifft2(x: Any) -> Pair:
    return _across(_inverse, *_inverse(*complex_pair(x)))


def rfft(x: Any, fft_length: int | None = None) -> Pair:
    x = widened(floats(x)[0])
    require_rank("A Fourier transform", x, 1)
    x = x if fft_length is None else resized(x, fft_length)
    return _transform(x, None, x.shape[-1] // 2 + 1)


def irfft(x: Any, fft_length: int | None = None) -> Tensor:
    real, imaginary = complex_pair(x)
    require_rank("irfft", real, 1)
    length = 2 * (real.shape[-1] - 1) if fft_length is None else fft_length
    # A frequency that has a mirror image counts twice, and the mirror images not at all.
    count = length // 2 + 1
    twice = 2 * positions(count)
    weights = 1 + ((twice > 0) & (twice < length))
    return _inverse(
        *[resized(resized(part, count) * weights, length) for part in (real, imaginary)]
    )[0]
