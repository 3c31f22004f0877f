"""Trace a function at many sizes of its open axes, and find which of those must be equal."""

from __future__ import annotations

import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gingham import ops
from gingham.errors import OnnxError, TracingError
from gingham.onnx.structure import Declared
from gingham.ops import Graph, Spec
from gingham.ops.graph import ancestors, substitute
from gingham.ops.pruning import prune
from gingham.tensor import State, Trace, as_tensor, flush
from gingham.tensor.context import context
from gingham.tensor.storage import Storage, Stored

Axis = tuple[int, int]
"""An input's position, and one of its axes."""
Sizes = dict[Axis, int]

# The first of these at which the function runs is its usual size. The larger leave more than one
# pixel after an image network's five halvings, and the smaller suit a short table of positions.
_USUAL_SIZES = (128, 96, 224, 256, 64, 32, 16, 8, 4)
_LARGER_SIZES = (256, 512)  # One of these takes over, if it leaves fewer axes with one element.
# Each range gives every open axis one more size. There are multiples of 32, for networks that take
# no others; one more than those, which is odd after every halving; and both far ends, so that a
# choice made by comparing a size shows.
_RANGES = (
    *[range(64, 321, 32)] * 3,
    range(65, 322, 32),
    *[range(40, 320)] * 3,
    range(17, 40),
    range(8, 17, 4),
    range(5, 16),
    range(2, 3),
    range(384, 513, 32),
    range(4096, 8193, 32),
)
_BATCH_RANGES = (range(2, 3), range(3, 8), range(9, 64, 2), range(96, 321, 32), range(4097, 8192))
_FEWEST_SIZES = 4  # A formula has up to two free numbers, and as many sizes again confirm it.
_MOST_SPLITS = 64  # Tries at parting one group of axes. All the subsets of six fit.

REMEDY = (
    "Give the axis a fixed size: in the model's Input, or as in "
    "input_signature=[keras.InputSpec(shape=(None, 64, 64, 3), dtype='float32')]."
)


class Sampler:
    def __init__(
        self,
        function: Callable[..., Mapping[str, Any]],
        inputs: Sequence[Declared],
        variable_names: Mapping[State, str],
    ) -> None:
        self._function, self._inputs, self._variable_names = function, inputs, variable_names
        self._error: Exception | None = None
        self.output_names: list[str] = []
        self.weight_names: dict[Storage, str] = {}
        shapes = [each.shape or () for each in inputs]
        axes = [(i, axis) for i, s in enumerate(shapes) for axis, n in enumerate(s) if n is None]
        self._usual, self._graph = self._find_usual(axes)
        firsts, others = [a for a in axes if not a[1]], [a for a in axes if a[1]]
        self._groups = [*self._parted(firsts), *self._parted(others)]
        self._passed_over: list[Graph] = []
        for size in _LARGER_SIZES if others else ():
            sizes, graph = self._nearest([size if g[0][1] else 8 for g in self._groups])
            if sum(_unit_axes(graph)) < sum(_unit_axes(self._graph)):
                self._usual, self._graph = sizes, graph

    @property
    def inputs(self) -> list[Declared]:
        """The inputs, with one name for each group of open axes."""
        names = {axis: self._name(group) for group in self._groups for axis in group}
        return [
            replace(x, shape=tuple([names.get((i, a), n) for a, n in enumerate(x.shape or ())]))
            for i, x in enumerate(self._inputs)
        ]

    def samples(self) -> Iterator[Graph]:
        """Yield traces in none of which an open axis has shrunk to one element."""
        seen = [self._usual]
        yield self._graph
        for wanted in self._wanted_sizes():
            sizes, graph = self._nearest(wanted, self._is_like_usual)
            if sizes not in seen:
                seen.append(sizes)
                yield graph
        for group in self._groups:
            if len(found := {sizes[group[0]] for sizes in seen}) < _FEWEST_SIZES:
                raise OnnxError(
                    f"Of the sizes tried for {self._describe(group[0])}, the model runs only at "
                    f"{sorted(found)}, so that axis cannot be left open. {REMEDY} The last "
                    f"failure was: {self._error}"
                )

    def small_traces(self) -> list[Graph]:
        """Return what `samples` leaves out: one element on each open axis, or near to that."""
        has_empty = _has_empty(self._graph)
        sizes, ones = self._nearest(
            [1] * len(self._groups), lambda g: has_empty or not _has_empty(g)
        )
        cheap = [g for g in self._passed_over if g.work <= self._graph.work and not _has_empty(g)]
        is_enough = max(sizes.values(), default=1) == 1 or not cheap
        return [ones] if is_enough else [ones, min(cheap, key=lambda graph: graph.work)]

    def _wanted_sizes(self) -> Iterator[list[int]]:
        draw = random.Random(0)
        choices = [_RANGES if group[0][1] else _BATCH_RANGES for group in self._groups]
        for turn in range(max(map(len, choices), default=0)):
            yield [draw.choice(each[turn % len(each)]) for each in choices]
        if _RANGES in choices:  # For a model that takes only multiples of some odd size.
            for turn in range(_FEWEST_SIZES - 1):
                yield [self._usual[g[0]] * (2 + (turn + i) % 4) for i, g in enumerate(self._groups)]

    def _name(self, group: list[Axis]) -> str:
        position, axis = group[0]
        is_batch = not axis and group is self._groups[0]
        return "batch" if is_batch else f"{self._inputs[position].name}_axis{axis}"

    def _describe(self, axis: Axis) -> str:
        return f"axis {axis[1]} of the input {self._inputs[axis[0]].name!r}"

    def _find_usual(self, axes: list[Axis]) -> tuple[Sizes, Graph]:
        errors = []
        for size in _USUAL_SIZES if any(axis for _, axis in axes) else _USUAL_SIZES[:1]:
            sizes = {axis: size if axis[1] else 8 for axis in axes}
            if (graph := self._try(sizes)) is not None:
                return sizes, graph
            errors.append(self._error)
        assert errors[0] is not None
        if not axes or isinstance(errors[0], OnnxError | TracingError):
            raise errors[0]
        listed = ", ".join(map(self._describe, axes))
        raise OnnxError(
            f"The model runs at none of the sizes tried for {listed}. "
            f"{REMEDY} The failure was: {errors[0]}"
        ) from errors[0]

    def _parted(self, axes: list[Axis]) -> list[list[Axis]]:
        """Return the smallest groups of `axes` whose size can change apart from the rest."""
        subsets = (c for n in range(1, len(axes) // 2 + 1) for c in itertools.combinations(axes, n))
        for subset in itertools.islice(subsets, _MOST_SPLITS):
            usual = self._usual[subset[0]]
            if any(
                self._try(self._usual | dict.fromkeys(subset, n))
                for n in (usual * 3 // 4, usual * 2)
            ):
                return [list(subset), *self._parted([a for a in axes if a not in subset])]
        return [axes] if axes else []

    def _nearest(
        self, wanted: list[int], accepts: Callable[[Graph], bool] = bool
    ) -> tuple[Sizes, Graph]:
        """Give each group its wanted size, or its usual one where the function fails at that."""
        changes = [dict.fromkeys(group, n) for group, n in zip(self._groups, wanted, strict=True)]
        everything = {axis: n for change in changes for axis, n in change.items()}
        sizes, graph = self._usual, self._graph
        for change in [everything, *changes] if len(changes) > 1 else changes:
            if sizes | change != sizes and (found := self._try(sizes | change)) and accepts(found):
                sizes, graph = sizes | change, found
        return sizes, graph

    def _is_like_usual(self, graph: Graph) -> bool:
        """An axis of one element can be dropped or broadcast, which changes a graph's form."""
        ours, usual = _unit_axes(graph), _unit_axes(self._graph)
        if len(ours) != len(usual) or sum(ours) <= sum(usual):
            return True
        self._passed_over.append(graph)
        return False

    def _try(self, sizes: Sizes) -> Graph | None:
        context.is_exporting = True
        try:
            with warnings.catch_warnings(action="ignore"):  # Of sizes that the user never chose.
                return self._trace(sizes)
        except Exception as error:  # A model may refuse a size in any way that it likes.
            self._error = error
            return None
        finally:
            context.is_exporting = False

    def _trace(self, sizes: Sizes) -> Graph:
        """Return a graph of the inputs alone, whose weights are `Stored` leaves."""
        flush()
        with Trace().running() as trace:
            arguments = []
            for position, each in enumerate(self._inputs):
                shape: Any = [sizes.get((position, a), n) for a, n in enumerate(each.shape or ())]
                arguments.append(trace.placeholder(Spec(tuple(shape), each.dtype or "float32")))
            inputs = [tensor.node for tensor in arguments]
            results = self._function(*arguments)
            outputs = [as_tensor(value).node for value in results.values()]
            written = trace.writes()
        needed, weights = set(ancestors(outputs)), {}
        for state, node in trace.reads.items():
            name = self._variable_names.get(state, "weight")
            if state in written and node in needed:
                raise OnnxError(
                    f"Each call of the model changes its variable {name!r}, as a stateful RNN or a "
                    "layer that draws random numbers does, and an ONNX file keeps no state. Make "
                    "the state, or the noise, an input of the model."
                )
            storage = state.read_now().computed()
            weights[node], self.weight_names[storage] = Stored(storage)(), name
        self.output_names = list(results)
        return prune(Graph(inputs, substitute(outputs, weights | {node: node for node in inputs})))


def _has_empty(graph: Graph) -> bool:
    return not all(node.size for node in graph.nodes)


def _unit_axes(graph: Graph) -> list[int]:
    """Count the axes of at most one element, around each op that no size makes needless."""
    lasting = ops.Conv | ops.Dot | ops.Reduce | ops.Windows | ops.Scan | ops.Composite
    nodes = [node for node in graph.nodes if isinstance(node.op, lasting)]
    return [sum(n < 2 for each in (node, *node.inputs) for n in each.shape) for node in nodes]
