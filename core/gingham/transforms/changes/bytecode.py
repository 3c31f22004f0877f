"""What a function's code does with the names that it loads.

`config["rate"]` depends on one item, `len(rows)` on one number, and `calls += 1` on nothing.
That spares comparing a whole dataset on every step, and compiling again for a log's sake.
"""

from __future__ import annotations

import dis
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal

Step = tuple[Literal["attribute", "item", "length"], Any]
Path = tuple[Step, ...]
"""The way from a value to the part of it that is used."""

WHOLE: frozenset[Path] = frozenset({()})

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW")
_PADDING = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")


@dataclass(frozen=True)
class Uses:
    """The paths that are taken from each name, in a function and in those defined inside it."""

    globals: dict[str, set[Path]] = field(default_factory=lambda: defaultdict(set))
    cells: dict[str, set[Path]] = field(default_factory=lambda: defaultdict(set))
    attributes: dict[str, set[Path]] = field(default_factory=lambda: defaultdict(set))
    imports: set[str] = field(default_factory=set)


@functools.lru_cache(4096)
def uses_of(code: CodeType) -> Uses:
    uses, pending = Uses(), [code]
    while pending:
        inner = pending.pop()
        pending += [each for each in inner.co_consts if isinstance(each, CodeType)]
        _scan([x for x in dis.get_instructions(inner) if x.opname not in _PADDING], uses)
    return uses


def _scan(code: Sequence[dis.Instruction], uses: Uses) -> None:
    tables = {"LOAD_GLOBAL": uses.globals, "LOAD_NAME": uses.globals, "LOAD_DEREF": uses.cells}
    tables |= dict.fromkeys((*_ATTRIBUTES, "IMPORT_FROM", "LOAD_SUPER_ATTR"), uses.attributes)
    chain_start = 0
    for at, instruction in enumerate(code):
        if instruction.opname in _VARIABLES:
            chain_start = at
        if instruction.opname == "IMPORT_NAME":
            uses.imports.add(instruction.argval)
        if instruction.opname in tables:
            paths = tables[instruction.opname][instruction.argval]
            steps, end = _steps_from(code, at + 1)
            is_updated = instruction.opname in _ATTRIBUTES and code[at - 1].opname == "COPY"
            if (is_updated and not steps) or _only_writes(code[end : end + 3]):
                continue
            before = code[chain_start - 1]
            is_measured = before.opname == "LOAD_GLOBAL" and before.argval == "len"
            is_measured &= code[end].opname == "CALL"
            paths.add((*steps, ("length", None)) if is_measured else tuple(steps))


def _steps_from(code: Sequence[dis.Instruction], at: int) -> tuple[list[Step], int]:
    """Return the attributes and constant subscripts that follow a load, and where they end."""
    steps: list[Step] = []
    while True:
        if code[at].opname in _ATTRIBUTES:
            steps.append(("attribute", code[at].argval))
            at += 1
        elif code[at].opname in _CONSTANTS and (
            code[at + 1].opname == "BINARY_SUBSCR" or code[at + 1].argrepr == "[]"
        ):
            steps.append(("item", code[at].argval))
            at += 2
        else:
            return steps, at


def _only_writes(following: Sequence[dis.Instruction]) -> bool:
    """Whether the value is the `x` of `x += 1`, or of an assignment to `x.a` or `x[k]`."""
    first, second, third = (*[each.opname for each in following], "", "")[:3]
    if first == "STORE_ATTR" or (first, second) == ("COPY", "LOAD_ATTR"):
        return True
    if first not in (*_CONSTANTS, *_VARIABLES):
        return False
    is_augmented = second == "BINARY_OP" and following[1].argrepr.endswith("=")
    is_counted = is_augmented and first in _CONSTANTS and third.startswith("STORE")
    return is_counted or second == "STORE_SUBSCR" or second == third == "COPY"
