"""Into tensors and out of them."""

from __future__ import annotations

from typing import Any

import numpy as np
from keras.src.backend.common import KerasVariable, standardize_dtype

from gingham.core import dtypes, ops
from gingham.core.feeds import TEXT
from gingham.numerics import arithmetic
from gingham.tensor import Tensor, apply, as_tensor


def convert_to_tensor(
    x: Any, dtype: Any = None, sparse: bool | None = None, ragged: bool | None = None
) -> Any:
    """Return a tensor. Text, which only lookup layers take, becomes a NumPy array instead."""
    if sparse or ragged:
        raise ValueError(
            f"`{'sparse' if sparse else 'ragged'}=True` is not supported with the gingham backend. "
            "Use a dense tensor, padded and masked if its rows differ in length."
        )
    if dtype is not None and not (type(dtype) is str and dtype in dtypes.ALL):
        dtype = standardize_dtype(dtype)
    if type(x) is Tensor:
        return x if dtype is None else x.astype(dtype)
    if dtype == TEXT or (dtype is None and _is_text(x)):
        return np.asarray(x)
    if isinstance(x, list | tuple) and _holds_tensors(x):
        return _stack(
            [
                each if each.__class__ in (bool, int, float) else convert_to_tensor(each, dtype)
                for each in x
            ],
            dtype,
        )
    return as_tensor(x, dtype)


def _is_text(x: Any) -> bool:
    while isinstance(x, list | tuple) and x:
        x = x[0]
    if isinstance(x, np.ndarray):
        return x.dtype.kind in "UST" or (x.dtype == object and x.size > 0 and _is_text(x.flat[0]))
    return isinstance(x, str | bytes) or getattr(getattr(x, "dtype", None), "name", None) == TEXT


def _holds_tensors(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = set(map(type, items))
    if any(issubclass(kind, Tensor | KerasVariable) for kind in kinds):
        return True
    nested = any(issubclass(kind, list | tuple) for kind in kinds)
    return nested and any(isinstance(item, list | tuple) and _holds_tensors(item) for item in items)


def _stack(items: list[Any], dtype: str | None) -> Tensor:
    parts = [as_tensor(item, dtype) for item in items] if dtype else arithmetic.unify(*items)
    return apply(ops.Concatenate(0), *[part.reshape(1, *part.shape) for part in parts])


def convert_to_numpy(x: Any) -> np.ndarray:
    return x.numpy() if isinstance(x, Tensor | KerasVariable) else np.array(x)


def is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor)


def shape(x: Any) -> tuple[int, ...]:
    return tuple(x.shape) if hasattr(x, "shape") else convert_to_tensor(x).shape


def cast(x: Any, dtype: Any) -> Tensor:
    return convert_to_tensor(x, dtype)
