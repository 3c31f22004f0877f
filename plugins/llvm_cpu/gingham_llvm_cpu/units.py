"""The processor's units that multiply and add, and which of them a product uses.

A unit takes its depth in words, each as wide as a sum: one float32, two bfloat16 or four bytes. So
every unit reads the same panels, which have a row of columns for each word of depth.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from gingham.plugin import DType, dtypes
from gingham.plugin.compiler import carried_as
from gingham_llvm_cpu import system
from gingham_llvm_cpu.functions import unpack
from gingham_llvm_cpu.ir import Value, ceil_divide, suffix
from gingham_llvm_cpu.system import InstructionSet

BYTES = ("int8", "uint8")
LEFT, RIGHT = 0, 1
AMX_STEP = 16  # An AMX register has so many rows, of so many words.


@dataclass(frozen=True)
class Unit:
    """Multiplies operands that are `stored` as one pair of dtypes, and packed as `factors`."""

    name: str
    instructions: InstructionSet
    stored: tuple[DType, DType]
    factors: tuple[DType, DType]
    sums: DType
    intrinsic: str = ""
    step: int = 1  # Words of depth in one instruction. With more than one, it multiplies matrices.
    rate: float = 1  # Of words, beside a vector's multiply-add. It is what a whole GEMM reaches.

    @property
    def depths(self) -> int:
        """In a word."""
        return dtypes.itemsize(self.sums) // dtypes.itemsize(self.factors[LEFT])

    @property
    def speed(self) -> float:
        """Beside that of vectors of sums."""
        return self.rate * self.depths

    @property
    def is_amx(self) -> bool:
        return self.step == AMX_STEP

    @property
    def lanes(self) -> int:
        return self.instructions.vector_bytes // dtypes.itemsize(self.sums)

    @property
    def height(self) -> int:
        """Of a tile."""
        return 2 * AMX_STEP if self.is_amx else self.instructions.tile_rows

    @property
    def width(self) -> int:
        return self.lanes * (2 if self.is_amx else self.instructions.tile_vectors)

    @property
    def bias(self) -> int:
        """What packing adds to the right operand's bytes, to give them the unit's signedness."""
        pair = self.stored[RIGHT], self.factors[RIGHT]
        return {("int8", "uint8"): 128, ("uint8", "int8"): -128}.get(pair, 0)

    def words(self, depth: Any) -> Any:
        """Return how many a depth takes, padded to whole steps."""
        return ceil_divide(depth, self.depths * self.step) * self.step

    def converted(self, values: Value, side: int) -> Value:
        """Turn elements as they are stored into factors."""
        stored, factor = self.stored[side], self.factors[side]
        if stored == factor:
            return values
        if stored in dtypes.HALVES:
            return unpack(values, stored, self.instructions)
        return (values ^ 0x80).bits_as(factor) if factor in BYTES else values.resized(factor)

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        """The factors are vectors of words."""
        function = total.function
        call = partial(function.call, self.intrinsic, total, result=self.sums, lanes=total.lanes)
        if self.depths == 1:
            return function.fma(left, right, total)
        if self.name == "VNNI":  # Before version 22, LLVM takes only words. The unsigned is first.
            pair = (left, right) if self.factors[LEFT] == "uint8" else (right, left)
            return call(*pair)
        left, right = (x.viewed_as(self.factors[LEFT]) for x in (left, right))
        if self.intrinsic:
            return call(left, right)
        # LLVM makes one pmaddwd of this. x86's instruction for pairs of bytes would saturate.
        products = left.resized("int32") * right.resized("int32")
        even, odd = (products.shuffled(range(first, products.lanes, 2)) for first in (0, 1))
        return total + (even + odd)

    def carried(self, side: int) -> tuple[DType, DType]:
        """Return the dtypes in which code holds one operand's elements, and its factors."""
        return carried_as(self.stored[side]), carried_as(self.factors[side])


def unit_for(
    instructions: InstructionSet, left: DType, right: DType = "", matrices: bool = True
) -> Unit:
    """Return the fastest for these operands. Without `matrices`, it must multiply vectors."""
    stored = left, right or left
    for name in instructions.units:
        unit = _unit(name, instructions, stored)
        if unit and (matrices or unit.step == 1) and (not unit.is_amx or system.amx_is_granted()):
            return unit
    if left in BYTES:
        return Unit("int16 vectors", instructions, stored, ("int16", "int16"), "int32")
    sums = "float32" if left in dtypes.HALVES else left
    return Unit(f"{sums} vectors", instructions, stored, (sums, sums), sums)


def _unit(name: str, instructions: InstructionSet, stored: tuple[DType, DType]) -> Unit | None:
    """Return one of the units that `system` names, unless it is for other dtypes."""
    left, right = stored

    def unit(intrinsic: str, packed: DType = right, step: int = 1, rate: float = 1) -> Unit:
        sums = "int32" if left in BYTES else "float32"
        return Unit(name, instructions, stored, (left, packed), sums, intrinsic, step, rate)

    bits, sign = 8 * instructions.vector_bytes, "u" if left == "uint8" else "s"
    types = f"{suffix('int32', 4)}.{suffix('int8', 16)}"
    match name, "bytes" if left in BYTES else left:
        case "AMX-BF16", "bfloat16":
            return unit("llvm.x86.tdpbf16ps", step=AMX_STEP, rate=4)
        case "AVX512-BF16", "bfloat16":
            return unit(f"llvm.x86.avx512bf16.dpbf16ps.{bits}")
        case "BFMMLA", "bfloat16":
            return unit("llvm.aarch64.neon.bfmmla", step=2, rate=1.3)
        case "AMX-INT8", "bytes":
            signs = sign + ("u" if right == "uint8" else "s")
            return unit(f"llvm.x86.tdpb{signs}d", step=AMX_STEP, rate=4)
        case "VNNI", "bytes":
            return unit(f"llvm.x86.avx512.vpdpbusd.{bits}", "int8" if sign == "u" else "uint8")
        case "I8MM", "bytes":
            return unit(f"llvm.aarch64.neon.{sign}mmla.{types}", left, step=2, rate=1.3)
        case "SDOT", "bytes":
            return unit(f"llvm.aarch64.neon.{sign}dot.{types}", left)
    return None
