"""Exponentials, logarithms and trigonometry.

Where a formula has branches, each is fed only values that it can take, so that the branch that is
not chosen adds no NaN to the gradient.
"""

from __future__ import annotations

import math
from typing import Any

from gingham.core import ops
from gingham.numerics import functions
from gingham.numerics.arithmetic import maximum, where
from gingham.numerics.statistics import length_of
from gingham.tensor import Tensor, apply
from keras_gingham.src.ops.numpy.algebra import sqrt, unary
from keras_gingham.src.ops.numpy.logic import isinf
from keras_gingham.src.ops.numpy.operands import detached, float_formula, floats

exp, expm1, log, log1p = map(unary, (ops.Exp(), ops.Expm1(), ops.Log(), ops.Log1p()))
sin, cos, tanh = map(unary, (ops.Sin(), ops.Cos(), ops.Tanh()))
tan = float_formula(functions.tan)
arcsin = float_formula(functions.arcsin)
arccos = float_formula(functions.arccos)
sinh = float_formula(functions.sinh)
cosh = float_formula(functions.cosh)
arcsinh = float_formula(functions.arcsinh)
arccosh = float_formula(functions.arccosh)
arctanh = float_formula(functions.arctanh)


def polynomial(x: Tensor, coefficients: Any) -> Tensor:
    """Evaluate a polynomial of degree one or more, given from its constant term upward."""
    result = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def exp2(x: Any) -> Tensor:
    return 2 ** floats(x)[0]


@float_formula
def log2(x: Tensor) -> Tensor:
    return log(x) / math.log(2)


@float_formula
def log10(x: Tensor) -> Tensor:
    return log(x) / math.log(10)


def _log_of_sum(x1: Tensor, x2: Tensor, log_of_base: float) -> Tensor:
    larger, smaller = where(x1 > x2, x1, x2), where(x1 > x2, x2, x1)
    gap = where((x1 == x2) & isinf(x1), 0, smaller - larger)
    return larger + log1p(exp(gap * log_of_base)) / log_of_base


@float_formula
def logaddexp(x1: Tensor, x2: Tensor) -> Tensor:
    return _log_of_sum(x1, x2, 1)


@float_formula
def logaddexp2(x1: Tensor, x2: Tensor) -> Tensor:
    return _log_of_sum(x1, x2, math.log(2))


@float_formula
def hypot(x1: Tensor, x2: Tensor) -> Tensor:
    larger = detached(maximum(abs(x1), abs(x2)))
    unit = where((larger == 0) | isinf(larger), 1, larger)
    length = unit * length_of((x1 / unit) ** 2 + (x2 / unit) ** 2)
    return where(isinf(x1) | isinf(x2), math.inf, length)


@float_formula
def sinc(x: Tensor) -> Tensor:
    angle = math.pi * x
    small = abs(angle) < 0.5  # Below this, the gradient of the quotient cancels badly.
    terms = [(-1) ** order / math.factorial(2 * order + 1) for order in range(8)]
    near, far = where(small, angle, 0), where(small, 1, angle)
    return where(small, polynomial(near * near, terms), sin(far) / far)


def arctan2(x1: Any, x2: Any) -> Tensor:
    return apply(ops.Arctan2(), *floats(x1, x2))


def arctan(x: Any) -> Tensor:
    return arctan2(x, 1)


@float_formula
def i0(x: Tensor) -> Tensor:
    # The asymptotic series reaches the dtype's precision from `split` on, and up to there the
    # power series does, each in this many terms.
    split, near_terms, far_terms = (20, 36, 24) if x.dtype == "float64" else (10, 17, 9)
    size = abs(x)
    small = size < split
    near, far = where(small, x, 0) / split, where(small, split, size)
    series = [((split / 2) ** k / math.factorial(k)) ** 2 for k in range(near_terms)]
    tail = [math.comb(2 * k, k) ** 2 * math.factorial(k) / 32**k for k in range(far_terms)]
    root = exp(far * 0.5)
    grown = root * (polynomial(1 / far, tail) / sqrt(2 * math.pi * far)) * root
    return where(small, polynomial(near * near, series), where(isinf(x), math.inf, grown))
