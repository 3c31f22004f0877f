"""Generate the C declarations of some of Vulkan's commands and structs from Khronos's registry."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, parse

_FIRST_EXTENSION, _EACH_EXTENSION = 10**9, 1000  # How the registry numbers enumerants.


def _for_vulkan(elements: Iterable[Element]) -> list[Element]:
    """Leave out the variants for other APIs, such as Vulkan SC."""
    return [each for each in elements if "vulkan" in each.get("api", "vulkan").split(",")]


class Registry:
    def __init__(self, path: Path) -> None:
        root = parse(path).getroot()
        self._types = {
            each.get("name") or each.findtext("name") or each.findtext("proto/name"): each
            for each in _for_vulkan(root.iterfind("types/type"))
        }
        commands = _for_vulkan(root.iterfind("commands/command"))
        self._commands = {each.findtext("proto/name"): each for each in commands}
        self._declared: dict[str, str] = {}
        self.constants: dict[str, int] = {}
        """By their names without `VK_`."""
        self.structure_types: dict[str, int] = {}
        """The `sType` of each struct that has been declared, by its name without `Vk`."""
        for owner in (*root.iterfind("enums"), *root.iterfind("feature"), *root.iter("extension")):
            for each in owner.iter("enum"):
                if (value := _value(each, owner)) is not None:
                    self.constants[each.attrib["name"].removeprefix("VK_")] = value

    def header(self, commands: Iterable[str], structs: Iterable[str]) -> str:
        """Return C for these, and all that they mention. Each command has a `PFN_` type too."""
        lines = []
        for name in commands:
            command = self._commands[f"vk{name}"]
            result = self._type(command.findtext("proto/type", ""))
            parameters = ", ".join(map(self._field, _for_vulkan(command.iterfind("param"))))
            lines.append(f"{result} vk{name}({parameters});")
            lines.append(f"typedef {result} (*PFN_vk{name})({parameters});")
        for name in structs:
            self._type(f"Vk{name}")
        return "\n".join([*self._declared.values(), *lines])

    def _field(self, element: Element) -> str:
        words = [element.text or ""]
        for part in element:
            text = part.text or ""
            if part.tag == "type":
                words.append(self._type(text))
            elif part.tag == "enum":
                words.append(str(self.constants[text.removeprefix("VK_")]))
            elif part.tag == "name":
                words.append(text)
            words.append(part.tail or "")
        return " ".join(words)

    def _type(self, name: str) -> str:
        """Declare a type after those that it needs, and return what C is to call it."""
        element = self._types[name]
        category = element.get("category")
        if alias := element.get("alias"):
            return self._type(alias)
        if category in ("basetype", "bitmask"):
            return self._type(element.findtext("type", ""))
        if category in ("handle", "funcpointer"):
            return "void*"  # As all handles are, in a process of 64 bits.
        if category == "enum":
            return "int32_t"
        if category in ("struct", "union") and name not in self._declared:
            members = _for_vulkan(element.iterfind("member"))
            fields = " ".join(f"{self._field(each)};" for each in members)
            self._declared[name] = f"typedef {category} {{ {fields} }} {name};"
            if kind := members[0].get("values"):
                self.structure_types[name[2:]] = self.constants[kind.removeprefix("VK_")]
        return name


def _value(enum: Element, owner: Element) -> int | None:
    if bit := enum.get("bitpos"):
        return 1 << int(bit)
    if offset := enum.get("offset"):
        extension = int(enum.get("extnumber") or owner.attrib["number"])
        value = _FIRST_EXTENSION + (extension - 1) * _EACH_EXTENSION + int(offset)
        return -value if enum.get("dir") else value
    try:
        return int(enum.get("value", ""), 0)
    except ValueError:  # An alias, a string or a C expression.
        return None
