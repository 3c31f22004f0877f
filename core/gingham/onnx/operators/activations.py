"""Activations. Those that are left out, such as Mish, run as the standard defines them."""

from __future__ import annotations

from typing import Any, Literal

import ml_dtypes

from gingham.core import dtypes
from gingham.library import activations
from gingham.numerics.arithmetic import unify
from gingham.numerics.functions import activated
from gingham.onnx.operators.elementwise import inline
from gingham.onnx.operators.registry import operator
from gingham.tensor import Tensor, apply

operator("HardSwish")(lambda x: activated(activations.HardSilu, x))
operator("Softplus")(lambda x: activated(activations.Softplus, x))
operator("Softsign")(lambda x: activated(activations.Softsign, x))
operator("PRelu", since=7)(lambda x, slope: activated(activations.LeakyRelu, x, slope))
operator("ThresholdedRelu")(lambda x, alpha=1.0: activated(activations.Threshold, x, alpha, 0))
operator("Elu")(lambda x, alpha=1.0: activated(activations.Elu, x, alpha))
operator("Celu")(lambda x, alpha=1.0: activated(activations.Celu, x, alpha))
operator("HardSigmoid")(
    lambda x, alpha=0.2, beta=0.5: activated(activations.Clip, x * alpha + beta, 0, 1)
)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return activated(activations.LeakyRelu, x, alpha)


@operator("Selu", since=6)
def selu(x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return activated(activations.Selu, x, alpha, gamma)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return activated(activations.TanhGelu if approximate == "tanh" else activations.Gelu, x)


@operator("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """A bound that is left out is the last finite number."""
    low, high = (inline(each) if isinstance(each, Tensor) else each for each in (min, max))
    is_float, kind = dtypes.is_float(x.dtype), dtypes.numpy_dtype(x.dtype)
    limits = ml_dtypes.finfo(kind) if is_float else ml_dtypes.iinfo(kind)
    ends = [float(n) if is_float else n for n in (limits.min, limits.max)]
    bounds = ends[0] if low is None else low, ends[1] if high is None else high
    return apply(activations.Clip(), *unify(x, *bounds))
