"""The compiler from end to end: a graph of primitives in, programs out."""

from __future__ import annotations

from gingham.collector import collector_paused
from gingham.compiler.passes.hoisting import hoist
from gingham.compiler.passes.lowering import lower
from gingham.compiler.passes.memory import allocate
from gingham.compiler.passes.scheduling import schedule
from gingham.compiler.program import Place, Plan, Program
from gingham.compiler.target import Target
from gingham.devices import Roles
from gingham.ops import Graph


@collector_paused()
def plan(graph: Graph, roles: Roles, target: Target) -> Plan:
    arguments, fixed, updated = roles.split(graph.inputs)
    lowered = lower(graph, target, fixed)
    before, prepared = hoist(lowered, fixed)
    main = Graph.between([*arguments, *fixed, *prepared, *updated], lowered.outputs)
    return Plan(_program(before, 0, target), _program(main, roles.updated, target))


def _program(graph: Graph, updated: int, target: Target) -> Program:
    count, fresh = len(graph.inputs), graph.outputs[: len(graph.outputs) - updated]
    inputs = [Place(number) for number in range(count)]
    outputs = [Place(count + number) for number in range(len(fresh))] + inputs[count - updated :]
    steps = target.arrange(schedule(graph, target, inputs, outputs))
    steps, arenas = allocate(steps, count + len(fresh), target.alignment, target.allocation_bytes)
    specs = [tuple([node.spec for node in nodes]) for nodes in (graph.inputs, fresh)]
    return Program(specs[0], specs[1], arenas, steps)
