"""What code has assumed of the sizes of open axes, and at which other sizes that holds."""

from __future__ import annotations

import linecache
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from gingham.core.extents import formulas
from gingham.core.extents.extent import RELATIONS, Extent
from gingham.core.extents.formulas import Formula, Number, subtract, terms_of
from gingham.errors import OWN_PACKAGES

Sizes = tuple[int, ...]
"""One for each open axis."""

SMALLEST = 2  # An axis of one element broadcasts, and one of none is empty, so neither is open.
REACH = 16
"""A plan's fusions and splits suit its example, and serve sizes so many times larger or smaller.

So three to five plans cover everything up to a million.
"""
FEW = 8  # A plain number with fewer values than this, such as a parity, is only another choice.
GINGHAM = ("gingham", "keras_gingham")


class Recording:
    """Its extents are open inside a `with` block, and are their examples afterwards.

    If it `is_generic`, numbers that differ in the example are taken to differ always. That suits
    the compiler, which looks for equal ones only to save work.
    """

    def __init__(
        self, sizes: Sizes, is_generic: bool = False, origin: Callable[[], str] = str
    ) -> None:
        """`origin` names the layer or node that is being traced."""
        self.sizes, self._is_generic, self._origin = sizes, is_generic, origin
        self.is_open = False
        self.joins_cases = is_generic  # A trace's shapes stay polynomials, which the passes need.
        self.guards: dict[tuple[Formula, str, bool], str] = {}
        """Each is a formula, its relation to zero, and whether that holds. With the line that
        asked, unless that is gingham's."""
        self.pins: dict[int, str] = {}
        """The axes that code has taken as plain numbers, each with the line that first did."""
        self._extents: dict[Formula, Extent] = {}

    def __enter__(self) -> Recording:
        self.is_open = True
        return self

    def __exit__(self, *_: object) -> None:
        self.is_open = False
        self._extents.clear()

    @staticmethod
    def axis(number: int) -> Formula:
        return Formula("axis", (number, SMALLEST))

    def axes(self) -> list[Any]:
        return [self.extent(self.axis(number), n) for number, n in enumerate(self.sizes)]

    def extent(self, formula: Formula, example: Any) -> Extent:
        """Equal ones are one object, which a tuple compares without a call."""
        if (found := self._extents.get(formula)) is None:
            found = self._extents[formula] = Extent(formula, example, self)
        return found

    def ask(self, formula: Formula, relation: str, answer: bool, is_chance: bool = False) -> bool:
        if not (is_chance and self._is_generic) and (formula, relation, answer) not in self.guards:
            is_own = self._is_generic or _package(next(_callers())) in GINGHAM
            self.guards[formula, relation, answer] = "" if is_own else self._line()
        return answer

    def _line(self) -> str:
        line, origin = line_to_blame(_callers()), self._origin()
        return f"In {origin!r}, {line}" if origin else line

    def pin(self, extent: Extent, by: Callable[..., Any]) -> None:
        """gingham itself prints a size only in a message."""
        if by in (repr, format) and _package(next(_callers())) in GINGHAM:
            return
        formula = extent.formula
        if type(extent.example) is int:
            gap = subtract(formula, extent.example)
        else:
            gap = Formula("call", (operator.ne, formula, extent.example))
        self.guards[gap, "Equal", True] = ""
        if formula.is_float or formulas.greatest(formula) - formulas.least(formula) >= FEW:
            line = self._line()
            for axis in [each for each in formulas.parts_of([formula]) if each.op == "axis"]:
                self.pins.setdefault(axis.operands[0], line)

    def hashed(self, extent: Extent, caller: FrameType) -> int:
        """In gingham's own tables, a miss is only a longer way. Another's may choose by one."""
        if self._is_generic or _package(caller) in GINGHAM:
            return id(extent) >> 4
        self.pin(extent, hash)
        return hash(extent.example)

    def test(self) -> Callable[[Sizes], bool]:
        """Return the function that says whether the guards hold."""
        lowest: dict[Number, int] = {}  # Most are bounds, of which the tightest will do.
        others = []
        for formula, relation, answer in self.guards:
            if relation == "GreaterOrEqual" and not formula.is_float:
                claim = formula if answer else subtract(-1, formula)
                bound = -terms_of(claim).get((), 0)
                varying = formulas.add(claim, bound)
                lowest[varying] = max(lowest.get(varying, bound), bound)
            else:
                others.append((formula, RELATIONS[relation], answer))
        evaluate = formulas.evaluator([*lowest, *[each[0] for each in others]])
        bounds = [*lowest.values()]

        def holds(sizes: Sizes) -> bool:
            try:
                values = evaluate(sizes)
            except (ArithmeticError, ValueError):  # An earlier guard would have led elsewhere.
                return False
            rest = zip(values[len(bounds) :], others, strict=True)
            return all(map(operator.ge, values, bounds)) and all(
                relation(value, 0) == answer for value, (_, relation, answer) in rest
            )

        return holds

    def choices_unlike(self, sizes: Sizes) -> list[str]:
        """Return the first line that would choose otherwise at these sizes, if one would."""
        known: dict[Formula, Any] = {}
        for (formula, relation, answer), line in self.guards.items():
            if RELATIONS[relation](formulas.value_of(formula, sizes, known), 0) != answer:
                return [line] if line else []
        return []

    @property
    def equalities(self) -> list[Formula]:
        """Those that the guards hold to zero."""
        return [x for x, relation, answer in self.guards if relation == "Equal" and answer]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_trace_once":
        if not str(frame.f_globals.get("__name__")).startswith(__package__):
            yield frame
        frame = frame.f_back


def line_to_blame(frames: Iterable[FrameType]) -> str:
    """Return the innermost line of the user's, or else of Keras's, or else of gingham's."""

    def distance(frame: FrameType) -> int:
        package = _package(frame)
        is_tool = package in (*GINGHAM, "numpy") or package in sys.stdlib_module_names
        return 2 if is_tool else int(package in OWN_PACKAGES)

    frame = min(frames, key=distance)
    file, number = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(file, number).strip()
    return f"{file}, line {number}" + (f" (`{text}`)" if text else "")
