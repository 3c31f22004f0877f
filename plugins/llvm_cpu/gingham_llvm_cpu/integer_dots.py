"""The instructions that multiply several pairs of small integers and add them to an int32."""

from __future__ import annotations

from dataclasses import dataclass

from gingham.plugin import DType
from gingham_llvm_cpu.ir import Value
from gingham_llvm_cpu.system import Machine


@dataclass(frozen=True)
class IntegerDot:
    """Each lane of a factor is a word of four bytes, or without an `intrinsic`, of two int16."""

    intrinsic: str = ""
    bias: int = 0  # Added to the weights, for an instruction that takes them unsigned.

    @property
    def depths(self) -> int:
        return 4 if self.intrinsic else 2

    @property
    def dtype(self) -> DType:
        return "int8" if self.intrinsic else "int16"

    def multiply_add(self, words: Value, weights: Value, total: Value) -> Value:
        # Before version 22, LLVM takes x86's factors as words. Since then it takes either.
        factors = [x if self.bias else x.viewed_as(self.dtype) for x in (weights, words)]
        if self.intrinsic:
            call = total.function.call
            return call(self.intrinsic, total, *factors, result="int32", lanes=total.lanes)
        # LLVM makes one pmaddwd of this. x86's instruction for pairs of bytes would saturate.
        products = factors[0].resized("int32") * factors[1].resized("int32")
        even, odd = (products.shuffled(range(first, products.lanes, 2)) for first in (0, 1))
        return total + (even + odd)


_VNNI = {32: "+avxvnni", 64: "+avx512vnni"}


def integer_dot(machine: Machine) -> IntegerDot:
    features, size = machine.features.split(","), machine.instructions.vector_bytes
    if _VNNI.get(size) in features:
        return IntegerDot(f"llvm.x86.avx512.vpdpbusd.{8 * size}", bias=128)
    if size == 16 and ("+dotprod" in features or machine.cpu.startswith("apple-m")):
        return IntegerDot("llvm.aarch64.neon.sdot.v4i32.v16i8")
    return IntegerDot()
