"""Encode SPIR-V from text, which has an instruction on each line, such as `%2 = IAdd @u32 %0 %1`.

`%2` belongs to its function, and `%name` to the module. A name with `@` says all about a type or a
constant, which is declared when it is first met. So a function's text fits into any module.

| Name                                     | Is                                                 |
|------------------------------------------|----------------------------------------------------|
| `@void`, `@bool`, `@u32`, `@f16`, `@bf16` | a scalar. Integers have no sign: instructions do  |
| `@u32x4`                                 | a vector                                           |
| `@f32=1065353216`                        | a constant, by its bits                            |
| `@pointer:Workgroup:T`                   | a pointer into a storage class                     |
| `@array:8:T`, `@plain:8:T`               | an array, with a stated stride or without          |
| `@block:T`, `@readonly:T`                | a struct of one member, as buffers need            |
| `@matrix:16:8:2:T`                       | a subgroup's matrix: its rows, columns and use     |
| `@function:T,U,V`                        | a function's result and parameters                 |
"""

from __future__ import annotations

import re
from array import array

from gingham_vulkan.spirv.grammar import CAPABILITIES, ENUMERANTS, GLSL, OPCODES

_HEADER = 0x07230203, 0x00010500, 0  # The magic number, version 1.5, and no registered generator.
_SCALAR = re.compile(r"(u|f|bf)(\d+)(?:x(\d))?")
_SECTIONS = {
    name: number
    for number, names in enumerate(
        [
            *("Capability", "Extension", "ExtInstImport", "MemoryModel", "EntryPoint"),
            *("ExecutionMode", "Decorate MemberDecorate"),
        ]
    )
    for name in names.split()
}
_DECORATIONS, _DECLARATIONS, _FUNCTIONS = range(6, 9)
_UNTYPED = frozenset({"Label", "ExtInstImport"})  # Their results have no type before them.
_EXACT = frozenset({"FAdd", "FSub", "FMul", "FDiv"})  # No driver may fuse or reorder these.
_NOT_CONTRACTED = 3 << 16 | OPCODES["Decorate"], ENUMERANTS["NoContraction"]


def assemble(text: str) -> bytes:
    module = _Module()
    for line in text.splitlines():
        module.add(line.split())
    return module.encoded()


class _Module(dict[str, int]):
    """The number of each word that has been met."""

    def __init__(self) -> None:
        super().__init__(ENUMERANTS | GLSL)
        self._sections: list[list[int]] = [[] for _ in range(_FUNCTIONS + 1)]
        self._bound, self._locals = 1, list[str]()

    def __missing__(self, word: str) -> int:
        if word[0] not in "%@":
            number = self[word] = int(word)
            return number
        number = self[word] = self._bound
        self._bound += 1
        if word[0] == "@":
            self._declare(word)
        elif word[1].isdigit():
            self._locals.append(word)
        return number

    def add(self, words: list[str], section: int = _FUNCTIONS) -> None:
        if words[0][0] in "%@":
            result, _, name, *operands = words
            operands.insert(name not in _UNTYPED and not name.startswith("Type"), result)
            if name in _EXACT:
                self._sections[_DECORATIONS] += _NOT_CONTRACTED[0], self[result], _NOT_CONTRACTED[1]
            elif name == "Variable" and operands[2] != "Function":
                section = _DECLARATIONS
        else:
            name, *operands = words
        if name in _SECTIONS:
            section = _SECTIONS[name]
            numbers = [number for word in operands for number in self._spelled(name, word)]
        else:
            numbers = [self[word] for word in operands]
        self._sections[section] += (len(numbers) + 1) << 16 | OPCODES[name], *numbers
        while name == "FunctionEnd" and self._locals:
            del self[self._locals.pop()]

    def _spelled(self, instruction: str, word: str) -> list[int]:
        if instruction == "Capability":
            return [CAPABILITIES[word]]
        if word[0] != '"':
            return [self[word]]
        letters = word.strip('"').encode()
        return array("I", letters + bytes(4 - len(letters) % 4)).tolist()

    def _declare(self, word: str) -> None:
        instruction, *decorations = _declaration(word)
        self.add([word, "=", *instruction.split()], _DECLARATIONS)
        for decoration in decorations:
            self.add(decoration.split())

    def encoded(self) -> bytes:
        words = array("I", [*_HEADER, self._bound, 0])
        for section in self._sections:
            words.extend(section)
        return words.tobytes()


def _declaration(word: str) -> list[str]:
    """Return the instruction that declares a name, and then its decorations."""
    type, _, bits = word.partition("=")
    if bits and type == "@bool":
        return [f"{'ConstantTrue' if int(bits) else 'ConstantFalse'} @bool"]
    if bits:
        high, low = divmod(int(bits), 2**32)
        return [f"Constant {type} {low} {high if type == '@u64' else ''}"]
    kind, _, rest = word[1:].partition(":")
    first, _, last = rest.partition(":")
    match kind:
        case "void" | "bool":
            return [f"Type{kind.title()}"]
        case "pointer":
            return [f"TypePointer {first} @{last}"]
        case "plain":
            return [f"TypeArray @{last} @u32={first}"]
        case "array":
            stride = f"Decorate {word} ArrayStride {bytes_of(last)}"
            return [f"TypeArray @{last} @u32={first}", stride]
        case "block" | "readonly":
            marks = [f"Decorate {word} Block", f"MemberDecorate {word} 0 Offset 0"]
            marks += [f"MemberDecorate {word} 0 NonWritable"] * (kind == "readonly")
            return [f"TypeStruct @{rest}", *marks]
        case "matrix":
            *numbers, element = rest.split(":")
            constants = " ".join(f"@u32={number}" for number in (3, *numbers))  # 3 is a subgroup.
            return [f"TypeCooperativeMatrixKHR @{element} {constants}"]
        case "function":
            return [f"TypeFunction @{rest.replace(',', ' @')}"]
    letter, width, count = _parts(kind)
    if count:
        return [f"TypeVector @{letter}{width} {count}"]
    if letter == "f":
        return [f"TypeFloat {width}"]
    return [f"{'TypeInt' if letter == 'u' else 'TypeFloat'} {width} 0"]  # No sign, or bfloat16.


def _parts(type: str) -> tuple[str, ...]:
    if not (found := _SCALAR.fullmatch(type)):
        raise ValueError(f"SPIR-V has no type {type}.")
    return found.groups("")


def bytes_of(type: str) -> int:
    _, width, count = _parts(type)
    return int(width) // 8 * int(count or 1)
