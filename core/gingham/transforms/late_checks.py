"""Checks in a custom gradient's backward function that need the upstream gradient.

Only gradients come out of a backward pass, through its loops and branches. So such a function
reports as a gradient: that of a probe, which it takes as a further argument. The report is
(1, the check's number, the value at fault), or zeros, and the reports of all its runs add up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gingham.core import ops
from gingham.core.ops import Node, views
from gingham.core.ops.elementwise import cast
from gingham.errors import OutOfRangeError
from gingham.tensor.checks import Fault, armed
from gingham.tensor.context import context
from gingham.tensor.tensor import adopt

_FIELDS = 3
_MOST_EXACT = 2**24  # In float32.


class LateChecks:
    """Those of one gradient, and of the gradients within it."""

    def __init__(self) -> None:
        # A node of its own, since the bodies of loops copy a constant instead of taking it.
        self.probe = ops.Reshape((_FIELDS,))(views.full((_FIELDS,), 0, "float32"))
        self._faults: list[Fault] = []

    def report(self, faults: Sequence[Fault], alarm: Sequence[Node]) -> Node:
        """Return the probe's gradient, given an alarm's faults and the values of its states."""
        number, *values = [cast(node, "float32") for node in alarm]
        failed = cast(number.differs(0), "float32")
        fields = failed, number + failed * len(self._faults), sum(values[1:], values[0])
        self._faults += faults
        return views.concatenate([views.reshape(field, [1]) for field in fields], 0)

    def gradients(
        self, pull_back: Callable[[Sequence[Node]], list[Node]], sources: Sequence[Node]
    ) -> list[Node]:
        """Return `pull_back(sources)`, and raise or set the alarm if a check fails on the way."""
        if not self._faults:
            return pull_back(sources)
        *gradients, reports = pull_back([*sources, self.probe])
        total = adopt([reports], context.trace, None)[0].reshape(-1, _FIELDS).sum(0)
        failures, number, value = total[0], total[1], total[2]
        is_legible = (failures == 1) & ~(abs(value) >= _MOST_EXACT)
        with armed() as alarm:
            for own, fault in enumerate(self._faults, 1):
                alarm.set_if((is_legible & (number == own)).node, value.node, fault)
            alarm.set_if((failures > 0).node, value.node, _unknown)
            if context.trace is None:
                alarm.raise_if_set()
        return gradients


def _unknown(_: float) -> Exception:
    return OutOfRangeError(
        "In a custom gradient's backward function, an index that is computed from the upstream "
        "gradient is out of range."
    )
