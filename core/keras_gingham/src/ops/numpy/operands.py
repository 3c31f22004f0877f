"""How the ops of every family read their arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import ml_dtypes

from gingham.core import dtypes, ops
from gingham.core.ops import Shape
from gingham.errors import ShapeError
from gingham.numerics import arithmetic
from gingham.numerics.arguments import along as along
from gingham.numerics.arguments import integers as integers
from gingham.numerics.arguments import known as known
from gingham.numerics.arguments import ordered_axes as ordered_axes
from gingham.numerics.arguments import positions as positions
from gingham.numerics.arguments import require_rank as require_rank
from gingham.numerics.arguments import sliced as sliced
from gingham.numerics.arguments import widened as widened
from gingham.tensor import Tensor, apply
from gingham.tensor.widths import in_operands_width
from keras_gingham.src.ops.core import convert_to_tensor

Result = TypeVar("Result")


def operand(value: Any) -> Any:
    """Return a tensor, or a Python number as it is, so that it stays weak."""
    return value if value.__class__ in (Tensor, bool, int, float) else convert_to_tensor(value)


def converting(function: Callable[..., Result]) -> Callable[..., Result]:
    """Let a function of a tensor take whatever Keras converts to one."""
    return lambda x, *args, **kwargs: function(convert_to_tensor(x), *args, **kwargs)


@in_operands_width
def unified(*values: Any) -> list[Tensor]:
    return arithmetic.unify(*map(operand, values))


@in_operands_width
def floats(*values: Any) -> list[Tensor]:
    return arithmetic.unify(*map(operand, values), floating=True)


def numbers(*values: Any) -> list[Tensor]:
    """As `unified`, with bools as int32."""
    return [each.astype("int32") if each.dtype == "bool" else each for each in unified(*values)]


def float_formula(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Give `formula` its operands as wide floats, and its result their common float dtype."""

    @in_operands_width
    @functools.wraps(formula)
    def function(*values: Any) -> Tensor:
        operands = floats(*values)
        return formula(*map(widened, operands)).astype(operands[0].dtype)

    return function


def detached(x: Tensor) -> Tensor:
    return apply(ops.StopGradient(), x)


def as_shape(value: Any) -> Shape:
    if isinstance(value, list | tuple) and any(extent is None for extent in value):
        raise ShapeError(f"Every extent of a shape must be known, but got {tuple(value)}.")
    return integers(value)


def require_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    if value not in (listed := tuple(choices)):
        raise ValueError(
            f"Invalid value for argument `{name}`. Expected one of {listed}. "
            f"Received: {name}={value}"
        )


def float_info(x: Tensor) -> Any:
    return ml_dtypes.finfo(dtypes.numpy_dtype(x.dtype))
