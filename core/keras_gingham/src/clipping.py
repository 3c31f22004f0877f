"""Gradients clipped by their norm, even where its square overflows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gingham.numerics.arguments import widened
from gingham.numerics.arithmetic import where
from gingham.numerics.statistics import length_of
from gingham.tensor import Tensor
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy import maximum, stack

# Times this, billions of the largest floats have a finite sum of squares, and a sum that
# overflowed is still far from vanishing.
_SHRINK = {"float32": 2.0**-80, "float64": 2.0**-560}


def clip_gradients(original: Callable[..., Any], optimizer: Any, gradients: Any) -> Any:
    if optimizer.clipnorm and optimizer.clipnorm > 0:
        return [_clipped([each], optimizer.clipnorm, False)[0] for each in gradients]
    if optimizer.global_clipnorm and optimizer.global_clipnorm > 0:
        return _clipped(gradients, optimizer.global_clipnorm, True)
    return original(optimizer, gradients)


def _clipped(gradients: Sequence[Any], limit: float, is_global: bool) -> list[Tensor | None]:
    """Sum the squares at two scales, which takes one pass, and use the one that is finite."""
    tensors = [None if each is None else convert_to_tensor(each) for each in gradients]
    if not (values := [widened(each) for each in tensors if each is not None]):
        return tensors
    plain = stack([(x * x).sum() for x in values]).sum()
    small = _SHRINK[plain.dtype]
    shrunk = [x.astype(plain.dtype) * small for x in values]
    overflows = plain == np.inf
    norm = length_of(where(overflows, stack([(x * x).sum() for x in shrunk]).sum(), plain))
    shrink = where(overflows, convert_to_tensor(small, plain.dtype), 1)
    factor = limit / maximum(norm, limit * shrink)
    if is_global:  # As Keras defines it, one infinity makes every gradient NaN.
        factor = where(norm < np.inf, factor, np.nan)
    return [None if x is None else (x * shrink * factor).astype(x.dtype) for x in tensors]
