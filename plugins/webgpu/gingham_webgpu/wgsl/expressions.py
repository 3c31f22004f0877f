"""WGSL's values. Integers of 8 and 16 bits live in 32, extended by their sign."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gingham.plugin import DType, dtypes
from gingham.plugin.gpu import Renderer
from gingham.plugin.kernel import PORTABLE, Value

TYPES: dict[DType, str] = {
    "bool": "bool",
    **dict.fromkeys(("int8", "int16", "int32"), "i32"),
    **dict.fromkeys(("uint8", "uint16", "uint32"), "u32"),
    "int64": "i64",
    "uint64": "u64",
    "float32": "f32",
}
_SUFFIXES = {"i32": "i", "u32": "u", "i64": "li", "u64": "lu"}

# `opaque` keeps a compiler from fusing, reordering or cancelling what the IR keeps apart.
_ON_FLOATS = {
    "add": "opaque({} + {})",
    "subtract": "opaque({} - opaque({}))",
    "multiply": "opaque({} * {})",
    "divide": "quotient({}, {})",
    "remainder": "float_remainder({}, {})",
    "negative": "negated({})",
    "less": "is_less({}, {})",
    "less_equal": "is_at_most({}, {})",
    "equal": "is_equal({}, {})",
    "not_equal": "(!is_equal({}, {}))",
}
_ON_BOOLS = {"and": "({} & {})", "or": "({} | {})"}  # The doubled signs would be branches.
_FUNCTIONS = {
    name: f"precise_{name}"
    for name in ("exp", "log", "sin", "cos", "tanh", "erf", "power", "arctan2")
} | {"popcount": "countOneBits", "fast_exp2": "exp2", "is_nan": "is_nan"}
_OWN_HALVES = {
    # Without the zero, NVIDIA's compiler takes packing and unpacking for no change.
    "pack_float16": "((pack2x16float(vec2({}, 0.0f)) + zero()) & 0xffffu)",
    "unpack_float16": "unpack2x16float({}).x",
}


@dataclass(frozen=True)
class Expressions(Renderer):
    converts_halves: bool = False
    """Whether the adapter's own conversions of float16 round to even, and keep infinities."""

    def value(self, value: Value) -> str:
        op, first = value.op, value.operands[0]
        if op in _ON_FLOATS and first.dtype == "float32":
            return _ON_FLOATS[op].format(*map(self.value, value.operands))
        if op in _ON_BOOLS and value.dtype == "bool":
            return _ON_BOOLS[op].format(*map(self.value, value.operands))
        if op == "negative" and value.dtype not in dtypes.SIGNED:
            return self.value(0 - first)
        return super().value(value)

    def special(self, value: Value) -> str:
        op, dtype = value.op, value.dtype
        if op == "constant":
            return _constant(value.known, dtype)
        if op in PORTABLE and op not in _FUNCTIONS:
            return self.value(PORTABLE[op](*value.operands))
        texts = [self.value(operand) for operand in value.operands]
        if op == "select":
            return f"select({texts[2]}, {texts[1]}, {texts[0]})"
        if op == "cast":
            return _cast(texts[0], value.operands[0].dtype, dtype)
        if op == "bitcast":
            return f"bitcast<{TYPES[dtype]}>({texts[0]})"
        if op in _OWN_HALVES and self.converts_halves:
            return _OWN_HALVES[op].format(*texts)
        return f"{_FUNCTIONS.get(op, op)}({', '.join(texts)})"


def _constant(number: float, dtype: DType) -> str:
    type = TYPES[dtype]
    if type == "bool":
        return "true" if number else "false"
    if type == "f32":
        with np.errstate(over="ignore"):
            exact = np.float32(number)
        if exact == 0 or not math.isfinite(exact):  # A compiler would take x * 0 for 0.
            return f"from_bits({exact.view(np.uint32):#x}u)"
        return f"({float(exact)!r}f)"
    if number < 0:  # The lowest has no positive to be the negative of.
        return f"(~{~int(number)}{_SUFFIXES[type]})"
    return f"{number}{_SUFFIXES[type]}"


def _cast(text: str, source: DType, target: DType) -> str:
    have, want, bits = TYPES[source], TYPES[target], 8 * dtypes.itemsize(target)
    if have == "bool" and want != "f32":
        return f"select({_constant(0, target)}, {_constant(1, target)}, {text})"
    if "f32" in (have, want):
        text = f"{want}({text})"
    else:
        if have[1:] != want[1:]:
            text = f"{have[0]}{want[1:]}({text})"
        if have[0] != want[0]:
            text = f"bitcast<{want}>({text})"
    return f"extractBits({text}, 0u, {bits}u)" if bits < 32 else text
