"""Compile a graph for each shape of its inputs, in as few stages as its data allows.

Most models are one stage. Another begins where a shape depends on data: what decides the shape is
read back, and the rest is compiled for that value. Ops that run on the host come between stages.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.feeds import IdRange
from gingham.core.feeds.gathers import id_ranges
from gingham.core.ops import Node
from gingham.core.ops.graph import ancestors
from gingham.errors import OutOfRangeError, TracingError
from gingham.onnx.elements import constant
from gingham.onnx.operators import ValueNeeded, operator_for
from gingham.onnx.scope import Scope
from gingham.onnx.structure import Body, Call, Value
from gingham.tensor import Tensor, trees
from gingham.tensor.context import context
from gingham.transforms import jit
from gingham.transforms.jit import Traced

Values = dict[str, Value]


@dataclass(eq=False)
class Stage:
    """Where one compiled run of calls stopped, and what it leaves to the next."""

    stop: int
    known: Values
    """What is the same in every run that gets here."""
    wanted: list[str] = field(default_factory=list)
    """What the call at `stop` must know the value of."""
    on_host: Call | None = None
    """The last call, if it is not compiled."""
    passed_on: list[str] = field(default_factory=list)
    limits: list[tuple[str, IdRange]] = field(default_factory=list)


class _Contents:
    """Values as an argument of `jit` that is not traced, so that each new one compiles anew."""

    def __init__(self, values: Values) -> None:
        leaves, structure = trees.flatten(values)
        arrays = [leaf.numpy() for leaf in leaves]
        self.values: Values = trees.unflatten(structure, map(constant, arrays))
        self._key = (structure, *[(x.dtype, x.shape, x.tobytes()) for x in arrays])

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Contents) and self._key == other._key


class Stages:
    def __init__(self, body: Body) -> None:
        self._body = body
        self._start = Stage(0, dict(body.constants))
        trace = partial(_trace, body)
        trace.__qualname__ = "An ONNX model"  # type: ignore[attr-defined]  # For the warnings of jit.
        self._compiled = jit(trace)

    def run(
        self,
        values: Values,
        check_ids: Callable[[str, IdRange], None],
        traces: list[tuple[Traced, list[np.ndarray]]] | None = None,
    ) -> list[Value]:
        """Each stage's graph and arguments are added to `traces`, if that is given."""
        stage, values = self._start, dict(values)
        while stage is self._start or stage.stop < len(self._body.calls):
            fixed = _Contents({name: values.pop(name) for name in stage.wanted})
            if traces is not None:  # Traced apart, since `jit` keeps only its first graph.
                traced = jit(partial(_trace, self._body)).compiled_for(stage, fixed, values).traced
                traces.append((traced, [leaf.numpy() for leaf in trees.flatten(values)[0]]))
            try:
                stage, made = self._compiled(stage, fixed, values)
            except OutOfRangeError:  # If an input holds it, say in which row.
                traced = jit(partial(_trace, self._body)).compiled_for(stage, fixed, values).traced
                for name, ids in traced.results[0].limits:
                    check_ids(name, ids)
                raise
            values = {name: values[name] for name in stage.passed_on} | made
            if stage.on_host is not None:
                with dtypes.keeping_64_bits():
                    Scope(ChainMap(values, stage.known)).apply(stage.on_host)
        found = ChainMap(values, stage.known)
        return [found[each.name] for each in self._body.outputs]


def _trace(body: Body, before: Stage, fixed: _Contents, arguments: Values) -> tuple[Stage, Values]:
    stage, made = Stage(len(body.calls), {}), Values()
    scope = Scope(before.known | fixed.values | arguments)
    with dtypes.keeping_64_bits():
        _advance(body, stage, scope, before.stop)
    for name in body.needed_from(stage.stop - (stage.on_host is not None)):
        if name in arguments:
            stage.passed_on.append(name)
        elif name in scope.values:
            value = scope.values[name]
            (made if _is_traced(value) else stage.known)[name] = value
    tensors = {name: x.node for name, x in arguments.items() if isinstance(x, Tensor)}
    found = id_ranges([*tensors.values()], _nodes(made))
    stage.limits = [([*tensors][position], ids) for position, ids in found]
    return stage, made


def _advance(body: Body, stage: Stage, scope: Scope, start: int) -> None:
    """Apply the calls up to the first that cannot be traced, and end the stage there."""
    for position, call in enumerate(body.calls[start:], start):
        operands = {name: scope.values[name] for name in call.reads}
        operator = operator_for(call.op)
        if operator and (operator.is_random or (operator.on_host and _is_traced(operands))):
            stage.stop, stage.on_host = position + 1, call
            return
        try:
            scope.apply(call)
        except ValueNeeded as needed:
            traced = {name: x for name, x in operands.items() if _is_traced(x)}
            sources = set(ancestors([needed.node], set(_nodes(traced)).__contains__))
            stage.stop = position
            stage.wanted = [name for name, x in traced.items() if sources & {*_nodes(x)}]
            if not stage.wanted:
                raise
            return


def inlined(body: Body, values: Values) -> list[Value]:
    """Apply a graph as part of the caller's own trace or gradient."""
    scope = Scope(body.constants | values)
    for call in body.calls:
        if context.trace and (operator := operator_for(call.op)) and operator.is_random:
            raise TracingError(f"Inside a compiled function, {call} would draw its numbers once.")
        try:
            with dtypes.keeping_64_bits():
                scope.apply(call)
        except ValueNeeded:
            raise TracingError(
                f"The shape of what {call} gives depends on data, which has no value while a "
                "function is compiled. Run the model outside gingham.jit, or, if an input of the "
                "model decides the shape, close over that input as a NumPy array."
            ) from None
    return [scope.values[each.name] for each in body.outputs]


def _nodes(nest: Any) -> list[Node]:
    return [leaf.node for leaf in trees.flatten(nest)[0]]


def _is_traced(nest: Any) -> bool:
    return any(leaf.traced_by is not None for leaf in trees.flatten(nest)[0])
