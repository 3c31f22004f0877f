"""gingham's elementwise ops on a kernel's values, with nothing left undefined."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.core.ops.random import threefry
from gingham.kernel.builder import Builder
from gingham.kernel.values import SAFE, Rounded, Value, call, constant, divide, remainder, select

_Table = dict[str, Callable[..., Value]]

# Fitted so that the normal distribution's tail is right to 8e-8, and to 2e-8 near 0, where a fast
# exponential errs most. It falls all the way to -inf.
_LOG2_OF_TAIL = (
    *(-1.0, -1.1511067, -0.45918426, -0.05260573, 7.275127e-3),
    *(-3.362114e-4, -9.111424e-5, 1.7559008e-5, -9.4860235e-7),
)


def _widened(x: Value) -> Value:
    """Return an integer in 32 bits or more, with its sign."""
    if dtypes.itemsize(x.dtype) >= 4:
        return x
    return x.cast("int32" if x.dtype in dtypes.SIGNED else "uint32")


def _unsigned(x: Value) -> Value:
    return x.cast("uint64" if dtypes.itemsize(x.dtype) == 8 else "uint32")


def _wrapping(function: Callable[..., Value]) -> Callable[..., Value]:
    """Compute without a sign, where overflow is defined."""
    return lambda *values: function(*map(_unsigned, values)).cast(values[0].dtype)


def _in_32_bits(function: Callable[..., Value], **settings: Any) -> Callable[..., Value]:
    return lambda *values: function(*map(_widened, values), **settings).cast(values[0].dtype)


def _normal_cdf(code: Builder, x: Value) -> Value:
    if x.dtype == "float64":
        return 0.5 + 0.5 * call("erf", x * math.sqrt(0.5))
    size, power = code.let(call("abs", x)), constant(_LOG2_OF_TAIL[-1], "float32")
    for coefficient in _LOG2_OF_TAIL[-2::-1]:
        power = call("fma", power, size, constant(coefficient, "float32"))
    tail = code.let(call("fast_exp2", power))
    return select(x < 0, tail, 1 - tail)


def _sigmoid(x: Value) -> Value:
    total = 1 + call("exp", -x)
    if x.dtype == "float32":
        return call("fast_reciprocal", total)
    return divide(constant(1, x.dtype), total)


_negated = _in_32_bits(SAFE.negated)
_ANY: _Table = {"equal": Value.equals, "not_equal": Value.differs, "select": select}
_ORDERED: _Table = _ANY | {"less": operator.lt, "less_equal": operator.le}
_BITWISE: _Table = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
_ARITHMETIC: _Table = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_BOOL: _Table = {
    **_ANY,
    **_BITWISE,
    "less": lambda x, y: ~x & y,
    "less_equal": lambda x, y: ~x | y,
    "maximum": operator.or_,
    "minimum": operator.and_,
}
_INTEGER: _Table = {
    **_ORDERED,
    **{name: _wrapping(function) for name, function in (_ARITHMETIC | _BITWISE).items()},
    "maximum": lambda x, y: select(x > y, x, y),
    "minimum": lambda x, y: select(x < y, x, y),
    "negative": _negated,
    "abs": lambda x: select(x < 0, _negated(x), x) if x.dtype in dtypes.SIGNED else x,
    "quotient": _in_32_bits(SAFE.quotient),
    "remainder": _in_32_bits(SAFE.remainder),
    "shift_left": _in_32_bits(SAFE.shifted, to_left=True),
    "shift_right": _in_32_bits(SAFE.shifted, to_left=False),
}
_FLOAT: _Table = {
    **_ORDERED,
    **_ARITHMETIC,
    "divide": divide,
    "remainder": remainder,
    "negative": operator.neg,
    "sigmoid": _sigmoid,
    "maximum": lambda x, y: select((x > y) | call("is_nan", x), x, y),
    "minimum": lambda x, y: select((x < y) | call("is_nan", x), x, y),
}


def apply(code: Builder, function: str, dtype: DType, *values: Value) -> Value:
    """Return a name for the result, of `dtype`, of the elementwise op that is called `function`."""
    source = values[-1].dtype
    table = _BOOL if source == "bool" else _FLOAT if dtypes.is_float(source) else _INTEGER
    if function == "random_bits":
        return threefry(*[_Word(code, value) for value in values]).value
    if function == "normal_cdf":
        return code.let(_normal_cdf(code, values[0]))
    if function == "cast":
        return code.let(SAFE.cast(values[0], dtype))
    if function == "bitcast":
        return code.let(values[0].bitcast(dtype))
    return code.let(table[function](*values) if function in table else call(function, *values))


def unpack(half: DType, bits: Value) -> Value:
    """Return the float32 for the bits of a float16 or a bfloat16."""
    if half == "float16":
        return call("unpack_float16", bits)
    if isinstance(bits, Rounded):
        return bits.wide
    return (bits.cast("uint32") << 16).bitcast("float32")


def pack(code: Builder, half: DType, value: Value) -> Value:
    """Return the bits of the nearest float16 or bfloat16."""
    if half == "float16":
        return code.let(call("pack_float16", value))
    exact = code.let(value)
    return Rounded(exact, code.let(call("round_bfloat16", exact)))


def _operator(combine: Callable[[Value, Any], Value]) -> Any:
    def method(self: _Word, other: _Word | int) -> _Word:
        operand = other.value if isinstance(other, _Word) else constant(other, "uint32")
        return _Word(self.code, self.code.let(combine(self.value, operand)))

    return method


@dataclass(frozen=True)
class _Word:
    """A uint32 whose every operation gets a name. Threefry's rounds reuse each several times."""

    code: Builder
    value: Value

    __add__, __xor__, __or__ = map(_operator, (operator.add, operator.xor, operator.or_))
    __lshift__, __rshift__ = map(_operator, (operator.lshift, operator.rshift))
