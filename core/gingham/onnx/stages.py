"""Compile a graph for each shape of its inputs, in as few stages as its data allows.

Most models are one stage. Another begins where a shape depends on data: what decides the shape is
read back, and the rest is compiled for that value. Ops that run on the host come between stages.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gingham import dtypes, ops
from gingham.devices import current_device
from gingham.errors import TracingError
from gingham.feeds import IdRange
from gingham.feeds.gathers import id_ranges
from gingham.lru import LruCache
from gingham.onnx.layout import sink_transposes
from gingham.onnx.operators import OPERATORS, ValueNeeded
from gingham.onnx.reading import constant
from gingham.onnx.scope import Scope
from gingham.onnx.structure import Body, Call, Value
from gingham.ops import Graph, Node
from gingham.ops.graph import ancestors
from gingham.ops.node import next_serial
from gingham.tensor import Tensor, jit, trees
from gingham.tensor.context import context
from gingham.tensor.jit import Compiled
from gingham.tensor.storage import Stored

Values = dict[str, Value]

_MOST_STAGES = 64  # As many as `jit` keeps signatures.


@dataclass(eq=False)
class Stage:
    """The calls before `stop`, as a compiled function of the values that are not `known`."""

    stop: int
    known: Values
    """What is the same in every run that gets here."""
    wanted: list[str] = field(default_factory=list)
    """What the call at `stop` must know the value of."""
    on_host: Call | None = None
    """The last call, if it is not compiled."""
    passed_on: list[str] = field(default_factory=list)
    compiled: Compiled | None = None
    limits: list[tuple[str, IdRange]] = field(default_factory=list)

    def run(self, arguments: Values) -> Values:
        values = {name: arguments[name] for name in self.passed_on}
        if self.compiled is not None:
            device = self.compiled.device
            values |= self.compiled([x.computed().on(device) for x in trees.flatten(arguments)[0]])
        if self.on_host is not None:
            scope = Scope(ChainMap(values, self.known))
            with dtypes.keeping_64_bits():
                scope.apply(self.on_host)
        return values


class Stages:
    def __init__(self, body: Body) -> None:
        self._body = body
        self._start = Stage(0, dict(body.constants))
        self._stages: LruCache[Stage] = LruCache(_MOST_STAGES)

    def run(self, values: Values, check_ids: Callable[[str, IdRange], None]) -> list[Value]:
        stage = self._start
        while stage is self._start or stage.stop < len(self._body.calls):
            arguments = {n: value for n, value in values.items() if n not in stage.wanted}
            stage = self._after(stage, values)
            for name, ids in stage.limits:
                check_ids(name, ids)
            values = stage.run(arguments)
        found = ChainMap(values, stage.known)
        return [found[each.name] for each in self._body.outputs]

    def _after(self, before: Stage, values: Values) -> Stage:
        leaves, structure = trees.flatten(values)
        wanted = trees.flatten([values[name] for name in before.wanted])[0]
        key = (before, current_device(), structure, *[leaf.spec for leaf in leaves])
        contents = tuple([leaf.computed().array().tobytes() for leaf in wanted])
        return self._stages.get((key, contents), lambda: self._traced(before, values))

    def _traced(self, before: Stage, values: Values) -> Stage:
        fixed = _mapped(lambda x: constant(x.numpy()), {n: values[n] for n in before.wanted})
        stage = Stage(len(self._body.calls), {})
        made: Values = {}

        def trace(arguments: Values) -> Values:
            first_serial, scope = next_serial(), Scope(before.known | fixed | arguments)
            with dtypes.keeping_64_bits():
                self._advance(stage, scope, before.stop)
            for name in self._body.needed_from(stage.stop - (stage.on_host is not None)):
                if name in arguments:
                    stage.passed_on.append(name)
                elif name in scope.values:
                    value = scope.values[name]
                    (made if _is_traced(value) else stage.known)[name] = value
            tensors = {n: x.node for n, x in arguments.items() if isinstance(x, Tensor)}
            found = id_ranges([*tensors.values()], _nodes(made))
            stage.limits = [([*tensors][position], ids) for position, ids in found]
            return laid_out(made, first_serial)

        compiled = jit(trace).compiled_for({n: x for n, x in values.items() if n not in fixed})
        stage.compiled = compiled if made else None
        return stage

    def _advance(self, stage: Stage, scope: Scope, start: int) -> None:
        """Apply the calls up to the first that cannot be traced, and end the stage there."""
        for position, call in enumerate(self._body.calls[start:], start):
            operands = {name: scope.values[name] for name in call.reads}
            operator = OPERATORS.get(call.op)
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
    first_serial, scope = next_serial(), Scope(body.constants | values)
    for call in body.calls:
        if context.trace and (operator := OPERATORS.get(call.op)) and operator.is_random:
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
    return laid_out([scope.values[each.name] for each in body.outputs], first_serial)


def laid_out(nest: Any, first_serial: int) -> Any:
    """Sink the transposes among the nodes that were made since `first_serial`."""

    def is_outside(node: Node) -> bool:
        return node.serial < first_serial or isinstance(node.op, Stored)

    leaves, structure = trees.flatten(nest)
    outputs = _nodes(leaves)
    inputs = filter(is_outside, ancestors(outputs, is_outside))
    nodes = sink_transposes(Graph(inputs, outputs), (ops.Conv,)).outputs
    pairs = zip(nodes, leaves, strict=True)
    return trees.unflatten(structure, [Tensor(node, x.traced_by, x.tape) for node, x in pairs])


def _mapped(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    leaves, structure = trees.flatten(nest)
    return trees.unflatten(structure, map(function, leaves))


def _nodes(nest: Any) -> list[Node]:
    return [leaf.node for leaf in trees.flatten(nest)[0]]


def _is_traced(nest: Any) -> bool:
    return any(leaf.traced_by is not None for leaf in trees.flatten(nest)[0])
