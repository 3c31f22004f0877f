"""Half floats are a way to store values: a formula on them is computed in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gingham.core import dtypes
from gingham.numerics.arguments import widened
from gingham.tensor import Tensor
from gingham.tensor.widths import in_operands_width
from keras_gingham.src.ops.core import convert_to_tensor


def floating(x: Any) -> Tensor:
    tensor = convert_to_tensor(x)
    return tensor.astype(dtypes.promote_to_float(tensor.dtype))


def in_full_precision(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Give `function` its first argument as a float of 32 bits or more, and round its result."""

    @in_operands_width
    @functools.wraps(function)
    def rounded_once(x: Any, *args: Any, **kwargs: Any) -> Tensor:
        x = floating(x)
        return function(widened(x), *args, **kwargs).astype(x.dtype)

    return rounded_once
