"""What lets an array have a few rows replaced without being copied, in a loop or a branch.

An op that overwrites takes a `Copy`, which scheduling drops if nothing needs the old values later.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

from gingham.compiler.lowered import Copy, Overwrite, Shifted, Strided, unreshaped
from gingham.core import ops
from gingham.core.ops import Graph, Node
from gingham.core.ops.node import Result


def overwritable(node: Node) -> tuple[Node, ...]:
    """Return a node's inputs, lined up with the results that may take over their memory."""
    return node.inputs[1:] if isinstance(node.op, ops.Case) else node.inputs


def _first_version(value: Node) -> Node:
    """Follow a value back through the updates that made it."""
    while True:
        value = maker = unreshaped(value)
        index = 0
        if isinstance(value.op, Result):
            maker, index = value.inputs[0], value.op.index
        updates = isinstance(maker.op, Overwrite | ops.Scatter | ops.Scan | ops.While | ops.Case)
        earlier = overwritable(maker)[index : index + 1] if updates else ()
        if not earlier or not isinstance(earlier[0].op, Copy):
            return value
        value = earlier[0].inputs[0]


def branch_in_place(
    branches: Sequence[Graph], index: Node, operands: Sequence[Node], done: Callable[..., ops.Op]
) -> list[Node]:
    """Apply lowered branches. A result that one of them makes from an operand takes its memory."""
    reused: dict[int, int] = {}
    for updates_only in (True, False):  # An operand that is passed on unchanged has a lesser claim.
        for branch in branches:
            positions = {node: position for position, node in enumerate(branch.inputs)}
            for result, output in enumerate(branch.outputs):
                first = _first_version(output)
                if updates_only and first is unreshaped(output):
                    continue
                if output.size and first in positions and positions[first] not in reused.values():
                    reused.setdefault(result, positions[first])
    outputs = [*reused, *[i for i in range(len(branches[0].outputs)) if i not in reused]]
    inputs = [*reused.values(), *sorted({*range(len(operands))} - {*reused.values()})]
    graphs = [
        Graph([each.inputs[i] for i in inputs], [each.outputs[i] for i in outputs])
        for each in branches
    ]
    given = [
        Copy()(operands[i]) if at < len(reused) else operands[i] for at, i in enumerate(inputs)
    ]
    results = dict(
        zip(outputs, done(ops.Case(tuple(graphs)))(index, *given).results(), strict=True)
    )
    return [results[position] for position in range(len(results))]


def late_reads(graph: Graph, materialized: set[Node]) -> list[Node]:
    """Return the small reads of an array that would be made only once it has been overwritten.

    Given memory of their own, they run first, and the array needs no copy.
    """
    copies = [node for node in graph.nodes if isinstance(node.op, Copy)]
    if not copies:
        return []
    # Sets of copies, as bits: those of each array, and those that come before each node.
    bits = {copy: 1 << number for number, copy in enumerate(copies)}
    of_array: defaultdict[Node, int] = defaultdict(int)
    before: defaultdict[Node, int] = defaultdict(int)
    for copy, bit in bits.items():
        of_array[unreshaped(copy.inputs[0])] |= bit
    for node in graph.nodes:
        earlier = [before[source] | bits.get(source, 0) for source in node.inputs]
        before[node] = functools.reduce(operator.or_, earlier, 0)

    found = []
    for node in reversed(graph.nodes):
        if isinstance(node.op, Shifted | Strided) and node not in materialized:
            array = unreshaped(node.inputs[0])
            if before[node] & of_array[array] and 0 < 2 * node.size <= array.size:
                found.append(node)
                continue
        for source in node.inputs:
            if source not in materialized:  # It is computed where it is used.
                before[source] |= before[node]
    return found
