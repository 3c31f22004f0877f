"""Drop the results of loops and branches that nothing uses, and the work behind them.

A gradient may run a loop or a branch again, for values that the first run did not keep. Those
runs become one.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from gingham.core.ops.control import Case, HigherOrder, Scan, While
from gingham.core.ops.graph import Graph, ancestors
from gingham.core.ops.node import Node, Op, Result, on_behalf_of

Plan = tuple[Op, list[int], list[int]]
"""An op for the wanted results, and the indices of the inputs and results that it keeps."""
Plans = dict[tuple[int, frozenset[int]], tuple[Op, Plan]]
"""By an op's id. A loop's body is pruned several times, which in a nest would be exponential."""


def prune(graph: Graph) -> Graph:
    return _pruned(graph, {})


def _pruned(graph: Graph, known: Plans) -> Graph:
    if not any(isinstance(node.op, HigherOrder) for node in graph.nodes):
        return graph
    graph = _without_reruns(graph)
    live = set(graph.outputs)
    wanted: dict[Node, set[int]] = {}
    plans: dict[Node, Plan] = {}
    for node in reversed(graph.nodes):
        if node not in live:
            continue
        if isinstance(node.op, Result):
            wanted.setdefault(node.inputs[0], set()).add(node.op.index)
        if isinstance(node.op, Scan | While | Case):
            if (key := (id(node.op), frozenset(wanted[node]))) not in known:
                known[key] = node.op, _trimmed(node.op, wanted[node], known)
            plans[node] = known[key][1]
            live.update(node.inputs[index] for index in plans[node][1])
        else:
            live.update(node.inputs)

    copies = {node: node for node in graph.inputs}
    for node in graph.nodes:
        if node not in live:
            continue
        if node in plans:
            op, inputs, _ = plans[node]
            copies[node] = on_behalf_of(node, op, *[copies[node.inputs[index]] for index in inputs])
        elif isinstance(node.op, Result) and node.inputs[0] in plans:
            (source,) = node.inputs
            copies[node] = Result(plans[source][2].index(node.op.index))(copies[source])
        else:
            copies[node] = node.with_inputs(tuple([copies[source] for source in node.inputs]))
    return Graph(graph.inputs, [copies[node] for node in graph.outputs])


def _without_reruns(graph: Graph) -> Graph:
    runs: dict[Hashable, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(op := node.op, Scan | Case):
            carries = getattr(op, "carries", 0)
            bodies = tuple([(each.inputs, each.outputs[:carries]) for each in op.graphs])
            steps = (op.length, op.sequences, op.reverse) if isinstance(op, Scan) else None
            runs.setdefault((node.inputs, bodies, steps), []).append(node)
    repeated = {node: nodes for nodes in runs.values() if len(nodes) > 1 for node in nodes}
    if not repeated:
        return graph

    copies = {node: node for node in graph.inputs}
    for node in graph.nodes:
        inputs = tuple([copies[source] for source in node.inputs])
        if node in repeated:
            first = repeated[node][0]
            copies[node] = copies.get(first) or on_behalf_of(node, _united(repeated[node]), *inputs)
        elif isinstance(node.op, Result) and (run := node.inputs[0]) in repeated:
            carries, index = getattr(run.op, "carries", 0), node.op.index
            earlier = repeated[run][: repeated[run].index(run)] if index >= carries else []
            index += sum(len(each.spec) - carries for each in earlier)
            copies[node] = Result(index)(*inputs)
        else:
            copies[node] = node.with_inputs(inputs)
    return Graph(graph.inputs, [copies[node] for node in graph.outputs])


def _united(runs: list[Node]) -> Op:
    """Return the op that gives the carries, and then the other results of each run in turn."""
    op = runs[0].op
    carries, graphs = getattr(op, "carries", 0), []
    for first, *others in zip(*[run.op.graphs for run in runs], strict=True):
        more = [node for other in others for node in other.outputs[carries:]]
        graphs.append(Graph(first.inputs, [*first.outputs, *more]))
    return op.with_graphs(*graphs)


def _keeping(body: Graph, outputs: Sequence[int], known: Plans) -> tuple[Graph, set[int]]:
    """Return `body` with only some outputs, and the indices of the inputs that they need."""
    kept = _pruned(Graph(body.inputs, [body.outputs[index] for index in outputs]), known)
    needed = set(ancestors(kept.outputs))
    return kept, {index for index, node in enumerate(body.inputs) if node in needed}


def _taking(body: Graph, inputs: Sequence[int]) -> Graph:
    return Graph([body.inputs[index] for index in inputs], body.outputs)


def _trimmed(op: Scan | While | Case, wanted: set[int], known: Plans) -> Plan:
    if isinstance(op, Case):
        kept = [_keeping(branch, sorted(wanted), known) for branch in op.branches]
        inputs = sorted(set().union(*[needed for _, needed in kept]))
        trimmed = Case(tuple([_taking(branch, inputs) for branch, _ in kept]))
        return trimmed, [0, *[index + 1 for index in inputs]], sorted(wanted)
    wanted = wanted | {0} if isinstance(op, While) else wanted
    while True:  # A carry is needed if a needed output reads it.
        body, needed = _keeping(op.body, sorted(wanted), known)
        missing = {index for index in needed if index < op.carries} - wanted
        if not missing:
            break
        wanted = wanted | missing
    carries = {index for index in wanted if index < op.carries}
    inputs = sorted(needed | carries)
    body = _taking(body, inputs)
    if isinstance(op, While):
        return While(body), inputs, sorted(wanted)
    sequences = sum(op.carries <= index < op.carries + op.sequences for index in inputs)
    return Scan(body, op.length, len(carries), sequences, op.reverse), inputs, sorted(wanted)
