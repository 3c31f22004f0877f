"""The walk of the registry. A case packs many ops, since a kernel is slow to compile."""

from gingham.core.devices import plugins
from gingham.core.ops import REGISTRY
from gingham.testing.cases import (
    composites,
    contractions,
    control,
    elementwise,
    movement,
    reductions,
    state,
    weights,
)
from gingham.testing.trial import Case

_FAMILIES = (elementwise, movement, reductions, contractions, composites, weights, control, state)


def all_cases(quick: bool = False) -> list[Case]:
    """Return the cases, with those that any op's static method `conformance_cases` gives."""
    plugins()  # They register their ops.
    cases = [case for family in _FAMILIES for case in family.cases()]
    for op in REGISTRY.values():
        cases += getattr(op, "conformance_cases", list)()
    return [case for case in cases if case.quick or not quick]


def uncovered_ops() -> list[str]:
    """Return the names of the registered ops that no case runs."""
    used = {node.op.name for case in all_cases() for node in case.trial().graph.nodes}
    return sorted(set(REGISTRY) - used)
