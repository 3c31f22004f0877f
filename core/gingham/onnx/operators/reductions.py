"""Sums, extremes and products of matrices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from gingham.core import dtypes, ops
from gingham.library.activations import LogSoftmax
from gingham.numerics import arithmetic, arrays, functions
from gingham.numerics.arguments import positions, sliced, widened
from gingham.numerics.arithmetic import normalize_axes, normalize_axis, where
from gingham.numerics.einsum import einsum
from gingham.onnx.operators.integers import matmul as quantized_matmul
from gingham.onnx.operators.registry import Integers, integer, integers, operator
from gingham.onnx.operators.shapes import flatten
from gingham.onnx.structure import Call
from gingham.tensor import Tensor, apply, scalar

Axes = tuple[int, ...]


def _floating(x: Tensor) -> Tensor:
    return x if dtypes.is_float(x.dtype) else x.astype("float64")


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    peak = apply(ops.StopGradient(), _floating(x)).max(axes, keepdims=True)
    peak = where(abs(peak) == dtypes.highest(peak.dtype), 0, peak)
    return functions.log(functions.exp(x - peak).sum(axes, keepdims=True)) + peak


# Each keeps the reduced axes, with extent 1.
_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "L1": lambda x, axes: abs(x).sum(axes, True),
    "L2": lambda x, axes: arrays.length_of(_floating((x * x).sum(axes, True))),
    "LogSum": lambda x, axes: functions.log(_floating(x.sum(axes, True))),
    "LogSumExp": _log_sum_exp,
    "Max": lambda x, axes: x.max(axes, True),
    "Mean": lambda x, axes: x.mean(axes, True),
    "Min": lambda x, axes: x.min(axes, True),
    "Prod": lambda x, axes: x.prod(axes, True),
    "Sum": lambda x, axes: x.sum(axes, True),
    "SumSquare": lambda x, axes: (x * x).sum(axes, True),
}


def _reduce(
    function: Callable[[Tensor, Axes], Tensor],
    x: Tensor,
    axes: Integers | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    listed = [] if axes is None else integers(axes)
    along = normalize_axes(listed if listed or noop_with_empty_axes else None, x.ndim)
    result = function(widened(x), along).astype(x.dtype)
    return result if keepdims else arrays.squeeze(result, along)


def _position(
    find: Callable[[Tensor, int, bool], Tensor],
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    if not select_last_index:
        return find(x, axis, bool(keepdims)).astype("int64")
    return (x.shape[axis] - 1 - find(_reversed(x, axis), axis, bool(keepdims))).astype("int64")


def _running(
    function: Callable[[Tensor, int], Tensor],
    identity: int,
    x: Tensor,
    axis: Tensor,
    *,
    exclusive: int = 0,
    reverse: int = 0,
) -> Tensor:
    along = normalize_axis(integer(axis), x.ndim)
    x = _reversed(x, along) if reverse else x
    if exclusive:
        widths = tuple([(int(each == along), 0) for each in range(x.ndim)])
        x = sliced(apply(ops.Pad(widths), x, scalar(identity, x.dtype)), along, 0, -1)
    result = function(x, along)
    return _reversed(result, along) if reverse else result


def _reversed(x: Tensor, axis: int) -> Tensor:
    return sliced(x, axis, None, None, -1)


for _name, _function in _REDUCTIONS.items():
    operator(f"Reduce{_name}")(partial(_reduce, _function))
operator("ArgMax")(partial(_position, arrays.argmax))
operator("ArgMin")(partial(_position, arrays.argmin))
operator("CumSum")(partial(_running, arrays.cumsum, 0))
operator("CumProd")(partial(_running, arrays.cumprod, 1))


def _softmax(x: Tensor, axis: int) -> Tensor:
    """In float16 the standard rounds after each step. That is followed wherever the sum fits."""
    if x.dtype != "float16" or x.shape[axis] > np.finfo("float16").max:
        return apply(ops.Softmax((axis,)), x)
    raised = functions.exp(x - apply(ops.StopGradient(), x).max(axis, keepdims=True))
    return raised / raised.sum(axis, keepdims=True)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    return apply(LogSoftmax((axis,)), widened(x)).astype(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    own = positions(x.shape[axis], x.ndim - 1 - axis)
    return (arrays.argmax(x, axis, keepdims=True) == own).astype(x.dtype)


def _by_rows(
    function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int | None = None, call: Call
) -> Tensor:
    """Before opset 13, a row is all of the axes from `axis` on."""
    is_old = call.opset < 13
    along = normalize_axis((1 if is_old else -1) if axis is None else axis, x.ndim)
    if is_old and along < x.ndim - 1:
        return function(flatten(x, axis=along), 1).reshape(x.shape)
    return function(x, along)


operator("Softmax")(partial(_by_rows, _softmax))
operator("LogSoftmax")(partial(_by_rows, _log_softmax))
operator("Hardmax")(partial(_by_rows, _hardmax))
operator("Einsum")(lambda *operands, equation: einsum(equation, *operands))


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return arithmetic.matmul(a, b) if (y := quantized_matmul(a, b)) is None else y


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    result = None if trans_a else quantized_matmul(a, b, bool(trans_b))
    if result is None and a.ndim == 2:
        result = apply(ops.Dot("km" if trans_a else "mk", "nk" if trans_b else "kn", "mn"), a, b)
    elif result is None:
        result = (arrays.swapaxes(a, -1, -2) if trans_a and a.ndim > 1 else a) @ (
            b.T if trans_b else b
        )
    result = result if alpha == 1 else result * alpha
    if c is not None and beta:
        result = result + (c if beta == 1 else c * beta)
    return result.astype(a.dtype)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    length = _REDUCTIONS[f"L{p}"](widened(x), (axis,))
    return (x / where(length == 0, 1, length)).astype(x.dtype)
