"""Conditions on values, such as an index being in range, which hold in compiled code too.

Kernels never stop: a gather clamps its index. So a traced check sets an alarm, which loops and
branches carry as they do a variable. A step whose alarm is set keeps every variable as it was, and
raises. Most checks cost the device nothing: an index that `interval` bounds needs none, and one
that is an argument is checked on the host, before the step starts.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.feeds import IdRange
from gingham.core.feeds.gathers import Lookup, id_ranges, note_lookup
from gingham.core.ops import Graph, Node, views
from gingham.core.ops.elementwise import cast, clamp, select
from gingham.core.ops.graph import ancestors
from gingham.core.ops.node import ORIGIN, Result, constant, parameter
from gingham.errors import OutOfRangeError
from gingham.tensor.context import context, untraced
from gingham.tensor.intervals import interval
from gingham.tensor.state import State
from gingham.tensor.tensor import Tensor, adopt, scalar

Fault = Callable[[Any], Exception]
"""Makes the error, given the value that was at fault."""

_VIEWS = (ops.Reshape, ops.Transpose, ops.Broadcast, ops.Slice, ops.StopGradient)


@dataclass(frozen=True)
class Range:
    """The indices from 0 to `count - 1`, and as many negative ones from `-extent` on."""

    count: int
    extent: int  # 0 where there is no counting from the end.
    complaint: str  # With a `{}` for any other index, and one for each of `numbers`.
    numbers: tuple[int, ...]
    place: str = field(default_factory=ORIGIN.get, compare=False)

    def __call__(self, value: float) -> Exception:
        complaint = self.complaint.format(
            int(value) if math.isfinite(value) else value, *self.numbers
        )
        text = f"{complaint}, so it must be from 0 to {self.count - 1}."
        return OutOfRangeError(f"In {self.place!r}: {text}" if self.place else text.capitalize())

    def holds(self, least: float, greatest: float) -> bool:
        """Whether every index between the two is allowed."""
        reaches_back = self.count >= self.extent or greatest < self.count - self.extent
        return -self.extent * reaches_back <= least and greatest < self.count

    def outside(self, index: Node) -> Node:
        def is_before_or_past(first: int) -> Node:
            last = min(first + self.count - 1, dtypes.highest(index.dtype))
            low = max(first, dtypes.lowest(index.dtype))
            return clamp(index, low, max(last, low)).differs(index)

        if dtypes.is_float(index.dtype):  # It is about to be truncated, which makes 0 of NaN.
            return self.outside(cast(index, "int32")) | index.differs(index)
        if not self.extent or index.dtype in dtypes.UNSIGNED:
            return is_before_or_past(0)
        return is_before_or_past(0) & is_before_or_past(-self.extent)


def require(holds: Tensor, fault: Callable[[], Exception]) -> None:
    """Raise `fault()` unless all of `holds` is true. A compiled step then changes no variable."""
    if context.trace is None:
        if not np.all(np.asarray(holds)):
            raise fault()
    elif context.alarm is not None and holds.size:
        context.alarm.set_if(_largest(~holds.node), constant(0, "int32"), lambda _: fault())


def require_index(index: Tensor, extent: int) -> None:
    """Refuse an index that picks nothing from an axis. A negative one counts from the end."""
    complaint = "the index {} is out of range: the axis has {} entries"
    _require_within(index, Range(extent, extent, complaint, (extent,)))


def require_start(start: Tensor, length: int, extent: int) -> None:
    """Refuse a window that sticks out of an axis. A negative start counts from the end."""
    complaint = "the start {} is out of range: a window of {} must fit in {} entries"
    _require_within(start, Range(max(extent - length, 0) + 1, extent, complaint, (length, extent)))


def require_length(lengths: Tensor, extent: int) -> None:
    complaint = "the length {} is out of range: the axis has {} entries"
    _require_within(lengths, Range(extent + 1, 0, complaint, (extent,)))


def require_class(labels: Tensor, classes: int, pick: Tensor | None = None) -> None:
    """Refuse a label of no class, unless a compiled step masks its loss.

    `pick` is a result of the op that picks by the labels, for both the loss and its gradient.
    """
    if labels.traced_by is not None:
        note_lookup(labels.node, classes, is_class=True)
    complaint = "the label {} is out of range: there are {} classes"
    _require_within(labels, Range(classes, 0, complaint, (classes,)), pick)


def _require_within(index: Tensor, allowed: Range, pick: Tensor | None = None) -> None:
    is_traced = context.trace is not None
    if not index.size or (is_traced and context.alarm is None):
        return
    may_be_bounded = (is_traced or index.storage is None) and dtypes.is_integer(index.dtype)
    if may_be_bounded and allowed.holds(*interval(index.node)):
        return
    if is_traced:
        context.alarm.watch(index.node, allowed, None if pick is None else pick.node)
        return
    for value in reversed(_ends(np.asarray(index))):
        if not (math.isfinite(value) and allowed.holds(int(value), int(value))):
            raise allowed(value)


def _ends(values: np.ndarray) -> tuple[float, float]:
    """Return the least and the greatest value, which are NaN if any is."""
    with np.errstate(invalid="ignore"):  # NaN in bfloat16 would warn.
        return values.min().item(), values.max().item()


def _largest(values: Node) -> Node:
    return ops.Reduce("max", tuple(range(values.rank)))(values) if values.rank else values


def _verdict(is_bad: Node, index: Node) -> tuple[Node, Node]:
    """Return whether any index is bad, and the largest that is."""
    return _largest(is_bad), _largest(select(is_bad, index, dtypes.lowest(index.dtype)))


@dataclass(frozen=True)
class ArgumentCheck:
    """Indices that are one of a compiled function's arguments, or a view of it."""

    position: int
    allowed: Range
    moves: tuple[ops.Op, ...]  # The views and casts that make the indices.
    ids: IdRange | None
    """A label that the function singles out to mask its loss is its own affair."""

    def __call__(self, argument: Any) -> None:
        values = np.asarray(argument)
        if self._allows_all(values) or self._allows_all(self._viewed(values)):
            return
        source = parameter(ops.Spec(values.shape, dtypes.name_of(values.dtype)))
        index = functools.reduce(lambda node, op: op(node), self.moves, source)
        is_bad, wide = self.allowed.outside(index), cast(index, "float32")
        for value in self.ids.ignored if self.ids else ():
            is_bad &= ~wide.equals(value)
        if self.ids and self.ids.lowest is None:
            is_bad &= ~(wide < 0)
        any_is_bad, found = Graph([source], _verdict(is_bad, index)).evaluate([values])
        if any_is_bad:
            raise self.allowed(found.item())

    def _allows_all(self, values: np.ndarray) -> bool:
        least, greatest = _ends(values)
        return self.allowed.holds(least, greatest) and (least >= 0 or not self._drops_signs)

    def _viewed(self, values: np.ndarray) -> np.ndarray:
        """The columns of an array of positions each have their own limit."""
        for op in self.moves:
            values = values if isinstance(op, ops.Cast) else op.reference(values)
        return values

    @property
    def _drops_signs(self) -> bool:
        return any(isinstance(op, ops.Cast) and op.dtype in dtypes.UNSIGNED for op in self.moves)


@dataclass(frozen=True)
class Checks:
    """What a compiled function must check each time that it runs."""

    before: tuple[ArgumentCheck, ...] = ()
    faults: tuple[tuple[Fault, int], ...] = ()
    """For each number that the alarm can hold, its fault and which of the alarm's values is its."""

    def raise_if_set(self, alarm: Sequence[Tensor]) -> None:
        if number := alarm[0].item():
            fault, position = self.faults[number - 1]
            raise fault(alarm[position].item())


class Alarm:
    """The number of the first check that failed, or 0, and for each dtype the value at fault."""

    def __init__(self, trace: Any = None) -> None:
        self._trace = trace  # That of a compiled function. None around an eager loop or `vmap`.
        self.states: list[State] = []
        self._faults: list[tuple[Fault, int]] = []
        self._watched: set[tuple[Any, Node, Range]] = set()
        self._unconditional: list[tuple[Node, Range]] = []
        self._picks: dict[tuple[Node, Range], list[Node]] = {}

    def watch(self, index: Node, allowed: Range, pick: Node | None = None) -> None:
        if pick is not None:
            whole = pick.inputs[0] if isinstance(pick.op, Result) else pick
            self._picks.setdefault((index, allowed), []).append(whole)
        if (key := (context.trace, index, allowed)) not in self._watched:
            self._watched.add(key)
            if context.trace is self._trace:
                self._unconditional.append((index, allowed))
            else:
                self.set_if(*_verdict(allowed.outside(index), index), allowed)

    def set_if(self, fails: Node, value: Node, fault: Fault) -> None:
        is_first = fails & self.number().equals(0)
        held = [state.spec.dtype for state in self.states]
        position = held.index(value.dtype, 1) if value.dtype in held[1:] else len(held)
        if position == len(held):
            self._add_state(value.dtype)
        self._faults.append((fault, position))
        number, evidence = self.states[0], self.states[position]
        for state, new in ((number, constant(len(self._faults), "int32")), (evidence, value)):
            state.write(Tensor(select(is_first, new, state.read().node), context.trace))

    @property
    def faults(self) -> list[Fault]:
        """In the order of their numbers, from 1."""
        return [fault for fault, _ in self._faults]

    def number(self) -> Node:
        if not self.states:
            self._add_state("int32")
        return self.states[0].read().node

    def _add_state(self, dtype: dtypes.DType) -> None:
        with untraced():
            self.states.append(state := State(zero := scalar(0, dtype)))
        if self._trace is not None:
            self._trace.start_from(state, zero)

    def is_silent(self) -> Tensor:
        return self.states[0].read() == 0

    def take_from_rows(self, values: dict[State, Node]) -> None:
        """Go on from the values that each row of a `vmap` left, or the one that all did."""
        if values and (numbers := values[self.states[0]]).size:
            row = ops.ArgExtreme("max", (0,))(views.reshape(numbers, [numbers.size]))
            for state, value in values.items():
                chosen = ops.Gather()(value, row) if value.rank else value
                state.write(adopt([chosen], context.trace, None)[0])

    def raise_if_set(self) -> None:
        """For eager code, which has the values."""
        if self.states:
            Checks(faults=tuple(self._faults)).raise_if_set([x.read() for x in self.states])

    def finish(self, arguments: Sequence[Node], outputs: Sequence[Node]) -> Checks:
        """End a compiled function's trace: decide where each check outside its loops is made."""
        before = []
        for index, allowed in self._unconditional:
            if (source := _argument_behind(index, allowed)) not in arguments:
                self.set_if(*_verdict(allowed.outside(index), index), allowed)
                continue
            position, moves = arguments.index(source), [node.op for node in ancestors([index])[1:]]
            # A comparison that only a metric makes masks nothing.
            of_loss = _made_from(self._picks.get((index, allowed), ()), outputs)
            ranges = id_ranges([source], of_loss, [Lookup(index, allowed.count)])
            ids = ranges[0][1] if ranges else None
            before.append(ArgumentCheck(position, allowed, tuple(moves), ids))
        return Checks(tuple(before), tuple(self._faults))


def _made_from(sources: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    """Return the outputs that depend on any of the sources."""
    reached = set(sources)
    for node in ancestors(outputs) if sources else ():
        if not reached.isdisjoint(node.inputs):
            reached.add(node)
    return [node for node in outputs if node in reached]


def _argument_behind(index: Node, allowed: Range) -> Node:
    """Look past views, and casts that leave the indices in range as they are."""

    def keeps_values(node: Node) -> bool:
        if not isinstance(node.op, ops.Cast):
            return isinstance(node.op, _VIEWS)
        if dtypes.is_integer(node.dtype):
            return allowed.count - 1 <= dtypes.highest(node.dtype)
        return node.dtype in ("float32", "float64") and allowed.count <= 2**24

    return ancestors([index], lambda node: not keeps_values(node))[0]


@contextlib.contextmanager
def armed(trace: Any = None) -> Iterator[Alarm]:
    """Give the checks in a block an alarm. With none, as when shapes are inferred, they are idle.

    Without `trace`, an alarm that is in use already is kept.
    """
    outer = context.alarm
    if trace is not None or context.trace is None:
        context.alarm = Alarm(trace)
    try:
        yield context.alarm or Alarm()
    finally:
        context.alarm = outer
