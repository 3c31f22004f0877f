"""Loops and branches beside the same programs written out turn by turn."""

import math

import numpy as np
import pytest
from keras import layers, losses, ops

import gingham
from gingham.compiler import Target, plan
from gingham.compiler.kernels import Anchored, Nest
from gingham.compiler.program import Branch, Launch, Loop
from gingham.core.devices import find_device, using
from gingham.core.ops.pruning import prune
from gingham.transforms import remat


class Unrolled:
    """Python's own loops and branches, in which an unused value is simply never visited."""

    @staticmethod
    def fori_loop(lower, upper, turn, carry):
        for index in range(lower, upper):
            carry = turn(ops.convert_to_tensor(index), carry)
        return carry

    @staticmethod
    def cond(condition, if_true, if_false):
        return if_true() if condition else if_false()

    @staticmethod
    def switch(index, branches):
        return branches[int(index)]()

    @staticmethod
    def scan(step, carry, xs):
        ys = []
        for x in xs:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, ops.stack(ys)

    @staticmethod
    def while_loop(goes_on, turn, values, maximum_iterations):
        for _ in range(maximum_iterations):
            values = turn(*values) if goes_on(*values) else values
        return values

    @staticmethod
    def vectorized_map(function, xs):
        return ops.stack([function(x) for x in xs])


def cusp(x):
    """Zero, with an infinite slope."""
    return ops.sqrt(ops.abs(x) * 0.5 - ops.stop_gradient(ops.abs(x)) * 0.5)


def unused_carry(flow, x):
    return flow.fori_loop(0, 3, lambda i, c: (c[0] * x, cusp(c[0])), (x, x))[0]


def unused_stack(flow, x):
    return flow.scan(lambda h, row: (h * row, cusp(h)), x[0], x)[0]


def carry_unused_after_the_last_turn(flow, x):
    def turn(i, carry):
        return carry[0] + carry[1], ops.sqrt(carry[0] * carry[0] * (2 - i))

    return flow.fori_loop(0, 3, turn, (x, x))[0]


def carry_used_only_after_the_last_turn(flow, x):
    return flow.fori_loop(0, 3, lambda i, last: ops.sqrt(x * x * i), cusp(x))


def weight_behind_a_carry_that_is_dead_at_last(flow, x):
    def turn(i, carry):
        return carry[0] + carry[1], ops.log(carry[0] ** 2 * (2 - i)) @ x

    return flow.fori_loop(0, 3, turn, (x, x))[0]


def first_value_of_an_unused_carry(flow, x):
    return flow.fori_loop(0, 2, lambda i, c: (c[0] * x, c[1] + 1), (x, cusp(x)))[0]


def residual_that_stops_the_loop(flow, x):
    def turn(value, residual):
        return value * 0.5, ops.sum(cusp(value)) + ops.max(value)

    return flow.while_loop(lambda _, r: r > 0.3, turn, (x, ops.sum(cusp(x)) + 1), 6)[0]


def loop_that_never_runs(flow, x):
    root = cusp(x)
    return flow.while_loop(lambda v: ops.sum(v) < 0, lambda v: (v * root,), (x,), 3)[0]


def operand_of_the_other_branch(flow, x):
    root = ops.tanh(cusp(x) @ x)
    return flow.cond(ops.sum(x) > 0, lambda: x * x, lambda: root)


def operand_of_an_unused_result(flow, x):
    root = cusp(x)
    return flow.switch(ops.argmax(x[0]) % 2, [lambda: (x * 2, root), lambda: (x * 3, root + 1)])[0]


def branch_never_taken_in_a_loop(flow, x):
    root = cusp(x)
    return flow.fori_loop(0, 3, lambda i, h: flow.cond(i > 5, lambda: h + root, lambda: h * x), x)


def branch_taken_in_some_turns(flow, x):
    def turn(i, h):
        root = ops.sqrt(h * h * (i % 2))
        return flow.cond(i % 2 == 1, lambda: root + x, lambda: h * x)

    return flow.fori_loop(0, 4, turn, x)


def nested_loops(flow, x):
    return flow.fori_loop(0, 2, lambda i, h: unused_carry(flow, h), x)


def rematerialized_branch(flow, x):
    def both(x):
        return x * x, cusp(x)

    square, root = remat(both)(x) if flow is ops else both(x)
    return flow.cond(ops.sum(x) > 0, lambda: square, lambda: root)


def vectorized_branch(flow, x):
    def row(values):
        root = ops.sqrt(values)
        return flow.cond(ops.min(values) > 0, lambda: root, lambda: values * 2)

    return flow.vectorized_map(row, x * ops.array([[1.0], [-1.0], [1.0]]))


DEAD_ENDS = [
    *(unused_carry, unused_stack, carry_unused_after_the_last_turn, loop_that_never_runs),
    *(carry_used_only_after_the_last_turn, weight_behind_a_carry_that_is_dead_at_last),
    *(first_value_of_an_unused_carry, residual_that_stops_the_loop, operand_of_the_other_branch),
    *(operand_of_an_unused_result, branch_never_taken_in_a_loop, branch_taken_in_some_turns),
    *(nested_loops, rematerialized_branch, vectorized_branch),
]


def slope(program, flow):
    return gingham.grad(lambda x: ops.sum(ops.sin(program(flow, x))))


@pytest.mark.parametrize("program", DEAD_ENDS)
@pytest.mark.parametrize("order", [1, 2])
def test_a_value_with_no_path_to_the_loss_adds_nothing(program, order):
    def derivative(flow):
        return (
            slope(program, flow) if order == 1 else slope(lambda f, x: slope(program, f)(x), flow)
        )

    x = np.random.default_rng(0).uniform(0.5, 1, (3, 3)).astype("float32")
    expected = np.asarray(derivative(Unrolled)(ops.array(x)))
    assert np.isfinite(expected).all()
    with using("numpy"):
        found = gingham.jit(derivative(ops))(x)
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4)


def test_a_recurrent_layer_whose_every_path_is_live_carries_no_flags():
    layer, x = layers.LSTM(2), np.ones((2, 5, 3), "float32")
    layer.build(x.shape)
    step = gingham.jit(gingham.grad(lambda x: losses.MeanSquaredError()(x[:, 0, :2], layer(x))))
    graph = prune(step.compiled_for(x).traced.graph)
    loops = [node for node in graph.nodes if node.op.name == "scan"]
    assert len(loops) == 2
    assert all(source.dtype != "bool" for loop in loops for source in loop.inputs)


def turns(x):
    return len(x) // 50  # Few enough to write out.


def row(rows, i):
    return ops.slice(rows, (i, 0), (1, rows.shape[1]))


def put(rows, i, value):
    return ops.slice_update(rows, (i, 0), value)


def over_rows(turn):
    def program(flow, x):
        return flow.fori_loop(1, turns(x), lambda i, rows: turn(flow, i, rows, x), x * 1)

    return program


def folded(read):
    def program(flow, x):
        return flow.fori_loop(0, turns(x), lambda i, h: ops.tanh(h + read(flow, i, x)), x[0] * 0)

    return program


def scattering(reduction):
    def turn(flow, i, rows, x):
        places = ops.stack([i, i - 1, i])[:, None]
        values = ops.stack([ops.cos(rows[i - 1]), ops.cos(x[i]), ops.cos(x[i] * 2)])
        return ops.scatter_update(rows, places, values, reduction)

    return over_rows(turn)


def recurrence(flow, i, rows, x):
    return put(rows, i, ops.tanh(row(rows, i - 1) * row(x, i) + rows[0]))


def swap(flow, i, rows, x):
    first, second = row(rows, i), row(rows, i // 2)
    return put(put(rows, i, ops.sin(second)), i // 2, first)


def read_back(flow, i, rows, x):
    old, rows = row(rows, i), recurrence(flow, i, rows, x)
    return put(rows, i - 1, row(rows, i) * old)


def in_a_branch(turn):
    return lambda flow, i, rows, x: flow.cond(
        i % 3 > 0, lambda: turn(flow, i, rows, x), lambda: rows
    )


def in_a_loop(turn):
    return lambda flow, i, rows, x: flow.fori_loop(
        0, 2, lambda j, rows: turn(flow, i - j * (i > 1), rows, x), rows
    )


def until_done(flow, x):
    def turn(i, rows, fixed):
        return i + 1, recurrence(flow, i, rows, fixed), fixed

    return flow.while_loop(
        lambda i, *_: i < turns(x) - 2, turn, (ops.array(1), x * 1, x), turns(x)
    )[1]


def in_halves(flow, x):
    return ops.cast(scattering("add")(flow, ops.cast(x, "float16")), "float32")


ROW_BY_ROW = {
    "recurrence": over_rows(recurrence),
    "swap": over_rows(swap),
    "read back": over_rows(read_back),
    "in a branch": over_rows(in_a_branch(read_back)),
    "in two branches": over_rows(in_a_branch(in_a_branch(swap))),
    "in a loop": over_rows(in_a_loop(read_back)),
    "branch in a loop": over_rows(in_a_loop(in_a_branch(recurrence))),
    "while": until_done,
    "take": folded(lambda flow, i, x: ops.take(x, i, 0) * x[i // 2]),
    "element": folded(lambda flow, i, x: x[i, 1] + x[i, 1:3].sum() + x[i : i + 2, 0].sum()),
    "take in a branch": folded(lambda flow, i, x: flow.cond(i % 2 > 0, lambda: x[i], lambda: x[0])),
    "take in a loop": folded(
        lambda flow, i, x: flow.fori_loop(0, 2, lambda j, h: h * row(x, i - j)[0], x[i])
    ),
    "halves": in_halves,
    **{f"scatter {kind}": scattering(kind) for kind in (None, "add", "mul", "max")},
}


def work_of(steps):
    work = 0
    for step in steps:
        if isinstance(step, Loop):
            work += step.count * work_of(step.body)
        elif isinstance(step, Branch):
            work += max(map(work_of, step.branches))
        elif isinstance(step, Launch) and isinstance(step.kernel, Nest | Anchored):
            work += math.prod(getattr(step.kernel, "epilogue", step.kernel).extents)
    return work


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_a_loop_over_rows_takes_linear_work_and_so_does_its_gradient(name):
    def work(rows):
        x = np.ones((rows, 4), "float32")
        both = gingham.value_and_grad(lambda x: ops.sum(ROW_BY_ROW[name](ops, x)))
        traced = gingham.jit(both).compiled_for(x).traced
        return work_of(plan(traced.graph, traced.roles, Target(find_device("numpy"))).main.steps)

    assert work(20_000) < 11 * work(2000)


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_a_loop_over_rows_gives_what_its_turns_give(name):
    def both(flow):
        return gingham.value_and_grad(lambda x: ops.sum(ops.sin(ROW_BY_ROW[name](flow, x))))

    x = np.random.default_rng(0).uniform(-1, 1, (400, 4)).astype("float32")
    with using("numpy"):
        expected = list(map(np.asarray, both(Unrolled)(ops.array(x))))
    tolerance = 2e-2 if name == "halves" else 1e-4
    for found, wanted in zip(gingham.jit(both(ops))(x), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)
