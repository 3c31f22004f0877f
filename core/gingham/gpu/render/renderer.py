"""What every renderer gives, and what most languages share: brackets and braces."""

from __future__ import annotations

import hashlib
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gingham.kernel import statements as ir
from gingham.kernel.values import Value

_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "remainder": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
}
_ON_BOOLS = _OPERATORS | {"and": "&&", "or": "||", "xor": "!="}
_STRUCTURAL = (ir.When, ir.For, ir.Repeat, ir.Break, ir.Intrinsic)
_PLACEHOLDER = re.compile(r"\$(\d+)")


class Function(NamedTuple):
    """A routine's text. Equal names mean equal routines, whatever the values of their arguments."""

    name: str
    text: str


class KernelSource(NamedTuple):
    """Equal names mean equal kernels."""

    name: str
    threads: int
    routines: tuple[str, ...]  # The texts of the functions that it calls.
    text: str


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


_functions: weakref.WeakKeyDictionary[ir.Routine, tuple[BaseRenderer, Function]]
_functions = weakref.WeakKeyDictionary()


class BaseRenderer(ABC):
    """All that the templates ask of a language."""

    @abstractmethod
    def kernel(self, kernel: ir.Kernel) -> KernelSource: ...

    @abstractmethod
    def routine(self, routine: ir.Routine) -> Function: ...

    def function(self, routine: ir.Routine) -> Function:
        """Return what `routine` gives, writing each only once."""
        writer, function = _functions.get(routine, (None, None))
        if writer != self or function is None:
            function = self.routine(routine)
            _functions[routine] = self, function
        return function


class Renderer(BaseRenderer):
    """For a language with C's operators and braces."""

    preamble: str
    """Starts each program."""

    @abstractmethod
    def special(self, value: Value) -> str:
        """Write a constant, a select, a cast, a bitcast, a function, or a float's remainder."""

    @abstractmethod
    def simple(self, statement: ir.Statement) -> str:
        """Write a statement that has no block, apart from `Assign`, `Break` and `Intrinsic`."""

    @abstractmethod
    def loop(self, loop: ir.For | ir.Repeat) -> tuple[str, str]:
        """Return what stands before a loop's body, and after it."""

    @abstractmethod
    def address(self, address: ir.Address) -> str:
        """Write an element of an array as an intrinsic takes it."""

    def program(self, kernels: Iterable[KernelSource]) -> str:
        texts = {text: None for kernel in kernels for text in (*kernel.routines, kernel.text)}
        return "\n".join([self.preamble, *texts])

    def value(self, value: Value) -> str:
        op, operands = value.op, value.operands
        if op == "name":
            return operands[0]
        if op in _OPERATORS and not (op == "remainder" and value.dtype.startswith("float")):
            symbol = (_ON_BOOLS if value.dtype == "bool" else _OPERATORS)[op]
            return f"({self.value(operands[0])} {symbol} {self.value(operands[1])})"
        if op in ("negative", "not"):
            symbol = "-" if op == "negative" else "!" if value.dtype == "bool" else "~"
            return f"({symbol}{self.value(operands[0])})"
        return self.special(value)

    def block(self, body: Sequence[ir.Statement]) -> str:
        lines: list[str] = []
        self._write(body, "  ", lines)
        return "\n".join(lines)

    def _write(self, body: Sequence[ir.Statement], indent: str, lines: list[str]) -> None:
        for each in body:
            if isinstance(each, ir.Assign):
                lines.append(f"{indent}{self.value(each.variable)} = {self.value(each.value)};")
            elif not isinstance(each, _STRUCTURAL):
                lines.append(indent + self.simple(each))
            elif isinstance(each, ir.When):
                lines.append(f"{indent}if ({self.value(each.condition)}) {{")
                self._write(each.body, indent + "  ", lines)
                if each.otherwise:
                    lines.append(f"{indent}}} else {{")
                    self._write(each.otherwise, indent + "  ", lines)
                lines.append(f"{indent}}}")
            elif isinstance(each, ir.Break):
                lines.append(f"{indent}break;")
            elif isinstance(each, ir.Intrinsic):
                lines.append(indent + self._intrinsic(each))
            else:
                before, after = self.loop(each)
                lines.append(indent + before)
                self._write(each.body, indent + "  ", lines)
                lines.append(indent + after)

    def _intrinsic(self, intrinsic: ir.Intrinsic) -> str:
        operands = [
            self.value(each) if isinstance(each, Value) else self.address(each)
            for each in intrinsic.operands
        ]
        return _PLACEHOLDER.sub(lambda found: operands[int(found[1])], intrinsic.text)
