"""Fourier transforms. A signal's last axis has its real part, and perhaps its imaginary one."""

from __future__ import annotations

from gingham.core import ops
from gingham.numerics import arithmetic, arrays, fourier
from gingham.numerics.arguments import positions, widened
from gingham.numerics.arithmetic import where
from gingham.onnx.limits import require_table
from gingham.onnx.operators.registry import integer, operator
from gingham.onnx.operators.shapes import full, stack
from gingham.onnx.structure import Call
from gingham.tensor import Tensor, apply


def _parts(x: Tensor) -> tuple[Tensor, Tensor | None]:
    return x[..., 0], x[..., 1] if x.shape[-1] == 2 else None


def _spectrum(real: Tensor, imaginary: Tensor | None, onesided: int) -> list[Tensor]:
    length = real.shape[-1]
    count = length // 2 + 1 if onesided else length
    cosines, sines = fourier.transform(real, imaginary, count)
    if imaginary is None:  # Rounding here would give a phase of pi or of minus pi, by chance.
        sines = where(positions(count) * 2 % length == 0, 0, sines)
    return [cosines, sines]


@operator("gingham.Phase")
def phase(imaginary: Tensor, real: Tensor) -> Tensor:
    """Written by `phases`, and found in no file."""
    return apply(ops.Arctan2(), *[where(part == 0, 0, part) for part in (imaginary, real)])


@operator("DFT")
def transform(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    call: Call,
) -> Tensor:
    along = (1 if call.opset < 20 else -2) if axis is None else integer(axis)
    along = arithmetic.normalize_axis(along, x.ndim)
    real, imaginary = _parts(arrays.moveaxis(widened(x), along, -2))
    whole = 2 * (real.shape[-1] - 1) if inverse and onesided else real.shape[-1]
    size = whole if length is None else integer(length)
    require_table([size], whole)
    pair = real, full(real.shape, 0, real.dtype) if imaginary is None else imaginary
    if inverse and onesided:
        parts = [fourier.inverse_of_half(*pair, size)]
    else:
        real, other = (fourier.resized(part, size) for part in pair)
        given = None if imaginary is None else other
        parts = [*fourier.inverse(real, other)] if inverse else _spectrum(real, given, onesided)
    return arrays.moveaxis(stack(parts, -1), -2, along).astype(x.dtype)


@operator("STFT")
def spectrogram(
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    size = integer(length) if window is None else len(window)  # type: ignore[arg-type]
    wide = widened(signal if signal.ndim == 3 else signal[..., None])
    frames = apply(ops.Windows(1, size, integer(step)), wide)
    frames = frames if window is None else frames * widened(window)[:, None]
    return stack(_spectrum(*_parts(frames), onesided), -1).astype(signal.dtype)
