"""The elementwise functions of kernels, with every case that LLVM leaves undefined defined."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from gingham.plugin import DType, dtypes
from gingham.plugin.compiler import Instruction
from gingham.plugin.nodes import threefry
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


def _traps(divisor: Value) -> Value:
    return (
        divisor.equals(0) | divisor.equals(-1)
        if divisor.dtype in dtypes.SIGNED
        else divisor.equals(0)
    )


def _quotient(left: Value, right: Value) -> Value:
    select, traps = left.function.select, _traps(right)
    return select(traps, select(right.equals(0), 0, -left), left // select(traps, 1, right))


def _remainder(left: Value, right: Value) -> Value:
    if dtypes.is_float(left.dtype):
        return _from_library("fmod")(left, right)
    return left % left.function.select(_traps(right), 1, right)


def _shift(x: Value, count: Value, leftward: bool) -> Value:
    select, width = x.function.select, 8 * dtypes.itemsize(x.dtype)
    inside = count.bits_as(f"uint{width}") < width
    if not leftward and x.dtype in dtypes.SIGNED:
        return x >> select(inside, count, width - 1)
    return select(inside, x << count if leftward else x >> count, 0)


def _abs(x: Value) -> Value:
    return (
        x.function.intrinsic("fabs", x)
        if dtypes.is_float(x.dtype)
        else x.function.select(x < 0, -x, x)
    )


def cast(x: Value, dtype: DType) -> Value:
    select = x.function.select
    if dtype == "bool":
        return x.differs(0)
    if not dtypes.is_float(x.dtype):
        signed = "sitofp" if x.dtype in dtypes.SIGNED else "uitofp"
        return x.convert(signed, dtype) if dtypes.is_float(dtype) else x.resized(dtype)
    if dtypes.is_float(dtype):
        return x.convert("fpext" if dtype == "float64" else "fptrunc", dtype)
    low, high = dtypes.lowest(dtype), dtypes.highest(dtype)
    inside = select((x > low) & (x < high), x, 0)
    whole = inside.convert("fptosi" if dtype in dtypes.SIGNED else "fptoui", dtype)
    return select(x >= high, high, select(x <= low, low, whole))


def _pack_bfloat16(x: Value) -> Value:
    bits = x.bits_as("uint32")
    rounded = (bits + (((bits >> 16) & 1) + 0x7FFF)) >> 16
    return x.function.select(x.differs(x), 0x7FC0, rounded).resized("uint16")


def _pack_float16(x: Value) -> Value:
    """In integer steps: without F16C, `fptrunc` calls a function that no library here has."""
    select = x.function.select
    size = x.function.intrinsic("fabs", x)
    bits = size.bits_as("uint32")
    normal = (bits + (((bits >> 13) & 1) + (0xFFF - (112 << 23)))) >> 13
    subnormal = (size + 0.5).bits_as("uint32") - 0x3F000000  # Its unit is 0.5's last place.
    finite = select(size < 2.0**-14, subnormal, normal)
    result = select(size < 65536, finite, (x.differs(x).resized("uint32") << 9) | 0x7C00)
    return (result | ((x.bits_as("uint32") >> 16) & 0x8000)).resized("uint16")


def _unpack_float16(half: Value) -> Value:
    bits = half.resized("uint32")
    size = (bits & 0x7FFF) << 13
    subnormal = (size >> 13).bits_as("int32").convert("sitofp", "float32") * 2.0**-24
    finite = half.function.select(size < 1 << 23, subnormal.bits_as("uint32"), size + (112 << 23))
    magnitude = half.function.select(size >= 0x7C00 << 13, size | 0x7F800000, finite)
    return (magnitude | ((bits & 0x8000) << 16)).bits_as("float32")


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "quotient": _quotient,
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
    "shift_left": lambda x, count: _shift(x, count, leftward=True),
    "shift_right": lambda x, count: _shift(x, count, leftward=False),
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "select": lambda condition, *choices: condition.function.select(condition, *choices),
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
    return _pack_bfloat16(x) if is_bfloat16 else _pack_float16(x)


def unpack(bits: Value, half: DType, instructions: InstructionSet) -> Value:
    if half == "bfloat16":
        return (bits.resized("uint32") << 16).bits_as("float32")
    if instructions.converts_float16:
        return bits.bits_as("float16").convert("fpext", "float32")
    return _unpack_float16(bits)
