"""Loops, branches and the other ops that hold a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.ops.autodiff import Termwise, gradient_terms, or_zeros
from gingham.core.ops.backward import BackwardLoop, branch_gradient, step_gradient
from gingham.core.ops.contraction import Conv, Dot
from gingham.core.ops.elementwise import Add, Gradients, StopGradient, clamp, select
from gingham.core.ops.graph import Graph, ancestors, substitute
from gingham.core.ops.node import (
    REGISTRY,
    Batch,
    Fusion,
    Node,
    Op,
    Result,
    Spec,
    parameter,
    register_op,
)
from gingham.core.ops.tangents import push_forward
from gingham.core.ops.terms import Term, Terms, joined
from gingham.core.ops.views import Broadcast, Reshape, move_axis, zeros_like
from gingham.errors import GradientError, ShapeError

Upstreams = list[Node | None]
Tangents = list[Node | None]


def _require_specs(what: str, given: Sequence[Node], expected: Sequence[Node]) -> None:
    if [node.spec for node in given] != [node.spec for node in expected]:
        found, wanted = (", ".join(str(n.spec) for n in nodes) for nodes in (given, expected))
        raise ShapeError(f"{what} must be ({wanted}), but are ({found}).")


def _present(nodes: Sequence[Node | None]) -> list[Node]:
    return [node for node in nodes if node is not None]


def _aligned_with(template: Sequence[Node | None], nodes: Iterable[Node]) -> Tangents:
    """Undo `_present`: put `nodes` where `template` has its own."""
    remaining = iter(nodes)
    return [None if each is None else next(remaining) for each in template]


def _body_tangents(body: Graph, given: Tangents, carries: int = 0) -> tuple[Tangents, Tangents]:
    """Return parameters for the tangents of a body's inputs, and the tangents of its outputs."""
    seeds = [t and parameter(node.spec) for node, t in zip(body.inputs, given, strict=True)]
    while True:  # A carry has a tangent if any step gives it one.
        found = push_forward(body.outputs, seeds, body.inputs)
        gained = [index for index in range(carries) if found[index] and not seeds[index]]
        if not gained:
            kept = _loop_tangents(seeds[:carries], found[:carries], body.inputs[:carries])
            return seeds, kept + found[carries:]
        for index in gained:
            seeds[index] = parameter(body.inputs[index].spec)


def _loop_tangents(seeds: Tangents, given: Tangents, inputs: Sequence[Node]) -> Tangents:
    """Return a tangent wherever there is a seed. A carry may have none at first, or at last."""
    return [seed and start for seed, start in zip(seeds, or_zeros(given, inputs), strict=True)]


def _varying_in_loop(batch: Batch, body: Graph, inputs: Sequence[Node], carries: int) -> list[bool]:
    """Return which inputs vary from row to row. A carry does if any step makes it."""
    varying = list(map(batch.varies, inputs))
    while True:
        outputs = batch.graph(body, varying).outputs
        gained = [i for i in range(carries) if outputs[i].rank > inputs[i].rank and not varying[i]]
        if not gained:
            return varying
        for index in gained:
            varying[index] = True


def _loop_operands(batch: Batch, inputs: Sequence[Node], varying: Sequence[bool]) -> list[Node]:
    pairs = zip(inputs, varying, strict=True)
    return [batch.stacked(node) if varies else batch[node] for node, varies in pairs]


@dataclass(frozen=True)
class HigherOrder(Op):
    """An op that holds graphs, which compiler passes reach through these methods."""

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,)  # type: ignore[attr-defined]

    def with_graphs(self, *graphs: Graph) -> HigherOrder:
        return replace(self, body=graphs[0])  # type: ignore[call-arg]

    def work(self, result: Node) -> int:
        return max(graph.work for graph in self.graphs)


@register_op
@dataclass(frozen=True)
class Scan(HigherOrder, Termwise):
    """Run `body` `length` times. Build it with `scan`, which keeps what the gradient needs.

    The inputs are the carries, then the sequences, whose first axis is stepped through, then the
    invariants. The results are the last carries, then the body's other outputs, stacked.
    """

    body: Graph
    length: int
    carries: int
    sequences: int
    reverse: bool = False

    def split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Part the inputs of the op, or of its body, into carries, sequences and invariants."""
        middle = self.carries + self.sequences
        return [*inputs[: self.carries]], [*inputs[self.carries : middle]], [*inputs[middle:]]

    def infer(self, *inputs: Node) -> list[Spec]:
        carried, stacked = self.body.outputs[: self.carries], self.body.outputs[self.carries :]
        _require_specs("The values that a loop carries on", carried, inputs[: self.carries])
        for sequence in self.split(inputs)[1]:
            if sequence.shape[:1] != (self.length,):
                raise ShapeError(f"A scan of {self.length} steps got the shape {sequence.shape}.")
        stacks = [Spec((self.length, *node.shape), node.dtype) for node in stacked]
        return [node.spec for node in carried] + stacks

    def reference(self, *arrays: np.ndarray) -> list[np.ndarray]:
        carries, sequences, invariants = self.split(arrays)
        stacks = [
            np.empty((self.length, *node.shape), dtypes.numpy_dtype(node.dtype))
            for node in self.body.outputs[self.carries :]
        ]
        for step in range(self.length)[:: -1 if self.reverse else 1]:
            slices = [sequence[step, ...] for sequence in sequences]
            outputs = self.body.evaluate([*carries, *slices, *invariants])
            carries = outputs[: self.carries]
            for stack, output in zip(stacks, outputs[self.carries :], strict=True):
                stack[step] = output
        return carries + stacks

    def work(self, result: Node) -> int:
        return self.length * self.body.work

    def gradient_terms(self, upstream: list[Terms], result: Node, *inputs: Node) -> list[Terms]:
        body, count = self.body, self.carries
        if not self.length:
            return [*upstream[:count], *[[] for _ in inputs[count:]]]
        carries, slices, parameters = self.split(body.inputs)
        _, sequences, outside = self.split(inputs)
        # What no step changes, such as a weight's cast, is differentiated once, after the loop.
        fixed = invariant_nodes(body, parameters)
        invariants = [node for node in ancestors(body.outputs, fixed.__contains__) if node in fixed]
        sources = [Reshape(x.shape)(x) for x in outside]  # Distinct, even if two inputs are one.
        operands = substitute(invariants, dict(zip(parameters, sources, strict=True)))
        stacks = dict(zip(slices, sequences, strict=True))
        for index, node in enumerate(body.outputs[count:], count):
            if node not in invariants:
                stacks.setdefault(node, Result(index)(result))

        seeds, terms = step_gradient(body, count, upstream, [*carries, *slices, *invariants])
        to_carries, to_slices, to_invariants = self.split(terms)
        loop = BackwardLoop(self.length, stacks, dict(zip(invariants, operands, strict=True)))
        for seed, given in zip(seeds[count:], upstream[count:], strict=True):
            if seed is not None:
                loop.feed(seed, given)
        stepped = [*map(loop.carried, seeds, upstream, to_carries), *map(loop.stacked, to_slices)]
        sums = list(map(loop.summed, to_invariants, invariants))

        def forward(nodes: list[Node]) -> list[Node]:  # Pruning makes it one loop with this one.
            again = Graph(body.inputs, [*body.outputs[:count], *nodes])
            return scan(again, *self.split(inputs), self.length, self.reverse)[count:]

        loop.build(
            body, count, forward, partial(scan, length=self.length, reverse=not self.reverse)
        )
        after = gradient_terms(operands, [finish() for finish in sums], sources)
        return [finish() for finish in stepped] + after

    def tangent(self, tangents: Tangents, result: Node, *inputs: Node) -> Tangents:
        seeds, found = _body_tangents(self.body, tangents, self.carries)
        given = _loop_tangents(seeds, tangents, inputs)

        def paired(values: Sequence[Node], slopes: Tangents) -> list[list[Node]]:
            groups = zip(self.split(values), self.split(slopes), strict=True)
            return [[*own, *_present(others)] for own, others in groups]

        carried, slices, fixed = paired(self.body.inputs, seeds)
        outputs = [*self.body.outputs[: self.carries], *_present(found)]
        carries, sequences, invariants = paired(inputs, given)
        body = Graph(carried + slices + fixed, outputs)
        results = scan(body, carries, sequences, invariants, self.length, self.reverse)
        return _aligned_with(found, results[self.carries :])

    def vectorize(self, batch: Batch, result: Node, *inputs: Node) -> list[Node]:
        varying = _varying_in_loop(batch, self.body, inputs, self.carries)
        body = batch.graph(self.body, varying, varying[: self.carries])
        carries, sequences, invariants = self.split(_loop_operands(batch, inputs, varying))
        stepped = zip(sequences, self.split(varying)[1], strict=True)
        sequences = [move_axis(node, 0, 1) if varies else node for node, varies in stepped]
        results = scan(body, carries, sequences, invariants, self.length, self.reverse)
        for index in range(self.carries, len(results)):
            if results[index].rank > len(result.spec[index].shape):
                results[index] = move_axis(results[index], 1, 0)
        return results


def invariant_nodes(body: Graph, invariants: Iterable[Node]) -> set[Node]:
    """Return some inputs of a loop's body, and all that follows from them and constants alone.

    Broadcasts and plain constants are left out, since they cost less than their values would.
    """
    fixed, free = set(invariants), set[Node]()
    for node in body.nodes:
        if fixed.issuperset(node.inputs):
            fixed.add(node)
        cheap = node.op.fusion in (Fusion.VIEW, Fusion.ELEMENTWISE) and free.issuperset(node.inputs)
        if cheap or not node.inputs or isinstance(node.op, Broadcast):
            free.add(node)
    return fixed - free


def _summed_products(nodes: list[Node]) -> list[Node]:
    """Return each product among `nodes`, with whatever is only ever added to it."""
    users = Counter(source for node in nodes for source in node.inputs)
    ends: dict[Node, None] = {}
    for node in nodes:
        terms = [source for source in node.inputs if source in ends and users[source] == 1]
        if isinstance(node.op, Dot | Conv):
            ends[node] = None
        elif isinstance(node.op, Add) and terms and terms[0].shape == node.shape:
            ends = {end: None for end in (*ends, node) if end not in terms}
    return list(ends)


def scan(
    body: Graph,
    carries: Sequence[Node],
    sequences: Sequence[Node],
    invariants: Sequence[Node],
    length: int,
    reverse: bool = False,
) -> list[Node]:
    """Apply `Scan`, made to stack its carries and products too, which its gradient needs.

    If no gradient is taken, the compiler drops them again.
    """
    shell = Scan(body, length, len(carries), len(sequences), reverse)
    carried, _, inner_invariants = shell.split(body.inputs)
    fixed = invariant_nodes(body, inner_invariants)
    saved = carried + _summed_products([node for node in body.nodes if node not in fixed])
    extra = [node for node in dict.fromkeys(saved) if node not in body.outputs[len(carries) :]]
    op = shell.with_graphs(Graph(body.inputs, [*body.outputs, *extra]))
    return op(*carries, *sequences, *invariants).results()[: len(body.outputs)]


@register_op
@dataclass(frozen=True)
class While(HigherOrder):
    """Run `body` for as long as the first carry, a bool scalar, is true.

    The inputs are the carries, then the invariants. The results are the last carries.
    """

    body: Graph

    @property
    def carries(self) -> int:
        return len(self.body.outputs)

    def infer(self, *inputs: Node) -> list[Spec]:
        _require_specs(
            "The values that a loop carries on", self.body.outputs, inputs[: self.carries]
        )
        if inputs[0].spec != Spec((), "bool"):
            raise ShapeError(f"A loop's condition must be one bool, but is {inputs[0].spec}.")
        return [node.spec for node in self.body.outputs]

    def reference(self, *arrays: np.ndarray) -> list[np.ndarray]:
        carries = list(arrays[: self.carries])
        while carries[0]:
            carries = self.body.evaluate([*carries, *arrays[self.carries :]])
        return carries

    def gradient(self, upstream: Upstreams, result: Node, *inputs: Node) -> Gradients:
        raise GradientError(
            "A compiled while_loop has no gradient, since its number of steps is not known. "
            "Use scan or fori_loop, or give maximum_iterations as a Python int."
        )

    def tangent(self, tangents: Tangents, result: Node, *inputs: Node) -> Tangents:
        seeds, found = _body_tangents(self.body, tangents, self.carries)
        given = _loop_tangents(seeds, tangents, inputs)

        def paired(values: Sequence[Node], slopes: Tangents) -> list[list[Node]]:
            groups = slice(self.carries), slice(self.carries, None)
            return [[*values[group], *_present(slopes[group])] for group in groups]

        carried, fixed = paired(self.body.inputs, seeds)
        body = Graph(carried + fixed, [*self.body.outputs, *_present(found)])
        return _aligned_with(found, while_loop(body, *paired(inputs, given))[self.carries :])

    def vectorize(self, batch: Batch, result: Node, *inputs: Node) -> list[Node]:
        body, count = self.body, self.carries
        varying = _varying_in_loop(batch, body, inputs, count)
        if varying[0]:  # A row that has finished keeps its values while the others go on.
            kept = map(partial(select, body.inputs[0]), body.outputs, body.inputs)
            body, varying[:count] = Graph(body.inputs, kept), [True] * count
        body = batch.graph(body, varying, varying[:count])
        operands = _loop_operands(batch, inputs, varying)
        if not varying[0]:
            return while_loop(body, operands[:count], operands[count:])
        any_row = REGISTRY["reduce"]("max", (0,))  # type: ignore[call-arg]
        goes_on = parameter(inputs[0].spec)
        body = Graph([goes_on, *body.inputs], [any_row(body.outputs[0]), *body.outputs])
        return while_loop(body, [any_row(operands[0]), *operands[:count]], operands[count:])[1:]


def while_loop(body: Graph, carries: Sequence[Node], invariants: Sequence[Node]) -> list[Node]:
    return While(body)(*carries, *invariants).results()


@register_op
@dataclass(frozen=True)
class Case(HigherOrder, Termwise):
    """Run the branch that the first input, an int32 scalar, picks, or the nearest there is."""

    branches: tuple[Graph, ...]

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.branches

    def with_graphs(self, *graphs: Graph) -> Case:
        return Case(graphs)

    def infer(self, index: Node, *operands: Node) -> list[Spec]:
        if index.spec != Spec((), "int32"):
            raise ShapeError(f"A branch is chosen by one value, but got {index.spec}.")
        for branch in self.branches[1:]:
            _require_specs("The results of every branch", branch.outputs, self.branches[0].outputs)
        return [node.spec for node in self.branches[0].outputs]

    def reference(self, index: np.ndarray, *operands: np.ndarray) -> list[np.ndarray]:
        return self.branches[min(max(int(index), 0), len(self.branches) - 1)].evaluate(operands)

    def gradient_terms(
        self, upstream: list[Terms], result: Node, index: Node, *operands: Node
    ) -> list[Terms]:
        def run(branches: Sequence[Graph], inputs: Sequence[Node]) -> list[Node]:
            return Case(tuple(branches))(index, *inputs).results()

        return [[], *branch_gradient(self.branches, upstream, operands, run)]

    def tangent(self, tangents: Tangents, result: Node, index: Node, *operands: Node) -> Tangents:
        pushed = [_body_tangents(branch, tangents[1:]) for branch in self.branches]
        columns = zip(*[found for _, found in pushed], strict=True)
        moving = [next(filter(None, column), None) for column in columns]
        branches = []
        for branch, (seeds, found) in zip(self.branches, pushed, strict=True):
            outputs = [own or zeros_like(m) for own, m in zip(found, moving, strict=True) if m]
            branches.append(Graph([*branch.inputs, *_present(seeds)], outputs))
        chosen = Case(tuple(branches))(index, *operands, *_present(tangents))
        return _aligned_with(moving, chosen.results())

    def vectorize(
        self, batch: Batch, result: Node, index: Node, *operands: Node
    ) -> list[Node] | None:
        if not batch.varies(index):
            varying, stacked = list(map(batch.varies, operands)), [True] * len(result.spec)
            branches = tuple([batch.graph(each, varying, stacked) for each in self.branches])
            return Case(branches)(batch[index], *[batch[node] for node in operands]).results()
        # Every row takes every branch only where that is cheap, and is sure to end.
        nodes = [node for branch in self.branches for node in branch.nodes if node.inputs]
        if not all(node.op.fusion in (Fusion.ELEMENTWISE, Fusion.VIEW) for node in nodes):
            return None
        number = clamp(index, 0, len(self.branches) - 1)
        results = [zeros_like(node) for node in self.branches[0].outputs]
        for position, branch in enumerate(self.branches):
            taken = number.equals(position)
            # This keeps a NaN in the gradient of a branch that is not taken from spreading.
            guarded = [select(taken, node, StopGradient()(node)) for node in operands]
            results = list(map(partial(select, taken), branch.inline(*guarded), results))
        return batch.follow(results)


@register_op
class Barrier(Termwise):
    """Its inputs, unchanged, but hidden from the compiler until all of them are ready."""

    def infer(self, *inputs: Node) -> list[Spec]:
        return [node.spec for node in inputs]

    def reference(self, *arrays: np.ndarray) -> list[np.ndarray]:
        return list(arrays)

    def gradient_terms(self, upstream: list[Terms], result: Node, *inputs: Node) -> list[Terms]:
        return upstream

    def tangent(self, tangents: Tangents, result: Node, *inputs: Node) -> Tangents:
        return tangents

    def vectorize(self, batch: Batch, result: Node, *inputs: Node) -> list[Node]:
        return self(*[batch[node] for node in inputs]).results()


@register_op
@dataclass(frozen=True)
class Remat(HigherOrder, Termwise):
    """Run `body`, and again for the gradient instead of keeping what it computed on the way."""

    body: Graph

    def infer(self, *inputs: Node) -> list[Spec]:
        return [node.spec for node in self.body.outputs]

    def reference(self, *arrays: np.ndarray) -> list[np.ndarray]:
        return self.body.evaluate(arrays)

    def decompose(self, *inputs: Node) -> list[Node]:
        return self.body.inline(*inputs)

    def gradient_terms(self, upstream: list[Terms], result: Node, *inputs: Node) -> list[Terms]:
        given = list(map(joined, upstream))
        hidden = Barrier()(*inputs, *[term.value for term in given if term]).results()
        sources, values = hidden[: len(inputs)], iter(hidden[len(inputs) :])
        seeds = [[Term(next(values), term.when)] if term else [] for term in given]
        return gradient_terms(self.body.inline(*sources), seeds, sources)

    def tangent(self, tangents: Tangents, result: Node, *inputs: Node) -> Tangents:
        seeds, found = _body_tangents(self.body, tangents)
        body = Graph([*self.body.inputs, *_present(seeds)], _present(found))
        return _aligned_with(found, Remat(body)(*inputs, *_present(tangents)).results())

    def vectorize(self, batch: Batch, result: Node, *inputs: Node) -> list[Node]:
        body = batch.graph(self.body, list(map(batch.varies, inputs)))
        return Remat(body)(*[batch[node] for node in inputs]).results()


@register_op
@dataclass(frozen=True)
class CustomGradient(Op):
    """The first `results` inputs, unchanged, with the gradient that `backward` computes.

    The next inputs are the arguments that get a gradient, one for each output of `backward`. The
    rest are what `backward` takes after the upstream gradients.
    """

    backward: Graph
    results: int

    def infer(self, *inputs: Node) -> list[Spec]:
        return [node.spec for node in inputs[: self.results]]

    def reference(self, *arrays: np.ndarray) -> list[np.ndarray]:
        return list(arrays[: self.results])

    def decompose(self, *inputs: Node) -> list[Node]:
        return list(inputs[: self.results])

    def gradient(self, upstream: Upstreams, result: Node, *inputs: Node) -> Gradients:
        saved = inputs[self.results + len(self.backward.outputs) :]
        gradients = self.backward.inline(*or_zeros(upstream, inputs[: self.results]), *saved)
        return *[None] * self.results, *gradients, *[None] * len(saved)

    def vectorize(self, batch: Batch, result: Node, *inputs: Node) -> list[Node]:
        own = self.results + len(self.backward.outputs)
        saved = inputs[own:]
        varying = [True] * self.results + list(map(batch.varies, saved))
        backward = batch.graph(self.backward, varying, [True] * len(self.backward.outputs))
        operands = *map(batch.stacked, inputs[:own]), *[batch[node] for node in saved]
        return replace(self, backward=backward)(*operands).results()
