"""Numbers that record what is done with them, so that the work can be checked for other values.

A symbol computes as its value does. Each sum or product goes on a tape, and each comparison, or
other look at the value, becomes a guard. For other inputs on which all guards hold, the same code
would take the same path, and the tape gives the numbers that it would reach.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from gingham.compiler.lowered import Literal
from gingham.core.dtypes import DType
from gingham.core.ops import Constant, Node
from gingham.core.ops.node import constant

_NUMBERS = (int, float, bool)


class Recording:
    """What has been computed from some inputs, and what has been assumed of it."""

    def __init__(self) -> None:
        self._inputs: list[Any] = []
        self._steps: list[tuple[Callable[..., Any], tuple[int, ...], Any]] = []
        """A function, the names of its operands, and its result: a symbol, or else a guard."""
        self._constants: dict[int, Any] = {}  # The operands that are no symbols, by name.
        self.known: dict[tuple[Any, ...], Any] = {}
        """The results of the steps, so that each is taken once."""

    def inputs(self, values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        """Return `values`, with a symbol for each that differs in `others`, a second sample."""
        pairs = list(zip(values, others, strict=True))
        symbols = {pair: Symbol(self, *pair) for pair in pairs if pair[0] != pair[1]}
        self._inputs = [symbols.get(pair, pair[0]) for pair in pairs]
        return self._inputs

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return a symbol for the result, or a plain number if it is the same in both samples."""
        value = function(*map(_value, operands))
        try:
            other = function(*[x.other if type(x) is Symbol else x for x in operands])
        except ArithmeticError:
            other = value
        is_fixed = type(value) is bool or value == other
        return self._note(function, operands, value if is_fixed else Symbol(self, value, other))

    def look(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return a plain result, for code that cannot be followed. It must then never change."""
        return self._note(function, operands, function(*map(_value, operands)))

    def follow(self, function: Callable[..., Any], *operands: Any) -> Symbol:
        """Return a symbol for a count, which is taken to differ in the second sample."""
        value = function(*map(_value, operands))
        return self._note(function, operands, Symbol(self, value, value + 1))

    def _note(self, function: Callable[..., Any], operands: tuple[Any, ...], result: Any) -> Any:
        self._constants.update({id(x): x for x in operands if type(x) is not Symbol})
        self._steps.append((function, tuple(map(id, operands)), result))
        return result

    def replay(self, inputs: Sequence[Any]) -> dict[int, Any] | None:
        """Return each symbol's value, by name, for other inputs, or None if a guard fails."""
        values = dict(self._constants)
        for recorded, value in zip(self._inputs, inputs, strict=True):
            if type(recorded) is Symbol:
                recorded = values.setdefault(recorded.name, value)
            if recorded != value:
                return None
        value_of = values.__getitem__
        try:
            for function, operands, result in self._steps:
                value = function(*map(value_of, operands))
                if type(result) is Symbol:
                    values[result.name] = value
                elif value != result:
                    return None
        except ArithmeticError:
            return None
        return values


def _value(operand: Any) -> Any:
    return operand.value if type(operand) is Symbol else operand


def _bits(value: Any, dtype: DType) -> bytes:
    return constant(value, dtype).op.bits


def _look(function: Any) -> Callable[..., Any]:
    return lambda self, *rest: self.recording.look(function, self, *rest)


def _unary(function: Any) -> Callable[..., Any]:
    def method(self: Symbol, *rest: Any) -> Any:
        key, known = (method, self.name, *rest), self.recording.known
        if key not in known:
            known[key] = self.recording.apply(function, self, *rest)
        return known[key]

    return method


def _binary(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        kind, recording = type(other), self.recording
        if kind in _NUMBERS:
            key = (method, self.name, kind, other)
        elif kind is Symbol and other.recording is recording:
            key = (method, self.name, kind, other.name)
        else:
            return NotImplemented
        if (result := recording.known.get(key)) is None:
            operands = (other, self) if reflected else (self, other)
            result = recording.known[key] = recording.apply(function, *operands)
        return result

    return method


class Symbol:
    """A number, or a constant's bytes, with its `value` now and its `other` in a second sample.

    It is no subclass of int, since native code would then read it unseen. It hashes unlike its
    value, so that it neither finds nor leaves an entry for that value in a cache.
    """

    __slots__ = ("name", "other", "recording", "value")

    def __init__(self, recording: Recording, value: Any, other: Any) -> None:
        self.recording, self.value, self.other = recording, value, other
        self.name = id(self)

    def __hash__(self) -> int:
        return hash((self.value, self.other))

    def as_node(self, dtype: DType) -> Node:
        bits = self.recording.apply(_bits, self, dtype)
        return (Literal if type(bits) is Symbol else Constant)(bits, dtype)()

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __index__, __int__, __float__ = map(_look, (operator.index, int, float))
    __repr__, __format__ = map(_look, (repr, format))
    __bool__, __neg__, __abs__, __round__ = map(_unary, (bool, operator.neg, abs, round))
    __ceil__, __floor__, bit_length = map(_unary, (math.ceil, math.floor, int.bit_length))
    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
