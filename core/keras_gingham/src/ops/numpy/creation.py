"""New tensors. They are expressions of a scalar or of positions, so nothing is uploaded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras.src.backend.common.variables import standardize_dtype

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.extents import as_index
from gingham.core.ops.reductions import accumulator
from gingham.errors import ShapeError
from gingham.numerics import arithmetic
from gingham.numerics.arguments import whole
from gingham.numerics.arithmetic import where
from gingham.tensor import Tensor, apply, scalar
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy import elementary, shapes
from keras_gingham.src.ops.numpy.algebra import floor, sign, sqrt
from keras_gingham.src.ops.numpy.operands import (
    as_shape,
    floats,
    known,
    operand,
    positions,
    require_choice,
    widened,
)


def _named(dtype: Any) -> DType:
    return dtypes.name_of(standardize_dtype(dtype))


def array(x: Any, dtype: Any = None) -> Tensor:
    return convert_to_tensor(x, dtype)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    return arithmetic.broadcast_to(convert_to_tensor(fill_value, _named(dtype)), as_shape(shape))


def zeros(shape: Any, dtype: Any = None) -> Tensor:
    return full(shape, scalar(0, _named(dtype)), dtype)


def ones(shape: Any, dtype: Any = None) -> Tensor:
    return full(shape, scalar(1, _named(dtype)), dtype)


def _like(x: Any, dtype: Any) -> tuple[Any, Any]:
    x = convert_to_tensor(x)
    return x.shape, x.dtype if dtype is None else dtype


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    shape, dtype = _like(x, dtype)
    return full(shape, fill_value, dtype)


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    return zeros(*_like(x, dtype))


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    return ones(*_like(x, dtype))


empty, empty_like = zeros, zeros_like


def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Tensor:
    given = [each for each in (start, stop, step) if each is not None]
    if dtype is None:
        dtype = dtypes.promote(
            *[getattr(each, "dtype", each.__class__) for each in map(operand, given)]
        )
    dtype = _named(dtype)
    limits = (0, start) if stop is None else (start, stop)
    start, stop, step = (
        known(each, "the arguments of arange").item()
        for each in (*limits, 1 if step is None else step)
    )
    if not step:
        raise ValueError("The step of arange must not be 0.")
    if dtypes.is_integer(dtype) and start % 1 == step % 1 == 0:  # Such as 1e9.
        stop = (math.ceil if step > 0 else math.floor)(stop)
        start, step = math.trunc(start), math.trunc(step)
    is_whole = all(isinstance(each, int) for each in (start, stop, step))
    count = -((start - stop) // step) if is_whole else math.ceil((stop - start) / step)
    if dtype in dtypes.FLOATS:
        working = accumulator(dtype)
    else:
        working = dtype if is_whole and dtypes.is_integer(dtype) else "float32"
    values = positions(max(count, 0)).astype(working)
    # Applied directly, since promotion would narrow a 64-bit dtype that was asked for.
    if step != 1:
        values = apply(ops.Multiply(), values, scalar(step, working))
    if start:
        values = apply(ops.Add(), values, scalar(start, working))
    return values.astype(dtype)


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if (num := as_index(num)) < 0:
        raise ShapeError(f"The number of samples must not be negative, but num={num}.")
    ends, (start, stop) = (start, stop), _ends(start, stop, dtype)
    dtype = start.dtype if dtype is None else _named(dtype)
    start, stop = widened(start), widened(stop)
    intervals = num - 1 if endpoint else num
    step = (stop - start) / (intervals if intervals > 0 else math.nan)
    index = positions(num, step.ndim)
    if intervals > 0:
        values = where(index == intervals, stop, start + index.astype(step.dtype) * step)
    else:
        values = arithmetic.broadcast_to(start, (num, *step.shape))
    values = floor(values) if dtypes.is_integer(dtype) else values
    if dtypes.is_integer(dtype) and values.dtype != "float64":
        values = _whole_steps(ends, num, endpoint, dtype, values)
    values = shapes.moveaxis(values, 0, axis).astype(dtype)
    return (values, step) if retstep else values


def _whole_steps(
    ends: tuple[Any, Any], num: int, endpoint: bool, dtype: DType, rounded: Tensor
) -> Tensor:
    """Return `linspace` in integers, which float32 would round. Float tensors keep `rounded`."""
    if all(isinstance(x, int | float | np.ndarray | np.generic) for x in ends):
        wide = [np.asarray(each, "float64") for each in ends]
        return convert_to_tensor(np.floor(np.linspace(wide[0], wide[1], num, endpoint)), dtype)
    start, stop = map(convert_to_tensor, ends)
    if dtypes.is_float(start.dtype) or dtypes.is_float(stop.dtype):
        return rounded
    count, index = max(num - endpoint, 1), positions(num, rounded.ndim - 1)
    start, stop = (x if dtypes.itemsize(x.dtype) >= 4 else x.astype("int32") for x in (start, stop))
    whole = (stop // count).astype(dtype) - (start // count).astype(dtype)
    rest = (stop % count).astype("int32") - (start % count).astype("int32")
    # `index * rest` may wrap around, but not its gap from a close guess.
    guess = (index * (rest / count)).astype("int32")
    part = guess + (index * rest - guess * count) // count
    return start.astype(dtype) + index.astype(dtype) * whole + part.astype(dtype)


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    start, stop = _ends(start, stop, dtype)
    exponents = linspace(widened(start), widened(stop), num, endpoint, axis=axis)
    powers = convert_to_tensor(base, exponents.dtype) ** exponents
    return powers.astype(start.dtype if dtype is None else _named(dtype))


def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Tensor:
    """The ends are as they were given, not what their logarithms lead back to."""
    start, stop = _ends(start, stop, dtype)
    dtype = start.dtype if dtype is None else dtypes.promote(_named(dtype), float)
    start, stop = widened(start), widened(stop)
    direction = sign(start)
    exponents = [elementary.log2(end / direction) for end in (start, stop)]
    values = direction * logspace(exponents[0], exponents[1], num, endpoint, base=2)
    index = positions(num, values.ndim - 1)
    values = where(index == num - 1, stop, values) if endpoint else values
    return shapes.moveaxis(where(index == 0, start, values), 0, axis).astype(dtype)


def _ends(start: Any, stop: Any, dtype: Any) -> Sequence[Tensor]:
    """Return the ends of a range, in float64 if its values are to have 64 bits."""
    if dtype is not None and dtypes.itemsize(_named(dtype)) == 8:
        return [convert_to_tensor(each, "float64") for each in (start, stop)]
    return floats(start, stop)


def diagonal_offsets(rows: Any, columns: Any) -> Tensor:
    """Return, for each element of a matrix, how far it is above the main diagonal."""
    rows, columns = as_shape([rows, rows if columns is None else columns])
    return positions(columns) - positions(rows, 1)


def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Tensor:
    return (diagonal_offsets(N, M) == operand(k)).astype(_named(dtype))


def identity(n: Any, dtype: Any = None) -> Tensor:
    return eye(n, dtype=dtype)


def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Tensor:
    return (diagonal_offsets(N, M) <= operand(k)).astype(_named(dtype))


def meshgrid(*x: Any, indexing: str = "xy") -> list[Tensor]:
    require_choice("indexing", indexing, ("xy", "ij"))
    vectors = [convert_to_tensor(each) for each in x]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [vectors[axis].size for axis in axes]
    return [
        arithmetic.broadcast_to(vector.reshape(vector.size, *[1] * (len(axes) - 1 - axis)), shape)
        for vector, axis in zip(vectors, axes, strict=True)
    ]


def _window_places(length: Any) -> Tensor:
    """Return evenly spaced places from -1 to 1, or only the middle for a window of one."""
    length = max(whole(length, "a window's length"), 0)
    return widened(floats(2 * positions(length) - (length - 1))[0]) / max(length - 1, 1)


def bartlett(x: Any) -> Tensor:
    return (1 - abs(_window_places(x))).astype(dtypes.default_float())


def kaiser(x: Any, beta: Any) -> Tensor:
    places, beta = floats(_window_places(x), beta)
    window = elementary.i0(beta * sqrt(1 - places * places)) / elementary.i0(beta)
    return window.astype(dtypes.default_float())
