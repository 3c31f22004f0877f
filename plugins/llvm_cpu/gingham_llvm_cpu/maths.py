"""float32 functions as vector polynomials. Coefficients are minimax fits, lowest power first."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gingham_llvm_cpu.ir import Value

_EXPM1 = (0.49999997, 0.16666543, 0.041667201, 0.0083665987, 0.0013882507)  # (e^r - 1 - r) / r^2
_ATANH = (0.66666777, 0.39977524, 0.29872254)  # (2 atanh(s) - 2 s) / s^3, in powers of s^2
# erf(x) / x is the ratio of these, in powers of x^2, up to where it passes 1 however it rounds.
_ERF_ABOVE = (
    1.128379146,
    0.1904088260,
    0.05274900349,
    3.765710199e-3,
    2.848833971e-4,
    2.050049663e-6,
)
_ERF_BELOW = (1.0, 0.5020781690, 0.1141100583, 0.01496940351, 1.162555533e-3, 3.809136252e-5)
_ERF_END = 4.0

# (sin(r) - r) / r^3 and cos(r) in powers of r^2. Taylor's terms serve up to an eighth of a turn.
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 5))
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in range(6))
_PI_HIGH, _PI_LOW = 3.1415926553308964, -1.7411031391008332e-09
LARGEST_ANGLE = 2.0**20  # Up to here, a count of half turns times _PI_HIGH is exact in float64.

# Taylor's terms, to 1e-10: log2((1 + s) / (1 - s)) / s in powers of s^2, and 2^r.
_WIDE_LOG2 = tuple(2 / math.log(2) / (2 * n + 1) for n in range(7))
_WIDE_EXP2 = tuple(math.log(2) ** n / math.factorial(n) for n in range(9))
_POWER_END = 200  # Two to this is past either end of float32.

_LN2_HIGH = 0.693359375  # Few enough bits that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in the low bits.
_EXP_UNDERFLOW, _EXP_SUBNORMAL, _EXP_OVERFLOW = -103.98, -87.336, 88.8
_TANH_END = 10.0
_SQRT_HALF_BITS = 0x3F3504F3


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.function.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = x.function.fma(total, x, coefficient)
    return total


def _at_most(x: Value, limit: float) -> Value:
    """NaN stays NaN."""
    return x.function.select(x > limit, limit, x)


def _within(x: Value, limit: float) -> Value:
    return _at_most(x.function.select(x < -limit, -limit, x), limit)


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).bits_as("float32")


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """Return n and p such that e^x = 2^n (1 + p)."""
    fma = x.function.fma
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))
    exponent = shifted.bits_as("int32") - 0x4B400000
    return exponent, fma(rest * rest, _polynomial(rest, _EXPM1), rest)


def exp(x: Value) -> Value:
    function = x.function
    vanishes = x < _EXP_UNDERFLOW  # Kept out of the arithmetic: underflow is slow on Intel.
    exponent, excess = _reduced_exp(function.select(vanishes, 0, _at_most(x, _EXP_OVERFLOW)))
    # In two factors, since the results at either end have no exponent of their own.
    half = exponent >> 1
    first = _power_of_two(half)
    result = function.fma(excess, first, first) * _power_of_two(exponent - half)
    return function.select(vanishes, 0, result)


def decaying_exp(x: Value) -> Value:
    """`exp` in fewer steps, for x not far above 0. A result that would be subnormal is 0."""
    exponent, excess = _reduced_exp(x)
    scale = _power_of_two(exponent)
    # Near the smallest result, `excess * scale` alone would be flushed where there is no fma.
    return x.function.select(x < _EXP_SUBNORMAL, 0, (excess + 1) * scale)


def tanh(x: Value) -> Value:
    function = x.function
    exponent, excess = _reduced_exp(_at_most(function.intrinsic("fabs", x), _TANH_END) * 2)
    scale = _power_of_two(exponent)
    expm1 = function.fma(excess, scale, scale - 1)
    return function.intrinsic("copysign", expm1 / (expm1 + 2), x)


def log(x: Value) -> Value:
    function, select = x.function, x.function.select
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**23, x).bits_as("int32") - _SQRT_HALF_BITS
    exponent = (bits >> 23).convert("sitofp", "float32")
    exponent = select(subnormal, exponent - 23, exponent)
    excess = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).bits_as("float32") - 1
    ratio = excess / (excess + 2)
    square = ratio * ratio
    # log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2 s = f - s f.
    series = function.fma(ratio, function.fma(square, _polynomial(square, _ATANH), -excess), excess)
    result = function.fma(exponent, _LN2_HIGH, function.fma(exponent, _LN2_LOW, series))
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def power(base: Value, exponent: Value) -> Value:
    """For a finite base above 0 and a finite exponent. The logarithm needs float64's digits."""
    function, rounder = base.function, 1.5 * 2**52
    bits = base.bits_as("int32") - _SQRT_HALF_BITS
    fraction = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).bits_as("float32").convert("fpext", "float64")
    ratio = (fraction - 1) / (fraction + 1)
    whole = (bits >> 23).convert("sitofp", "float64")
    product = function.fma(ratio, _polynomial(ratio * ratio, _WIDE_LOG2), whole)
    product = product * exponent.convert("fpext", "float64")
    product = function.greatest(function.least(product, _POWER_END), -_POWER_END)
    shifted = product + rounder
    scale = ((shifted.bits_as("int64") + 1023) << 52).bits_as("float64")
    result = _polynomial(product - (shifted - rounder), _WIDE_EXP2) * scale
    return result.convert("fptrunc", "float32")


def erf(x: Value) -> Value:
    x = _within(x, _ERF_END)
    square = x * x
    return _within(x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW), 1)


def _sine(x: Value, quarter_turns: int) -> Value:
    """Return sin(x + quarter_turns * pi / 2). The angle is reduced in float64.

    Near a peak it is a cosine's series, which is 1 at the top and never more.
    """
    function, wide, rounder = x.function, x.convert("fpext", "float64"), 1.5 * 2**52
    shifted = function.fma(wide, 2 / math.pi, rounder)
    count = (shifted - rounder) * 0.5
    rest = (wide - count * _PI_HIGH - count * _PI_LOW).convert("fptrunc", "float32")
    square = rest * rest
    sine = function.fma(rest * square, _polynomial(square, _SINE), rest)
    quadrant = shifted.bits_as("uint64").resized("uint32") + quarter_turns
    value = function.select((quadrant & 1).equals(0), sine, _polynomial(square, _COSINE))
    return (value.bits_as("uint32") ^ ((quadrant & 2) << 30)).bits_as("float32")


def sin(x: Value) -> Value:
    return x.function.select(x.equals(0), x, _sine(x, 0))


def cos(x: Value) -> Value:
    return _sine(x, 1)
