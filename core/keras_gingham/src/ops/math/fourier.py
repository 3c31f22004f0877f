"""Fourier transforms of (real, imaginary) pairs, as products with small constant matrices."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gingham import dtypes
from gingham.errors import DTypeError, ShapeError
from gingham.tensor import Tensor, arithmetic
from gingham.tensor.einsum import einsum
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy.joining import pad
from keras_gingham.src.ops.numpy.operands import floats, positions, require_rank, widened
from keras_gingham.src.ops.numpy.shapes import swapaxes

Pair = tuple[Tensor, Tensor]

_LARGEST_RADIX = 64  # Up to here, a larger product costs less than another pass over the data.
_LONGEST_DIRECT = 512  # Up to here, a prime's own matrix costs less than Bluestein's transforms.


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


def _times(
    real: Tensor,
    imaginary: Tensor | None,
    constant: np.ndarray,
    product: Callable[[Tensor, Tensor], Tensor] = operator.mul,
) -> Pair:
    cosine, sine = (convert_to_tensor(part, real.dtype) for part in (constant.real, constant.imag))
    if imaginary is None:
        return product(real, cosine), product(real, sine)
    return (
        product(real, cosine) - product(imaginary, sine),
        product(real, sine) + product(imaginary, cosine),
    )


@functools.lru_cache(maxsize=32)
def _roots(rows: int, columns: int, order: int) -> np.ndarray:
    return np.exp(-2j * np.pi / order * (np.outer(range(rows), range(columns)) % order))


def _radix(length: int) -> int:
    """Return the factor to split off first, or `length` if it is not to be split."""
    if length <= _LARGEST_RADIX:
        return length
    factors = [n for n in range(2, math.isqrt(length) + 1) if length % n == 0]
    return max((n for n in factors if n <= _LARGEST_RADIX), default=min(factors, default=length))


def _transform(real: Tensor, imaginary: Tensor | None) -> Pair:
    """Transform the last axis, by Cooley and Tukey's splitting."""
    require_rank("A Fourier transform", real, 1)
    *batch, length = real.shape
    if not length:
        raise ShapeError(f"A Fourier transform needs values, but the shape is {real.shape}.")
    radix = _radix(length)
    if radix == length:
        if length > _LONGEST_DIRECT:
            return _by_convolution(real, imaginary)
        return _times(real, imaginary, _roots(length, length, length), arithmetic.matmul)
    rest = length // radix
    real = real.reshape(*batch, radix, rest)
    imaginary = None if imaginary is None else imaginary.reshape(real.shape)
    if radix > _LONGEST_DIRECT:
        columns = _across(_transform, real, imaginary)
    else:
        down_columns = functools.partial(einsum, "...nr,nk->...kr")
        columns = _times(real, imaginary, _roots(radix, radix, radix), down_columns)
    real, imaginary = _transform(*_times(*columns, _roots(radix, rest, length)))
    return _turned(real).reshape(*batch, length), _turned(imaginary).reshape(*batch, length)


def _by_convolution(real: Tensor, imaginary: Tensor | None) -> Pair:
    """Bluestein's transform of any length, as a convolution whose length is a power of two."""
    length = real.shape[-1]
    size = 1 << (2 * length - 2).bit_length()
    chirp = np.exp(-1j * np.pi / length * (np.arange(length, dtype="int64") ** 2 % (2 * length)))
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    padded = [resized(part, size) for part in _times(real, imaginary, chirp)]
    real, imaginary = _inverse(*_times(*_transform(*padded), np.fft.fft(kernel)))
    return _times(real[..., :length], imaginary[..., :length], chirp)


def _inverse(real: Tensor, imaginary: Tensor) -> Pair:
    # Exchanging the parts before and after reverses the direction.
    imaginary, real = _transform(imaginary, real)
    return real / real.shape[-1], imaginary / real.shape[-1]


def _turned(x: Tensor) -> Tensor:
    require_rank("A 2-D Fourier transform", x, 2)
    return swapaxes(x, -1, -2)


def _across(transform: Callable[..., Pair], real: Tensor, imaginary: Tensor | None) -> Pair:
    """Apply a transform to the axis before the last."""
    real, imaginary = transform(_turned(real), None if imaginary is None else _turned(imaginary))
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
    real, imaginary = _transform(x if fft_length is None else resized(x, fft_length), None)
    count = real.shape[-1] // 2 + 1
    return real[..., :count], imaginary[..., :count]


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
