"""SPIR-V's values. Integers of 8 and 16 bits live in 32, extended by their sign."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gingham.plugin import DType, dtypes
from gingham.plugin.kernel import PORTABLE, Matrix, Value, Variable
from gingham_vulkan.spirv.code import Code
from gingham_vulkan.spirv.maths import FUNCTIONS

TYPES: dict[DType, str] = {
    "bool": "bool",
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16", "uint32"), "u32"),
    **dict.fromkeys(("int64", "uint64"), "u64"),
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
}
PUSHED_WORDS = 32
"""All that every driver has: a zero that no compiler can know, the first group, and the turns."""
ZERO, FIRST_GROUP, FIRST_TURN = range(3)

_NOTHING = "@f32=0"
_ZEROS = _NOTHING, f"@f32={2**31}"
_FOLDED = frozenset({"add", "subtract", "multiply", "divide"})
_USES = {"left": 0, "right": 1, "sum": 2}
_UNSIGNED = {
    "add": "IAdd",
    "subtract": "ISub",
    "multiply": "IMul",
    "negative": "SNegate",
    "divide": "UDiv",
    "remainder": "UMod",
    "min": "UMin",
    "max": "UMax",
    "popcount": "BitCount",
    "and": "BitwiseAnd",
    "or": "BitwiseOr",
    "xor": "BitwiseXor",
    "not": "Not",
    "shift_left": "ShiftLeftLogical",
    "shift_right": "ShiftRightLogical",
    "equal": "IEqual",
    "not_equal": "INotEqual",
    "less": "ULessThan",
    "less_equal": "ULessThanEqual",
}
_SIGNED = {
    **{op: instruction for op, instruction in _UNSIGNED.items() if op != "remainder"},
    "divide": "SDiv",
    "min": "SMin",
    "max": "SMax",
    "shift_right": "ShiftRightArithmetic",
    "less": "SLessThan",
    "less_equal": "SLessThanEqual",
}
_FLOAT = {
    "add": "FAdd",
    "subtract": "FSub",
    "multiply": "FMul",
    "negative": "FNegate",
    "abs": "FAbs",
    "floor": "Floor",
    "round": "RoundEven",
    "fma": "Fma",
    "is_nan": "IsNan",
    "rough_divide": "FDiv",
    "rough_sqrt": "Sqrt",
    "fast_exp2": "Exp2",
    "equal": "FOrdEqual",
    "not_equal": "FUnordNotEqual",
    "less": "FOrdLessThan",
    "less_equal": "FOrdLessThanEqual",
}
_BOOL = {
    "and": "LogicalAnd",
    "or": "LogicalOr",
    "xor": "LogicalNotEqual",
    "not": "LogicalNot",
    "equal": "LogicalEqual",
    "not_equal": "LogicalNotEqual",
}
_INSTRUCTIONS = {
    **{dtype: _SIGNED if dtype in dtypes.SIGNED else _UNSIGNED for dtype in TYPES},
    "bool": _BOOL,
    "float32": _FLOAT,
}
_EXTENDED = frozenset("FAbs Floor RoundEven Fma Sqrt Exp2 UMin UMax SMin SMax".split())  # noqa: SIM905


def type_of(value: Value) -> str:
    if not isinstance(value, Matrix):
        return TYPES[value.dtype]
    fragment = value.fragment
    shape = f"{fragment.rows}:{fragment.columns}:{_USES[fragment.role]}"
    return f"matrix:{shape}:{TYPES[fragment.dtype]}"


def whole(number: int, type: str = "u32") -> str:
    return f"@{type}={number % 2 ** int(type[1:])}"


class Expressions:
    """Turns the values of one function into its instructions."""

    def __init__(self, features: frozenset[str]) -> None:
        self.code, self.features = Code(), features
        self.names: dict[str, str] = {}  # For a variable, that of its pointer.
        self._reads = 0  # Of variables. An expression that makes none keeps its result.

    def __call__(self, value: Value) -> str:
        op = value.op
        if op == "name":
            if not isinstance(value, Variable):
                return self.named(value)
            self._reads += 1
            return self.code.read(self.names[value.operands[0]], type_of(value))
        if op == "constant":
            return _constant(value.known, value.dtype)
        if (result := self.code.known.get(value)) is None:
            reads, result = self._reads, self._computed(value)
            if reads == self._reads:
                self.code.known[value] = result
        return result

    def named(self, value: Value) -> str:
        return self.names[value.operands[0]]

    def declare(self, name: Value, result: str | None) -> None:
        if not isinstance(name, Variable):
            assert result
            self.names[name.operands[0]] = result
            return
        self.names[name.operands[0]] = self.code.variable(type_of(name))
        if result:
            self.assign(name, result)

    def assign(self, variable: Variable, result: str) -> None:
        self.code.write(self.names[variable.operands[0]], result)

    def pushed(self, word: int) -> str:
        code = self.code
        pointer = code.pure(
            "AccessChain", "pointer:PushConstant:u32", "%pushed", whole(0), whole(word)
        )
        return code.pure("Load", "u32", pointer)

    def _computed(self, value: Value) -> str:
        op, type, first, pure = value.op, TYPES[value.dtype], value.operands[0], self.code.pure
        operands = [self(each) for each in value.operands]
        if first.dtype == "float32" and op in _FOLDED:
            operands = self._unfoldable(operands)
        if instruction := _INSTRUCTIONS[first.dtype].get(op):
            if instruction in _EXTENDED:
                return pure("ExtInst", type, "%glsl", instruction, *operands)
            return pure(instruction, type, *operands)
        if op == "select":
            return pure("Select", type, *operands)
        if op == "cast":
            return self.cast(operands[0], first.dtype, value.dtype)
        if op == "bitcast":
            return pure("Bitcast", type, *operands)
        if op == "remainder" and first.dtype in dtypes.SIGNED:  # Vulkan's is only for positives.
            times = pure("IMul", type, pure("SDiv", type, *operands), operands[1])
            return pure("ISub", type, operands[0], times)
        if native := self._native(op, operands):
            return native
        if op in PORTABLE:
            return self(PORTABLE[op](*value.operands))
        assert op in FUNCTIONS
        return pure("FunctionCall", type, f"%maths_{op}", *operands)

    def _unfoldable(self, operands: list[str]) -> list[str]:
        """Some drivers fold x / 0, and those that do not promise otherwise x * 0 and x - x too."""
        pure, (first, second) = self.code.pure, operands

        def hidden(operand: str) -> str:
            bits = pure("IAdd", "u32", pure("Bitcast", "u32", operand), self.pushed(ZERO))
            return pure("Bitcast", "f32", bits)

        if second == first and "special values" not in self.features:
            return [first, hidden(second)]
        return [hidden(each) if each in _ZEROS else each for each in operands]

    def _native(self, op: str, operands: Sequence[str]) -> str | None:
        """Return the result of an op for which an optional feature has an instruction."""
        pure, features = self.code.pure, self.features

        def narrowed(half: str, *pair: str) -> str:
            halves = pure("FConvert", f"{half}x2", pure("CompositeConstruct", "f32x2", *pair))
            # Without the zero, NVIDIA's compiler takes narrowing and widening for no change.
            return pure("IAdd", "u32", pure("Bitcast", "u32", halves), self.pushed(ZERO))

        if op == "pack_float16" and "float16" in features:
            return narrowed("f16", operands[0], _NOTHING)
        if op == "unpack_float16" and "float16" in features:
            half = pure("CompositeExtract", "f16", pure("Bitcast", "f16x2", operands[0]), "0")
            return pure("FConvert", "f32", half)
        if op == "round_bfloat16" and "bfloat16" in features:
            return pure("Bitcast", "f32", narrowed("bf16", _NOTHING, operands[0]))
        if op == "dot_bytes" and "dots" in features:
            return pure("SDot", "u32", *operands, "0")  # The only format: four bytes in a word.
        return None

    def cast(self, result: str, source: DType, target: DType) -> str:
        have, want, pure = TYPES[source], TYPES[target], self.code.pure
        is_signed = source in dtypes.SIGNED
        if source == "bool":
            return pure("Select", want, result, _constant(1, target), _constant(0, target))
        if want == "f32":
            return pure("ConvertSToF" if is_signed else "ConvertUToF", want, result)
        if have == "f32":
            result = pure("ConvertFToS" if target in dtypes.SIGNED else "ConvertFToU", want, result)
        elif have != want:
            result = pure("SConvert" if is_signed else "UConvert", want, result)
        if (bits := 8 * dtypes.itemsize(target)) >= 32:
            return result
        if target in dtypes.SIGNED:
            return pure("BitFieldSExtract", want, result, whole(0), whole(bits))
        return pure("BitwiseAnd", want, result, whole(2**bits - 1))


def _constant(number: float, dtype: DType) -> str:
    if dtype == "bool":
        return f"@bool={int(number)}"
    if dtype != "float32":
        return whole(int(number), TYPES[dtype])
    with np.errstate(over="ignore"):
        return f"@f32={np.float32(number).view(np.uint32)}"
