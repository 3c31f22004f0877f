"""A tensor's operators and NumPy's array methods, which are written in terms of tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gingham.core import ops
from gingham.numerics import arithmetic, arrays, subscripts
from gingham.tensor.tensor import Tensor, apply, as_tensor, scalar

_OPERANDS = (np.ndarray, np.generic, int, float, list, tuple)


def _operator(
    function: Callable[[Any, Any], Tensor], reflected: bool = False
) -> Callable[[Tensor, Any], Tensor]:
    def apply_operator(self: Tensor, other: Any) -> Tensor:
        if not (isinstance(other, _OPERANDS) or hasattr(other, "__gingham_tensor__")):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return apply_operator


def _listed(arguments: tuple[Any, ...]) -> Any:
    """Return the numbers that were passed one by one, or as one sequence or array."""
    nested = len(arguments) == 1 and np.ndim(arguments[0])
    return arguments[0] if nested else arguments


def _reduction(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, axis: Any = None, keepdims: bool = False, **numpy_extras: Any) -> Any:
        if numpy_extras:  # NumPy's own functions call these methods with `out` or `dtype`.
            return getattr(self.numpy(), name)(axis=axis, keepdims=keepdims, **numpy_extras)
        return arithmetic.reduce(name, self, axis, keepdims)

    return method


def _both_ways(function: Callable[[Any, Any], Tensor]) -> tuple[Any, Any]:
    return _operator(function), _operator(function, reflected=True)


class _Methods:
    def reshape(self: Any, *shape: Any, order: str = "C") -> Tensor:
        if order != "C":
            raise ValueError(f"A tensor is reshaped in row-major order 'C' only, not {order!r}.")
        return arithmetic.reshape(self, _listed(shape))

    def transpose(self: Any, *axes: Any) -> Tensor:
        return arithmetic.transpose(self, _listed(axes) if axes and axes[0] is not None else None)

    @property
    def T(self: Any) -> Tensor:
        return self.transpose()

    @property
    def mT(self: Any) -> Tensor:
        return self.swapaxes(-2, -1)

    def flatten(self: Any) -> Tensor:
        return self.reshape(-1)

    ravel = flatten

    def copy(self: Any) -> Tensor:
        """Return the same values. A tensor never changes, and is never complex."""
        return self

    conj = conjugate = copy
    real = property(copy)

    @property
    def imag(self: Any) -> Tensor:
        return arithmetic.broadcast_to(scalar(0, self.dtype), self.shape)

    def clip(self: Any, min: Any = None, max: Any = None) -> Tensor:
        return arrays.clip(self, min, max)

    def view(self: Any, dtype: Any = None, *extents: int) -> Tensor:
        """Return the same bytes as another dtype, or as in torch, the values in another shape."""
        is_shape = isinstance(dtype, int | tuple | list)
        return self.reshape(dtype, *extents) if is_shape else arrays.view(self, dtype)

    argmax, argmin, argsort, sort = arrays.argmax, arrays.argmin, arrays.argsort, arrays.sort
    cumsum, cumprod, std, var = arrays.cumsum, arrays.cumprod, arrays.std, arrays.var
    diagonal, trace, dot, round = arrays.diagonal, arrays.trace, arrays.dot, arrays.round
    nonzero, repeat, take = arrays.nonzero, arrays.repeat, arrays.take
    squeeze, swapaxes = arrays.squeeze, arrays.swapaxes

    sum, prod, mean = _reduction("sum"), _reduction("prod"), _reduction("mean")
    max, min, any, all = _reduction("max"), _reduction("min"), _reduction("any"), _reduction("all")

    def __getitem__(self: Any, key: Any) -> Tensor:
        return subscripts.subscript(self, key)

    def __contains__(self: Any, value: Any) -> bool:
        return bool(as_tensor(self == value).any())

    def __round__(self: Any, decimals: int | None = None) -> Tensor:
        return self.round().astype(int) if decimals is None else self.round(decimals)

    def __divmod__(self: Any, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def __neg__(self: Any) -> Tensor:
        return apply(ops.Negative(), self)

    def __pos__(self: Any) -> Tensor:
        return self

    def __abs__(self: Any) -> Tensor:
        return self if self.dtype == "bool" else apply(ops.Abs(), self)

    def __invert__(self: Any) -> Tensor:
        return apply(ops.Not(), self)

    __add__, __radd__ = _both_ways(arithmetic.add)
    __sub__, __rsub__ = _both_ways(arithmetic.subtract)
    __mul__, __rmul__ = _both_ways(arithmetic.multiply)
    __truediv__, __rtruediv__ = _both_ways(arithmetic.divide)
    __floordiv__, __rfloordiv__ = _both_ways(arithmetic.floor_divide)
    __mod__, __rmod__ = _both_ways(arithmetic.mod)
    __pow__, __rpow__ = _both_ways(arithmetic.power)
    __matmul__, __rmatmul__ = _both_ways(arithmetic.matmul)
    __and__, __rand__ = _both_ways(arithmetic.bitwise_and)
    __or__, __ror__ = _both_ways(arithmetic.bitwise_or)
    __xor__, __rxor__ = _both_ways(arithmetic.bitwise_xor)
    __lshift__, __rlshift__ = _both_ways(arithmetic.shift_left)
    __rshift__, __rrshift__ = _both_ways(arithmetic.shift_right)
    __lt__, __gt__ = _operator(arithmetic.less), _operator(arithmetic.less, True)
    __le__, __ge__ = _operator(arithmetic.less_equal), _operator(arithmetic.less_equal, True)
    __eq__, __ne__ = _operator(arithmetic.equal), _operator(arithmetic.not_equal)  # type: ignore[assignment]


def add_to_tensors() -> None:
    for name, method in vars(_Methods).items():
        if callable(method) or isinstance(method, property):
            setattr(Tensor, name, method)
