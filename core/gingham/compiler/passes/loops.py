"""Take a scan's small products out of it, and make them for all its steps at once.

A product of a sequence and an invariant goes in front of the loop, and one that only the stacked
results need goes behind it. So a recurrent layer's loop keeps its recurrent product alone, forward
and backward.
"""

from __future__ import annotations

from gingham.core import ops
from gingham.core.extents import example_of
from gingham.core.ops import Fusion, Graph, Node
from gingham.core.ops.control import invariant_nodes
from gingham.core.ops.graph import ancestors, substitute
from gingham.core.ops.node import on_behalf_of
from gingham.core.ops.views import reshape

# A product with more results than this keeps any device busy alone, and a loop around one is there
# to save memory.
_LARGEST_BATCHED = 2**20
_LARGEST_STACK = 2**28  # So is a loop whose steps together would make more than this: 1 GB.


class _AllSteps:
    """For nodes of a loop's body, their values at all steps, computed outside the loop."""

    def __init__(self, op: ops.Scan, operands: dict[Node, Node], stacks: dict[Node, Node]) -> None:
        self.stacks = dict(stacks)
        self._operands, self._length = operands, example_of(op.length)
        self._fixed = invariant_nodes(op.body, operands)

    def _is_fixed(self, node: Node) -> bool:
        return node in self._fixed or isinstance(node.op, ops.Constant)

    def can_make(self, node: Node, known: dict[Node, Node] | set[Node]) -> bool:
        is_product = isinstance(node.op, ops.Dot) and example_of(node.size) <= _LARGEST_BATCHED
        return (
            (is_product or node.op.fusion is Fusion.ELEMENTWISE)
            and any(source in known for source in node.inputs)
            and example_of(node.size) * self._length <= _LARGEST_STACK
            and all(source in known or self._is_fixed(source) for source in node.inputs)
        )

    def make(self, node: Node) -> None:
        self.stacks[node] = on_behalf_of(node, self._batched, node)

    def _batched(self, node: Node) -> Node:
        op, stacks = node.op, self.stacks
        operands = [stacks.get(x) or substitute([x], self._operands)[0] for x in node.inputs]
        if isinstance(op, ops.Dot):
            time = op.unused_labels()[0]
            left, right = (time if source in stacks else "" for source in node.inputs)
            return ops.Dot(left + op.left, right + op.right, time + op.out)(*operands)
        for index, source in enumerate(node.inputs):
            if source in stacks:
                shape = (operands[index].shape[0], *[1] * (node.rank - source.rank), *source.shape)
                operands[index] = reshape(operands[index], shape)
        return op(*operands)


def batch_products(loop: Node) -> list[Node] | None:
    """Return the results of a scan with such products moved out, or None if it has none."""
    op, body = loop.op, loop.op.body
    carried, slices, fixed = op.split(body.inputs)
    carries, sequences, invariants = op.split(loop.inputs)
    given = dict(zip(slices, sequences, strict=True))
    steps = _AllSteps(op, dict(zip(fixed, invariants, strict=True)), given)

    before: set[Node] = set()
    for node in body.nodes:
        if steps.can_make(node, steps.stacks):
            steps.make(node)
            follows = any(x in before and x.shape == node.shape for x in node.inputs)
            if follows or isinstance(node.op, ops.Dot):  # A bias joins the product's kernel.
                before.add(node)

    recurrent = set(ancestors(body.outputs[: op.carries], before.__contains__))
    wanted, known = body.outputs[op.carries :], set(steps.stacks)
    behind, staying = [], []
    for node in (*carried, *fixed, *body.nodes):
        if node not in known and node not in recurrent and steps.can_make(node, known):
            behind.append(node)
            known.add(node)
        elif node not in known and node in wanted:
            staying.append(node)
            known.add(node)
    needed = set(ancestors(wanted, set(staying).__contains__))
    behind = [node for node in behind if node in needed]
    if not before and not any(isinstance(node.op, ops.Dot) for node in behind):
        return None

    outputs = [*body.outputs[: op.carries], *staying]
    used = ancestors(outputs, before.__contains__)
    stepped = [node for node in used if node in before or node in given]
    lean = Graph.between([*carried, *stepped, *fixed], outputs)
    scan = ops.Scan(lean, op.length, op.carries, len(stepped), op.reverse)
    results = scan(*carries, *map(steps.stacks.__getitem__, stepped), *invariants).results()
    steps.stacks.update(zip(staying, results[op.carries :], strict=True))
    for node in behind:
        steps.make(node)
    return [*results[: op.carries], *map(steps.stacks.__getitem__, wanted)]
