"""Fourier transforms along the last axis, of a real part and an imaginary one."""

from __future__ import annotations

import numpy as np

from gingham.core import ops
from gingham.core.ops.composites.fourier import LARGEST_PRIME, prime_factors, roots_of_unity
from gingham.errors import ShapeError
from gingham.numerics.arguments import positions, require_rank
from gingham.tensor.tensor import Tensor, apply, as_tensor, scalar

Pair = tuple[Tensor, Tensor]


def _times(real: Tensor, imaginary: Tensor | None, constant: np.ndarray) -> Pair:
    cosine, sine = (as_tensor(part, real.dtype) for part in (constant.real, constant.imag))
    if imaginary is None:
        return real * cosine, real * sine
    return real * cosine - imaginary * sine, real * sine + imaginary * cosine


def transform(real: Tensor, imaginary: Tensor | None, count: int | None = None) -> Pair:
    """Return the first `count` frequencies of the last axis, or all of them."""
    require_rank("A Fourier transform", real, 1)
    length = real.shape[-1]
    if not length:
        raise ShapeError(f"A Fourier transform needs values, but the shape is {real.shape}.")
    if max(prime_factors(length), default=1) > LARGEST_PRIME:
        real, imaginary = _by_convolution(real, imaginary)
        return real[..., :count], imaginary[..., :count]
    roots = as_tensor(roots_of_unity(length), real.dtype)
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
    real, imaginary = inverse(*_times(*transform(real, imaginary), np.fft.fft(kernel)))
    return _times(real[..., :length], imaginary[..., :length], chirp)


def inverse(real: Tensor, imaginary: Tensor) -> Pair:
    # Exchanging the parts before and after reverses the direction.
    imaginary, real = transform(imaginary, real)
    return real / real.shape[-1], imaginary / real.shape[-1]


def inverse_of_half(real: Tensor, imaginary: Tensor, length: int) -> Tensor:
    """Return the real signal whose spectrum begins with these frequencies."""
    # A frequency that has a mirror image counts twice, and the mirror images not at all.
    count = length // 2 + 1
    twice = 2 * positions(count)
    weights = 1 + ((twice > 0) & (twice < length))
    return inverse(*[resized(resized(x, count) * weights, length) for x in (real, imaginary)])[0]


def resized(x: Tensor, length: int) -> Tensor:
    """Cut the last axis to `length`, or extend it with zeros."""
    require_rank("A Fourier transform", x, 1)
    if length <= x.shape[-1]:
        return x[..., :length]
    widths = (*[(0, 0)] * (x.ndim - 1), (0, length - x.shape[-1]))
    return apply(ops.Pad(widths), x, scalar(0, x.dtype))
