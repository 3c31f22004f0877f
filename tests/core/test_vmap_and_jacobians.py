"""`vmap`, `vjp`, `jvp`, `jacobian` and static arguments, against loops and finite differences."""

from dataclasses import dataclass

import keras
import numpy as np
import pytest
from keras import ops

import gingham
from gingham import grad, jacobian, jit, jvp, vjp, vmap
from gingham.core.ops import Op
from gingham.errors import GradientError, ShapeError, TracingError
from gingham.tensor import apply, as_tensor

RNG = np.random.default_rng(0)
WEIGHT = RNG.normal(size=(4, 4)) / 2
ROWS = RNG.normal(size=(3, 3, 4))


@pytest.fixture(autouse=True)
def float64():
    keras.config.dtype_policy()  # Keras would make it from floatx at first use, and keep it.
    keras.config.set_floatx("float64")
    yield
    keras.config.set_floatx("float32")


def close(found, wanted, tolerance=1e-9):
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_allclose(found, wanted, tolerance, tolerance)


@dataclass(frozen=True)
class Cube(Op):
    """As a plugin might write an op: with a decomposition, and no other rule."""

    def infer(self, x):
        return x.spec

    def reference(self, x):
        return x**3

    def decompose(self, x):
        return x * x * x


@ops.custom_gradient
def softplus(x):
    value = ops.log1p(ops.exp(ops.stop_gradient(x)))
    return value, lambda upstream: upstream * ops.sigmoid(x)


def recurrent(x):
    def step(carry, row):
        state = ops.tanh(carry[0] @ WEIGHT + row * x[0, 0])
        return (state, carry[1] + 1), state * ops.sqrt(carry[1])

    return ops.scan(step, (ops.zeros(4), 0.0), x, reverse=True)[1]


def halve_until_small(x):
    """The number of steps differs from row to row."""
    return ops.while_loop(lambda y: ops.sum(y * y) > 0.5, lambda y: ops.sin(y) * 0.8, x)


def start(x):
    return ops.argmax(x[0]) % 2 - 3, ops.argmin(x[1]) % 2


FUNCTIONS = {
    "views": lambda x: ops.concatenate([ops.pad(x.T[::-2], [(1, 0), (0, 1)]), x * x]),
    "own fill": lambda x: ops.pad(x, 1, constant_values=x[0, 0] ** 2),
    "reductions": lambda x: ops.cumsum(x, 1) * ops.max(x, 0) + ops.prod(x, 1)[:, None],
    "products": lambda x: ops.softmax(x @ WEIGHT) @ x.T,
    "convolutions": lambda x: ops.max_pool(ops.conv(x[..., None], x[:2, None]), 2),
    "gathers": lambda x: ops.sort(x) * ops.take(WEIGHT[:3], ops.argsort(x[0]), 1),
    "scatter": lambda x: ops.segment_sum(x.T**2, ops.argsort(x[0]) - 1, 2),
    "slices": lambda x: ops.slice_update(x, start(x), ops.slice(x, start(x)[::-1], (2, 2)) ** 2),
    "host": lambda x: ops.solve(x @ x.T + ops.eye(3), x),
    "attention": lambda x: ops.dot_product_attention(*[x.reshape(1, 3, 2, 2)] * 3, is_causal=True),
    "masked attention": lambda x: ops.dot_product_attention(
        x.reshape(2, 3, 1, 2), *[WEIGHT.reshape(2, 4, 1, 2)] * 2, x[None, None], WEIGHT[:3] > -0.3
    ),
    "norms": lambda x: ops.layer_normalization(x, x[0], WEIGHT[0]) * ops.rms_normalization(x),
    "loss": lambda x: ops.sparse_categorical_crossentropy([1, 0, 3], x, from_logits=True),
    "scan": recurrent,
    "cheap branch": lambda x: ops.cond(x[0, 0] > 0, lambda: x * x[0, 0] ** 0.5, lambda: x * x),
    "dear branch": lambda x: ops.cond(
        x[0, 0] > 0, lambda: x * x @ WEIGHT, lambda: ops.ones((3, 4))
    ),
    "remat": lambda x: keras.remat(recurrent)(x) * x,
    "custom gradient": lambda x: softplus(x) * x,
    "while": halve_until_small,
    "decomposed": lambda x: apply(Cube(), x),
}
FORWARD_ONLY = ("while", "decomposed")


def differences(function, x):
    steps = np.eye(x.size).reshape(x.size, *x.shape) * 1e-6
    columns = [np.asarray(function(as_tensor(x + h)) - function(as_tensor(x - h))) for h in steps]
    return np.stack(columns, -1).reshape(columns[0].shape + x.shape) / 2e-6


@pytest.mark.parametrize("name", FUNCTIONS)
def test_transforms_compose(name):
    function = FUNCTIONS[name]
    close(vmap(function)(ROWS), [function(as_tensor(x)) for x in ROWS])
    wanted = np.stack([differences(function, x) for x in ROWS])

    def forward(x):
        return vmap(lambda unit: jvp(function, (x,), (unit,))[1], out_axes=-1)(
            np.eye(12).reshape(12, 3, 4)
        )

    close(vmap(forward)(ROWS).reshape(wanted.shape), wanted, 1e-6)
    slopes = jvp(vmap(function), (ROWS,), (ROWS[::-1],))[1]
    close(slopes, np.einsum("r...ij,rij->r...", wanted, ROWS[::-1]), 1e-6)
    if name not in FORWARD_ONLY:
        close(vmap(jacobian(function))(ROWS), wanted, 1e-6)
        close(grad(vmap(function))(ROWS), wanted.reshape(3, -1, 3, 4).sum(1), 1e-6)


@pytest.mark.parametrize("name", ["scan", "dear branch", "products", "remat"])
def test_second_derivatives_agree_in_every_order(name):
    def total(x):
        return ops.sum(ops.sin(FUNCTIONS[name](x)))

    x, direction = abs(ROWS[0]), ROWS[1]
    hessian = differences(grad(total), x)
    product = np.tensordot(hessian, direction)
    close(jacobian(grad(total))(x), hessian, 1e-6)
    close(jvp(grad(total), (x,), (direction,))[1], product, 1e-6)
    close(grad(lambda x: jvp(total, (x,), (direction,))[1])(x), product, 1e-6)


@pytest.mark.parametrize("name", ["scan", "while", "slices", "dear branch"])
def test_compiled(name):
    both = vmap(lambda x: jvp(FUNCTIONS[name], (x,), (x,)))
    for found, wanted in zip(jit(both)(ROWS), both(ROWS), strict=True):
        close(found, wanted)


def test_a_device_still_sees_composites():
    for name, op in (("attention", "attention_gradient"), ("norms", "normalize")):
        graph = jit(vmap(grad(FUNCTIONS[name]))).compiled_for(ROWS).traced.graph
        assert op in [node.op.name for node in graph.nodes]


def test_transforms_inside_a_loop():
    def step(x, _):
        return x - 0.1 * vmap(grad(lambda row: ops.sum(row**2)))(x), None

    close(jit(grad(lambda x: ops.scan(step, x, length=3)[0]))(ROWS), np.full(ROWS.shape, 0.8**3))


def test_axes():
    def function(pair, scale, *, shift):
        return {"sum": pair["a"] * scale + pair["b"] + shift, "same": pair["b"]}

    a, b, shift = ROWS[0], WEIGHT[0, :3], WEIGHT[1]
    mapped = vmap(function, ({"b": None, "a": -1}, None), {"sum": 1, "same": None})
    found = mapped({"a": a, "b": b}, 2, shift=shift)
    close(found["sum"], a * 2 + b[:, None] + shift)
    close(found["same"], b)
    close(vmap(lambda: 1.0, axis_size=2)(), [1, 1])
    close(vmap(vmap(ops.dot, (None, 0)), (0, None))(a, WEIGHT), a @ WEIGHT.T)
    assert vmap(ops.sum)(np.zeros((0, 3))).shape == (0,)


def test_gradients_for_each_example_of_a_layer():
    layer = keras.layers.Dense(2)
    layer.build((None, 4))
    gradient = grad(lambda x: ops.sum(layer(x) ** 2), [layer.kernel])
    close(jit(vmap(gradient))(ROWS)[0], [gradient(x)[0] for x in ROWS], 1e-5)


def test_a_pullback_is_called_later_and_again():
    def function(x, weights):
        return {"y": x @ weights["w"], "count": ops.argmax(x)}, "aux"

    x = ROWS[0]
    value, pullback, aux = vjp(function, x, {"w": WEIGHT}, has_aux=True)
    close(value["y"], x @ WEIGHT)
    for cotangent, call in zip(ROWS, (pullback, jit(pullback), pullback), strict=True):
        to_x, to_weights = call({"count": 0, "y": cotangent})
        close(to_x, cotangent @ WEIGHT.T)
        close(to_weights["w"], x.T @ cotangent)
    assert aux == "aux"


def test_a_jacobian_is_nested_as_results_and_then_arguments():
    found, aux = jacobian(lambda x, s: ([x * s, s], 7), (0, 1), True)(WEIGHT[0], 3.0)
    for block, wanted in zip(
        [*found[0], *found[1]], [3 * np.eye(4), WEIGHT[0], [0] * 4, 1], strict=True
    ):
        close(block, wanted)
    assert aux == 7


def test_forward_mode_passes_by_what_has_no_gradient_only_if_it_is_not_needed():
    class Opaque(Cube):
        def decompose(self, x):
            return None

    close(jvp(lambda x: x * ops.stop_gradient(apply(Opaque(), x)), (2.0,), (1.0,))[1], 8)
    with pytest.raises(GradientError, match="'opaque' has no gradient"):
        jvp(lambda x: x * apply(Opaque(), x), (2.0,), (1.0,))


def test_static_arguments():
    seen = []

    @jit(static_argnums=1, static_argnames="axes")
    def head(x, count, axes=(0,)):
        seen.append((count, axes))
        return x[:count].sum(axes)

    two = np.int64(2)
    close(head(WEIGHT, two), WEIGHT[:2].sum(0))
    close(head(WEIGHT + 1, two), WEIGHT[:2].sum(0) + 2)
    close(head(WEIGHT, count=two + 1), WEIGHT[:3].sum(0))
    close(head(WEIGHT, 1, (two - 1,)), WEIGHT[:1].sum(1))
    assert seen == [(2, (0,)), (3, (0,)), (1, (1,))]
    close(vmap(grad(head), (0, None))(ROWS, two)[0], [[1] * 4, [1] * 4, [0] * 4])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: vmap(ops.add)(ROWS, WEIGHT), ShapeError, r"one length, but have \[3, 4\]"),
        (lambda: vmap(ops.add)(ROWS, 2.0), ShapeError, "None for it in in_axes"),
        (lambda: vmap(ops.add, (0,))(ROWS, ROWS), ShapeError, r"nested as \('\*', '\*'\)"),
        (lambda: vmap(ops.sin, None)(ROWS), ShapeError, "an argument to map over"),
        (lambda: vmap(ops.sin, 0, None)(ROWS), ShapeError, "depends on a mapped argument"),
        (lambda: vmap(ops.sum, 0, 1)(ROWS), ShapeError, "out_axes has 1"),
        (lambda: jvp(ops.sin, ROWS, ROWS), GradientError, "tuples of primals"),
        (lambda: jvp(ops.sin, (ROWS,), (WEIGHT,)), ShapeError, "must have the shapes"),
        (lambda: vjp(ops.sin, ROWS)[1](1.0), ShapeError, "must have the shapes"),
        (lambda: jacobian(ops.argmax)(ROWS), GradientError, "must return floats"),
        (lambda: jacobian(ops.sin, 1)(ROWS), GradientError, "no argument 1"),
        (lambda: jit(ops.sin, static_argnums=1), ValueError, "argument 1 is not among"),
        (lambda: jit(ops.sin, static_argnames="y"), ValueError, "argument 'y' is not among"),
        (lambda: gingham.jit(ops.sin, static_argnums=0)(ROWS), TracingError, "must be hashable"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
