"""Keras's activations. Those that other front ends have too are the library's."""

from __future__ import annotations

from functools import partial
from typing import Any

from gingham.core import dtypes, ops
from gingham.errors import ShapeError
from gingham.library import activations
from gingham.numerics.arithmetic import normalize_axes, normalize_axis, unify, where
from gingham.numerics.functions import activated
from gingham.tensor import Tensor, apply
from gingham.tensor.widths import in_operands_width
from keras_gingham.src.ops import numpy
from keras_gingham.src.ops.core import convert_to_tensor, stop_gradient
from keras_gingham.src.ops.nn.precision import floating, in_full_precision

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805  # Klambauer et al., 2017.
_SQUAREPLUS_FAR = 2.0**60  # Its square fits in float32, and leaves no trace of an ordinary `b`.


@in_operands_width
def _activated(op: type[activations.Activation], x: Any, *settings: Any) -> Tensor:
    return activated(op, floating(x), *settings)


def _in_own_dtype(op: type[activations.Activation], x: Tensor, *settings: Any) -> Tensor:
    return apply(op(), *unify(x, *settings))


softplus = partial(_activated, activations.Softplus)
softsign = partial(_activated, activations.Softsign)
silu = partial(_activated, activations.Silu)
hard_silu = partial(_activated, activations.HardSilu)
hard_sigmoid = partial(_activated, activations.HardSigmoid)


def gelu(x: Any, approximate: bool = True) -> Tensor:
    return _activated(activations.TanhGelu if approximate else activations.Gelu, x)


def elu(x: Any, alpha: Any = 1.0) -> Tensor:
    return _activated(activations.Elu, x, alpha)


def celu(x: Any, alpha: Any = 1.0) -> Tensor:
    return _activated(activations.Celu, x, alpha)


def selu(x: Any) -> Tensor:
    return _activated(activations.Selu, x, _SELU_ALPHA, _SELU_SCALE)


def relu(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return x if x.dtype == "bool" else apply(ops.Relu(), x)


def relu6(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return x if x.dtype == "bool" else _in_own_dtype(activations.Relu6, x)


def leaky_relu(x: Any, negative_slope: Any = 0.2) -> Tensor:
    x = floating(x)
    return _in_own_dtype(activations.LeakyRelu, x, convert_to_tensor(negative_slope, x.dtype))


@in_operands_width
def threshold(x: Any, threshold: Any, default_value: Any) -> Tensor:
    x = convert_to_tensor(x)
    if not dtypes.is_float(x.dtype):  # A level between two integers leaves them integers.
        return where(x > threshold, x, default_value)
    return _in_own_dtype(activations.Threshold, x, threshold, default_value)


def sigmoid(x: Any) -> Tensor:
    return apply(ops.Sigmoid(), floating(x))


def tanh(x: Any) -> Tensor:
    return apply(ops.Tanh(), floating(x))


def hard_tanh(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return _in_own_dtype(activations.Clip, x, 0 if x.dtype in dtypes.UNSIGNED else -1, 1)


@in_full_precision
def sparse_sigmoid(x: Tensor) -> Tensor:
    return _activated(activations.Clip, x + 1, 0, 2) * 0.5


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
def tanh_shrink(x: Tensor) -> Tensor:
    return x - tanh(x)


def soft_shrink(x: Any, threshold: Any = 0.5) -> Tensor:
    return _activated(activations.SoftShrink, x, threshold)


def hard_shrink(x: Any, threshold: Any = 0.5) -> Tensor:
    return _activated(activations.HardShrink, x, threshold)


def softmax(x: Any, axis: Any = -1) -> Tensor:
    x = floating(x)
    return apply(ops.Softmax(tuple(normalize_axes(axis, x.ndim))), x)


@in_full_precision
def log_softmax(x: Tensor, axis: Any = -1) -> Tensor:
    return apply(activations.LogSoftmax(normalize_axes(axis, x.ndim)), x)


@in_full_precision
def sparsemax(x: Tensor, axis: int = -1) -> Tensor:
    """The projection onto the simplex: x less the level above which it sums to one."""
    x = numpy.moveaxis(x - stop_gradient(x).max(axis, keepdims=True), axis, -1)
    descending = -numpy.sort(-stop_gradient(x), -1)
    levels = (numpy.cumsum(descending, -1) - 1) / numpy.arange(1, x.shape[-1] + 1)
    support = x > levels.max(-1, keepdims=True)
    level = (where(support, x, 0).sum(-1, keepdims=True) - 1) / support.sum(-1, keepdims=True)
    return numpy.moveaxis(relu(x - level), -1, axis)
