"""Build the loops and branches that run backward, for the gradients of `Scan` and `Case`.

Both keep track of which values have a path to the loss, and neither copies or adds a whole array
where the body touches only a few of its rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial

from gingham.core import dtypes
from gingham.core.ops.autodiff import gradient_terms
from gingham.core.ops.contraction import Dot
from gingham.core.ops.graph import Graph, ancestors
from gingham.core.ops.indexing import window_positions
from gingham.core.ops.node import REGISTRY, Node, Parameter, Spec, constant, parameter
from gingham.core.ops.terms import (
    Patch,
    Term,
    Terms,
    anywhere,
    dense_and_patches,
    either,
    guarded,
    is_guard,
    is_sparse,
    joined,
    total,
)
from gingham.core.ops.views import Reshape, full, move_axis, reshape, zeros_like

Loop = Callable[[Graph, Sequence[Node], Sequence[Node], Sequence[Node]], list[Node]]
"""Runs a body on carries, sequences and invariants."""
Choice = Callable[[Sequence[Graph], Sequence[Node]], list[Node]]
"""Runs one of some branches on operands."""

_FLAG = Spec((), "bool")


def _seed(spec: Spec, is_conditional: bool) -> Term:
    """Return the parameters that stand for an upstream term inside a body."""
    return Term(parameter(spec), parameter(_FLAG) if is_conditional else None)


def _listed(seeds: Sequence[Term | None]) -> list[Terms]:
    return [[] if seed is None else [seed] for seed in seeds]


def _flag(terms: Terms) -> Node:
    return anywhere(either(terms)) or constant(True, "bool")


def _values(terms: Terms) -> list[Node]:
    return [term.value for term in terms]


def excerpts(
    body: Graph, arrays: Sequence[Node], outputs: Sequence[Node], known: Collection[Node] = ()
) -> list[Node]:
    """Return a few small values that spare a backward body from being given whole `arrays`.

    They are what `outputs` read of those inputs of the forward `body`, before or after updates.
    """
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    forward, backward, ends = set(body.inputs), set[Node](), set(outputs)
    for node in ancestors(outputs, known.__contains__):
        is_seed = isinstance(node.op, Parameter) and node not in forward
        if is_seed or not backward.isdisjoint(node.inputs):
            backward.add(node)
        for source in () if node in known else node.inputs:
            users[source].append(node)

    def read_from(array: Node) -> list[Node] | None:
        found: list[Node] = []
        pending, seen = [array], {array}
        while pending:
            node = pending.pop()
            if node in ends or not backward.isdisjoint(users[node]):
                return None
            for user in [user for user in dict.fromkeys(users[node]) if user not in seen]:
                seen.add(user)
                if user.has_several_results or not is_sparse(user.size, array.size):
                    pending.append(user)
                elif user.size:
                    found += read_from(user) or [user]
        return found if is_sparse(sum(node.size for node in found), array.size) else None

    return list({node: None for array in arrays for node in read_from(array) or ()})


def step_gradient(
    body: Graph, carries: int, upstream: Sequence[Terms], sources: Sequence[Node]
) -> tuple[list[Term | None], list[Terms]]:
    """Return a seed for each output of a loop's body that needs one, and the sources' terms."""
    floats = [index for index in range(carries) if dtypes.is_float(body.inputs[index].dtype)]
    live = {index for index, terms in enumerate(upstream) if terms}
    while True:
        needed = set(ancestors([body.outputs[index] for index in live]))
        read = {index for index in floats if body.inputs[index] in needed}
        if read <= live:
            break
        live |= read
    # A carry may lead to the loss from the last step alone, or from all but the last.
    sure = {i for i in live if (i in read or i >= carries) and either(upstream[i]) is None}
    while True:
        seeds = [
            _seed(node.spec, index not in sure) if index in live else None
            for index, node in enumerate(body.outputs)
        ]
        terms = gradient_terms(body.outputs, _listed(seeds), sources)
        doubted = {index for index in sure if index < carries and either(terms[index]) is not None}
        if not doubted:
            return seeds, terms
        sure -= doubted


class BackwardLoop:
    """Gathers the backward loop of a scan. `stacks` maps a value in a step to all steps' values.

    Each method takes terms of one step. What it returns gives those of the whole loop, once built.
    """

    def __init__(self, length: int, stacks: dict[Node, Node], invariants: dict[Node, Node]) -> None:
        self._length, self._stacks, self._invariants = length, stacks, invariants
        self._carries: dict[Node, tuple[Node, Node]] = {}  # From inside to first and following.
        self._stacked: list[Node] = []
        self._last: dict[Node, Node] = {}

    def feed(self, seed: Term, upstream: Terms) -> None:
        """Give a stacked result's upstream to the steps."""
        self._stacks[seed.value] = total(_values(upstream)) or seed.value
        if seed.when is not None:
            self._invariants[seed.when] = _flag(upstream)

    def carried(self, seed: Term | None, upstream: Terms, terms: Terms) -> Callable[[], Terms]:
        if seed is None:
            return list
        zeros = zeros_like(seed.value)
        ends = total(_values(upstream)) or zeros, total(_values(terms)) or zeros
        self._carries[seed.value] = ends
        if seed.when is not None:
            self._carries[seed.when] = _flag(upstream), _flag(terms)
        when = either(terms) and seed.when
        return lambda: [Term(self._last[seed.value], when and self._last[when])] if terms else []

    def stacked(self, terms: Terms) -> Callable[[], Terms]:
        if (term := joined(terms)) is None:
            return list
        self._stacked.append(term.value)
        flags, shape = self._flags(terms), (self._length, *[1] * term.value.rank)
        return lambda: [
            Term(self._stacks[term.value], flags and reshape(self._stacks[flags], shape))
        ]

    def summed(self, terms: Terms, like: Node) -> Callable[[], Terms]:
        """Products, reductions and a few patches are left for one large op after the loop."""
        if not terms:
            return list
        parts: list[Callable[[], Node]] = []
        rest = []
        for value in _values(terms):
            patch = Patch.of(value)
            if patch and is_sparse(patch.values.size * self._length, like.size):
                parts.append(self._all_patches(patch, like))
            elif whole := self._all_products(value):
                parts.append(whole)
            else:
                rest.append(value)
        if rest:
            running = parameter(like.spec)
            self._carries[running] = zeros_like(like), total([running, *rest]) or running
            parts.append(lambda: self._last[running])
        flags = self._flags(terms)
        return lambda: [Term(part(), flags and anywhere(self._stacks[flags])) for part in parts]

    def _flags(self, terms: Terms) -> Node | None:
        if (when := anywhere(either(terms))) is not None:
            self._stacked.append(when)
        return when

    def _all_patches(self, patch: Patch, like: Node) -> Callable[[], Node]:
        shape, axis, values, where = patch
        if axis is None:
            shape, axis, where = (like.size,), 0, (window_positions(shape, values.shape, where),)
        self._stacked += [values, *where]

        def whole() -> Node:
            stacked = move_axis(self._stacks[values], 0, axis)
            return Patch(shape, axis, stacked, (self._stacks[where[0]],)).added_to(zeros_like(like))

        return whole

    def _all_products(self, value: Node) -> Callable[[], Node] | None:
        core = value.inputs[0] if isinstance(value.op, Reshape) else value
        operands = core.inputs
        if _is_guarded_product(core):
            when, core, _ = operands
            # The older factor is the forward value, which may be infinite. The upstream is left as
            # it is, so that its other products can share its stack.
            forward = min(core.inputs, key=lambda factor: factor.serial)
            operands = tuple([guarded(x, when) if x is forward else x for x in core.inputs])
        op = core.op
        if isinstance(op, Dot):
            time = op.unused_labels()[0]
            op = Dot(time + op.left, time + op.right, op.out)
        elif op.name == "reduce" and op.kind == "sum":
            op = REGISTRY["reduce"]("sum", (0, *[axis + 1 for axis in op.axes]))  # type: ignore[call-arg]
        else:
            return None
        self._stacked += operands
        return lambda: reshape(op(*map(self._stacks.__getitem__, operands)), value.shape)

    def build(
        self, body: Graph, carries: int, forward: Callable[..., list[Node]], run: Loop
    ) -> None:
        """Make the loop. `forward(nodes)` gives all steps' values of further nodes of `body`."""
        stacks, invariants = self._stacks, self._invariants
        followers = [following for _, following in self._carries.values()]
        known = {*stacks, *invariants}
        if kept := excerpts(body, body.inputs[:carries], followers + self._stacked, known):
            stacks.update(zip(kept, forward(kept), strict=True))
        outputs = followers + [node for node in dict.fromkeys(self._stacked) if node not in stacks]
        used = set(ancestors(outputs, lambda node: node in stacks or node in invariants))
        stepped, fixed = ([node for node in each if node in used] for each in (stacks, invariants))
        results = run(
            Graph.between([*self._carries, *stepped, *fixed], outputs),
            [first for first, _ in self._carries.values()],
            [stacks[node] for node in stepped],
            [invariants[node] for node in fixed],
        )
        self._last = dict(zip(self._carries, results, strict=False))
        stacks.update(zip(outputs[len(followers) :], results[len(followers) :], strict=True))


def _is_guarded_product(node: Node) -> bool:
    if not is_guard(node):
        return False
    when, chosen, otherwise = node.inputs
    is_zero = otherwise.inputs[0].op == constant(0, node.dtype).op
    return is_zero and not when.rank and isinstance(chosen.op, Dot)


class _Results:
    """The results of a choice among branches. Each gives zeros for those of the others."""

    def __init__(self) -> None:
        self.columns: list[dict[int, Node]] = []
        self.values: list[Node] = []

    def add(self, column: dict[int, Node]) -> Callable[[], Node]:
        self.columns.append(column)
        position = len(self.columns) - 1
        return lambda: self.values[position]

    def of(self, branch: int) -> list[Node]:
        specs = [next(iter(column.values())).spec for column in self.columns]
        pairs = zip(self.columns, specs, strict=True)
        return [column.get(branch) or full(spec.shape, 0, spec.dtype) for column, spec in pairs]


def _leaving(results: _Results, like: Node, by_branch: Sequence[Terms]) -> Callable[[], Terms]:
    """Plan how one operand's terms leave the branches. A patch leaves as values and a place."""

    def rebuilt(patch: Patch, parts: list[Callable[[], Node]]) -> Node:
        values, *where = (part() for part in parts)
        return patch._replace(values=values, where=tuple(where)).added_to(zeros_like(like))

    parts: list[Callable[[], Node]] = []
    sums = {}
    for branch, terms in enumerate(by_branch):
        dense, patches = dense_and_patches(_values(terms))
        if (whole := total(dense)) is not None:
            sums[branch] = whole
        for patch in patches:
            columns = [results.add({branch: node}) for node in (patch.values, *patch.where)]
            parts.append(partial(rebuilt, patch, columns))
    if sums:
        parts.append(results.add(sums))
    is_conditional = parts and any(either(terms) is not None for terms in by_branch)
    when = results.add(dict(enumerate(map(_flag, by_branch)))) if is_conditional else None
    return lambda: [Term(part(), when and when()) for part in parts]


def branch_gradient(
    branches: Sequence[Graph], upstream: Sequence[Terms], operands: Sequence[Node], run: Choice
) -> list[Terms]:
    """Return the terms for each operand of a choice among `branches`."""
    given: dict[Node, Node] = {}
    seeds: list[Term | None] = []
    for terms in upstream:
        term = joined(terms)
        seeds.append(seed := term and _seed(term.value.spec, term.when is not None))
        if seed and term:
            given[seed.value] = term.value
            given |= {seed.when: _flag(terms)} if seed.when else {}
    found = [gradient_terms(each.outputs, _listed(seeds), each.inputs) for each in branches]
    results = _Results()
    plans = list(map(partial(_leaving, results), operands, zip(*found, strict=True)))
    if not results.columns:
        return [[] for _ in operands]

    outputs = [results.of(number) for number in range(len(branches))]
    kept = _Results()
    for number, branch in enumerate(branches):
        for node in excerpts(branch, branch.inputs, outputs[number]):
            kept.add({number: node})
    if kept.columns:
        forward = [Graph(each.inputs, kept.of(number)) for number, each in enumerate(branches)]
        kept.values = run(forward, operands)

    inputs = [[*each.inputs, *given, *kept.of(number)] for number, each in enumerate(branches)]
    used = [
        set(ancestors(ends, set(starts).__contains__))
        for starts, ends in zip(inputs, outputs, strict=True)
    ]
    outside = [*operands, *given.values(), *kept.values]
    taken = [
        position
        for position in range(len(outside))
        if any(starts[position] in needed for starts, needed in zip(inputs, used, strict=True))
    ]
    backward = [
        Graph.between([starts[position] for position in taken], ends)
        for starts, ends in zip(inputs, outputs, strict=True)
    ]
    results.values = run(backward, [outside[position] for position in taken])
    return [plan() for plan in plans]
