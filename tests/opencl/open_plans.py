"""Graphs with two open extents, and the check of one plan at sizes that it never saw."""

from dataclasses import dataclass, replace

from gingham.core import ops
from gingham.core.devices import Executable, compile_on
from gingham.core.extents import Recording, is_open
from gingham.core.ops import Graph, Spec, views
from gingham.core.ops.control import scan
from gingham.core.ops.elementwise import Tanh, cast
from gingham.core.ops.node import Fusion, constant, parameter
from gingham.testing.trial import Inputs, Trial
from opencl.graphs import PRODUCT


class _OpenInputs(Inputs):
    def whole(self, shape, dtype="float32", limit=3):
        self.arrays[node := parameter(Spec(shape, dtype))] = None
        return node

    def normal(self, shape, dtype="float32", scale=1):
        return self.whole(shape, dtype)

    def indices(self, shape, extent, dtype="int32"):
        return self.whole(shape, dtype)


@dataclass(frozen=True)
class _SizedTrial(Trial):
    executable: Executable | None = None

    def compiled(self, device):
        return self.executable


def open_plan(device, build, example):
    """Return a plan, and the function that says which sizes it serves."""
    with Recording(example, is_generic=True) as recording:
        inputs = _OpenInputs(0)
        trial = inputs.trial(build(inputs, *recording.axes()))
        assert any(is_open(node.shape) for node in trial.graph.inputs)
        executable = compile_on(device, trial.graph, replace(trial.roles, is_open=True))
    return executable, recording.test()


def check_open(device, build, example, *others):
    """One plan must serve all the sizes, each within the error bounds of its own plain graph."""
    executable, serves = open_plan(device, build, example)
    for seed, sizes in enumerate(others):
        assert serves(sizes), sizes
        inputs = Inputs(seed)
        trial = inputs.trial(build(inputs, *sizes))
        _SizedTrial(trial.graph, trial.arrays, trial.roles, executable.at(sizes)).check(device)
    return executable.at(example)


def layer(inputs, rows, length, dtype="float32"):
    """Products with open rows, depth and columns, whose rows are aligned only in the example."""
    x, weights = inputs.whole((rows, length), dtype), inputs.whole((length, 24), dtype)
    return inputs.with_gradients(PRODUCT(x, weights) + inputs.whole((24,), dtype))


def long_sums(inputs, rows, length, dtype="float32"):
    """The example's sums are split into more parts than a short one has terms."""
    x, y = (inputs.whole((rows * length, 16), dtype, 1) for _ in range(2))
    folds = [ops.Reduce(kind, axes)(x) for kind, axes in (("sum", (0,)), ("max", (0, 1)))]
    return [ops.Dot("km", "kn", "mn")(x, y), *folds]


def rows(inputs, count, length):
    x = inputs.normal((count, length))
    mean = ops.Reduce("sum", (1,))(x) / constant(length, "float32")
    centred = x - views.reshape(mean, (count, 1))
    return [centred, ops.Reduce("sum", (0,))(x), views.narrow(x, 1, 1, length - 1) * 2]


def embedding(inputs, count, length):
    table = inputs.whole((length + 3, 12))
    return inputs.with_gradients(ops.Gather(0)(table, inputs.indices((count, 5), length + 3)))


def convolution(inputs, height, width):
    x, filters = inputs.whole((2, height, width, 4)), inputs.whole((3, 3, 4, 8))
    convolve = ops.Conv((1, 1), ((1, 1), (1, 1)), (1, 1), (1, 1))
    return inputs.with_gradients(convolve(x, filters))


def recurrence(inputs, batch, length):
    first, steps = inputs.normal((batch, 12)), inputs.normal((length, batch, 12))
    weights = inputs.normal((12, 12), scale=0.1)
    state, step, held = (parameter(each.spec) for each in (first, first, weights))
    following = Tanh()(PRODUCT(state, held) + step)
    body = Graph([state, step, held], [following, following])
    return list(scan(body, [first], [steps], [weights], length))


@dataclass(frozen=True)
class _Reversed(ops.Op):
    fusion = Fusion.HOST

    def infer(self, x):
        return x.spec

    def reference(self, x):
        return x[::-1]


def hosted(inputs, count, length):
    """Loops that the host turns, one of which reads its condition, and an op that it runs."""
    steps, total = inputs.whole((count, length)), inputs.whole((length,))
    carry, step = parameter(total.spec), parameter(total.spec)
    added = ops.Scatter("sum")(carry, ops.Iota(2)(), views.narrow(step, 0, 0, 2))
    total, _ = scan(Graph([carry, step], [added, added]), [total], [steps], [], count)[:2]
    given = [inputs.of(True, "bool"), inputs.of(2, "int32"), total]
    _, left, x = parameters = [parameter(each.spec) for each in given]
    loop = ops.While(Graph(parameters, [left > 1, left - 1, x + ops.Reduce("max", (0,))(x)]))
    return [_Reversed()(loop(*given).results()[2])]


def quantized(inputs, rows, length):
    """Few rows take the GEMV, and many the GEMM's prologue."""
    groups = inputs.fix(inputs.of([0] * 12 + [1] * 20, "int32"))
    stored = inputs.whole((32, 12), "int8", 127), inputs.normal((2, 24)), inputs.whole((2, 24))
    products = [
        ops.QuantizedDot(24, 1)(Tanh()(inputs.normal((count, 32))), *stored, groups)
        for count in (rows, 3 * length)
    ]
    bytes_ = inputs.whole((length, 64), "int8", 127), inputs.whole((64, 24), "int8", 127)
    return [*products, ops.QuantizedDot(24)(*bytes_)]


def attention(inputs, batch, length, dtype="float32"):
    operands = [inputs.normal((batch, length, heads, 8), dtype) for heads in (2, 1, 1)]
    mask = cast(inputs.whole((batch, 1, 1, length), "int32"), "bool")
    attend = ops.Attention(0.3, causal=True, masked=True)
    return inputs.with_gradients(attend(*operands, mask).results()[0])


def cache(inputs, batch, length):
    query, keys = inputs.normal((batch, 1, 2, 8)), inputs.normal((batch, length, 1, 8))
    mask = cast(inputs.whole((batch, 1, 1, length), "int32"), "bool")
    return [ops.Attention(0.3, masked=True)(query, keys, keys, mask).results()[0]]


OPEN = {
    layer: [(32, 64), (3, 5), (131, 37)],
    long_sums: [(64, 256), (2, 3), (37, 101)],
    rows: [(64, 128), (2, 3), (9, 1031), (301, 7)],
    embedding: [(16, 16), (2, 2), (900, 41)],
    convolution: [(16, 16), (3, 4), (21, 9)],
    recurrence: [(8, 4), (3, 7), (13, 3)],
    hosted: [(4, 16), (3, 3), (5, 301)],
    quantized: [(4, 32), (2, 3), (7, 45), (8, 9)],
    attention: [(2, 32), (3, 3), (2, 71)],
    cache: [(2, 64), (3, 3), (2, 1101)],
}
"""For each, its example, and then other sizes."""

IN_HALVES = [layer, long_sums, attention]
"""Those that take a dtype."""
