"""Buffers and local memory, each of which WGSL lets a kernel see as only one type.

Routines reach memory through small functions, such as `b0_load4`. Once all the accesses of a kernel
are known, each memory gets the widest type that can serve them, and those functions are written.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from gingham.plugin import dtypes
from gingham.plugin.kernel import Value, constant, statements

WORD, QUAD = 4, 16  # In bytes.
SCRATCH = "scratch"

_ACCESS = re.compile(rf"\b(b\d+|{SCRATCH})_(load\d|store\d|merge)\(")


class Location(NamedTuple):
    """So many elements of `size` bytes past a number of quads.

    What is known to be whole quads is kept apart, so that drivers see which addresses differ by a
    constant.
    """

    quads: Value
    elements: Value
    size: int

    @classmethod
    def of(cls, position: Value, size: int) -> Location:
        quads = elements = constant(0, "int32")
        for term, factor in _terms(position):
            if term is None:
                whole, rest = divmod(factor, QUAD // size)
                quads, elements = quads + whole, elements + rest
            elif factor * size % QUAD:
                elements = term * factor + elements
            else:
                quads = term * (factor * size // QUAD) + quads
        return cls(quads, elements, size)

    @property
    def words(self) -> Value:
        if self.size < WORD:
            return self.elements // (WORD // self.size)
        return self.elements * (self.size // WORD)

    @property
    def shift(self) -> Value:
        """The bits below a narrow element in its word."""
        return (self.elements % (WORD // self.size) * (8 * self.size)).cast("uint32")


def _terms(position: Value, factor: int = 1) -> Iterator[tuple[Value | None, int]]:
    """Yield the int32 terms of a sum, each with its factor. A constant is a factor alone."""
    if position.known is not None:
        yield None, position.known * factor
    elif position.dtype != "int32":
        yield position.cast("int32"), factor  # No binding is longer.
    elif position.op == "add":
        for operand in position.operands:
            yield from _terms(operand, factor)
    elif position.op == "multiply" and position.operands[1].known is not None:
        yield from _terms(position.operands[0], factor * position.operands[1].known)
    else:
        yield position, factor


def elements_per_unit(array: statements.Array) -> int:
    """A routine is told where an array starts in units of its alignment."""
    return min(array.alignment, QUAD) // dtypes.itemsize(array.dtype)


def words_type(count: int) -> str:
    return "u32" if count == 1 else f"vec{count}<u32>"


class View(NamedTuple):
    """How a kernel sees one memory."""

    name: str
    element: str
    accesses: Collection[str]

    def functions(self) -> Iterator[str]:
        for access in sorted(self.accesses):
            head = f"fn {self.name}_{access}(quads: i32, words: i32"
            if access == "merge":  # Other threads may be writing the rest of the word.
                word = f"&{self._word(0)}"
                body = f"atomicAnd({word}, ~(mask << shift)); atomicOr({word}, bits << shift);"
                yield f"{head}, shift: u32, mask: u32, bits: u32) {{ {body} }}"
            elif access.startswith("load"):
                count = int(access[-1])
                yield f"{head}) -> {words_type(count)} {{ return {self._load(count)}; }}"
            else:
                count = int(access[-1])
                yield f"{head}, bits: {words_type(count)}) {{ {self._store(count)} }}"

    def _word(self, number: int) -> str:
        if self.element == "vec4<u32>":
            return f"{self._quad}[(words & 3) + {number}]"
        return f"{self.name}[4 * quads + words + {number}]"

    @property
    def _quad(self) -> str:
        return f"{self.name}[(words >> 2u) + quads]"

    def _load(self, count: int) -> str:
        if self.element == words_type(count) == "vec4<u32>":
            return self._quad
        form = "atomicLoad(&{})" if self.element == "atomic<u32>" else "{}"
        return f"{words_type(count)}({', '.join(form.format(self._word(n)) for n in range(count))})"

    def _store(self, count: int) -> str:
        if self.element == words_type(count) == "vec4<u32>":
            return f"{self._quad} = bits;"
        form = "atomicStore(&{}, {});" if self.element == "atomic<u32>" else "{} = {};"
        parts = ["bits"] if count == 1 else [f"bits[{number}]" for number in range(count)]
        return " ".join(form.format(self._word(n), part) for n, part in enumerate(parts))


def views_in(text: str, stores_components: bool) -> dict[str, View]:
    """Return the view of each memory that a kernel's text reaches."""
    used: defaultdict[str, set[str]] = defaultdict(set)
    for name, access in _ACCESS.findall(text):
        used[name].add(access)

    def element(accesses: set[str]) -> str:
        if "merge" in accesses:
            return "atomic<u32>"
        is_safe = stores_components or not accesses & {"store1", "store2"}
        return "vec4<u32>" if is_safe and accesses & {"load4", "store4"} else "u32"

    return {name: View(name, element(accesses), accesses) for name, accesses in used.items()}
