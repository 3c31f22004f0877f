"""Loops, branches and the other ops that hold a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from gingham.core import ops
from gingham.core.ops import Graph, Node, Spec, control, views
from gingham.core.ops.elementwise import cast
from gingham.core.ops.node import constant, parameter
from gingham.testing.trial import Case, Inputs

Body = Callable[..., Sequence[Node]]

_MATMUL = ops.Dot("mk", "kn", "mn")
_tanh, _sigmoid = ops.Tanh(), ops.Sigmoid()


def graph_of(function: Body, specs: Sequence[Spec]) -> Graph:
    parameters = [parameter(spec) for spec in specs]
    return Graph(parameters, function(*parameters))


def scan(
    step: Body,
    length: int,
    carries: Sequence[Node],
    sequences: Sequence[Node] = (),
    invariants: Sequence[Node] = (),
    reverse: bool = False,
) -> list[Node]:
    slices = [Spec(node.shape[1:], node.dtype) for node in sequences]
    body = graph_of(step, [*_specs(carries), *slices, *_specs(invariants)])
    return control.scan(body, carries, sequences, invariants, length, reverse)


def repeat(
    step: Body, count: Node, carries: Sequence[Node], invariants: Sequence[Node] = ()
) -> list[Node]:
    """Apply `step` as many times as `count` says, in a `While`."""

    def counted(_: Node, left: Node, *values: Node) -> list[Node]:
        return [left > 1, left - 1, *step(*values)]

    first = [count > 0, count, *carries]
    body = graph_of(counted, _specs([*first, *invariants]))
    return control.while_loop(body, first, invariants)[2:]


def switch(index: Node, branches: Sequence[Body], operands: Sequence[Node]) -> list[Node]:
    graphs = tuple([graph_of(branch, _specs(operands)) for branch in branches])
    return ops.Case(graphs)(index, *operands).results()


def _specs(nodes: Sequence[Node]) -> list[Spec]:
    return [node.spec for node in nodes]


def _lstm(batch: int, units: int, reverse: bool, inputs: Inputs) -> list[Node]:
    def step(hidden: Node, cell: Node, x: Node, kernel: Node, loop: Node, bias: Node) -> list[Node]:
        gates = _MATMUL(x, kernel) + _MATMUL(hidden, loop) + bias
        keep, add, new, show = (views.narrow(gates, 1, i * units, units) for i in range(4))
        cell = _sigmoid(keep) * cell + _sigmoid(add) * _tanh(new)
        hidden = _sigmoid(show) * _tanh(cell)
        return [hidden, cell, hidden]

    carries = [inputs.normal((batch, units)) for _ in range(2)]
    weights = [inputs.normal((*rows, 4 * units), scale=1 / units) for rows in [(3,), (units,), ()]]
    steps = inputs.normal((5, batch, 3))
    return inputs.with_gradients(*scan(step, 5, carries, [steps], weights, reverse))


def _carries_change_places(inputs: Inputs) -> list[Node]:
    """Each new carry reads old ones that an eager write would already have replaced."""

    def step(
        a: Node, b: Node, square: Node, kept: Node, _: Node, x: Node, fixed: Node
    ) -> list[Node]:
        return [b, a + x, views.transpose(square, (1, 0)) + a, kept, fixed, a, a, x, fixed]

    a, b, kept, dropped, fixed = (inputs.whole((19,)) for _ in range(5))
    carries = [a, b, inputs.whole((19, 19)), kept, dropped]
    return [a, *scan(step, 3, carries, [inputs.whole((3, 19))], [fixed])]


def _short_scans(inputs: Inputs) -> list[Node]:
    x, outputs = inputs.normal((5,)), []
    for length in (0, 1, 2):
        steps = inputs.normal((length, 5))
        outputs += scan(lambda a, b, y: [a + y, a, b * y], length, [x, x], [steps])
    return outputs


def _nested_scans(inputs: Inputs) -> list[Node]:
    def outer(total: Node, rows: Node) -> list[Node]:
        return scan(lambda a, row: [_tanh(a + row), a * row], 4, [total], [rows], reverse=True)

    return inputs.with_gradients(*scan(outer, 3, [inputs.normal((9,))], [inputs.normal((3, 4, 9))]))


def _whiles(inputs: Inputs) -> list[Node]:
    def step(a: Node, b: Node, scale: Node) -> list[Node]:
        return [views.reverse(b, [0]), a + b * (scale + 1)]

    a, b, scale = (inputs.whole((21,)) for _ in range(3))
    loops = [repeat(step, inputs.of(count, "int32"), [a, b], [scale]) for count in (0, 1, 6)]
    return [node for loop in loops for node in loop]


def _filling(inputs: Inputs) -> list[Node]:
    """A loop that writes one row in each step, from the row before, as decoding does."""

    def step(row: Node, table: Node) -> list[Node]:
        zero = constant(0, "int32")
        last = ops.DynamicSlice((1, 18))(table, row - 1, zero)
        return [row + 1, ops.DynamicUpdate()(table, last * 2 + cast(row, "float32"), row, zero)]

    table = inputs.whole((6, 18))
    return [table, *repeat(step, inputs.of(7, "int32"), [constant(1, "int32"), table])]


_BRANCHES: list[Body] = [
    lambda x, y: [y, x],
    lambda x, y: [x * y, views.zeros_like(x)],
    lambda x, y: [_MATMUL(x, y)] * 2,
]


def _branches(inputs: Inputs) -> list[Node]:
    operands = [inputs.normal((9, 9)), inputs.normal((9, 9))]
    chosen = [switch(inputs.of(i, "int32"), _BRANCHES, operands) for i in (-5, 1, 2**31 - 1)]
    return inputs.with_gradients(*[node for results in chosen for node in results])


def _branch_in_loop(inputs: Inputs) -> list[Node]:
    carries = [inputs.normal((5, 5), scale=0.5) for _ in range(2)]
    choices = inputs.of([2, 0, 1, 0], "int32")
    results = scan(lambda x, y, index: switch(index, _BRANCHES, [x, y]), 4, carries, [choices])
    return inputs.with_gradients(*results)


def _loop_in_branch(inputs: Inputs) -> list[Node]:
    branches: list[Body] = [lambda x, _: [x], lambda x, n: repeat(lambda y: [y + y], n, [x])]
    return switch(inputs.of(1, "int32"), branches, [inputs.whole((7,)), inputs.of(3, "int32")])


def _wrappers(inputs: Inputs) -> list[Node]:
    x, weights = inputs.normal((6, 17)), inputs.normal((17, 17), scale=0.2)
    body = graph_of(lambda x, w: [_tanh(_MATMUL(x, w))], _specs([x, weights]))
    (hidden,) = ops.Remat(body)(x, weights).results()
    backward = graph_of(lambda upstream, saved: [upstream * saved], [x.spec] * 2)
    (custom,) = ops.CustomGradient(backward, 1)(hidden * 2, hidden, x).results()
    return inputs.with_gradients(*ops.Barrier()(custom, x).results())


def cases() -> Iterator[Case]:
    yield Case("scan/lstm", partial(_lstm, 3, 7, False), quick=True)
    yield Case("scan/lstm/wide_reversed", partial(_lstm, 70, 64, True))
    yield Case("scan/carries_change_places", _carries_change_places)
    yield Case("scan/short", _short_scans)
    yield Case("scan/nested", _nested_scans)
    yield Case("while/counts", _whiles, quick=True)
    yield Case("while/filling", _filling)
    yield Case("case/branches", _branches)
    yield Case("case/in_loop", _branch_in_loop)
    yield Case("case/around_loop", _loop_in_branch, quick=True)
    yield Case("remat/custom_gradient", _wrappers)
