"""Explain a number that differs between traces by the extents of tensors that the file has."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np

from gingham import dtypes
from gingham.dtypes import DType
from gingham.onnx.export.builder import Builder, Fixed, Symbol, element_type, integers

Series = tuple[int, ...]
"""What one number is in each trace."""
Formula = int | Series | tuple["str | Formula", ...]
"""A constant, a known extent, or the name of an ONNX op followed by its operands."""

_MOST_FACTORS = 3  # As in batch * height * width.
_DIVISORS = (*range(2, 65), 128, 256, 512)  # Strides, windows and block sizes.


class NoFormula(Exception):
    """A number changes with the size, but in no way that is known."""


class Extents:
    """The extents in reach of one graph's nodes, and the nodes that compute from them."""

    def __init__(self, builder: Builder, outer: Extents | None = None) -> None:
        self._builder = builder
        self._places: dict[Series, tuple[str, int]] = dict(outer._places) if outer else {}
        self._made: dict[Formula, Symbol] = dict(outer._made) if outer else {}

    def note(self, name: str, shapes: Sequence[Sequence[int]]) -> None:
        for axis, series in enumerate(zip(*shapes, strict=True)):
            if len(set(series)) > 1:
                self._places.setdefault(series, (name, axis))

    def vector(self, entries: Sequence[Series | int]) -> Symbol:
        """Return an int64 vector."""
        formulas = [each if isinstance(each, int) else self._explain(each) for each in entries]
        if all(isinstance(each, int) for each in formulas):
            return integers(formulas)  # type: ignore[arg-type]
        parts = list(map(self._emit, formulas))
        return parts[0] if len(parts) == 1 else self._builder.add("Concat", *parts, axis=0)

    def scalar(self, values: Sequence[float], dtype: DType) -> Symbol:
        add = self._builder.add
        if all(math.isfinite(value) and value == int(value) for value in values):
            formula = next(self._formulas(tuple(map(int, values))), None)
            if isinstance(formula, int):
                return Fixed(np.array(formula, dtypes.numpy_dtype(dtype)))
            if formula is not None:
                return add("Cast", add("Squeeze", self._emit(formula)), to=element_type(dtype))
        if not dtypes.is_float(dtype):
            raise NoFormula
        count, power, factor = self._power_law(np.array(values, "float64"), dtype)
        wide = add("Cast", add("Squeeze", self._emit(count)), to=element_type("float64"))
        scaled = add("Mul", add("Pow", wide, Fixed(np.array(power))), Fixed(np.array(factor)))
        return add("Cast", scaled, to=element_type(dtype))

    def _power_law(self, values: np.ndarray, dtype: DType) -> tuple[Formula, float, float]:
        """Explain a mean's 1 / n, a deviation's sqrt(n), and the like."""
        rounding = 2 * float(ml_dtypes.finfo(dtypes.numpy_dtype(dtype)).eps)
        for (formula, product), power in itertools.product(self._products(), (1, -1, 0.5, -0.5)):
            factors = values / np.array(product, "float64") ** power
            if np.allclose(factors, factors.mean(), rtol=rounding, atol=0):
                return formula, float(power), float(factors.mean())
        raise NoFormula

    def _explain(self, series: Series) -> Formula:
        if (formula := next(self._formulas(series), None)) is None:
            raise NoFormula
        return formula

    def _products(self) -> Iterator[tuple[Formula, Series]]:
        for count in range(1, _MOST_FACTORS + 1):
            for factors in itertools.combinations_with_replacement(self._places, count):
                formula: Formula = factors[0]
                for factor in factors[1:]:
                    formula = ("Mul", formula, factor)
                yield formula, tuple(map(math.prod, zip(*factors, strict=True)))

    def _formulas(self, series: Series) -> Iterator[Formula]:
        """Yield the formulas that give `series` in every trace, the simplest first."""
        if len(set(series)) == 1:
            yield series[0]
        if series in self._places:
            yield series
        wanted = np.array(series, object)
        for formula, product in self._products():
            known = np.array(product, object)
            low, high = known.argmin(), known.argmax()
            slope = (wanted[high] - wanted[low]) // max(known[high] - known[low], 1)
            if len(offsets := set(wanted - slope * known)) == 1:
                yield _plus(formula if slope == 1 else ("Mul", formula, slope), offsets.pop())
        for one, other in itertools.permutations(self._places, 2):
            for name, sign in (("Add", 1), ("Sub", -1)):
                if len(offsets := set(wanted - one - sign * np.array(other, object))) == 1:
                    yield _plus((name, one, other), offsets.pop())
        for extent in self._places:
            yield from _stepwise(wanted, extent)

    def _emit(self, formula: Formula) -> Symbol:
        if isinstance(formula, int):
            return integers([formula])
        if formula not in self._made:
            add = self._builder.add
            if formula in self._places:
                name, axis = self._places[formula]  # type: ignore[index]
                self._made[formula] = add("Gather", add("Shape", name), integers([axis]))
            else:
                self._made[formula] = add(formula[0], *map(self._emit, formula[1:]))  # type: ignore[arg-type]
        return self._made[formula]


def _plus(formula: Formula, offset: int) -> Formula:
    return ("Add", formula, offset) if offset else formula


def _stepwise(wanted: np.ndarray, extent: Series) -> Iterator[Formula]:
    """Limits, quotients and remainders. One that the traces leave open to doubt is not yielded."""
    known = np.array(extent, object)
    for name, bound, limit in (
        ("Min", wanted.max(), np.minimum),
        ("Max", wanted.min(), np.maximum),
    ):
        if (limit(known, bound) == wanted).all():
            yield name, extent, bound
    for divisor in _DIVISORS:
        # The offsets for which (known + offset) // divisor is what is wanted lie between these.
        low, high = (wanted * divisor - known).max(), ((wanted + 1) * divisor - 1 - known).min()
        usual = [offset for offset in (0, divisor - 1) if low <= offset <= high]
        if wanted.min() >= 0 and (low == high or len(usual) == 1):
            yield "Div", _plus(extent, low if low == high else usual[0]), divisor
        for sign in (1, -1):
            if (sign * known % divisor == wanted).all():
                yield "Mod", ("Mul", extent, sign), divisor
