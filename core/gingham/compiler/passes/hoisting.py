"""Move work that needs only invariant inputs, such as weights, out of a step or a loop."""

from __future__ import annotations

from collections.abc import Iterable

from gingham.compiler.lowered import Anchor, Assemble, Copy, Shifted, Strided
from gingham.core import dtypes, ops
from gingham.core.extents import example_of, is_open
from gingham.core.ops import Fusion, Graph, Node
from gingham.core.ops.callback import Callback
from gingham.core.ops.filling import Filler


class Invariance:
    """Which nodes follow from the invariant inputs alone. Ask about a node after its inputs."""

    def __init__(self, inputs: Iterable[Node], in_loop: bool = False) -> None:
        self._in_loop = in_loop
        self._invariant = set(inputs)
        self._constant: set[Node] = set()

    def note(self, node: Node) -> None:
        if not all(map(self.holds_for, node.inputs)) or (not self._in_loop and _is_open(node)):
            return  # All sizes share what a step is rid of.
        # A loop is rid of host ops too, and of tables made from constants. A step is not: it would
        # hold them for good.
        is_costly = node.op.fusion is Fusion.HOST or isinstance(
            node.op, Anchor | Assemble | ops.Reduce
        )
        if self._in_loop and is_costly:
            self._invariant.add(node)
        elif self._constant.issuperset(node.inputs) and not isinstance(node.op, Callback):
            self._constant.add(node)
        elif _is_worth_keeping(node):
            self._invariant.add(node)

    def holds_for(self, node: Node) -> bool:
        return node in self._invariant or node in self._constant

    def is_movable(self, node: Node) -> bool:
        return node in self._invariant


def _is_open(node: Node) -> bool:
    return is_open([node.size]) or Filler(node.op).is_open


def _is_worth_keeping(node: Node) -> bool:
    """Whether to hold the result for good: not if it undoes quantization, or repeats its input."""
    if isinstance(node.op, Copy) or node.op.fusion is Fusion.HOST:
        return False
    if isinstance(node.op, Shifted):
        return example_of(node.size) <= example_of(node.inputs[0].size)
    if node.op.fusion is Fusion.ELEMENTWISE and any(map(_is_codes, node.inputs)):
        return False
    if isinstance(node.op, ops.Cast):
        return dtypes.itemsize(node.dtype) <= 2 * dtypes.itemsize(node.inputs[0].dtype)
    if node.op.fusion is Fusion.ELEMENTWISE:
        return example_of(node.size) <= max(_stored_size(source) for source in node.inputs)
    return True


def _is_codes(node: Node) -> bool:
    return node.dtype in ("int8", "uint8") and node.rank > 1


def _stored_size(node: Node) -> int:
    sources = node.inputs if isinstance(node.op, Strided) else ()
    return min(example_of(each.size) for each in (node, *sources))


def hoist(graph: Graph, invariant: list[Node], in_loop: bool = False) -> tuple[Graph, list[Node]]:
    """Return the graph of what can be computed from `invariant` beforehand, and those nodes."""
    invariance = Invariance(invariant, in_loop)
    for node in graph.nodes:
        invariance.note(node)
    wanted = list(graph.outputs)
    for node in graph.nodes:
        if not invariance.is_movable(node):
            wanted += node.inputs
    moved: dict[Node, None] = {}
    for node in filter(invariance.is_movable, wanted):
        while isinstance(node.op, Strided):  # A view costs nothing where it is.
            node = node.inputs[0]
        if node.inputs:
            moved[node] = None
    return Graph(invariant, moved), list(moved)
