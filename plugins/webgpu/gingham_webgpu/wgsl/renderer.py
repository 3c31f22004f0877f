"""WGSL's statements, routines and kernels. Each kernel is a module of its own.

Its first bind group has its numbers, and then its buffers. The numbers are words: a zero that no
compiler can know, the count of groups, and the arguments. A second holds the turns of the loops.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gingham.plugin import dtypes
from gingham.plugin.gpu import Dispatch, Function, KernelSource, digest
from gingham.plugin.kernel import Kernel, Routine, Value
from gingham.plugin.kernel import statements as ir
from gingham_webgpu.wgsl import functions, memory
from gingham_webgpu.wgsl.expressions import TYPES, Expressions
from gingham_webgpu.wgsl.loops import unrolled, walk
from gingham_webgpu.wgsl.memory import QUAD, SCRATCH, WORD, Location, words_type

ENTRY_POINT = "main"
TURNS_BYTES = 256

_OWN_WORDS = 2
_BUFFER = re.compile(r"var<storage, (\w+)>")
_NAME = re.compile(r"\b\w+_\d+\b")
_OWN_MEMORY = re.compile(r"<(\w+)>(?=_)")  # In a routine, for the buffer that an array will be in.


def packed_numbers(dispatch: Dispatch) -> bytes:
    given = dispatch.arguments[dispatch.loops :]
    codes = "".join("q" if each.name.dtype == "int64" else "i" for each in given)
    data = struct.pack(f"<ii{codes}", 0, dispatch.groups, *[each.value for each in given])
    return data + bytes(-len(data) % QUAD)


def interface_of(text: str) -> tuple[list[bool], bool]:
    """Return whether a kernel writes each of its buffers, and whether it is given turns."""
    return [mode == "read_write" for mode in _BUFFER.findall(text)], "@group(1)" in text


@dataclass(frozen=True)
class Wgsl(Expressions):
    stores_components: bool = False
    """Whether a store to part of a vector leaves the rest alone, which WGSL does not promise."""
    most_unrolled: int = 1
    """The turns of a loop that are written out, if it asks for that. WGSL has no such hint."""

    preamble = "fn zero() -> u32 { return numbers[0].x; }"

    def kernel(self, kernel: Kernel) -> KernelSource:
        arguments, words = _arguments(kernel)
        body = _NAME.sub(lambda name: arguments.get(name[0], name[0]), self.block(kernel.body))
        runs = [each for each in walk(kernel.body) if isinstance(each, ir.Run)]
        code = "\n".join([*dict.fromkeys(self._placed(run).text for run in runs)])
        views = memory.views_in(code, self.stores_components)
        lines = [
            *_declarations(kernel, views, words),
            self.preamble,
            *functions.called_by(code + body),
            *[function for view in views.values() for function in view.functions()],
            code,
            f"@compute @workgroup_size({kernel.threads}) fn {ENTRY_POINT}(",
            "  @builtin(workgroup_id) place: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>,",
            "  @builtin(local_invocation_index) own: u32,",
            ") {",
            "  let group = i32(place.y * grid.x + place.x);",
            "  let thread_number = i32(own);",
            "  if (group >= i32(numbers[0].y)) { return; }",
            body,
            "}",
        ]
        text = "\n".join(lines)
        return KernelSource(f"{kernel.kind}_{digest(text)}", kernel.threads, (), text)

    def routine(self, routine: Routine) -> Function:
        parameters = [f"group: {TYPES[routine.index]}", "thread_number: i32"]
        parameters += [f"{array.name}: i32" for array in routine.arrays]
        parameters += [self._declared(each.name) for each in routine.arguments]
        starts = [
            f"  const {each.array.name} = {each.offset // QUAD}i;\n" for each in routine.locals
        ]
        rest = f"({', '.join(parameters)}) {{\n{''.join(starts)}{self.block(routine.body)}\n}}"
        return Function(f"{routine.kind}_{digest(rest)}", rest)

    def _placed(self, run: ir.Run) -> Function:
        """Return a routine for the buffers of one call, since a function cannot be handed one."""
        name, rest = self.function(run.routine)
        pairs = zip(run.routine.arrays, run.arrays, strict=True)
        homes = {array.name: f"b{binding.buffers[0]}" for array, binding in pairs}
        name = f"{name}_in_{digest(' '.join(homes.values()))}"
        return Function(name, f"fn {name}{_OWN_MEMORY.sub(lambda own: homes[own[1]], rest)}")

    def block(self, body: Sequence[ir.Statement]) -> str:
        return super().block(unrolled(body, self.most_unrolled))

    def simple(self, statement: ir.Statement) -> str:
        match statement:
            case ir.Let(name, None):
                return f"var {self._declared(name)};"
            case ir.Let(name, Value() as value):
                keyword = "let" if type(name) is Value else "var"
                return f"{keyword} {self.value(name)} = {self.value(value)};"
            case ir.Load(names, source):
                return self._load(names, source)
            case ir.Store(values, target):
                return self._store(values, target)
            case ir.Shuffle(name, value, flip):
                return f"let {self.value(name)} = subgroupShuffleXor({self.value(value)}, {flip}u);"
            case ir.Barrier(orders_global=True):
                return "storageBarrier(); workgroupBarrier();"
            case ir.Barrier():
                return "workgroupBarrier();"
        assert isinstance(statement, ir.Run)
        starts = [
            binding.offset // min(array.alignment, QUAD)
            for array, binding in zip(statement.routine.arrays, statement.arrays, strict=True)
        ]
        group, *given = map(self.value, [statement.group, *starts, *statement.arguments])
        return f"{self._placed(statement).name}({', '.join([group, 'thread_number', *given])});"

    def loop(self, loop: ir.For | ir.Repeat) -> tuple[str, str]:
        if isinstance(loop, ir.Repeat):
            return "loop {", f"continuing {{ break if !{self.value(loop.condition)}; }} }}"
        counter, start, stop = map(self.value, (loop.counter, loop.start, loop.stop))
        return (
            f"for (var {counter} = {start}; {counter} < {stop}; {counter} += {loop.step}) {{",
            "}",
        )

    def address(self, address: ir.Address) -> str:
        """Write the first two arguments of a memory's functions."""
        location = _located(address)
        return f"{self.value(location.quads)}, {self.value(location.words)}"

    def _declared(self, name: Value) -> str:
        return f"{self.value(name)}: {TYPES.get(name.dtype, name.dtype)}"

    def _load(self, names: Sequence[Value], source: ir.Address) -> str:
        dtype, whole = names[0].dtype, f"{self.value(names[0])}_bits"
        size = dtypes.itemsize(dtype)
        count = max(1, len(names) * size // WORD)
        texts = [whole] if count == 1 else [f"{whole}[{number}]" for number in range(count)]
        words = [Value("name", "uint32", text) for text in texts]
        if size < WORD:
            values = [(words[0] >> _located(source).shift).cast(dtype)]
        elif size > WORD:
            values = [_joined(*words[n : n + 2]).cast(dtype) for n in range(0, count, 2)]
        else:
            values = [word.bitcast(dtype) for word in words]
        parts = [self.simple(ir.Let(*pair)) for pair in zip(names, values, strict=True)]
        load = f"{_memory_of(source)}_load{count}({self.address(source)})"
        return " ".join([f"let {whole} = {load};", *parts])

    def _store(self, values: Sequence[Value], target: ir.Address) -> str:
        size, name = dtypes.itemsize(values[0].dtype), _memory_of(target)
        if size < WORD:
            shift, bits = _located(target).shift, values[0].cast(f"uint{8 * size}")
            given = f"{self.value(shift)}, {256**size - 1}u, {self.value(bits)}"
            return f"{name}_merge({self.address(target)}, {given});"
        if size > WORD:
            words = [(value >> shift).cast("uint32") for value in values for shift in (0, 32)]
        else:
            words = [value.bitcast("uint32") for value in values]
        vector = f"{words_type(len(words))}({', '.join(map(self.value, words))})"
        return f"{name}_store{len(words)}({self.address(target)}, {vector});"


def _memory_of(address: ir.Address) -> str:
    return SCRATCH if address.array.space == "local" else f"<{address.array.name}>"


def _located(address: ir.Address) -> Location:
    array, at = address
    start = Value("name", "int32", array.name) * memory.elements_per_unit(array)
    return Location.of(start + at, dtypes.itemsize(array.dtype))


def _joined(low: Value, high: Value) -> Value:
    return low.cast("uint64") | high.cast("uint64") << 32


def _arguments(kernel: Kernel) -> tuple[dict[str, str], int]:
    """Return how each argument is read, by its name, and how many words the numbers take."""
    texts, count = {}, _OWN_WORDS
    for depth, turn in enumerate(kernel.arguments[: kernel.loops]):
        texts[turn.name.operands[0]] = f"turns[{depth // 4}][{depth % 4}]"
    for name, *_ in kernel.arguments[kernel.loops :]:
        low, high = (f"numbers[{word // 4}][{word % 4}]" for word in (count, count + 1))
        bits = low if name.dtype == "int32" else f"u64({low}) | (u64({high}) << 32u)"
        texts[name.operands[0]] = f"bitcast<{TYPES[name.dtype]}>({bits})"
        count += dtypes.itemsize(name.dtype) // WORD
    return texts, count


def _declarations(kernel: Kernel, views: dict[str, memory.View], words: int) -> Iterator[str]:
    yield f"@group(0) @binding(0) var<uniform> numbers: array<vec4<u32>, {-(-words // 4)}>;"
    if kernel.loops:
        yield f"@group(1) @binding(0) var<uniform> turns: array<vec4<i32>, {TURNS_BYTES // QUAD}>;"
    for number, is_written in enumerate(kernel.written):
        element = views[f"b{number}"].element if f"b{number}" in views else "u32"
        space = f"storage, {'read_write' if is_written else 'read'}"
        yield f"@group(0) @binding({number + 1}) var<{space}> b{number}: array<{element}>;"
    if view := views.get(SCRATCH):
        count = -(-kernel.local_bytes // QUAD) * (1 if view.element == words_type(4) else 4)
        yield f"var<workgroup> {SCRATCH}: array<{view.element}, {count}>;"
