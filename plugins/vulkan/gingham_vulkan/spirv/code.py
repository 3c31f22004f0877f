"""One function's instructions, in structured blocks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator


class Code:
    """Operands are the assembler's names, and types are given without their `@`."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._parameters: list[tuple[str, str]] = []
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._exits: list[str] = []  # The label after each open loop.
        self._held: dict[str, str] = {}  # What variables are known to hold, since the last label.
        self.known: dict[Hashable, str] = {}
        """The results that every path to here has computed, the oldest first."""

    def _name(self) -> str:
        return f"%{next(self._numbers)}"

    def do(self, line: str) -> None:
        self._lines.append(line)

    def get(self, op: str, type: str, *operands: str) -> str:
        """Return the result of an instruction that must run here."""
        name = f"%{next(self._numbers)}"
        self._lines.append(f"{name} = {op} @{type} {' '.join(operands)}")
        return name

    def pure(self, *instruction: str) -> str:
        """The same, for one whose result depends on its operands alone, and so is shared."""
        if (name := self.known.get(instruction)) is None:
            name = self.known[instruction] = self.get(*instruction)
        return name

    def parameter(self, type: str) -> str:
        self._parameters.append((name := self._name(), type))
        return name

    def variable(self, type: str) -> str:
        name = self._name()
        self._variables.append(f"{name} = Variable @pointer:Function:{type} Function")
        return name

    def read(self, variable: str, type: str) -> str:
        if variable not in self._held:
            self._held[variable] = self.get("Load", type, variable)
        return self._held[variable]

    def write(self, variable: str, value: str) -> None:
        self._held[variable] = value
        self.do(f"Store {variable} {value}")

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        outer = len(self.known)
        yield
        while len(self.known) > outer:
            self.known.popitem()

    def _label(self, name: str) -> None:
        self._held.clear()
        self.do(f"{name} = Label")

    def _block(self, label: str, body: Callable[[], None], following: str) -> None:
        self._label(label)
        with self.scope():
            body()
        self.do(f"Branch {following}")

    def branch(
        self, condition: str, body: Callable[[], None], otherwise: Callable[[], None] | None
    ) -> None:
        first, second, end = self._name(), self._name(), self._name()
        self.do(f"SelectionMerge {end} None")
        self.do(f"BranchConditional {condition} {first} {second if otherwise else end}")
        self._block(first, body, end)
        if otherwise:
            self._block(second, otherwise, end)
        self._label(end)

    def loop(
        self,
        control: str,
        before: Callable[[], str] | None,
        body: Callable[[], None],
        after: Callable[[], str | None],
    ) -> None:
        """`before` and `after` may give a condition, without which the loop ends there."""
        head, test, start, again, end = (self._name() for _ in range(5))
        self.do(f"Branch {head}")
        self._label(head)
        self.do(f"LoopMerge {end} {again} {control}")
        self.do(f"Branch {test if before else start}")
        with self.scope():
            if before:
                self._label(test)
                self.do(f"BranchConditional {before()} {start} {end}")
            self._exits.append(end)
            self._block(start, body, again)
            self._exits.pop()
            self._label(again)
            goes_on = after()
            self.do(f"BranchConditional {goes_on} {head} {end}" if goes_on else f"Branch {head}")
        self._label(end)

    def leave_loop(self) -> None:
        self.do(f"Branch {self._exits[-1]}")
        self._label(self._name())

    def finish(self, type: str = "void", result: str = "") -> str:
        """Return the function's text, from after its name."""
        signature = ",".join([type, *[each for _, each in self._parameters]])
        lines = [
            f" = Function @{type} None @function:{signature}",
            *[f"{name} = FunctionParameter @{each}" for name, each in self._parameters],
            f"{self._name()} = Label",
            *self._variables,
            *self._lines,
            f"ReturnValue {result}" if result else "Return",
            "FunctionEnd",
        ]
        return "\n".join(lines)
