"""What Vulkan lacks, or allows to be rough: its sin need have only 11 bits, and its pow has no
negative bases. These are written in the kernel IR, and are right to a few units in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from gingham.plugin import DType
from gingham.plugin.kernel import Builder, Value, call, constant, maximum, minimum, select

_SIGN, _ONE = 0x80000000, 0x3F800000
# The first part of log(2) has so few bits that its product with an exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.693359375, -2.12194440e-4
_TWO_OVER_PI = 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB
# Fits of erf(x) / x below 1, in x^2, and of log(erfc(x)) in x - 1 up to 4, where erf rounds to 1.
_ERF_NEAR = (
    1.1283791,
    -0.37612626,
    0.11283594,
    -0.026854211,
    5.1890872e-3,
    -8.0168643e-4,
    7.875875e-5,
)
_ERF_FAR = -1.8496056, -2.6389644, -0.84314126, -0.04142086, 9.76861e-3, -1.743267e-3, 1.654037e-4
# A fit of (tanh(x) / x - 1) / x^2 below 1, in x^2.
_TANH = (
    -0.33333293,
    0.13332282,
    -0.053875986,
    0.021475796,
    -0.007930298,
    0.0022899632,
    -0.00035522023,
)


def _over(top: Value, bottom: Value) -> Value:
    """The driver's own division, which multiplies by a reciprocal."""
    return Value("rough_divide", "float32", top, bottom)


def _polynomial(x: Value, *coefficients: float) -> Value:
    """The lowest power comes first."""
    total = constant(coefficients[-1], "float32")
    for coefficient in coefficients[-2::-1]:
        total = call("fma", total, x, coefficient)
    return total


def _magnitude(x: Value) -> Value:
    return x.bitcast("uint32") & _SIGN - 1


def _is_finite(x: Value) -> Value:
    return call("abs", x) < math.inf


def _is_negative(x: Value) -> Value:
    return x.bitcast("int32") < 0


def _nan_if(condition: Value, x: Value) -> Value:
    return select(condition, math.nan, x)


def _with_sign_of(x: Value, size: Value) -> Value:
    return (size.bitcast("uint32") ^ x.bitcast("uint32") & _SIGN).bitcast("float32")


def _size_up_to(x: Value, bits: int) -> Value:
    return minimum(_magnitude(x), bits).bitcast("float32")


def _upper_half(x: Value) -> Value:
    """Two such halves have an exact product."""
    return (x.bitcast("uint32") & 0xFFFFF000).bitcast("float32")


def _scaled(x: Value, exponent: Value) -> Value:
    """In two steps, since the power of two may itself be out of range."""
    first = exponent >> 1
    powers = [(each + 127 << 23).bitcast("float32") for each in (first, exponent - first)]
    return x * powers[0] * powers[1]


def _divide(code: Builder, x: Value, y: Value) -> Value:
    """A reciprocal underflows for a huge divisor, and is a few bits off."""
    scale = select(call("abs", y) > 2.0**125, 0.25, 1.0)
    top, bottom = x * scale, y * scale
    rough = _over(top, bottom)
    better = rough + _over(call("fma", -rough, bottom, top), bottom)
    return select(_is_finite(better) & rough.differs(0), better, rough)


def _sqrt(code: Builder, x: Value) -> Value:
    rough = Value("rough_sqrt", "float32", x)
    better = rough + _over(call("fma", -rough, rough, x), rough + rough)
    return select(_is_finite(better), better, rough)


def _remainder(code: Builder, x: Value, y: Value) -> Value:
    """Long division of the significands, which is exact."""
    top, bottom = _magnitude(x), _magnitude(y)
    has_none = ~_is_finite(x) | call("is_nan", y) | bottom.equals(0)
    result = code.variable("float32", _nan_if(has_none, x))
    with code.when(~has_none & (top >= bottom)):
        high, low = maximum(top >> 23, 1), maximum(bottom >> 23, 1)
        divisor = bottom - (low - 1 << 23)
        rest = code.variable("uint32", (top - (high - 1 << 23)) % divisor)
        with code.loop(0, steps := (high - low).cast("int32"), 8) as done:
            code.assign(rest, (rest << minimum(steps - done, 8)) % divisor)
        size = _scaled(rest.cast("float32"), low.cast("int32") - 150)
        code.assign(result, _with_sign_of(x, size))
    return result


def _exp_of_sum(large: Value, small: Value | None = None) -> Value:
    """The sum must be below 150 in size."""
    n = call("round", (large if small is None else large + small) * math.log2(math.e))
    r = large - n * _LOG_2_HIGH  # Not by `fma`, since a driver may merge two of those into one.
    r = call("fma", n, -_LOG_2_LOW, r) if small is None else r + call("fma", n, -_LOG_2_LOW, small)
    return _scaled(_polynomial(r, *[1 / math.factorial(k) for k in range(8)]), n.cast("int32"))


def _exp(code: Builder, x: Value) -> Value:
    return _nan_if(call("is_nan", x), _exp_of_sum(_with_sign_of(x, _size_up_to(x, 0x43000000))))


def _near_one(x: Value) -> tuple[Value, Value]:
    """Return a significand between the square roots of a half and of two, and its exponent."""
    is_subnormal = _magnitude(x) < 1 << 23
    bits = select(is_subnormal, _magnitude(x).cast("float32"), call("abs", x)).bitcast("int32")
    exponent = bits - 0x3F3504F3 >> 23
    whole = exponent - select(is_subnormal, 149, 0)
    return (bits - (exponent << 23)).bitcast("float32"), whole.cast("float32")


def _log_series(s: Value) -> Value:
    """With s = (m - 1) / (m + 1), log(m) is s * (2 + this)."""
    return s * s * _polynomial(s * s, *[2 / k for k in range(3, 12, 2)])


def _log(code: Builder, x: Value) -> Value:
    significand, exponent = _near_one(x)
    f = significand - 1
    s = _over(f, f + 2)
    rest = f - (s * (f - _log_series(s)) - exponent * _LOG_2_LOW)
    usual = select(_is_finite(x), call("fma", exponent, _LOG_2_HIGH, rest), x)
    return select(_magnitude(x).equals(0), -math.inf, _nan_if(_is_negative(x), usual))


def _long_log(x: Value) -> tuple[Value, Value]:
    """Return the logarithm of the size, as an upper half and the rest: about 30 bits in all."""
    significand, exponent = _near_one(x)
    f, total = significand - 1, significand + 1
    total_high = _upper_half(total)
    total_low = significand - (total_high - 1)
    s_high = _upper_half(_over(f, total))
    s_low = _over(f - s_high * total_high - s_high * total_low, total)
    s, whole = s_high + s_low, exponent * _LOG_2_HIGH
    rest = 2 * s_low + s * _log_series(s) + exponent * _LOG_2_LOW
    high = _upper_half(whole + 2 * s_high + rest)
    return high, whole - high + 2 * s_high + rest


def _power(code: Builder, x: Value, y: Value) -> Value:
    limited = _with_sign_of(y, _size_up_to(y, 0x60000000))  # Even, and finite.
    (high, low), y_high = _long_log(x), _upper_half(limited)
    large, small = y_high * high, (limited - y_high) * high + limited * low
    is_extreme = (call("abs", large) > 128) | _magnitude(x).equals(0) | ~_is_finite(x)
    grows = (_magnitude(x) > _ONE) ^ _is_negative(y)
    size = select(is_extreme, select(grows, math.inf, 0.0), _exp_of_sum(large, small))
    is_whole = call("floor", limited).equals(limited)
    is_odd = is_whole & call("floor", limited * 0.5).differs(limited * 0.5)
    has_none = ~is_whole & (x < 0) & _is_finite(x) | call("is_nan", x) | call("is_nan", y)
    usual = _nan_if(has_none, select(is_odd, _with_sign_of(x, size), size))
    return select(_magnitude(y).equals(0) | x.equals(1), 1.0, usual)


def _upper_product(a: Value, b: Value) -> Value:
    first = (a >> 16) * (b & 0xFFFF) + ((a & 0xFFFF) * (b & 0xFFFF) >> 16)
    second = (a & 0xFFFF) * (b >> 16) + (first & 0xFFFF)
    return (a >> 16) * (b >> 16) + (first >> 16) + (second >> 16)


def _bits_of_two_over_pi(first: Value) -> list[Value]:
    """Return three words of them, counted from 32 places before the point."""
    table, shift = [constant(word, "uint32") for word in (0, *_TWO_OVER_PI)], first & 31
    words = table[:4]
    for start in range(1, 5):
        is_there = (first >> 5).equals(start)
        words = [select(is_there, *pair) for pair in zip(table[start:], words, strict=False)]
    return [words[n] << shift | words[n + 1] >> 1 >> 31 - shift for n in range(3)]


def _sine_after(code: Builder, x: Value, quarters: int) -> Value:
    """The sine of |x| plus some quarter turns. Payne and Hanek's reduction drops the whole ones."""
    quadrant, r = code.variable("uint32", quarters), code.variable("float32", call("abs", x))
    with code.when(call("abs", x) > math.pi / 4):
        significand = _magnitude(x) & 0x7FFFFF | 0x800000
        upper, middle, lower = _bits_of_two_over_pi((_magnitude(x) >> 23) - 120)
        carried = _upper_product(significand, lower)
        low = significand * middle + carried
        high = significand * upper + _upper_product(significand, middle)
        high += (low < carried).cast("uint32") + (low >> 31)
        whole = high + (1 << 29) >> 30
        part, rest = (each.cast("int32").cast("float32") for each in (high - (whole << 30), low))
        code.assign(quadrant, quadrant + whole)
        code.assign(r, (part + rest * 2.0**-32) * (math.pi / 2**31))
    z, terms = code.let(r * r), [(-1) ** (k // 2) / math.factorial(k) for k in range(11)]
    sine = call("fma", r * z, _polynomial(z, *terms[3::2]), r)
    size = code.let(select((quadrant & 1).equals(1), _polynomial(z, *terms[::2]), sine))
    return _nan_if(~_is_finite(x), select((quadrant & 2).equals(2), -size, size))


def _tanh(code: Builder, x: Value) -> Value:
    size, z = call("abs", x), x * x
    decay = call("fast_exp2", size * (-2 * math.log2(math.e)))
    near = call("fma", size * z, _polynomial(z, *_TANH), size)
    return _with_sign_of(x, select(z < 1, near, _over(1 - decay, 1 + decay)))


def _erf(code: Builder, x: Value) -> Value:
    near = call("abs", x) * _polynomial(x * x, *_ERF_NEAR)
    exponent = _polynomial(
        _size_up_to(x, 0x40800000) - 1, *[c * math.log2(math.e) for c in _ERF_FAR]
    )
    return _with_sign_of(x, select(call("abs", x) >= 1, 1 - call("fast_exp2", exponent), near))


def _arctan2(code: Builder, y: Value, x: Value) -> Value:
    least, most = minimum(_magnitude(x), _magnitude(y)), maximum(_magnitude(x), _magnitude(y))
    usual = _divide(code, least.bitcast("float32"), most.bitcast("float32"))
    ratio = select(least.equals(0), 0.0, select(least.equals(most), 1.0, usual))
    is_steep = ratio > math.sqrt(2) - 1  # Then turn back by an eighth.
    t = select(is_steep, _over(ratio - 1, ratio + 1), ratio)
    series = _polynomial(t * t, *[(-1) ** k / (2 * k + 1) for k in range(9)])
    angle = call("fma", t, series, select(is_steep, math.pi / 4, 0.0))
    angle = select(_magnitude(y) > _magnitude(x), math.pi / 2 - angle, angle)
    angle = select(_is_negative(x), math.pi - angle, angle)
    return _nan_if(call("is_nan", x) | call("is_nan", y), _with_sign_of(y, angle))


_OF_ONE, _OF_TWO = ("float32",), ("float32", "float32")
FUNCTIONS: dict[str, tuple[Callable[..., Value], tuple[DType, ...]]] = {
    "divide": (_divide, _OF_TWO),
    "remainder": (_remainder, _OF_TWO),
    "power": (_power, _OF_TWO),
    "arctan2": (_arctan2, _OF_TWO),
    "sqrt": (_sqrt, _OF_ONE),
    "exp": (_exp, _OF_ONE),
    "log": (_log, _OF_ONE),
    "sin": (lambda code, x: _with_sign_of(x, _sine_after(code, x, 0)), _OF_ONE),
    "cos": (lambda code, x: _sine_after(code, x, 1), _OF_ONE),
    "tanh": (_tanh, _OF_ONE),
    "erf": (_erf, _OF_ONE),
}
"""How each of the IR's functions is written, and what it takes."""
