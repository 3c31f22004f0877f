"""The error and gamma functions. SciPy is imported on first use, since it is slow to load."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gingham.core import ops
from gingham.numerics.arithmetic import broadcast_to, minimum, where
from gingham.numerics.functions import magnitude
from gingham.tensor import Tensor
from gingham.transforms import custom_gradient, scan
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.math.fits import fitted
from keras_gingham.src.ops.numpy import algebra
from keras_gingham.src.ops.numpy.algebra import sqrt
from keras_gingham.src.ops.numpy.elementary import exp, log, log1p, polynomial, sin
from keras_gingham.src.ops.numpy.logic import isinf, isposinf
from keras_gingham.src.ops.numpy.operands import detached, float_formula, float_info

erf = algebra.unary(ops.Erf())

_ERFC_PIVOT = 3.75  # Shepherd and Laframboise's choice, for which the series is shortest.
_ERFC_VANISHES = 28.0  # Even in float64.
_ERFINV_SHIFT = 4.0  # Keeps the logarithm's singularity as far from the interval as erfinv's own.
_STIRLING_FROM = 10.0  # From here on, these terms of Stirling's series fill a float64.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_TERMS = 100  # The series and the fraction of gammainc have converged by then for a <= _TERMS.
_QUADRATURE_POINTS = 32  # Enough for one flank of a bell curve, in float64.


@float_formula
def rsqrt(x: Tensor) -> Tensor:
    return 1 / sqrt(x)


def _scaled_erfc(place: np.ndarray) -> np.ndarray:
    from scipy.special import erfcx

    x = _ERFC_PIVOT * (1 + place) / (1 - place)
    return (1 + 2 * x) * erfcx(x)


@float_formula
def erfc(x: Tensor) -> Tensor:
    size = minimum(magnitude(x), _ERFC_VANISHES)
    scaled = fitted(_scaled_erfc, -1, 1, (size - _ERFC_PIVOT) / (size + _ERFC_PIVOT))
    tail = scaled / (1 + 2 * size) * exp(-(size * size))
    return where(x < 0, 2 - tail, tail)


def _erfinv_ratio(place: np.ndarray) -> np.ndarray:
    from scipy import special

    depth = np.exp(place) - _ERFINV_SHIFT
    x = np.sqrt(-np.expm1(-depth))
    return np.where(x < 0.5, special.erfinv(x), special.erfcinv(np.exp(-depth) / (1 + x))) / x


@float_formula
@custom_gradient
def erfinv(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    # erfinv(x) / x is smooth in depth = -log(1 - x * x), and smoother in its logarithm.
    deepest = -math.log(float_info(x).eps)
    place = log(_ERFINV_SHIFT - log((1 - x) * (1 + x)))
    ends = math.log(_ERFINV_SHIFT), math.log(_ERFINV_SHIFT + deepest)
    y = x * where(abs(x) == 1, math.inf, fitted(_erfinv_ratio, *ends, place))
    return y, lambda upstream: upstream * (exp(y * y) * (math.sqrt(math.pi) / 2))


def _lgamma_without_roots(logarithm: np.ndarray) -> np.ndarray:
    from scipy.special import gammaln

    x = np.exp(logarithm)
    return gammaln(x) / ((x - 1) * (x - 2))


def _stirling_excess(x: Tensor) -> Tensor:
    """Return lgamma(x) - (x - 1/2) log x + x - log(2 pi) / 2."""
    inverse = 1 / x
    return inverse * polynomial(inverse * inverse, _STIRLING)


@float_formula
def lgamma(x: Tensor) -> Tensor:
    reflected = x < 0.5
    z = where(reflected, 1 - x, x)
    small = z < _STIRLING_FROM
    near, far = where(small, z, 1), where(small, _STIRLING_FROM, z)
    ends = math.log(0.5), math.log(_STIRLING_FROM)
    value = where(
        small,
        (near - 1) * (near - 2) * fitted(_lgamma_without_roots, *ends, log(near)),
        (far - 0.5) * (log(far) - 1) + _stirling_excess(far) + (math.log(2 * math.pi) - 1) / 2,
    )
    sine = abs(sin(math.pi * where(reflected, x - algebra.round(x), 0.5)))
    return where(isinf(x), math.inf, where(reflected, math.log(math.pi) - log(sine) - value, value))


@float_formula
def gammainc(a: Tensor, x: Tensor) -> Tensor:
    """A fixed number of steps serves every value, so that the result has gradients."""
    regular = (a > 0) & (x > 0) & ~isinf(a) & ~isinf(x)
    large, limit = a > _TERMS, where(regular, x, 1)
    result = where(
        large,
        _by_quadrature(where(regular & large, a, _TERMS), limit),
        _by_recurrences(where(regular & ~large, a, 1), limit),
    )
    undefined = ~((a >= 0) & (x >= 0)) | (a == x)
    edge = where(undefined, math.nan, (isposinf(x) | (a == 0)).astype(a.dtype))
    return where(regular, result, edge)


def _by_recurrences(a: Tensor, x: Tensor) -> Tensor:
    """Sum the series below the peak, or the complement's continued fraction above it."""
    below = x < a + 1
    low, high = where(below, x, a), where(below, a + 1, x)

    def step(carry: tuple[Tensor, ...], _: Any) -> tuple[tuple[Tensor, ...], None]:
        n, series, fraction = carry
        fraction = n * (n - a) / (high + 2 * n + 1 - a - fraction)
        return (n - 1, 1 + series * low / (a + n), fraction), None

    zeros = broadcast_to(convert_to_tensor(0, a.dtype), below.shape)
    (_, series, fraction), _ = scan(
        step, (convert_to_tensor(_TERMS, a.dtype), zeros, zeros), length=_TERMS
    )
    scale = exp(a * log(x) - x - lgamma(a))
    return where(below, scale * series / a, 1 - scale / (high + 1 - a - fraction))


def _by_quadrature(a: Tensor, x: Tensor) -> Tensor:
    """Integrate the density from `x` away from its peak, until it has fallen by about e ** -35."""
    points, weights = np.polynomial.legendre.leggauss(_QUADRATURE_POINTS)
    below = x < a
    reach = 1 / (abs(1 - a / x) / 40 + 1 / (12 * sqrt(a)))
    span = detached(where(below, -minimum(reach, x), reach))
    t = x[..., None] + span[..., None] * convert_to_tensor((points + 1) / 2, a.dtype)
    offset = algebra.maximum((t - a[..., None]) / a[..., None], float(float_info(a).eps) - 1)
    density = exp(a[..., None] * (log1p(offset) - offset)) / t
    area = (density * convert_to_tensor(weights / 2, a.dtype)).sum(-1) * abs(span)
    tail = area * sqrt(a / (2 * math.pi)) * exp(-_stirling_excess(a))
    return where(below, tail, 1 - tail)
