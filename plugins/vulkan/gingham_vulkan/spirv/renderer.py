"""SPIR-V's routines and kernels. Each kernel is a module of its own.

Its numbers are words in a uniform buffer: the addresses of its buffers, and then its arguments. The
turns of the host's loops are push constants.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from gingham.plugin import dtypes
from gingham.plugin.gpu import BaseRenderer, Dispatch, Function, KernelSource, digest
from gingham.plugin.kernel import Builder, Kernel, Routine, Value
from gingham.plugin.kernel import statements as ir
from gingham_vulkan.spirv import maths
from gingham_vulkan.spirv.assembler import bytes_of
from gingham_vulkan.spirv.expressions import (
    FIRST_GROUP,
    FIRST_TURN,
    PUSHED_WORDS,
    ZERO,
    Expressions,
    type_of,
    whole,
)
from gingham_vulkan.spirv.memory import QUAD, WORD, Memory
from gingham_vulkan.spirv.statements import Statements

ENTRY_POINT = "main"
ADDRESS_BYTES = 8

_CALLED = re.compile(r"%maths_(\w+)")
_VIEWED = re.compile(r"%local_(\w+)")
_EXPLICIT = "WorkgroupMemoryExplicitLayout"
_NEEDS = {  # The capabilities and extensions of each feature.
    "": "Shader VulkanMemoryModel PhysicalStorageBufferAddresses",
    "int64": "Int64",
    "narrow": "Int8 Int16 StorageBuffer8BitAccess StorageBuffer16BitAccess",
    "views": f"{_EXPLICIT}KHR {_EXPLICIT}8BitAccessKHR {_EXPLICIT}16BitAccessKHR "
    "SPV_KHR_workgroup_memory_explicit_layout",
    "subgroups": "GroupNonUniform GroupNonUniformShuffle",
    "dots": "DotProduct DotProductInput4x8BitPacked SPV_KHR_integer_dot_product",
    "special values": "SignedZeroInfNanPreserve",
    "subnormals": "DenormPreserve",
}
_NEEDS_OF_TYPES = {
    r"[@:]f16": "Float16 RoundingModeRTE",
    r"[@:]bf16": "BFloat16TypeKHR RoundingModeRTE SPV_KHR_bfloat16",
    r"@matrix:": "CooperativeMatrixKHR SPV_KHR_cooperative_matrix",
    r"@matrix:\S+bf16": "BFloat16CooperativeMatrixKHR",
}
_MODES = {"special values": "SignedZeroInfNanPreserve 32", "subnormals": "DenormPreserve 32"}


def packed_numbers(dispatch: Dispatch) -> bytes:
    """Return a dispatch's numbers, with zeros for the addresses."""
    given = dispatch.arguments[dispatch.loops :]
    codes = "".join("q" if each.name.dtype == "int64" else "i" for each in given)
    room = ADDRESS_BYTES * len(dispatch.buffers)
    return struct.pack(f"<{room}x{codes}", *[each.value for each in given])


def has_matrices(kernel: KernelSource) -> bool:
    return "Capability CooperativeMatrixKHR" in kernel.text


def text_of(kernel: KernelSource) -> str:
    return "\n".join([kernel.text, *kernel.routines])


@dataclass(frozen=True)
class SpirV(BaseRenderer):
    features: frozenset[str]
    """Those of the adapter's that it may use."""
    most_unrolled: int = 1
    hides_addresses: bool = False
    """lavapipe runs a load whose address all lanes share even where none of them is active, and may
    crash. With this it cannot tell that they share it."""

    def routine(self, routine: Routine) -> Function:
        values = Expressions(self.features)
        memory, code = Memory(values, routine.locals), values.code
        own = Value("name", routine.index, "group"), Value("name", "int32", "thread_number")
        for given in (*own, *[each.name for each in routine.arguments]):
            values.declare(given, code.parameter(type_of(given)))
        values.names |= {each.name: code.parameter(memory.address_type) for each in routine.arrays}
        Statements(values, memory, self.most_unrolled).block(routine.body)
        name = f"{routine.kind}_{digest(rest := code.finish())}"
        return Function(name, f"%{name}{rest}")

    def kernel(self, kernel: Kernel) -> KernelSource:
        main = _Main(self, kernel)
        functions = sorted({self.function(routine).text for routine in kernel.routines})
        used = "".join(functions)
        called = [_maths(op) for op in sorted(set(_CALLED.findall(used)))]
        variables = dict(self._variables(kernel, main.words, sorted(set(_VIEWED.findall(used)))))
        needs = [names for each, names in _NEEDS.items() if not each or each in self.features]
        needs += [names for pattern, names in _NEEDS_OF_TYPES.items() if re.search(pattern, used)]
        modes = [f"LocalSize {kernel.threads} 1 1"]
        modes += [mode for feature, mode in _MODES.items() if feature in self.features]
        modes += ["RoundingModeRTE 16"] * any("RoundingModeRTE" in names for names in needs)
        lines = [
            *[
                f'Extension "{name}"' if name.startswith("SPV_") else f"Capability {name}"
                for name in dict.fromkeys(" ".join(needs).split())
            ],
            '%glsl = ExtInstImport "GLSL.std.450"',
            "MemoryModel PhysicalStorageBuffer64 Vulkan",
            f'EntryPoint GLCompute %main "{ENTRY_POINT}" {" ".join(variables)}',
            *[f"ExecutionMode %main {mode}" for mode in modes],
            *variables.values(),
            f"%main{main.code.finish()}",
        ]
        text = "\n".join(lines)
        name = f"{kernel.kind}_{digest(text + ''.join(called))}"
        return KernelSource(name, kernel.threads, (*functions, *called), text)

    def _variables(self, kernel: Kernel, words: int, views: list[str]) -> Iterator[tuple[str, str]]:
        def declared(name: str, space: str, type: str, *marks: str) -> tuple[str, str]:
            lines = [f"{name} = Variable @pointer:{space}:{type} {space}"]
            return name, "\n".join(lines + [f"Decorate {name} {mark}" for mark in marks])

        yield declared("%group", "Input", "u32x3", "BuiltIn WorkgroupId")
        yield declared("%thread", "Input", "u32x3", "BuiltIn LocalInvocationId")
        yield declared("%pushed", "PushConstant", f"block:array:{PUSHED_WORDS}:u32")
        numbers = f"block:array:{words // (QUAD // WORD) + 1}:u32x4"
        yield declared("%numbers", "Uniform", numbers, "DescriptorSet 0", "Binding 0")
        for view in views:
            count = -(-max(kernel.local_bytes, 1) // QUAD) * QUAD // bytes_of(view)
            if "views" in self.features:
                yield declared(
                    f"%local_{view}", "Workgroup", f"block:array:{count}:{view}", "Aliased"
                )
            else:
                yield declared(f"%local_{view}", "Workgroup", f"plain:{count}:{view}")


@functools.cache
def _maths(op: str) -> str:
    values, (write, takes), builder = Expressions(frozenset()), maths.FUNCTIONS[op], Builder()
    operands = [Value("name", dtype, f"x{number}") for number, dtype in enumerate(takes)]
    for name in operands:
        values.declare(name, values.code.parameter(type_of(name)))
    result = write(builder, *operands)
    Statements(values, Memory(values), 1).block(builder.body)
    return f"%maths_{op}{values.code.finish(type_of(result), values(result))}"


class _Arguments(Expressions):
    """A kernel's values. An argument is read where it is used, since most groups need few."""

    def __init__(self, features: frozenset[str], kernel: Kernel) -> None:
        super().__init__(features)
        self._words: dict[str, int] = {}
        self.count = len(kernel.written) * ADDRESS_BYTES // WORD
        for name, *_ in kernel.arguments[kernel.loops :]:
            self._words[name.operands[0]] = self.count
            self.count += dtypes.itemsize(name.dtype) // WORD

    def named(self, value: Value) -> str:
        word = self._words.get(value.operands[0])
        return super().named(value) if word is None else self.number(word, type_of(value))

    def number(self, word: int, type: str) -> str:
        pure = self.code.pure
        if type == "u32":
            path = map(whole, (0, *divmod(word, QUAD // WORD)))
            return pure("Load", type, pure("AccessChain", "pointer:Uniform:u32", "%numbers", *path))
        pair = pure("CompositeConstruct", "u32x2", *[self.number(word + n, "u32") for n in (0, 1)])
        return pair if type == "u32x2" else pure("Bitcast", type, pair)


class _Main(Statements):
    def __init__(self, renderer: SpirV, kernel: Kernel) -> None:
        self._renderer, self._given = renderer, _Arguments(renderer.features, kernel)
        super().__init__(self._given, Memory(self._given), 1)
        self.words, values, pure = self._given.count, self._given, self.code.pure
        group, thread = (
            pure("CompositeExtract", "u32", pure("Load", "u32x3", name), "0")
            for name in ("%group", "%thread")
        )
        values.names["group"] = pure("IAdd", "u32", group, values.pushed(FIRST_GROUP))
        values.names["thread_number"] = thread
        for depth, turn in enumerate(kernel.arguments[: kernel.loops]):
            values.declare(turn.name, values.pushed(FIRST_TURN + depth))
        self.block(kernel.body)

    def statement(self, statement: ir.Statement) -> None:
        if not isinstance(statement, ir.Run):
            super().statement(statement)
            return
        values, (routine, group, arrays, arguments) = self.values, statement
        given = [values(group), values.names["thread_number"], *map(values, arguments)]
        given += map(self._address, arrays)
        self.code.get("FunctionCall", "void", f"%{self._renderer.function(routine).name}", *given)

    def _address(self, binding: ir.Binding) -> str:
        type = self.memory.address_type
        *others, address = (self._given.number(2 * each, type) for each in binding.buffers)
        for rank, other in enumerate(others):
            is_chosen = self.values(binding.choice.equals(rank))
            address = self.code.pure("Select", type, is_chosen, other, address)
        offset = binding.offset
        if self._renderer.hides_addresses:
            self.values.names["zero"] = self.values.pushed(ZERO)
            offset += Value("name", "int32", "thread_number") & Value("name", "int32", "zero")
        return self.memory.moved(address, offset)
