"""The operators and functions that the right side of a formula may use."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gingham.core import dtypes, ops
from gingham.numerics import arithmetic
from gingham.tensor import Tensor, apply


class Function(NamedTuple):
    """Works on scalars of one dtype, and gives that dtype."""

    compute: Callable[..., Tensor]
    arity: int
    needs_floats: bool = False


def _of_floats(op: ops.Elementwise) -> Function:
    return Function(partial(apply, op), op.arity, needs_floats=True)


def _comparison(compare: Callable[[Tensor, Tensor], Tensor]) -> Function:
    return Function(lambda left, right: compare(left, right).astype(left.dtype), 2)


def _unfused_sum(left: Tensor, right: Tensor) -> Tensor:
    """Add by subtracting, if either may be a product: the compiler then fuses no multiply-add."""
    for computed, other in ((left, right), (right, left)):
        if dtypes.is_float(left.dtype) and isinstance(computed.node.op, ops.elementwise.Binary):
            return other - (-computed)
    return left + right


def whole_power(exponent: int) -> Function:
    return Function(lambda base: base**exponent, 1)


NEGATIVE = Function(operator.neg, 1)
COMPARISONS = {
    "<": _comparison(operator.lt),
    "<=": _comparison(operator.le),
    ">": _comparison(operator.gt),
    ">=": _comparison(operator.ge),
    "==": _comparison(operator.eq),
    "!=": _comparison(operator.ne),
}
SUMS = {"+": Function(operator.add, 2), "-": Function(operator.sub, 2)}
UNFUSED_SUM = Function(_unfused_sum, 2)
PRODUCTS = {
    "*": Function(operator.mul, 2),
    "/": _of_floats(ops.Divide()),
    "//": Function(operator.floordiv, 2),
    "%": Function(operator.mod, 2),
}
FUNCTIONS = {
    "abs": Function(operator.abs, 1),
    "sign": Function(lambda x: arithmetic.where(x > 0, 1, arithmetic.where(x < 0, -1, x * 0)), 1),
    "relu": Function(partial(apply, ops.Relu()), 1),
    "max": Function(arithmetic.maximum, 2),
    "min": Function(arithmetic.minimum, 2),
    "where": Function(arithmetic.where, 3),
    "pow": _of_floats(ops.Power()),
    "sqrt": _of_floats(ops.Sqrt()),
    "exp": _of_floats(ops.Exp()),
    "expm1": _of_floats(ops.Expm1()),
    "log": _of_floats(ops.Log()),
    "log1p": _of_floats(ops.Log1p()),
    "sin": _of_floats(ops.Sin()),
    "cos": _of_floats(ops.Cos()),
    "tan": Function(lambda x: apply(ops.Sin(), x) / apply(ops.Cos(), x), 1, needs_floats=True),
    "atan2": _of_floats(ops.Arctan2()),
    "tanh": _of_floats(ops.Tanh()),
    "sigmoid": _of_floats(ops.Sigmoid()),
    "erf": _of_floats(ops.Erf()),
    "floor": _of_floats(ops.Floor()),
    "ceil": _of_floats(ops.Ceil()),
    "round": _of_floats(ops.Round()),
}
FUNCTIONS |= {"maximum": FUNCTIONS["max"], "minimum": FUNCTIONS["min"]}  # As NumPy names them.
