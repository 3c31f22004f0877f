"""Run Python on tensors that have no values, and record what it does to them and to variables."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from gingham.core.devices import Notes
from gingham.core.ops import Node, Spec
from gingham.core.ops.node import next_serial, parameter
from gingham.errors import LimitError
from gingham.tensor.context import context, entered
from gingham.tensor.state import State
from gingham.tensor.tensor import Tensor

MOST_OPS = 500_000  # Thousands of layers, and a refusal within seconds.


class Trace:
    """One recording: of a compiled function, or of the body of a loop or a branch within one."""

    def __init__(self, notes: Notes | None = None) -> None:
        self.notes = notes
        """Shared by all the traces of one compiled function."""
        outer = context.trace
        self._outer = outer
        self.root: Trace = outer.root if outer else self
        self.depth: int = outer.depth + 1 if outer else 0
        self.first_serial = next_serial()  # Older nodes come from outside.
        self.active = True
        self._ops = 0
        self.reads: dict[State, Node] = {}
        """A parameter for the value that each variable had when the trace began."""
        self.created: set[State] = set()
        self._values: dict[State, Tensor] = {}
        self._first_seen: dict[State, Tensor] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[Trace]:
        try:
            with entered(self, self):
                yield self
        finally:
            self.active = False

    def count_op(self) -> None:
        self._ops += 1
        if self._ops > MOST_OPS:
            raise LimitError(
                f"A compiled function may have {MOST_OPS:,} ops, and this one has more. A Python "
                "loop is written out turn by turn: use keras.ops.scan or fori_loop instead."
            )

    def placeholder(self, spec: Spec) -> Tensor:
        return Tensor(parameter(spec), self)

    def _current(self, state: State) -> Tensor:
        if state not in self._values:
            self._values[state] = self.placeholder(state.spec)
            self.reads[state] = self._values[state].node
        return self._values[state]

    def read(self, state: State) -> Tensor:
        value = self._current(state)
        self._first_seen.setdefault(state, value)
        return Tensor(value.node, value.traced_by, value.tape)

    def any_is_read(self, nodes: Iterable[Node]) -> bool:
        """Whether one of `nodes` is a variable's value, in this trace or in one around it."""
        given = set(nodes)
        trace: Any = self
        while given.isdisjoint(trace.reads.values()):
            if trace._outer is None:
                return False
            trace = trace._outer
        return True

    def write(self, state: State, value: Tensor) -> None:
        self._current(state)
        self._values[state] = value
        if state in self.created and value.traced_by is None:
            state.write_now(value)  # Part of setting the variable up.

    def note_created(self, state: State, value: Tensor) -> None:
        """A variable made while tracing starts from `value` in this trace."""
        self.created.add(state)
        self.root.created.add(state)
        self.root.start_from(state, value)

    def start_from(self, state: State, value: Tensor) -> None:
        """Make a state neither an input nor an output of this trace."""
        self._values[state] = value

    def rewind(self, states: Iterable[State]) -> None:
        """Take back what looked like the setting up of new variables, but is done by every call.

        Adding a constant to a new counter is such an assignment.
        """
        for state in self.created.intersection(states, self._first_seen):
            if self._values[state].traced_by is None and self._first_seen[state].traced_by is None:
                state.write_now(self._first_seen[state])

    def writes(self) -> dict[State, Node]:
        """Return the last value of each variable from outside that has changed."""
        values = {state: self._values[state].node for state in self.reads}
        return {state: node for state, node in values.items() if node is not self.reads[state]}
