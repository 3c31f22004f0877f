"""Functions of float tensors that are written over the primitives, for every front end.

Where a formula has branches, each is fed only values that it can take, so that the branch that is
not chosen adds no NaN to the gradient. Widen half floats first, so that they are rounded once.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from gingham.core import ops
from gingham.library.activations import Activation
from gingham.numerics.arguments import widened
from gingham.numerics.arithmetic import unify, where
from gingham.tensor.tensor import Tensor, apply, scalar

_HUGE = 2.0**28  # From here on, x * x + 1 is x * x even in float64.

exp, expm1 = partial(apply, ops.Exp()), partial(apply, ops.Expm1())
log, log1p = partial(apply, ops.Log()), partial(apply, ops.Log1p())
sin, cos, arctan2 = (
    partial(apply, ops.Sin()),
    partial(apply, ops.Cos()),
    partial(apply, ops.Arctan2()),
)
sqrt, tanh, erf = partial(apply, ops.Sqrt()), partial(apply, ops.Tanh()), partial(apply, ops.Erf())


def magnitude(x: Tensor) -> Tensor:
    """Return `abs(x)` with the slope 1 at zero, for formulas that put the sign back."""
    return where(x < 0, -x, x)


def tan(x: Tensor) -> Tensor:
    return sin(x) / cos(x)


def arctan(x: Tensor) -> Tensor:
    return arctan2(x, scalar(1, x.dtype))


def arcsin(x: Tensor) -> Tensor:
    return arctan2(x, sqrt((1 - x) * (1 + x)))


def arccos(x: Tensor) -> Tensor:
    return arctan2(sqrt((1 - x) * (1 + x)), x)


def sinh(x: Tensor) -> Tensor:
    # Halving the argument overflows no sooner than the result does.
    up, down = expm1(x * 0.5), expm1(x * -0.5)
    return (up - down) * 0.5 * (up + down + 2)


def cosh(x: Tensor) -> Tensor:
    twice_sinh_of_half = expm1(x * 0.5) - expm1(x * -0.5)
    return 1 + twice_sinh_of_half * 0.5 * twice_sinh_of_half


def arcsinh(x: Tensor) -> Tensor:
    size = magnitude(x)
    huge = size > _HUGE
    near, far = where(huge, 0, size), where(huge, size, 1)
    excess = near + near * near / (1 + sqrt(1 + near * near))
    result = where(huge, log(far) + math.log(2), log1p(excess))
    return where(x < 0, -result, result)


def arccosh(x: Tensor) -> Tensor:
    huge = x > _HUGE
    near, far = where(huge, 2, x), where(huge, x, 1)
    return where(huge, log(far) + math.log(2), log1p(near - 1 + sqrt(near - 1) * sqrt(near + 1)))


def arctanh(x: Tensor) -> Tensor:
    return (log1p(x) - log1p(-x)) * 0.5


def activated(op: type[Activation], x: Tensor, *settings: Any) -> Tensor:
    """Apply one of the library's activations, in float32 at least."""
    return apply(op(), *unify(widened(x), *settings)).astype(x.dtype)
