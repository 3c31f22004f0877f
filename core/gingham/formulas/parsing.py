"""From the text of a formula to a `Statement`, or to an error with a caret."""

from __future__ import annotations

import contextlib
import difflib
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gingham.errors import FormulaError
from gingham.formulas import functions
from gingham.formulas.functions import FUNCTIONS, Function
from gingham.formulas.subscripts import Subscript

MOST_CHARACTERS = 1000
MOST_INDICES = 16  # A gradient may split each in two, and a tensor has at most 32 axes.
MOST_NESTING = 32  # The parser recurses, and stays far from Python's limit.
LARGEST_INTEGER = 2**31 - 1
_LARGEST_WHOLE_POWER = 64  # Up to here, tensors raise by multiplying.

AGGREGATIONS = ("+=", "*=", "max=", "min=", "=")

_TOKEN = re.compile(
    r"(?P<number>([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|inf\b)"
    r"|(?P<name>[^\W\d]\w*)"
    r"|(?P<symbol>\*\*|//|[-+*/<>=!]=|\S)"
)
_HINTS = {
    "^": "A power is written **.",
    "\N{SUPERSCRIPT TWO}": "A power is written **.",
    ":": "There are no slices: name an index, and give its extent in the call.",
    ";": "A formula is one statement. For several, call one formula on the result of another.",
    "?": "A choice is written where(condition, a, b).",
    "@": "A matrix product is written y[i, j] += a[i, k] * b[k, j].",
    "\N{MINUS SIGN}": "It is not the keyboard's minus sign, -.",
    "\N{EN DASH}": "It is not the keyboard's minus sign, -.",
    "\N{MULTIPLICATION SIGN}": "A product is written *.",
}


class Token(NamedTuple):
    kind: str
    text: str
    at: int


class Access(NamedTuple):
    """A tensor with its subscripts, or a bare name, which has none."""

    name: Token
    subscripts: tuple[Subscript, ...]
    places: tuple[int, ...]  # Where each subscript begins.


Step = Access | Function | int | float


@dataclass(frozen=True)
class Statement:
    text: str
    kept: tuple[str, ...]
    aggregation: str
    steps: tuple[Step, ...]  # The right side, in postfix order.
    indices: dict[str, int]  # Where each first appears.

    @property
    def accesses(self) -> list[Access]:
        return [step for step in self.steps if isinstance(step, Access)]


def mistake(text: str, at: int, cause: str) -> FormulaError:
    """Return an error that shows the line of `text` with a caret under position `at`."""
    start = text.rfind("\n", 0, at) + 1
    line = "".join(c if c.isprintable() else " " for c in text[start:].partition("\n")[0])
    return FormulaError(f"{cause}\n    {line.rstrip()}\n    {' ' * (at - start)}^")


def parse(text: str) -> Statement:
    if not isinstance(text, str):
        raise TypeError(f"A formula is a string, not {type(text).__name__}.")
    if len(text) > MOST_CHARACTERS:
        raise FormulaError(
            f"A formula has at most {MOST_CHARACTERS:,} characters, and this one has {len(text):,}."
        )
    return _Parser(text).statement()


def _tokens(text: str) -> Iterator[Token]:
    for found in _TOKEN.finditer(text):
        # Python normalises the names of keyword arguments in this way.
        word = unicodedata.normalize("NFKC", found[0]) if found[0].isidentifier() else found[0]
        yield Token(str(found.lastgroup), word, found.start())
    yield Token("end", "", len(text.rstrip()))


class _Parser:
    """Recursive descent, with Python's precedence."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = list(_tokens(text))
        self._position = self._depth = 0
        self._steps: list[Step] = []
        self._indices: dict[str, int] = {}

    def statement(self) -> Statement:
        result = self._access(self._take_name("the name of the result, as in y[i] += x[i, k]"))
        kept: list[str] = []
        for subscript, at in zip(result.subscripts, result.places, strict=True):
            if (index := subscript.lone_index) is None:
                raise self._mistake(at, "The left side takes plain index names, and no arithmetic.")
            if index in kept:
                raise self._mistake(at, f"The index {index} appears twice on the left.")
            kept.append(index)
        aggregation = self._aggregation()
        self._expression()
        if self._next.kind != "end":
            raise self._expected("an operator")
        statement = Statement(
            self._text, tuple(kept), aggregation, tuple(self._steps), self._indices
        )
        self._check_names(statement, result)
        return statement

    def _check_names(self, statement: Statement, result: Access) -> None:
        ranks: dict[str, int] = {}
        for access in (result, *statement.accesses):
            name, at, rank = access.name.text, access.name.at, len(access.subscripts)
            if name in self._indices and (rank or access is result):
                raise self._mistake(at, f"{name} names both a tensor and an index.")
            if name == result.name.text and access is not result:
                raise self._mistake(at, f"{name} is the result, so it cannot be read as well.")
            if ranks.setdefault(name, rank) != rank:
                raise self._mistake(
                    at, f"{name} has {rank} subscript(s) here, but {ranks[name]} before."
                )
        for index, at in self._indices.items():
            if statement.aggregation == "=" and index not in statement.kept:
                raise self._mistake(
                    at,
                    f"The index {index} is not on the left, so each result has several terms. "
                    "Combine them with +=, *=, max= or min= in place of =.",
                )

    @property
    def _next(self) -> Token:
        return self._tokens[self._position]

    def _take(self) -> Token:
        self._position += 1
        return self._tokens[self._position - 1]

    def _accept(self, *symbols: str) -> Token | None:
        return self._take() if self._next.kind == "symbol" and self._next.text in symbols else None

    def _take_name(self, wanted: str) -> Token:
        if self._next.kind != "name":
            raise self._expected(wanted)
        return self._take()

    def _mistake(self, at: int, cause: str) -> FormulaError:
        return mistake(self._text, at, cause)

    def _expected(self, wanted: str) -> FormulaError:
        token = self._next
        found = "the formula ends" if token.kind == "end" else f"found {token.text!r}"
        hint = _HINTS.get(token.text, "")
        return self._mistake(token.at, f"Expected {wanted}, but {found}. {hint}".rstrip())

    def _close(self, opening: Token, closing: str) -> None:
        if self._next.kind == "end":
            raise self._mistake(opening.at, f"This {opening.text} is never closed.")
        if not self._accept(closing):
            raise self._expected(f"an operator or {closing}")

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MOST_NESTING:
            raise self._mistake(self._next.at, f"A formula nests at most {MOST_NESTING} deep.")
        yield
        self._depth -= 1

    def _aggregation(self) -> str:
        start = self._position
        word = self._take().text if self._next.text in ("max", "min") else ""
        if (symbol := self._accept("+=", "*=", "=")) and word + symbol.text in AGGREGATIONS:
            return word + symbol.text
        self._position = start
        raise self._expected("one of +=, *=, max=, min= and =")

    def _expression(self) -> None:
        self._sum()
        if symbol := self._accept(*functions.COMPARISONS):
            self._sum()
            self._steps.append(functions.COMPARISONS[symbol.text])
            if self._next.text in functions.COMPARISONS:
                raise self._mistake(self._next.at, "Comparisons do not chain: multiply them.")

    def _sum(self) -> None:
        self._chain(functions.SUMS, lambda: self._chain(functions.PRODUCTS, self._signed))

    def _chain(self, operators: Mapping[str, Function], operand: Callable[[], None]) -> None:
        operand()
        while symbol := self._accept(*operators):
            operand()
            self._steps.append(operators[symbol.text])

    def _signed(self) -> None:
        with self._nested():
            if sign := self._accept("-", "+"):
                self._signed()
                if sign.text == "-":
                    self._steps.append(functions.NEGATIVE)
                return
            self._operand()
            if self._accept("**"):
                self._signed()
                self._raise_to_power()

    def _raise_to_power(self) -> None:
        exponent = self._steps[-1]
        if isinstance(exponent, int) and 0 < exponent <= _LARGEST_WHOLE_POWER:
            self._steps[-1] = functions.whole_power(exponent)
        else:
            self._steps.append(FUNCTIONS["pow"])

    def _operand(self) -> None:
        if opening := self._accept("("):
            self._expression()
            self._close(opening, ")")
        elif self._next.kind == "number":
            digits = self._take().text
            is_integer = digits.isdigit() and int(digits) <= LARGEST_INTEGER
            self._steps.append(int(digits) if is_integer else float(digits))
        else:
            name = self._take_name("a tensor, a number or a function")
            if opening := self._accept("("):
                self._call(name, opening)
            else:
                self._steps.append(self._access(name))

    def _call(self, name: Token, opening: Token) -> None:
        if (function := FUNCTIONS.get(name.text)) is None:
            if name.text in ("sum", "prod", "mean"):
                hint = "+= sums over every index that is not on the left, and *= multiplies."
            elif similar := difflib.get_close_matches(name.text, FUNCTIONS, 1):
                hint = f"Did you mean {similar[0]}?"
            else:
                hint = (
                    f"Subscripts go in [ ], and the functions are {', '.join(sorted(FUNCTIONS))}."
                )
            raise self._mistake(name.at, f"There is no function {name.text}. {hint}")
        count = 0
        while not count or self._accept(","):
            self._expression()
            count += 1
        self._close(opening, ")")
        if count != function.arity:
            cause = f"{name.text} takes {function.arity} argument(s), but got {count}."
            if name.text in ("max", "min"):
                cause += f" For the extreme along an index, use {name.text}= after the left side."
            raise self._mistake(name.at, cause)
        self._steps.append(function)

    def _access(self, name: Token) -> Access:
        subscripts: list[Subscript] = []
        places: list[int] = []
        if opening := self._accept("["):
            while self._next.text != "]":
                if len(places) == MOST_INDICES:
                    raise self._mistake(
                        self._next.at, f"A tensor has at most {MOST_INDICES} subscripts."
                    )
                places.append(self._next.at)
                subscripts.append(self._subscript())
                if not self._accept(","):
                    break
            self._close(opening, "]")
        return Access(name, tuple(subscripts), tuple(places))

    def _subscript(self) -> Subscript:
        at, total = self._next.at, self._multiple()
        while sign := self._accept("+", "-"):
            total += self._multiple() * (1 if sign.text == "+" else -1)
        if max(map(abs, (total.offset, *dict(total.steps).values()))) > LARGEST_INTEGER:
            raise self._mistake(at, f"The numbers in a subscript go up to {LARGEST_INTEGER:,}.")
        return total

    def _multiple(self) -> Subscript:
        product = self._index_or_number()
        while symbol := self._accept("*", "/", "//", "%", "**"):
            factor = self._index_or_number()
            if symbol.text != "*" or (product.steps and factor.steps):
                raise self._mistake(
                    symbol.at,
                    "A subscript must be affine: it adds indices, and multiplies them only by "
                    "whole numbers that are written out, as in 2*i + k - 1.",
                )
            product = product * factor.offset if product.steps else factor * product.offset
        return product

    def _index_or_number(self) -> Subscript:
        with self._nested():
            if sign := self._accept("-", "+"):
                return self._index_or_number() * (1 if sign.text == "+" else -1)
            if opening := self._accept("("):
                inside = self._subscript()
                self._close(opening, ")")
                return inside
        if self._next.kind == "number" and self._next.text.isdigit():
            return Subscript((), int(self._take().text))
        name = self._take_name("an index or a whole number")
        if self._next.text in ("[", "("):
            raise self._mistake(name.at, "A subscript cannot read a tensor or call a function.")
        self._indices.setdefault(name.text, name.at)
        if len(self._indices) > MOST_INDICES:
            raise self._mistake(name.at, f"A formula has at most {MOST_INDICES} indices.")
        return Subscript.of(name.text)
