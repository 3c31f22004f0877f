"""The length of an open axis, as Python sees it: a number that carries its formula."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any, Protocol

import numpy as np

from gingham.core.extents import formulas
from gingham.core.extents.formulas import Formula, Number, applied, greatest, least, subtract

RELATIONS = {"Equal": operator.eq, "Greater": operator.gt, "GreaterOrEqual": operator.ge}
_WIDEST_REMAINDER = 1024  # A spectrogram's hop is the longest usual stride.
_NUMBERS = (int, float, np.integer, np.floating)


class Listener(Protocol):
    """What an extent reports to, when code looks at it."""

    sizes: Any
    """The example of each axis."""
    is_open: bool
    """Once this is false, its extents are their examples."""
    joins_cases: bool

    def extent(self, formula: Formula, example: Any) -> Extent: ...

    def ask(self, formula: Formula, relation: str, answer: bool, is_chance: bool) -> bool:
        """Return what to tell code that compares `formula` with zero, given the true `answer`.

        With `is_chance`, it has found two numbers unequal, and neither is a plain 0 or 1.
        """

    def pin(self, extent: Extent, by: Callable[..., Any]) -> None:
        """Note that code took a plain number."""

    def hashed(self, extent: Extent, caller: FrameType) -> int: ...


def formula_of(x: Any) -> Number:
    if type(x) is Extent:
        return x.formula if x.recording.is_open else x.example
    return x if type(x) is int else x.item() if isinstance(x, np.generic) else x + 0


def example_of(x: Any) -> Any:
    """Return a plain number, and leave no guard. It may steer a choice between right answers."""
    return x.example if type(x) is Extent else x


def is_open(*groups: Iterable[Any]) -> bool:
    return any(type(each) is Extent and each.recording.is_open for x in groups for each in x)


def _recording_of(operands: Iterable[Any]) -> Listener | None:
    for each in operands:
        if type(each) is Extent and each.recording.is_open:
            return each.recording
    return None


def joins_cases(numbers: Iterable[Any]) -> bool:
    """Whether a choice by these numbers should be made by a formula, and not by a guard."""
    return (recording := _recording_of(numbers)) is not None and recording.joins_cases


def _plain(x: Any) -> Any:
    return x.example if type(x) is Extent else formula_of(x)


def computed(symbolic: Callable[..., Number], plain: Callable[..., Any], *operands: Any) -> Any:
    for each in operands:
        if type(each) is not Extent and not isinstance(each, _NUMBERS):
            return NotImplemented
    example = plain(*map(_plain, operands))
    if (recording := _recording_of(operands)) is None:
        return example
    formula = symbolic(*map(formula_of, operands))
    return recording.extent(formula, example) if type(formula) is Formula else example


def deferred(function: Callable[..., Any], *operands: Any) -> Any:
    """Return `function(*operands)`. Of extents it is one too, and the call is made for each size.

    The function must be a module's, and any operand that is no number must print all that it is.
    """
    example = function(*map(example_of, operands))
    if (recording := _recording_of(operands)) is None:
        return example
    given = [formula_of(x) if type(x) is Extent else x for x in operands]
    formula = Formula("call", (function, *given), isinstance(example, float))
    return recording.extent(formula, example)


def _method(symbolic: Callable[..., Number], plain: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: computed(symbolic, plain, *operands)


def _both_ways(symbolic: Callable[..., Number], plain: Callable[..., Any]) -> tuple[Any, Any]:
    return _method(symbolic, plain), lambda self, other: computed(symbolic, plain, other, self)


def _flooring(symbolic: Callable[..., Number], plain: Callable[..., Any]) -> tuple[Any, Any]:
    """Python's `0.9 // 0.1` is 8, though the quotient rounds to 9."""

    def method(a: Any, b: Any) -> Any:
        has_fraction = any(type(x) is float and (x * 2**10) % 1 for x in (a, b))
        if has_fraction and not joins_cases((a, b)):
            return deferred(plain, a, b)
        return computed(symbolic, plain, a, b)

    return method, lambda self, other: method(other, self)


def _function(op: str) -> Callable[..., Any]:
    return _method(partial(applied, op), formulas.FUNCTIONS[op])


def _power(base: Number, exponent: Number) -> Number:
    if formulas.is_float(base) or formulas.is_float(exponent) or least(exponent) < 0:
        return applied("Pow", base, exponent)
    if type(exponent) is Formula:
        return applied("Round", applied("Pow", base, exponent))
    return formulas.multiply(base, _power(base, exponent - 1)) if exponent else 1


def _compared(a: Any, b: Any, relation: str) -> Any:
    if not (isinstance(a, _NUMBERS) and isinstance(b, _NUMBERS)):
        return NotImplemented
    plain = RELATIONS[relation]
    answer = plain(_plain(a), _plain(b))
    if (recording := _recording_of((a, b))) is None:
        return answer
    one, other = formula_of(a), formula_of(b)
    gap = 0 if one is other else subtract(one, other)
    if type(gap) is not Formula:  # Whatever their examples.
        return plain(gap, 0)
    if not math.isfinite(_plain(a) - _plain(b)):
        return answer
    if relation == "Greater" and not gap.is_float:
        gap, relation = subtract(gap, 1), "GreaterOrEqual"
    if greatest(gap) < 0 or (least(gap) >= 0 if relation == "GreaterOrEqual" else least(gap) > 0):
        return answer
    is_chance = relation == "Equal" and not answer and one not in (0, 1) and other not in (0, 1)
    return recording.ask(gap, relation, answer, is_chance)


def _pinning(convert: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Extent, *more: Any) -> Any:
        if self.recording.is_open:
            self.recording.pin(self, convert)
        return convert(self.example, *more)

    return method


class Extent:
    """It passes for an int or a float, but is no subclass: native code would read that unseen."""

    __slots__ = ("example", "formula", "recording")

    def __init__(self, formula: Formula, example: Any, recording: Listener) -> None:
        self.formula, self.example, self.recording = formula, example, recording

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def __deepcopy__(self, _: Any = None) -> Extent:
        return self

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return self.__class__, (_pinning(operator.pos)(self),)

    def __eq__(self, other: object) -> Any:
        return _compared(self, other, "Equal")

    def __hash__(self) -> int:
        if self.recording.is_open:
            return self.recording.hashed(self, sys._getframe(1))
        return hash(self.example)

    def __bool__(self) -> bool:
        return not _compared(self, 0, "Equal")

    def __gt__(self, other: Any) -> Any:
        return _compared(self, other, "Greater")

    def __lt__(self, other: Any) -> Any:
        return _compared(other, self, "Greater")

    def __ge__(self, other: Any) -> Any:
        return _compared(self, other, "GreaterOrEqual")

    def __le__(self, other: Any) -> Any:
        return _compared(other, self, "GreaterOrEqual")

    def __neg__(self) -> Any:
        return -1 * self

    def __abs__(self) -> Any:
        return larger(self, -self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        return self.rint() if digits is None else round(float(self), digits)

    def astype(self, dtype: Any) -> Any:
        return self.as_float() if np.dtype(dtype).kind == "f" else math.trunc(self)

    __copy__ = __pos__ = item = __deepcopy__
    __index__, __int__, __float__ = map(_pinning, (operator.index, int, float))
    __repr__, __format__, bit_length = map(_pinning, (repr, format, int.bit_length))
    __and__, __lshift__, __rshift__ = map(_pinning, (int.__and__, int.__lshift__, int.__rshift__))
    __add__, __radd__ = _both_ways(formulas.add, operator.add)
    __sub__, __rsub__ = _both_ways(subtract, operator.sub)
    __mul__, __rmul__ = _both_ways(formulas.multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _flooring(formulas.floor_divide, operator.floordiv)
    __mod__, __rmod__ = _flooring(formulas.modulo, operator.mod)
    __truediv__, __rtruediv__ = _both_ways(partial(applied, "Div"), operator.truediv)
    __pow__, __rpow__ = _both_ways(_power, operator.pow)
    __trunc__ = _method(formulas.truncate, math.trunc)
    __floor__, __ceil__, as_float = map(_function, ("Floor", "Ceil", "Float"))
    rint, sqrt, log, exp = map(_function, ("Round", "Sqrt", "Log", "Exp"))  # NumPy calls these.


def _limit(symbolic: Callable[..., Number], plain: Callable[..., Any], a: Any, b: Any) -> Any:
    """A trace keeps a limit out of its formulas. Unless bounds settle it, that takes a guard."""
    if not is_open((a, b)):
        return plain(a, b)
    given = formula_of(a), formula_of(b)
    is_joined = joins_cases((a, b)) or symbolic(*given) in given
    return computed(symbolic, plain, a, b) if is_joined else plain(a, b)


larger = partial(_limit, formulas.maximum, max)
smaller = partial(_limit, formulas.minimum, min)


def as_index(x: Any) -> int:
    """`operator.index`, which keeps an extent open."""
    is_extent = type(x) is Extent and type(x.example) is int
    return x if is_extent else x.__extent__() if hasattr(x, "__extent__") else operator.index(x)


def same(one: Iterable[Any], other: Iterable[Any]) -> bool:
    """Whether two shapes are equal, for a shortcut. If they are not, no guard keeps them apart."""
    one, other = tuple(one), tuple(other)
    return [*map(example_of, one)] == [*map(example_of, other)] and one == other


def identical(one: Iterable[Any], other: Iterable[Any]) -> bool:
    """Whether two shapes are equal at every size. It leaves no guard."""
    return [*map(formula_of, one)] == [*map(formula_of, other)]


def divides(divisor: Any, x: Any) -> bool:
    """Whether `x` is a multiple of `divisor` at every size. It leaves no guard."""
    return formula_of(x % divisor) == 0


def common_divisor(*numbers: Any) -> int:
    """`math.gcd`, of all that some numbers can be at any size. It leaves no guard."""
    terms = [[x] if type(x) is int else formulas.terms_of(formula_of(x)).values() for x in numbers]
    return math.gcd(*[factor for factors in terms for factor in factors])


def always(x: Any, at_least: Any) -> bool:
    """Whether one number is as large as another at every size, as far as bounds show."""
    return least(formula_of(x - at_least), 2) >= 0


def utmost(x: Any) -> Any:
    """Return the most that a number such as a remainder can be, or `x` if it ranges widely."""
    most = greatest(formula_of(x))
    return int(most) if most - least(formula_of(x)) <= _WIDEST_REMAINDER else x


def divided(x: Any, divisor: Any) -> tuple[Any, Any]:
    """`divmod`, for a position and a stride. The quotient is a polynomial, which guards hold to."""
    if not is_open([divisor]):
        return divmod(x, divisor)
    if 0 <= example_of(x) < divisor.example and x < divisor and x >= 0:
        return 0, x
    whole = formulas.long_division(formula_of(x), divisor.formula)[0]
    example = formulas.value_of(whole, divisor.recording.sizes, {})
    quotient = divisor.recording.extent(whole, example) if type(whole) is Formula else whole
    quotient += example_of(x) // divisor.example - example
    left = x - quotient * divisor
    return (quotient, left) if 0 <= left < divisor else divmod(x, divisor)
