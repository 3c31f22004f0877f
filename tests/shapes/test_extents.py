"""Open extents have the values of plain arithmetic, wherever their guards hold."""

import itertools
import operator
import random

import pytest

from gingham.core.extents import (
    Recording,
    Span,
    divided,
    formula_of,
    formulas,
    larger,
    smaller,
)
from gingham.core.extents.solving import solved


def computed(draw, axes):
    """Return numbers made from the axes by random steps, some of which depend on a comparison."""
    made = list(axes)
    for _ in range(8):
        a, b = draw.choice(made), draw.choice([draw.choice(made), draw.choice([-3, 1, 2, 4, 8])])
        functions = [operator.add, operator.sub, operator.mul, larger, smaller]
        functions += [lambda a, b: a + 1 if a > b else b, lambda a, b: a // b if b else 0]
        functions += [
            lambda a, b: a % b if b else 0,
            lambda a, b: sum(divided(a, b)) if b > 0 else 0,
        ]
        made.append(draw.choice(functions)(a, b))
    return made


@pytest.mark.parametrize("is_generic", [False, True])
def test_formulas_have_the_values_and_bounds_of_plain_arithmetic(is_generic):
    served = 0
    for seed in range(150):
        draw = random.Random(seed)
        points = [(draw.randint(2, 9), draw.randint(2, 99)) for _ in range(12)]
        with Recording(points[0], is_generic) as recording:
            found = [*map(formula_of, computed(random.Random(seed), recording.axes()))]
        holds, evaluate = recording.test(), formulas.evaluator(found)
        assert holds(points[0])
        for point in filter(holds, points):
            expected, served = computed(random.Random(seed), point), served + 1
            assert evaluate(point) == [formulas.value_of(x, point, {}) for x in found] == expected
            for formula, value in zip(found, expected, strict=True):
                assert formulas.least(formula) <= value <= formulas.greatest(formula)
    assert served > 600


def test_a_span_takes_what_a_slice_does():
    bounds = [None, *range(-7, 8), 2**63 - 1, -(2**63)]
    for key in itertools.starmap(slice, itertools.product(bounds, bounds, [1, 2, -1, -3])):
        for extent in (0, 1, 5):
            start, length, step = Span.of_slice(key, extent)
            assert [start + n * step for n in range(length)] == [*range(extent)[key]]


def test_a_plain_number_pins_its_axis_and_a_parity_does_not():
    with Recording((10, 20)) as recording:
        rows, length = recording.axes()
        assert len(range(rows)) == 10 and "ab"[length % 2] == "a"
    assert [*recording.pins] == [0] and "len(range(rows))" in recording.pins[0]
    assert [*map(recording.test(), [(10, 44), (11, 20), (10, 21)])] == [True, False, False]


def test_an_extent_that_outlives_its_trace_is_its_example():
    with Recording((10,)) as recording:
        (length,) = recording.axes()
    assert type(length + 1) is int and {10: "found"}[length] == "found" and f"{length}" == "10"
    assert not recording.guards


def test_equalities_are_solved_at_the_sizes_that_are_given():
    with Recording((12, 13, 16)) as recording:
        cache, mask, height = recording.axes()
        assert cache + 1 == mask and height // 4 * 4 == height
    known = solved(recording.equalities, (20, 21, 8))
    assert not any(formulas.substituted(each, dict(known)) for each in recording.equalities)
    for axis, formula in known.items():
        assert formulas.value_of(formulas.subtract(axis, formula), (20, 21, 8), {}) == 0
