"""What Python has asked about the sizes of open axes, during one trace.

A question that bounds settle costs nothing, and nor does one that only decides whether to raise
an error. gingham's own code is told that two sizes are equal only if they always are, since it
tests that only to take a shortcut. Any other answer is a guard: the trace holds while it does.
"""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, Literal, NamedTuple

from gingham.core.extents import Extent, formulas
from gingham.core.extents.extent import RELATIONS
from gingham.core.extents.formulas import Formula, Number, least, subtract
from gingham.core.extents.recording import FEW, GINGHAM, line_to_blame
from gingham.core.ops.node import ORIGIN, next_serial
from gingham.errors import OWN_PACKAGES

_GO_BETWEENS = ("gingham.core.extents.extent", "gingham.onnx.export.stand_ins", __name__)
# Every comparison in these only spares a check of indices.
_SHORTCUTS = ("gingham.tensor.checks", "gingham.tensor.intervals")


class Place(NamedTuple):
    layer: str
    line: str
    is_own: bool  # Whether gingham's code asked.


class Guard(NamedTuple):
    """Whether `formula` has one of the `RELATIONS` to zero."""

    formula: Formula
    relation: str
    answer: bool
    place: Place

    def holds(self, sizes: Sequence[int], known: dict[Formula, Any]) -> bool:
        value = formulas.value_of(self.formula, sizes, known)
        return self.answer == RELATIONS[self.relation](value, 0)


class Pin(NamedTuple):
    """Code took a size as a plain number, so the trace holds for that size alone."""

    place: Place
    namespaces: list[dict[str, Any]]  # The globals of the callers that are not gingham's.
    converter: dict[str, Any] | None  # Those of the one that called `int` or `float`.


class Recording:
    is_open = True  # The writer goes on computing with its extents.
    joins_cases = True  # Each guard may double the file.

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes, self.guards, self.pins = sizes, list[Guard](), list[Pin]()
        self._salt = next_serial()
        self._root = sys._getframe(1)
        self._facts: list[Number] = []  # Integers that the guards so far keep from being negative.

    def axes(self) -> list[Any]:
        return [self.extent(Formula("axis", (n, 1)), size) for n, size in enumerate(self.sizes)]

    def extent(self, formula: Formula, example: Any) -> Extent:
        return Extent(formula, example, self)

    def ask(self, formula: Formula, relation: str, answer: bool, is_chance: bool) -> bool:
        if (current := RECORDING.get()) is not self:  # No cache may take a size for its example.
            if current is None:
                return answer and relation != "Equal"
            return current.ask(formula, relation, answer, is_chance)
        frames = list(self._frames())
        module, use = _module(frames[0]), _use(frames)
        if use == "raises":
            return answer
        is_own = module.partition(".")[0] in GINGHAM and use == "chooses"
        if is_own and (relation == "Equal" or module in _SHORTCUTS):
            return False
        self._note(formula, relation, answer, frames)
        return answer

    def _note(self, formula: Formula, relation: str, answer: bool, frames: list[FrameType]) -> None:
        is_known = any(each[:2] == (formula, relation) for each in self.guards)
        claims = [] if formula.is_float else _claims(formula, relation, answer)
        if not is_known and not (claims and all(map(self._follows, claims))):
            self.guards.append(Guard(formula, relation, answer, _place(frames)))
            self._facts += claims

    def pin(self, extent: Extent, by: Callable[..., Any]) -> None:
        """One of a few values is only another choice. A size as text is for a message."""
        if (current := RECORDING.get()) is not None and by not in (repr, format):
            current._pin(extent.formula, extent.example, by)

    def _pin(self, formula: Formula, value: float, by: Callable[..., Any]) -> None:
        frames = list(self._frames())
        outside = [each for each in frames if _module(each).partition(".")[0] not in GINGHAM]
        is_own = not outside or outside[0] is not frames[0]
        if _use(frames) == "raises" or (by is hash and is_own):  # A cache's miss is a longer way.
            return
        if (
            by is not hash
            and not formula.is_float
            and formulas.greatest(formula) - least(formula) < FEW
        ):
            for each in range(int(least(formula)), int(value) + 1):  # The same order on each path.
                self._note(subtract(formula, each), "Equal", each == value, frames)
        else:
            namespaces = [each.f_globals for each in outside]
            pairs = itertools.pairwise(frames)  # A tensor's value may be what needs the size.
            callers = [b for a, b in pairs if a.f_code.co_name in ("__int__", "__float__")]
            callers += frames[:1] if by in (int, float) else []
            converter = callers[0].f_globals if callers else None
            self.pins.append(Pin(_place(frames), namespaces, converter))

    def hashed(self, extent: Extent, caller: FrameType) -> int:
        """A cache must not answer from an earlier trace, or what it pinned would go unseen."""
        if (current := RECORDING.get()) is None or _use(list(current._frames())) == "raises":
            return hash(extent.example)
        current._pin(extent.formula, extent.example, hash)
        return hash((extent.example, current._salt))

    def _follows(self, claim: Number) -> bool:
        return any(least(subtract(claim, fact)) >= 0 for fact in [0, *self._facts])

    def _frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if _module(frame) not in _GO_BETWEENS:
                yield frame
            frame = None if frame is self._root else frame.f_back


RECORDING: ContextVar[Recording | None] = ContextVar("gingham_sizes", default=None)


def _claims(formula: Formula, relation: str, answer: bool) -> list[Number]:
    """Return integers that are not negative just if a comparison has this answer, if any do."""
    if relation == "Equal":
        return [formula, subtract(0, formula)] if answer else []
    return [formula if answer else subtract(-1, formula)]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _place(frames: list[FrameType]) -> Place:
    return Place(
        ORIGIN.get(), line_to_blame(frames), _module(frames[0]).partition(".")[0] in GINGHAM
    )


def _use(frames: list[FrameType]) -> Literal["raises", "is caught", "chooses"]:
    """Whether the innermost frame works for a test whose only outcome is an error, or none."""
    is_tested = False
    for depth, frame in enumerate(frames):
        tests, closed_tests, caught = _lines(frame.f_code.co_filename)
        is_tested = is_tested or frame.f_lineno in (closed_tests if depth else tests)
        is_users = _module(frame).partition(".")[0] not in OWN_PACKAGES
        if is_tested and is_users and frame.f_lineno in caught:
            return "is caught"
    return "raises" if is_tested else "chooses"


@functools.lru_cache(512)
def _lines(file: str) -> tuple[set[int], set[int], set[int]]:
    """Return the lines of such tests, of those that assign no name, and where errors are caught."""
    tests, closed_tests, caught = set[int](), set[int](), set[int]()
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:
        nodes = []
    for node in nodes:
        is_test = isinstance(node, ast.If) and (_raises(node.body) or _raises(node.orelse))
        if is_test or isinstance(node, ast.Assert):
            test = node.test  # type: ignore[attr-defined]
            lines = range(node.lineno, test.end_lineno + 1)  # type: ignore[attr-defined]
            tests.update(lines)
            if not any(isinstance(each, ast.NamedExpr) for each in ast.walk(test)):
                closed_tests.update(lines)
        elif isinstance(node, ast.Try) and not all(_raises(each.body) for each in node.handlers):
            caught.update(range(node.lineno, node.handlers[0].lineno))
    return tests, closed_tests, caught


def _raises(block: list[ast.stmt]) -> bool:
    inner = (node for statement in block for node in ast.walk(statement))
    leaves = any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in inner)
    return bool(block) and isinstance(block[-1], ast.Raise) and not leaves
