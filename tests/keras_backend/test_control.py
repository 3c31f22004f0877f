"""Loops, branches, custom gradients, windows and scatters."""

import keras
import numpy as np
import pytest
from keras import ops

import gingham
from keras_backend.oracles import assert_close, check, normal


def iterated(x, weight, steps=3):
    for _ in range(steps):
        x = np.tanh(x @ weight)
    return x


def by_scan(x, weight):
    return ops.scan(lambda h, _: (ops.tanh(h @ weight), None), x, length=3)[0]


def by_fori_loop(x, weight):
    return ops.fori_loop(2, 5, lambda _, h: ops.tanh(h @ weight), x)


def by_while_loop(x, weight):
    return ops.while_loop(
        lambda count, _: count < 3,
        lambda count, h: (count + 1, ops.tanh(h @ weight)),
        (0, x),
        maximum_iterations=5,
    )[1]


def by_vectorized_map(x, weight):
    return ops.vectorized_map(lambda row: by_scan(row, weight), x)


@pytest.mark.parametrize(
    "loop", [by_scan, by_fori_loop, by_while_loop, by_vectorized_map, keras.remat(by_scan)]
)
def test_loops_have_gradients_for_what_they_close_over(loop):
    check(loop, iterated, normal(2, 3), normal(3, 3))


@pytest.mark.parametrize("sign", [1, -1])
def test_branches(sign):
    def function(x):
        y = ops.cond(x[0] > 0, lambda: x * x, lambda: ops.sin(x))
        return ops.switch(ops.cast(x[0] > 0, "int32") * 7, [ops.exp, ops.negative], y)

    check(function, lambda x: -x * x if x[0] > 0 else np.exp(np.sin(x)), sign * np.float32([1, 2]))


@pytest.mark.parametrize(("length", "reverse"), [(1, False), (2, True), (7, False), (12, True)])
def test_associative_scan_keeps_the_order(length, reverse):
    def oracle(matrices):
        order = slice(None, None, -1 if reverse else 1)
        products = [matrices[order][0]]
        for matrix in matrices[order][1:]:
            products.append(products[-1] @ matrix)
        return np.array(products)[order]

    check(lambda x: ops.associative_scan(ops.matmul, x, reverse), oracle, normal(length, 2, 2))


def counting_programs(total):
    def add(amount):
        total.assign_add(amount)
        return amount

    return {
        "scan": lambda n: ops.scan(lambda c, x: (c, add(x)), 0.0, ops.ones(3) * n),
        "cond": lambda n: ops.cond(n > 0, lambda: add(3 * n), lambda: n),
        "while": lambda n: ops.while_loop(lambda i: i < 3, lambda i: i + add(n) / n, 0.0),
        "nested": lambda n: ops.fori_loop(
            0, 6, lambda i, c: ops.cond(i < 3, lambda: add(n), lambda: c), n
        ),
        "remat": lambda n: ops.grad(keras.remat(lambda x: add(3 * n) * x))(n),
    }


@pytest.mark.parametrize("name", list(counting_programs(None)))
@pytest.mark.parametrize("prepare", [lambda function: function, gingham.jit])
def test_bodies_assign_variables_with_and_without_a_stateless_scope(name, prepare):
    total, two = keras.Variable(1.0), ops.convert_to_tensor(2.0)
    program = counting_programs(total)[name]

    def stateless(n):
        with keras.StatelessScope([(total, 10.0)]) as scope:
            program(n)
        return scope.get_current_value(total)

    assert float(prepare(stateless)(two)) == 16
    assert float(total) == 1
    prepare(program)(two)
    assert float(total) == 7


def test_a_loop_may_end_at_a_computed_bound():
    doubled = gingham.jit(lambda n: ops.fori_loop(0, n, lambda _, x: x * 2, 1))
    limited = gingham.jit(lambda n: ops.while_loop(lambda x: x < 99, lambda x: x * 2, 1, n))
    assert [int(f(np.int32(n))) for f in (doubled, limited) for n in (0, 9)] == [1, 512, 1, 128]


@pytest.mark.parametrize("is_keyword", [False, True])
def test_custom_gradient_in_both_spellings(is_keyword):
    @ops.custom_gradient
    def product(x, y):
        def by_keyword(*args, upstream=None):
            return upstream * args[1] * 10, upstream * args[0]

        return x * y, by_keyword if is_keyword else lambda up: (up * y * 10, up * x)

    x, y = keras.Variable([1.0, 2.0]), np.float32([3, 4])
    assert_close(product(x, y), [3, 8])
    assert_close(gingham.jit(ops.grad(product, (0, 1)))(x, y), [[30, 40], [1, 2]])


def test_gradients_of_gradients_and_of_nests():
    assert_close(ops.grad(ops.grad(lambda x: x**3 * ops.stop_gradient(x)))(2.0), 24)
    gradients = ops.grad(lambda nest: nest["a"] * 2)({"a": 1.0, "unused": [np.ones(2, "float32")]})
    assert (float(gradients["a"]), gradients["unused"][0].tolist()) == (2, [0, 0])


def test_a_slice_of_fixed_length_may_have_a_traced_start():
    x = normal(5, 6)
    window = gingham.jit(lambda x, i: x[None, i : i + 2, i : 3 + i])
    assert_close(window(x, np.int32(2)), x[None, 2:4, 2:5])
    with pytest.raises(gingham.TracingError):
        gingham.jit(lambda x, i: x[i : i * 2])(x, np.int32(2))


def test_windows_at_computed_starts():
    def function(x, patch):
        start = ops.argmax(x[0] * 0 + np.float32([0, 1, 0, 0]))
        return ops.slice_update(x, (start, -2), patch * ops.slice(x, (0, start), (2, 2)))

    def oracle(x, patch):
        y = x.copy()
        y[1:3, 2:] = patch * x[:2, 1:3]
        return y

    check(function, oracle, normal(3, 4), normal(2, 2))


@pytest.mark.parametrize(
    ("reduction", "combine"),
    [("add", np.add), ("mul", np.multiply), ("max", np.maximum), ("min", np.minimum)],
)
def test_scatter_update(reduction, combine):
    indices = np.array([[0, 1], [-1, 0], [0, 1], [0, -2]])

    def oracle(x, updates):
        y = x.copy()
        combine.at(y, tuple(indices.T), updates)
        return y

    check(
        lambda x, u: ops.scatter_update(x, indices, u, reduction),
        oracle,
        normal(3, 2, 2),
        normal(4, 2),
    )


TABLE = normal(3, 4, seed=2)
PER_ROW = {
    "broadcasting": lambda x: ops.broadcast_to(x[0], (2, 3, 4)) * x[1, 2] + TABLE,
    "views": lambda x: ops.concatenate([ops.pad(x.T[::-2], [(1, 0), (0, 1)]), TABLE]),
    "reductions": lambda x: ops.cumsum(x, 1) * ops.max(x, 0) + ops.argmax(x),
    "products": lambda x: x @ TABLE.T @ x,
    "softmax": lambda x: ops.softmax(x * 2) + ops.softmax(TABLE),
    "convolution": lambda x: ops.max_pool(ops.conv(x[..., None], TABLE[:2, None]), 2),
    "own kernel": lambda x: ops.conv(x[..., None], x[:2, None]),
    "gathers": lambda x: ops.sort(x) + ops.take(x, ops.argsort(x[0]), 1) + x[:, [1, 0, 0, 3]],
    "shared table": lambda x: x * ops.take(TABLE, ops.argsort(x[0]), 1),
    "branch": lambda x: ops.cond(x[0, 0] > 0, lambda: x * x, lambda: -x),
}


@pytest.mark.parametrize("name", PER_ROW)
def test_vectorized_map_is_a_python_loop_over_rows(name):
    function, x = PER_ROW[name], ops.convert_to_tensor(normal(5, 3, 4))
    scale = keras.Variable(2.0)

    def scaled(row):
        return function(row * scale) ** 2

    together = gingham.value_and_grad(lambda x: ops.vectorized_map(scaled, x))
    in_turn = gingham.value_and_grad(lambda x: ops.stack([scaled(row) for row in x]))
    for found, wanted in zip(gingham.jit(together)(x), in_turn(x), strict=True):
        assert_close(found, wanted)
    graph = gingham.jit(together).compiled_for(x).traced.graph
    assert not any(node.op.name == "scan" for node in graph.nodes)


def test_vectorized_map_gives_each_row_its_own_random_numbers():
    seeds = keras.random.SeedGenerator(0)
    draws = ops.vectorized_map(lambda x: x + keras.random.uniform((), seed=seeds), ops.zeros(4))
    assert len(set(draws.tolist())) == 4


def test_remat_saves_memory():
    weight, depth = keras.Variable(normal(64, 64) / 8), 6

    def block(x):
        for _ in range(depth):
            x = ops.tanh(x @ weight)
        return x

    def planned_bytes(block):
        def network(x):
            for _ in range(depth):
                x = block(x)
            return x

        step = gingham.jit(gingham.grad(network, [weight]))
        with keras.device("llvm_cpu"):
            return step.compiled_for(normal(4096, 64)).executable.memory_bytes

    assert planned_bytes(keras.remat(block)) < planned_bytes(block) / 2


@pytest.mark.parametrize("wrap", [lambda f: f, gingham.jit], ids=["eager", "compiled"])
def test_a_backward_function_draws_new_numbers_at_each_step(wrap):
    seeds, same = keras.random.SeedGenerator(1), keras.random.SeedGenerator(1)
    noisy = ops.custom_gradient(lambda x: (x, lambda dy: dy * keras.random.normal([3], seed=seeds)))
    step = wrap(gingham.grad(noisy))
    for _ in range(3):
        np.testing.assert_allclose(step(ops.ones(3)), keras.random.normal([3], seed=same), 1e-5)


def test_a_backward_function_cannot_keep_its_upstream_in_a_variable():
    kept = keras.Variable(0.0)
    keeping = ops.custom_gradient(lambda x: (x, lambda dy: kept.assign(dy)))
    with pytest.raises(gingham.errors.GradientError, match="depends on its upstream"):
        gingham.grad(keeping)(ops.ones(()))
