"""Check a trace with open extents against a plain one, since Python may tell the two apart."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

import numpy as np

from gingham.core.ops import Fusion, Graph, Node, Op, Pad, Slice
from gingham.core.ops.callback import Callback
from gingham.core.ops.control import CustomGradient, HigherOrder
from gingham.core.ops.graph import run_reference
from gingham.errors import TracingError
from gingham.tensor.sizes import MOST_NUMBERS
from gingham.tensor.storage import Storage
from gingham.transforms.compiled import Traced

_Known = np.ndarray | int
"""A small constant, or else the number of a computation."""


def require_agreement(filled: Traced, plain: Traced | None) -> None:
    """`filled` is the open trace at the sizes of `plain`. With none, it is only looked over."""
    if _calls_back(filled.graph):
        raise TracingError("a callback's Python may hold a size.")
    if plain is None:
        return
    numbering = _Numbering({*filled.constants} & {*plain.constants})
    expected = numbering.outputs_of(plain)
    numbering.new.clear()
    if (
        numbering.outputs_of(filled) != expected
        or (filled.writes, filled.structure) != (plain.writes, plain.structure)
        or not all(map(_are_equal, filled.results, plain.results))
    ):
        place = "".join(f", at {x.origin or 'the op'} ({x.op.name})" for x in numbering.new[:1])
        raise TracingError(
            f"its Python does something else when a size is not a true int{place}. It may test "
            "`type(n) is int`, or make a NumPy array from a shape."
        )


def _calls_back(graph: Graph) -> bool:
    def bodies(op: Op) -> Sequence[Graph]:
        if isinstance(op, CustomGradient):
            return [op.backward]
        return op.graphs if isinstance(op, HigherOrder) else []

    return any(
        isinstance(node.op, Callback) or any(map(_calls_back, bodies(node.op)))
        for node in graph.nodes
    )


def _are_equal(one: object, other: object) -> bool:
    """An object that compares only by identity, or a string, might hide a size."""
    return one is other or (type(one) is type(other) and (one == other) is True)


def _is_identity(node: Node) -> bool:
    """An open trace keeps a pad or a slice that does something only at other sizes."""
    is_forward = isinstance(node.op, Pad) or not any(node.op.starts)
    return is_forward and node.shape == node.inputs[0].shape


class _Numbering:
    """Gives equal computations one number. Small constants count by value, however made."""

    def __init__(self, shared: Collection[Storage]) -> None:
        """Both traces have the `shared` constants, which need not be read if they are large."""
        self._shared = shared
        self._numbers: dict[Hashable, int] = {}
        self.new: list[Node] = []
        """Those that were the first of their kind."""

    def outputs_of(self, traced: Traced) -> list[int]:
        constants = [self._constant(each) for each in traced.constants]
        states = [self._number(state) for state in (*traced.reads, *traced.writes)]
        count = len(traced.graph.inputs) - len(constants) - len(states)
        arguments = [self._number(("argument", n)) for n in range(count)]
        return self._outputs(traced.graph, [*arguments, *constants, *states])

    def _constant(self, storage: Storage) -> _Known:
        if storage.spec.size <= MOST_NUMBERS:
            return storage.array()
        return self._number(storage if storage in self._shared else storage.array())

    def _number(self, key: Hashable | np.ndarray) -> int:
        if isinstance(key, np.ndarray):
            key = key.dtype, key.shape, hash(key.tobytes())
        return self._numbers.setdefault(key, len(self._numbers))

    def _numbered(self, values: Sequence[_Known]) -> list[int]:
        return [x if type(x) is int else self._number(x) for x in values]

    def _outputs(self, graph: Graph, inputs: Sequence[_Known]) -> list[int]:
        known = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            known[node] = self._node(node, [known[source] for source in node.inputs])
        return self._numbered([known[node] for node in graph.outputs])

    def _body(self, graph: Graph) -> tuple[int, ...]:
        inputs = [self._number(("inner", n)) for n in range(len(graph.inputs))]
        return tuple(self._outputs(graph, inputs))

    def _node(self, node: Node, given: list[_Known]) -> _Known:
        op = node.op
        if isinstance(op, Pad | Slice) and _is_identity(node):
            return given[0]
        if isinstance(op, HigherOrder):
            op = op.with_graphs(*[Graph((), ())] * len(op.graphs)), *map(self._body, op.graphs)
        elif isinstance(op, CustomGradient):
            op = CustomGradient, op.results, self._body(op.backward)
        is_small = node.dtype and node.size <= MOST_NUMBERS and node.op.fusion is not Fusion.HOST
        if is_small and all(isinstance(each, np.ndarray) for each in given):
            return run_reference(node, given)
        if (key := (op, *self._numbered(given))) not in self._numbers:
            self.new.append(node)
        return self._number(key)
