"""Turn what guards say of the axes into formulas, so that the passes can see it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gingham.core.extents import formulas
from gingham.core.extents.formulas import Formula, Number, subtract, terms_of
from gingham.core.extents.recording import Recording, Sizes


def solved(equalities: Sequence[Formula], sizes: Sizes) -> dict[Formula, Number]:
    """Return formulas for axes, with which some that are zero at `sizes` are always zero.

    A mask may be one longer than a cache, and an image that is halved and doubled is even. They
    hold at `sizes`, but may ask more than the equalities do.
    """
    known: dict[Formula, Number] = {}

    def learn(axis: Formula, value: Number) -> None:
        for other, formula in known.items():
            known[other] = formulas.substituted(formula, {axis: value})
        known.setdefault(axis, value)

    for equality in equalities:
        rest = formulas.substituted(equality, dict(known))
        if not formulas.is_float(rest) and (found := _solution(rest)):
            learn(*found)
    left = {formulas.substituted(each, dict(known)) for each in equalities} - {0}
    for number, size in enumerate(sizes):
        axis = Recording.axis(number)
        step = math.lcm(*[x.operands[1] for x in formulas.parts_of(left) if _is_part_of(x, axis)])
        steps = formulas.multiply(formulas.floor_divide(axis, step), step)
        value = formulas.add(steps, size % step)
        if any(formulas.substituted(each, {axis: value}) == 0 for each in left):
            learn(axis, value)
    return known


def _solution(zero: Number) -> tuple[Formula, Number] | None:
    """Return an axis, and what it must be for a formula to be zero."""
    for atoms, factor in sorted(terms_of(zero).items(), reverse=True):
        if len(atoms) == 1 and atoms[0].op == "axis" and abs(factor) == 1:
            rest = subtract(atoms[0], formulas.multiply(zero, factor))
            if atoms[0] not in formulas.parts_of([rest]):
                return atoms[0], rest
    return None


def _is_part_of(x: Formula, axis: Formula) -> bool:
    """Whether a formula is a half, a quarter or the like of one axis."""
    is_quotient = x.op == "FloorDiv" and type(x.operands[1]) is int
    return is_quotient and [*terms_of(x.operands[0]).keys() - {()}] == [(axis,)]
