"""The elementwise functions of kernels, with every case that LLVM leaves undefined defined."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from gingham.plugin import DType, dtypes
from gingham.plugin.compiler import Instruction
from gingham.plugin.nodes import SafeArithmetic, threefry
from gingham_llvm_cpu import maths
from gingham_llvm_cpu.ir import Value
from gingham_llvm_cpu.system import InstructionSet


def _from_library(
    name: str, vector: Callable[[Value], Value] | None = None
) -> Callable[..., Value]:
    """Call the C library for each lane, unless there is a float32 version of our own."""

    def apply(*operands: Value) -> Value:
        function, dtype = operands[0].function, operands[0].dtype
        if vector and dtype == "float32":
            return vector(*operands)
        wide = function.alike(*[each.convert("fpext", "float64") for each in operands])
        lanes = [
            function.call(f"gingham_{name}", *[each.lane(lane) for each in wide], result="float64")
            for lane in range(wide[0].lanes)
        ]
        return function.vector(lanes).convert("fptrunc", dtype)

    return apply


def _mostly_our_own(
    name: str, vector: Callable[..., Value], is_rare: Callable[..., Value]
) -> Callable[..., Value]:
    """In float32, only the lanes that `vector` would get wrong go to the C library."""

    def apply(*given: Value) -> Value:
        function, library = given[0].function, _from_library(name)
        operands = function.alike(*given)
        if operands[0].dtype != "float32":
            return library(*operands)
        result, rare = function.variable(vector(*operands)), is_rare(*operands)
        with function.when(rare.any()):
            result.set(function.select(rare, library(*operands), result.get()))
        return result.get()

    return apply


def _is_large_angle(x: Value) -> Value:
    return _abs(x) > maths.LARGEST_ANGLE


def _is_whole(x: Value) -> Value:
    return x.function.intrinsic("rint", x).equals(x)


def _power(base: Value, exponent: Value) -> Value:
    select = base.function.select
    size = select(base.equals(0), 0, maths.power(_abs(base), exponent))
    return select((base < 0) & ~_is_whole(exponent * 0.5), -size, size)


def _is_rare_power(base: Value, exponent: Value) -> Value:
    is_normal = (_abs(base) >= 2.0**-126) & (_abs(base) < math.inf) & (_abs(exponent) < math.inf)
    is_real = (base > 0) | _is_whole(exponent)
    return ~((is_normal & is_real) | (base.bits_as("int32").equals(0) & (exponent > 0)))


def _keeping_nan(left: Value, chosen: Value) -> Value:
    if dtypes.is_float(left.dtype):
        return left.function.select(left.differs(left), left, chosen)
    return chosen


def _remainder(left: Value, right: Value) -> Value:
    return (_from_library("fmod") if dtypes.is_float(left.dtype) else _SAFE.remainder)(left, right)


def _abs(x: Value) -> Value:
    return (
        x.function.intrinsic("fabs", x)
        if dtypes.is_float(x.dtype)
        else x.function.select(x < 0, -x, x)
    )


def _convert(x: Value, dtype: DType) -> Value:
    if dtype == "bool":
        return x.differs(0)
    if not dtypes.is_float(x.dtype):
        signed = "sitofp" if x.dtype in dtypes.SIGNED else "uitofp"
        return x.convert(signed, dtype) if dtypes.is_float(dtype) else x.resized(dtype)
    if dtypes.is_float(dtype):
        return x.convert("fpext" if dtype == "float64" else "fptrunc", dtype)
    return x.convert("fptosi" if dtype in dtypes.SIGNED else "fptoui", dtype)


def _select(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    return condition.function.select(condition, chosen, otherwise)


_SAFE = SafeArithmetic(_select, Value.bits_as, _convert, operator.floordiv, lambda x: x.differs(x))
cast = _SAFE.cast

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "quotient": _SAFE.quotient,
    "remainder": _remainder,
    "negative": operator.neg,
    "abs": _abs,
    "maximum": lambda left, right: _keeping_nan(left, left.function.greatest(left, right)),
    "minimum": lambda left, right: _keeping_nan(left, left.function.least(left, right)),
    "fma": lambda *operands: operands[0].function.fma(*operands),
    "floor": lambda x: x.function.intrinsic("floor", x),
    "round": lambda x: x.function.intrinsic("rint", x),
    "sqrt": lambda x: x.function.intrinsic("sqrt", x),
    "exp": _from_library("exp", maths.exp),
    "log": _from_library("log", maths.log),
    "tanh": _from_library("tanh", maths.tanh),
    "erf": _from_library("erf", maths.erf),
    "sin": _mostly_our_own("sin", maths.sin, _is_large_angle),
    "cos": _mostly_our_own("cos", maths.cos, _is_large_angle),
    "power": _mostly_our_own("pow", _power, _is_rare_power),
    "arctan2": _from_library("atan2"),
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": lambda x, count: _SAFE.shifted(x, count, to_left=True),
    "shift_right": lambda x, count: _SAFE.shifted(x, count, to_left=False),
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "select": _select,
    "random_bits": threefry,
}


def compute(instruction: Instruction, operands: list[Value], instructions: InstructionSet) -> Value:
    name, x = instruction.function, operands[0]
    if name in FUNCTIONS:
        return FUNCTIONS[name](*operands)
    if name == "cast":
        return cast(x, instruction.dtype)
    if name == "bitcast":
        return x.bits_as(instruction.dtype)
    return (pack if name == "pack" else unpack)(x, instruction.detail, instructions)


def pack(x: Value, half: DType, instructions: InstructionSet) -> Value:
    """Return the bits of a float32, rounded to a half dtype."""
    is_bfloat16 = half == "bfloat16"
    if instructions.converts_bfloat16 if is_bfloat16 else instructions.converts_float16:
        # LLVM 22 would join this to a rounding from float64, and call a function that we lack.
        fenced = x.function.intrinsic("arithmetic.fence", x)
        return fenced.convert("fptrunc", half).bits_as("uint16")
    if is_bfloat16:
        return (_SAFE.round_bfloat16(x).bits_as("uint32") >> 16).resized("uint16")
    return _SAFE.pack_float16(x)  # Without F16C, `fptrunc` calls a function that we lack.


def unpack(bits: Value, half: DType, instructions: InstructionSet) -> Value:
    if half == "bfloat16":
        return (bits.resized("uint32") << 16).bits_as("float32")
    if instructions.converts_float16:
        return bits.bits_as("float16").convert("fpext", "float32")
    return _SAFE.unpack_float16(bits)
