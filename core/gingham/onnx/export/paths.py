"""Follow each way that Python can take as the sizes of open axes change."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gingham.core.extents.formulas import Formula, terms_of
from gingham.core.ops import Graph
from gingham.errors import OnnxError
from gingham.onnx.export.guards import RECORDING, Guard, Place, Recording
from gingham.onnx.export.lowering import lower
from gingham.onnx.export.stand_ins import StandIns
from gingham.onnx.export.tracing import Sizes, Tracer

MOST_PATHS = 32  # Each is a copy of the graph in the file.
_MOST_TRIES = 6  # Sizes at which the model must fail, before a path is taken to be an error.
_LEAST_WIDTH_LIMIT = 2**22 - 1
_SIZES = (*range(1, 600), *range(608, 8193, 32), *[2**n + 1 for n in range(10, 25)])


class Fork(NamedTuple):
    """`other` is for sizes that give the guard's other answer. With None, the file fails there."""

    guard: Guard
    same: Graph | Fork
    other: Graph | Fork | None


class _Run(NamedTuple):
    sizes: Sizes
    graph: Graph
    guards: list[Guard]


def explore(tracer: Tracer, opset: int) -> Graph | Fork:
    """Return graphs, in ONNX's terms, whose shapes are formulas of the open axes."""
    if not tracer.usual:
        return lower(tracer.trace(()), opset)
    with contextlib.ExitStack() as undo:
        explorer = _Explorer(tracer, opset, StandIns(undo))
        first = explorer.run(tracer.usual)
        assert first is not None
        return explorer.tree(first, 0)


class _Explorer:
    def __init__(self, tracer: Tracer, opset: int, stand_ins: StandIns) -> None:
        self._tracer, self._opset, self._stand_ins, self._paths = tracer, opset, stand_ins, 0

    def run(self, sizes: Sizes) -> _Run | None:
        """Trace with `sizes` as the example. Return None if the model does not take them."""
        while True:
            recording, failure = Recording(sizes), None
            token = RECORDING.set(recording)
            try:
                graph = lower(self._tracer.trace(recording.axes()), self._opset)
            except Exception as error:
                failure = error
            finally:
                RECORDING.reset(token)
            if not any(list(map(self._stand_ins.relieve, recording.pins))):
                break
        if failure and self._tracer.attempt(sizes) is None:
            return None
        if recording.pins:
            raise self._refusal(recording.pins[0].place, "takes a size as a plain number")
        if isinstance(failure, OnnxError):
            raise failure
        if failure:
            reason = f"it fails while an axis is open. {self._tracer.remedy} The failure: {failure}"
            raise OnnxError(f"Cannot export the model to ONNX: {reason}") from failure
        return _Run(sizes, graph, recording.guards)

    def tree(self, run: _Run, first: int) -> Graph | Fork:
        """Return what to do wherever the guards before `first` hold."""
        tree: Graph | Fork = run.graph
        for position in reversed(range(first, len(run.guards))):
            guard = run.guards[position]
            wanted = [*run.guards[:position], guard._replace(answer=not guard.answer)]
            tries = itertools.islice(_sizes_for(wanted, run.sizes), _MOST_TRIES)
            found = (
                None if _is_width_limit(guard) else next(filter(None, map(self.run, tries)), None)
            )
            self._paths += found is not None
            if self._paths >= MOST_PATHS:
                raise self._refusal(guard.place, f"chooses by a size, in over {MOST_PATHS} ways")
            if found and [g[:3] for g in found.guards[: position + 1]] != [g[:3] for g in wanted]:
                raise self._refusal(guard.place, "chooses by a size, and differently each time")
            other = found and self.tree(found, position + 1)
            if not _are_equal(tree, other):
                tree = Fork(guard, tree, other)
        return tree

    def _refusal(self, place: Place, what: str) -> OnnxError:
        layer = f"the layer {place.layer!r}" if place.layer else "the model"
        return OnnxError(
            f"Cannot export {layer} to ONNX with open axes: {place.line} {what}, which a file "
            f"could not follow. Use keras.ops on the size there. {self._tracer.remedy}"
        )


def _is_width_limit(guard: Guard) -> bool:
    """Whether gingham asks if a count fits its dtype. Past that, the file fails."""
    return guard.place.is_own and abs(terms_of(guard.formula).get((), 0)) >= _LEAST_WIDTH_LIMIT


def _are_equal(one: Graph | Fork | None, other: Graph | Fork | None) -> bool:
    """Whether the first can stand for the other."""
    if not isinstance(one, Fork):
        return one == other
    if isinstance(other, Fork) and one.guard[:3] == other.guard[:3]:
        return all(map(_are_equal, one[1:], other[1:]))
    return _is_width_limit(one.guard) and _are_equal(one.same, other)


def _sizes_for(guards: Sequence[Guard], near: Sizes) -> Iterator[Sizes]:
    """Yield sizes at which the guards hold: first those that most models take, as multiples do."""
    draw, constants = random.Random(0), _constants(guards[-1].formula, set())
    edges = {n + step for each in constants for n in (each, each * 2) for step in (-1, 0, 1)}
    edges |= {a * b + step for a in constants for b in constants for step in (-1, 0, 1)}
    values = sorted({n for n in (*_SIZES, *edges) if 0 < n < 2**31}, key=lambda n: (n % 32 > 0, n))
    mixed = [*itertools.chain(*zip(values, sorted(values), values[::-1], strict=True))]
    candidates = itertools.chain(
        ((*near[:i], n, *near[i + 1 :]) for n in mixed for i in range(len(near))),
        ((n,) * len(near) for n in mixed),
        (tuple(draw.choices([*values[:40], *range(1, 32)], k=len(near))) for _ in range(2000)),
    )
    found: set[Sizes] = set()
    for sizes in candidates:
        known: dict[Formula, float] = {}
        with contextlib.suppress(ArithmeticError, ValueError):
            is_new = sizes not in found and math.prod(sizes) < 2**31
            if is_new and all(guard.holds(sizes, known) for guard in reversed(guards)):
                found.add(sizes)
                yield sizes


def _constants(x: object, seen: set[Formula]) -> set[int]:
    if isinstance(x, Formula) and x not in seen:
        seen.add(x)
        return _constants(x.operands, seen)
    if isinstance(x, tuple):
        return {n for each in x for n in _constants(each, seen)}
    return {abs(int(x))} if isinstance(x, int | float) and abs(x) < 2**31 else set()
