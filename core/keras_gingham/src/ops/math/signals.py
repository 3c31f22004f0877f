"""Overlapping frames of a signal, and their spectra."""

from __future__ import annotations

from typing import Any

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.ops import Node, views
from gingham.errors import DTypeError, ShapeError
from gingham.tensor import Tensor, apply, build
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.math.fourier import Pair, complex_pair, irfft, resized, rfft
from keras_gingham.src.ops.numpy.algebra import divide_no_nan
from keras_gingham.src.ops.numpy.creation import ones
from keras_gingham.src.ops.numpy.joining import pad
from keras_gingham.src.ops.numpy.operands import require_rank
from keras_gingham.src.ops.numpy.shapes import tile

_COSINE_WEIGHTS = {"hann": 0.5, "hamming": 0.46}


def extract_sequences(x: Any, sequence_length: int, sequence_stride: int) -> Tensor:
    x = convert_to_tensor(x)
    return apply(ops.Windows(x.ndim - 1, sequence_length, sequence_stride), x)


def _overlap_and_add(frames: Tensor, stride: int) -> Tensor:
    """This is the transpose of `extract_sequences`, which is to say its gradient."""
    *batch, count, size = frames.shape

    def transposed(node: Node) -> Node:
        signal = views.full((*batch, max(count - 1, 0) * stride + size), 0, node.dtype)
        return ops.Windows(len(batch), size, stride).gradient(node, node, signal)[0] or signal

    return build(transposed, frames)


def _window(window: Any, sequence_length: int, fft_length: int, dtype: DType) -> Tensor:
    """Return the window, centred in `fft_length` zeros."""
    if fft_length < sequence_length:
        raise ValueError(
            "`fft_length` must equal or larger than `sequence_length`. "
            f"Received: sequence_length={sequence_length}, fft_length={fft_length}"
        )
    if window is None:
        return ones(fft_length, dtype)
    if isinstance(window, str):
        if window not in _COSINE_WEIGHTS:
            raise ValueError(
                'If a string is passed to `window`, it must be one of `"hann"`, `"hamming"`. '
                f"Received: window={window}"
            )
        phases = np.linspace(0, 2 * np.pi, sequence_length, endpoint=False)
        window = 1 - _COSINE_WEIGHTS[window] * (1 + np.cos(phases)) * (sequence_length > 1)
    window = convert_to_tensor(window, dtype)
    if window.shape != (sequence_length,):
        raise ShapeError(
            "The shape of `window` must be equal to [sequence_length]. "
            f"Received: window shape={window.shape}"
        )
    spare = fft_length - sequence_length
    return pad(window, (spare // 2, spare - spare // 2))


def stft(
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> Pair:
    x = convert_to_tensor(x)
    if x.dtype not in dtypes.FLOATS or x.dtype in dtypes.HALVES:
        raise DTypeError(f"Invalid input type. Expected `float32` or `float64`, not {x.dtype}.")
    weights = _window(window, sequence_length, fft_length, x.dtype)
    if center:
        x = pad(x, [*[(0, 0)] * (x.ndim - 1), (fft_length // 2,) * 2], "reflect")
    return rfft(extract_sequences(x, fft_length, sequence_stride) * weights)


def istft(
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: Any = "hann",
    center: bool = True,
) -> Tensor:
    spectra = complex_pair(x)
    require_rank("istft", spectra[0], 2)
    frames = irfft(spectra, fft_length)
    weights = _window(window, sequence_length, fft_length, frames.dtype)
    if window is not None:
        # Each sample is divided by what the windows add up to where they all overlap.
        overlaps = -(-fft_length // sequence_stride)
        squares = resized(weights * weights, overlaps * sequence_stride)
        cover = tile(squares.reshape(overlaps, sequence_stride).sum(0), overlaps)
        frames = frames * divide_no_nan(weights, cover[:fft_length])
    signal = _overlap_and_add(frames, sequence_stride)
    start = fft_length // 2 if center else 0
    return signal[..., start : signal.shape[-1] - start if length is None else start + length]
