"""Every op's gradient, and that gradient's own, against finite differences in float64."""

import numpy as np
import pytest

from gingham.core import ops
from gingham.core.ops import Graph, Op, views
from gingham.core.ops.autodiff import Termwise, backpropagate
from gingham.core.ops.composites.attention import BiasGradient
from gingham.core.ops.composites.filled import FilledAttention
from gingham.core.ops.elementwise import select
from gingham.errors import GradientError
from gingham.library.activations import Activation, LeakyRelu, LogSoftmax
from gingham.library.norms import BatchNorm
from gingham.library.resizing import Filter, Resize
from gingham.library.windows import AveragePool, MaxPool, Patches, Window
from gingham.testing import Inputs
from gingham.testing.cases.control import graph_of, repeat, scan, switch
from gingham.testing.cases.elementwise import plain_ops

STEP = 1e-6
MATMUL = ops.Dot("mk", "kn", "mn")
tanh = ops.Tanh()


class Floats(Inputs):
    def __call__(self, *shape):
        return self.normal(shape, "float64")

    def positive(self, *shape):
        return self.of(self.random.uniform(0.3, 3, shape), "float64")

    def ints(self, values):
        return self.of(values, "int32")


def elementwise(op):
    def build(x):
        first = x.positive(3, 4) if op.name in ("sqrt", "log", "log1p", "power") else x(3, 4)
        return [op(*[first, x(2, 1, 4)][: op.arity])]

    return build


def with_zeros(x):
    values = x.random.normal(size=(4, 3))
    values[0, 1] = values[2, 0] = values[2, 2] = 0
    return x.of(values, "float64")


def recurrent(x, length=4, reverse=False):
    def step(hidden, count, row, kernel, loop, bias):
        hidden = tanh(MATMUL(row * 2, kernel) + MATMUL(hidden, loop * loop) + bias)
        return [hidden, count + 1, hidden * row, bias, row]

    carries = [x(2, 3), x.ints(0)]
    last, _, *stacks = scan(
        step, length, carries, [x(length, 2, 3)], [x(3, 3), x(3, 3), x(3)], reverse
    )
    return [last, *stacks]


def nested(x):
    def outer(total, rows, scale):
        return scan(lambda a, row, s: [tanh(a * s + row), a * row], 2, [total], [rows], [scale])

    return scan(outer, 3, [x(4)], [x(3, 2, 4)], [x(4)])


def convolving_scan(x):
    conv = ops.Conv((1,), ((1, 1),), (1,), (1,))
    return scan(lambda a, kernel: [tanh(conv(a, kernel))], 3, [x(1, 4, 2)], [], [x(3, 2, 2)])


BRANCHES = [lambda a, b: [a * b, a], lambda a, b: [tanh(b), views.zeros_like(a)]]
WILD = [[2, 0, 2], [-1, 9, 3]]
BIASED = ops.Attention(0.7, causal=True, biased=True)


def transformed(count, *parts):
    length = parts[0].shape[0]
    angles = ops.Cast("float64")(views.positions((1, length), 1)) * (-2 * np.pi / length)
    angles = views.reshape(angles, (1, length))
    roots = views.concatenate([ops.Cos()(angles), ops.Sin()(angles)], 0)
    return ops.Fourier(0, count)(roots, *parts).results()


def resized(x):
    filters = [Filter("lanczos3", antialias=True), Filter("cubic", excludes_outside=False)]
    stretch = ops.Abs()(x()) * 0.1 + 1
    tables = [each.taps(9, 2)(x.positive(4) * 2, stretch).results() for each in filters]
    return [Resize((1,), (4,), f)(x(2, 9), *t) for f, t in zip(filters, tables, strict=True)]


def attending(x):
    op = ops.Attention(0.7, True, True, True, True, dropout=0.3, soft_cap=2.0)
    mask = x.of(x.random.random((2, 1, 3, 5)) < 0.6, "bool")
    extras = x(1, 4, 3, 5), mask, x.ints(1), x.of([1, 2], "uint32")
    return op(x(2, 3, 4, 2), x(2, 5, 2, 2), x(2, 5, 2, 3), *extras).results()[:1]


def attention_gradient_inputs(x):
    return [
        *[x(1, 3, 2, 2) for _ in range(3)],
        x(1, 1, 1, 3),
        x(1, 3, 2, 2),
        *[x(1, 2, 3) for _ in range(3)],
    ]


GRAPHS = {
    **{
        op.name: elementwise(op)
        for op in plain_ops("float64")
        if not isinstance(op, ops.elementwise.Comparison | ops.StopGradient)
    },
    **{
        op.name: lambda x, op=op: [op()(x(3, 4) * 3, *[x.positive(4), x(3, 1) + 4][: op.arity - 1])]
        for op in Activation.__subclasses__()
    },
    "log_softmax": lambda x: [LogSoftmax((0, 2))(x(3, 2, 4))],
    "batch_norm": lambda x: [
        BatchNorm(0.1, is_folded)(x(3, 4), x(4), x(4), x(1, 4), x.positive(4))
        for is_folded in (False, True)
    ],
    "pools": lambda x: [
        pool(Window(1, (3,), (2,), (1,), ((1, 2),)))(x(2, 7, 3))
        for pool in (MaxPool, AveragePool, Patches)
    ],
    "resize": resized,
    "operators": lambda x: [x(3, 4) % x(4), x.positive(3) ** x(3), x(2, 3) @ x(4, 3, 2)],
    "an_operand_given_twice": lambda x: [LeakyRelu()(a, a) for a in [x(9)]],
    "select": lambda x: [select(x.whole((3, 1), "bool"), x(4), x(3, 4))],
    "quantized_dot": lambda x: [
        ops.QuantizedDot(3, 1)(
            x(2, 4),
            x.whole((4, 2), "int8", 127),
            x(2, 3) / 32,
            x(2, 3),
            x.of([0, 0, 1, 1], "int32"),
        )
    ],
    "cast": lambda x: [ops.Cast("float64")(x(3))],
    "views": lambda x: [
        views.broadcast(views.transpose(views.reshape(x(12), (3, 1, 4)), (2, 0, 1)), (2, 4, 3, 5))
    ],
    "slice": lambda x: [ops.Slice((4, 1), (3, 2), (-2, 3))(x(5, 7))],
    "tiling_slices": lambda x: [
        views.narrow(a, 1, *span) for a in [x(2, 9)] for span in [(0, 3), (4, 2), (5, 3), (4, 1)]
    ],
    "windows": lambda x: [
        ops.Windows(1, *each)(x(2, 11)) for each in [(3, 1, 1), (2, 3, 1), (3, 2, 2), (2, 2, 3)]
    ],
    "pad": lambda x: [ops.Pad(((1, 0), (2, 3)))(x(2, 3), x())],
    "concatenate": lambda x: [ops.Concatenate(1)(x(2, 3), x(2, 0), x(2, 1))],
    "reduce": lambda x: [
        ops.Reduce(kind, (0, 2))(x(2, 3, 4)) for kind in ("sum", "prod", "max", "min")
    ],
    "first_wins": lambda x: [ops.Reduce("max", (0, 2), True)(x(2, 3, 4))],
    "prod_with_zeros": lambda x: [ops.Reduce("prod", (1,))(with_zeros(x))],
    "cumulative_sum": lambda x: [ops.CumulativeSum(1)(x(2, 5, 3))],
    "gather": lambda x: [ops.Gather(1)(x(2, 4, 3), x.ints(WILD))],
    "scatter": lambda x: [
        ops.Scatter(kind, 1)(x(2, 4, 3), x.ints(WILD), x(2, 2, 3, 3))
        for kind in ("replace", "sum", "prod", "max", "min")
    ],
    "scatter_prod_with_zeros": lambda x: [
        ops.Scatter("prod")(x(3, 3), x.ints([1, 1, 1, 0]), with_zeros(x))
    ],
    "dynamic_slice": lambda x: [ops.DynamicSlice((2, 3))(x(4, 5), x.ints(1), x.ints(7))],
    "dynamic_update": lambda x: [ops.DynamicUpdate()(x(4, 5), x(2, 3), x.ints(-1), x.ints(1))],
    "dot": lambda x: [ops.Dot("bmkj", "jnbk", "nbm")(x(2, 3, 4, 2), x(2, 5, 2, 4))],
    "kernel_gradient": lambda x: [
        ops.KernelGradient(ops.Conv((2,), ((1, 2),), (1,), (1,), 2), (3, 2, 6))(
            x(2, 7, 4), x(2, 4, 6)
        )
    ],
    "conv": lambda x: [
        ops.Conv((2, 3), ((3, -1), (0, 4)), (1, 2), (3, 2), 2)(x(2, 5, 6, 4), x(3, 2, 2, 6)),
        ops.Conv((3,), ((-2, 0),), (1,), (1,), 3)(x(2, 10, 3), x(2, 1, 6)),
    ],
    "scan": recurrent,
    "scan_reversed": lambda x: recurrent(x, reverse=True),
    "scan_of_no_steps": lambda x: recurrent(x, length=0),
    "scan_swapping": lambda x: scan(lambda a, b, c: [b * c, a], 3, [x(2), x(2)], [], [x(2)])[:1],
    "scan_nested": nested,
    "scan_convolving": convolving_scan,
    "scan_branching": lambda x: scan(
        lambda a, b, i: switch(i, BRANCHES, [a, b]), 3, [x(2), x(2)], [x.ints([0, 0, 1])]
    ),
    "case": lambda x: [y for i in (0, 5) for y in switch(x.ints(i), BRANCHES, [x(3), x(3)])],
    "fourier": lambda x: [*transformed(4, x(6, 2)), transformed(5, x(5, 2), x(5, 2))[1]],
    "softmax": lambda x: [ops.Softmax((0, 2))(x(3, 2, 4))],
    "normalize": lambda x: [
        ops.Normalize((1,), 0.1)(x(3, 5), x(5), x(1, 5)),
        ops.Normalize((0, 2), 0.1, centred=False)(x(2, 3, 4)),
    ],
    "cross_entropy": lambda x: ops.CrossEntropy()(x(4, 5), x.ints([0, 4, -1, 5])).results()[:1],
    "attention": attending,
    "filled_attention": lambda x: FilledAttention(0.7, causal=True, fill=-2.0)(
        *[x(1, 3, 2, 2) for _ in range(3)]
    ).results()[:1],
    "attention_gradient": lambda x: [
        *ops.AttentionGradient(BIASED)(*(given := attention_gradient_inputs(x))).results(),
        BiasGradient(BIASED)(*given),
    ],
    "barrier": lambda x: ops.Barrier()(x(2), x(3)).results()[1:],
    "remat": lambda x: ops.Remat(graph_of(BRANCHES[0], [x(3).spec] * 2))(x(3), x(3)).results(),
}
# Their gradients are not derivatives, on purpose. Tests of their own say what they are.
NOT_DERIVATIVES = {"stop_gradient", "bitcast", "custom_gradient", "while", "top_k"}
# With a factor of exactly zero, a product has its first derivative only.
FIRST_ORDER_ONLY = {"prod_with_zeros", "scatter_prod_with_zeros"}


def differentiate(inputs, outputs):
    """Return a scalar that is not linear in `outputs`, the float inputs, and its gradients."""
    terms = [views.sum_to(ops.Sin()(node * 0.3 + 1), ()) for node in outputs]
    loss = sum(terms[1:], terms[0])
    sources = [node for node in inputs.arrays if node.dtype == "float64"]
    found = backpropagate([loss], [views.full((), 1, "float64")], sources)
    return loss, sources, [g or views.zeros_like(s) for g, s in zip(found, sources, strict=True)]


@pytest.mark.parametrize(
    ("name", "order"),
    [(name, 1) for name in GRAPHS] + [(name, 2) for name in GRAPHS if name not in FIRST_ORDER_ONLY],
)
def test_gradient_matches_finite_differences(name, order):
    inputs = Floats(0)
    gradients = GRAPHS[name](inputs)
    for _ in range(order):
        loss, sources, gradients = differentiate(inputs, gradients)
    found = Graph(inputs.arrays, gradients).evaluate([*inputs.arrays.values()])
    function = Graph(inputs.arrays, [loss])
    for source, gradient in zip(sources, found, strict=True):
        assert gradient.shape == source.shape
        direction = inputs.random.normal(size=source.shape)
        ends = [
            inputs.arrays | {source: np.asarray(inputs.arrays[source] + step * direction)}
            for step in (STEP, -STEP)
        ]
        high, low = (function.evaluate([*end.values()])[0] for end in ends)
        assert (gradient * direction).sum() == pytest.approx((high - low) / (2 * STEP), 1e-6, 1e-6)


def test_every_op_with_a_gradient_is_checked():
    checked = {
        node.op.name for build in GRAPHS.values() for node in Graph([], build(Floats(0))).nodes
    }
    own = [op for op in ops.REGISTRY.values() if op.__module__.startswith("gingham.")]
    ruled = [op for op in own if op.gradient is not Op.gradient or issubclass(op, Termwise)]
    assert {op.name for op in ruled} - checked == NOT_DERIVATIVES


def gradient_at(function, values):
    inputs = Inputs(0)
    x = inputs.of(values)
    y = function(x)
    (gradient,) = backpropagate([y], [views.full(y.shape, 1, y.dtype)], [x])
    return gradient and Graph([x], [gradient]).evaluate([inputs.arrays[x]])[0].tolist()


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (ops.Relu(), [-1, 0, 1], [0, 0, 1]),
        (ops.Abs(), [-1, 0, 1], [-1, 0, 1]),
        (lambda x: ops.Maximum()(x, views.zeros_like(x)), [-1, 0, 1], [0, 0.5, 1]),
        (ops.Reduce("max", (0,)), [2, 1, 2], [0.5, 0, 0.5]),
        (ops.Reduce("max", (0,), True), [2, 1, 2], [1, 0, 0]),
        (lambda x: ops.Power()(x, views.zeros_like(x)), [0, 2], [0, 0]),
        (lambda x: ops.Power()(views.zeros_like(x), x), [1, 2], [0, 0]),
        (ops.StopGradient(), [1], None),
        (ops.Bitcast("float32"), [1], None),
        (lambda x: ops.Cast("float16")(x) * 3, [1], [3]),
    ],
)
def test_conventions_where_there_is_no_derivative(function, values, expected):
    assert gradient_at(function, values) == expected


def test_a_while_loop_says_what_to_use_instead():
    with pytest.raises(GradientError, match="scan"):
        gradient_at(lambda x: repeat(lambda y: [y * y], views.full((), 2, "int32"), [x])[0], [1])
