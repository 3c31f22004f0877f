"""Ops on 64-bit tensors, whose other operands must not be narrowed on the way in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gingham.core import dtypes
from gingham.tensor import trees

Function = TypeVar("Function", bound=Callable[..., Any])


def is_wide(value: Any) -> bool:
    """Whether a value is a tensor or a variable of 64 bits."""
    dtype = getattr(value, "dtype", None)
    return type(dtype) is str and dtype in dtypes.NARROWER


def in_operands_width(function: Function) -> Function:
    """Have NumPy operands keep their 64 bits where they meet a tensor that has as many.

    In Keras's 32-bit mode, it is the results that are narrowed.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not (wide := [x.dtype for x in (*args, *kwargs.values()) if is_wide(x)]):
            return function(*args, **kwargs)
        with dtypes.keeping_64_bits() if "float64" in wide else dtypes.keeping_operands_wide():
            results = function(*args, **kwargs)
        if not dtypes.narrows():
            return results
        leaves, structure = trees.flatten(results)
        narrow = [x.astype(dtypes.NARROWER[x.dtype]) if is_wide(x) else x for x in leaves]
        return trees.unflatten(structure, narrow)

    return cast(Function, wrapped)
