"""Activations. At a kink, the gradient is that of the piece which JAX picks."""

from __future__ import annotations

from typing import Any

from gingham import ops
from gingham.errors import ShapeError
from gingham.tensor import Tensor, apply, functions
from gingham.tensor.arithmetic import normalize_axes, normalize_axis, where
from keras_gingham.src.ops import numpy
from keras_gingham.src.ops.core import convert_to_tensor, stop_gradient
from keras_gingham.src.ops.nn.precision import floating, in_full_precision

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805  # Klambauer et al., 2017.
_SQUAREPLUS_FAR = 2.0**60  # Its square fits in float32, and leaves no trace of an ordinary `b`.

gelu = in_full_precision(functions.gelu)
softplus = in_full_precision(functions.softplus)
elu = in_full_precision(functions.elu)
celu = in_full_precision(functions.celu)


def _clamp(x: Tensor, low: float, high: float) -> Tensor:
    return where(x < low, low, where(x > high, high, x))


def relu(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return x if x.dtype == "bool" else apply(ops.Relu(), x)


def relu6(x: Any) -> Tensor:
    positive = relu(x)
    return positive if positive.dtype == "bool" else where(positive >= 6, 6, positive)


def leaky_relu(x: Any, negative_slope: Any = 0.2) -> Tensor:
    x = floating(x)
    return where(x >= 0, x, x * convert_to_tensor(negative_slope, x.dtype))


def threshold(x: Any, threshold: Any, default_value: Any) -> Tensor:
    x = convert_to_tensor(x)
    return where(x > threshold, x, default_value)


def sigmoid(x: Any) -> Tensor:
    return apply(ops.Sigmoid(), floating(x))


def tanh(x: Any) -> Tensor:
    return apply(ops.Tanh(), floating(x))


def hard_tanh(x: Any) -> Tensor:
    return _clamp(convert_to_tensor(x), -1, 1)


@in_full_precision
def hard_sigmoid(x: Tensor) -> Tensor:
    return relu6(x + 3) * (1 / 6)


@in_full_precision
def sparse_sigmoid(x: Tensor) -> Tensor:
    return _clamp(x + 1, 0, 2) * 0.5


@in_full_precision
def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


@in_full_precision
def hard_silu(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x)


@in_full_precision
def glu(x: Tensor, axis: int = -1) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    if x.shape[axis] % 2:
        raise ShapeError(f"glu's axis size must be divisible by 2, but is {x.shape[axis]}.")
    value, gate = numpy.split(x, 2, axis)
    return value * sigmoid(gate)


def log_sigmoid(x: Any) -> Tensor:
    return -softplus(-floating(x))


@in_full_precision
def sparse_plus(x: Tensor) -> Tensor:
    return where(x <= -1, 0, where(x >= 1, x, (x + 1) ** 2 * 0.25))


@in_full_precision
def squareplus(x: Tensor, b: Any = 4) -> Tensor:
    # The hyperbola's height above relu, which neither cancels nor overflows far from zero.
    size = where(x > 0, x, -x)
    is_far = size > _SQUAREPLUS_FAR
    near = where(is_far, 0, size)
    reach = size + where(is_far, size, numpy.sqrt(near * near + b))
    return where(x > 0, x, 0) + b * 0.5 / where(reach == 0, 1, reach)


@in_full_precision
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@in_full_precision
def selu(x: Tensor) -> Tensor:
    return _SELU_SCALE * elu(x, _SELU_ALPHA)


@in_full_precision
def tanh_shrink(x: Tensor) -> Tensor:
    return x - tanh(x)


@in_full_precision
def soft_shrink(x: Tensor, threshold: Any = 0.5) -> Tensor:
    return where(abs(x) <= threshold, 0, where(x > 0, x - threshold, x + threshold))


@in_full_precision
def hard_shrink(x: Tensor, threshold: Any = 0.5) -> Tensor:
    return where(abs(x) <= threshold, 0, x)


def _below_peak(x: Tensor, axis: Any) -> Tensor:
    return x - stop_gradient(x).max(axis, keepdims=True)


def softmax(x: Any, axis: Any = -1) -> Tensor:
    x = floating(x)
    return apply(ops.Softmax(tuple(normalize_axes(axis, x.ndim))), x)


@in_full_precision
def log_softmax(x: Tensor, axis: Any = -1) -> Tensor:
    shifted = _below_peak(x, axis)
    return shifted - numpy.log(numpy.exp(shifted).sum(axis, keepdims=True))


@in_full_precision
def sparsemax(x: Tensor, axis: int = -1) -> Tensor:
    """The projection onto the simplex: x less the level above which it sums to one."""
    x = numpy.moveaxis(_below_peak(x, axis), axis, -1)
    descending = -numpy.sort(-stop_gradient(x), -1)
    levels = (numpy.cumsum(descending, -1) - 1) / numpy.arange(1, x.shape[-1] + 1)
    support = x > levels.max(-1, keepdims=True)
    level = (where(support, x, 0).sum(-1, keepdims=True) - 1) / support.sum(-1, keepdims=True)
    return numpy.moveaxis(relu(x - level), -1, axis)
