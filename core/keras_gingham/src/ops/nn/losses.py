"""Labels, cross-entropies and PSNR."""

from __future__ import annotations

from typing import Any

from keras.src.backend import config
from keras.src.backend.common import standardize_dtype

from gingham.core import dtypes, ops
from gingham.core.ops.views import replaced
from gingham.errors import ShapeError
from gingham.numerics import arithmetic
from gingham.numerics.arguments import positions, whole, widened
from gingham.tensor import Tensor, apply
from gingham.tensor.checks import require_class
from gingham.tensor.widths import in_operands_width
from keras_gingham.src.ops import numpy
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.nn.activations import log_softmax, softplus
from keras_gingham.src.ops.nn.precision import floating


def one_hot(
    x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False
) -> Tensor:
    x = convert_to_tensor(x, sparse=sparse)
    axis = arithmetic.normalize_axis(axis, x.ndim + 1)
    classes = positions(whole(num_classes, "num_classes"), x.ndim - axis)
    labels = x.reshape(*x.shape[:axis], 1, *x.shape[axis:])
    return (labels == classes).astype(standardize_dtype(dtype))


def multi_hot(
    x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False
) -> Tensor:
    x = convert_to_tensor(x)
    if dtypes.is_float(x.dtype):
        x = arithmetic.where(numpy.isnan(x), -1, x).astype("int32")
    flags = one_hot(x, num_classes, axis, "bool", sparse)
    return flags.any(1 if x.ndim > 1 else 0).astype(standardize_dtype(dtype))


def _same_shape(target: Any, output: Any) -> tuple[Tensor, Tensor]:
    target, output = arithmetic.unify(target, floating(output))
    if target.shape != output.shape:
        raise ShapeError(
            "Arguments `target` and `output` must have the same shape, but the labels have "
            f"{target.shape} and the predictions {output.shape}."
        )
    return target, output


def _within_epsilon(probabilities: Tensor) -> Tensor:
    return numpy.clip(probabilities, config.epsilon(), 1 - config.epsilon())


def _log_probabilities(output: Tensor, from_logits: bool, axis: int) -> Tensor:
    output = widened(output)
    if from_logits:
        return log_softmax(output, axis)
    return numpy.log(_within_epsilon(output / output.sum(axis, keepdims=True)))


@in_operands_width
def categorical_crossentropy(
    target: Any, output: Any, from_logits: bool = False, axis: int = -1
) -> Tensor:
    target, output = _same_shape(target, output)
    if not output.ndim:
        raise ShapeError("Arguments `target` and `output` must be at least rank 1, not scalars.")
    return -(target * _log_probabilities(output, from_logits, axis)).sum(axis).astype(output.dtype)


def sparse_categorical_crossentropy(
    target: Any, output: Any, from_logits: bool = False, axis: int = -1
) -> Tensor:
    """The label is picked by comparing, so that the gradient needs no scatter."""
    given, output = convert_to_tensor(target), floating(output)
    labels = given.astype("int32")
    if not output.ndim:
        raise ShapeError("Argument `output` must be at least rank 1, but is a scalar.")
    axis = arithmetic.normalize_axis(axis, output.ndim)
    classes, shape = output.shape[axis], replaced(output.shape, axis)
    if labels.shape not in (shape, (*shape, 1)):
        raise ShapeError(
            "Arguments `target` and `output` must have the same shape up until the last "
            f"dimension, but the labels have {labels.shape} and the predictions {output.shape}."
        )
    if from_logits:
        logits = numpy.moveaxis(output, axis, -1)
        loss = pick = apply(ops.CrossEntropy(), logits, labels.reshape(shape))[0]
    else:
        pick = one_hot(labels.reshape(shape), classes, axis, "bool")
        loss = -arithmetic.where(pick, _log_probabilities(output, False, axis), 0).sum(axis)
    require_class(given, classes, pick)  # The cast would hide NaN, and what 32 bits cannot hold.
    return loss.astype(output.dtype)


@in_operands_width
def binary_crossentropy(target: Any, output: Any, from_logits: bool = False) -> Tensor:
    dtype = floating(output).dtype
    target, output = map(widened, _same_shape(target, output))
    if from_logits:
        return (target * softplus(-output) + (1 - target) * softplus(output)).astype(dtype)
    output = _within_epsilon(output)
    return -(target * numpy.log(output) + (1 - target) * numpy.log(1 - output)).astype(dtype)


def psnr(x1: Any, x2: Any, max_val: Any) -> Tensor:
    x1, x2 = arithmetic.unify(x1, x2, floating=True)
    if x1.shape != x2.shape:
        raise ShapeError(f"Input shapes {x1.shape} and {x2.shape} must match for PSNR calculation.")
    error = ((widened(x1) - widened(x2)) ** 2).mean()
    peak = convert_to_tensor(max_val, error.dtype)
    return (20 * numpy.log10(peak) - 10 * numpy.log10(error)).astype(x1.dtype)
