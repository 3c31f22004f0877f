"""Make a description's numbers arguments, as `compiler.forms` says, unless they must be fixed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from gingham.compiler import forms
from gingham.compiler.kernels import Nest
from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.core.extents import deferred, is_open
from gingham.core.ops import Constant
from gingham.kernel.builder import Builder
from gingham.kernel.values import Value, constant

# Beyond these, as in a stencil or a long polynomial, arguments would crowd out a launch's others.
_MOST_NUMBERS, _MOST_LITERALS = 32, 48


def _numbers_of(nest: Nest) -> list[int]:
    """Return the extents, strides and offsets of a nest that may be arguments."""
    accesses = {(each.detail, each.at) for each in nest.code if each.at}
    patterns = {at.strides for _, at in accesses}
    strides = [n for pattern in patterns for n in pattern if is_open([n]) or n not in (0, 1)]
    offsets = [at.offset for _, at in accesses if is_open([at.offset]) or at.offset]
    return [*nest.extents, *strides, *offsets]


def count_of_arguments(numbers: Sequence[int], are_fixed: bool) -> int:
    """Return a bound on the arguments that `Numbers` makes of these."""
    return len({n for n in numbers if is_open([n])}) if are_fixed else len(numbers)


def has_many_numbers(nest: Nest) -> bool:
    return len(_numbers_of(nest)) > _MOST_NUMBERS


def literal_arguments(nest: Nest) -> set[int]:
    """Return the literals that are arguments."""
    free = forms.literal_arguments(nest)
    if len(free) <= _MOST_LITERALS:
        return free
    return {index for index in free if is_open([nest.code[index].detail.bits])}


def bytes_for(nest: Nest, are_fixed: bool) -> int:
    """Return a bound on the room that a nest's literals and numbers take as arguments."""
    literals = sum(max(4, dtypes.itemsize(nest.code[i].dtype)) for i in literal_arguments(nest))
    return literals + 4 * count_of_arguments(_numbers_of(nest), are_fixed)


def _as_word(bits: bytes, dtype: DType) -> int:
    array = Constant(bits, dtype).reference()
    word = f"int{8 * max(4, array.itemsize)}"
    return int(np.asarray(array if dtypes.is_float(dtype) else array.astype(word)).view(word))


class Numbers:
    """The numbers of one routine. Its outermost extent, and any that is open, is never fixed."""

    def __init__(self, code: Builder, are_fixed: bool) -> None:
        self.code, self.are_fixed = code, are_fixed
        self._known: dict[Hashable, Value] = {}
        self._literals: dict[int, set[int]] = {}  # By identity: hashing a nest walks all its code.

    def one(self, number: int, hint: str, owner: Hashable = None) -> Value:
        """Return a number. Equal ones of one owner share an argument."""
        key: Hashable = (number, hint, owner)
        if is_open([number]):
            key = number
        elif self.are_fixed or number in (0, 1):
            return constant(number, self.code.index)
        if key not in self._known:
            self._known[key] = self.code.argument(number, hint)
        return self._known[key]

    def row(self, numbers: Sequence[int], hint: str) -> list[Value]:
        """Return some extents or strides. Only equal rows share arguments."""
        return [self.one(n, hint, (axis, *numbers)) for axis, n in enumerate(numbers)]

    def given_literals(self, nest: Nest) -> set[int]:
        if id(nest) not in self._literals:
            self._literals[id(nest)] = literal_arguments(nest)
        return self._literals[id(nest)]

    def literal(self, literal: Constant) -> Value:
        """Return a constant that is given as an argument."""
        if literal not in self._known:
            size = max(4, dtypes.itemsize(literal.dtype))
            bits = deferred(_as_word, literal.bits, literal.dtype)
            self._known[literal] = self.code.argument(bits, "bits", f"int{8 * size}", "literal")
        given = self._known[literal]
        return (
            given.bitcast(literal.dtype)
            if dtypes.is_float(literal.dtype)
            else given.cast(literal.dtype)
        )
