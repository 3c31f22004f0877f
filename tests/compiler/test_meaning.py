"""Each pass keeps a program's meaning, on data with zeros, outliers, NaN and infinities."""

from operator import mul, truediv
from random import Random

import keras
import numpy as np
import pytest

import gingham
from gingham.compiler.passes import float8, lowering, products, regions
from gingham.core import ops
from gingham.core.devices import find_device
from gingham.core.dtypes import FLOAT8, HALVES
from gingham.core.ops import views
from gingham.core.ops.autodiff import backpropagate
from gingham.core.ops.composites.filled import FilledAttention
from gingham.core.ops.elementwise import cast, select
from gingham.library.recognisers.recognition import recognized
from gingham.testing import Inputs, Trial
from gingham.testing.cases import control
from gingham.testing.cases.composites import attention_operands
from gingham.testing.fuzz import check_seed
from gingham.testing.generator import with_hostile_data

MATMUL = ops.Dot("mk", "kn", "mn")
DEVICES = ["llvm_cpu", pytest.param("opencl", marks=pytest.mark.full)]


def neutral_operands(inputs):
    x = inputs.normal((5, 9))
    return [x * 1, x * 0, x - x, x / x, x + 0, 0 - x, select(x > 0, x, x * 0), x.equals(x)]


def last_token(inputs):
    x, weights = inputs.normal((2, 12, 2, 8)), inputs.normal((8, 8))
    y = FilledAttention(0.3, causal=True, fill=-3.0)(x, x, inputs.normal(x.shape)).results()[0]
    y = ops.Dot("bthd", "de", "bthe")(ops.Normalize((3,), 1e-3)(y), weights)
    return [views.narrow(y, 1, 3, 1)]


def dense_then_mean(inputs):
    product = MATMUL(inputs.normal((200, 130)), inputs.fix(inputs.normal((130, 100))))
    return [ops.Reduce("sum", (0,))(product + inputs.normal((100,)))]


def swapped_halves(inputs):
    x = MATMUL(inputs.normal((5, 7)), inputs.normal((7, 16)))
    low, high = (views.narrow(x, 1, start, 8) for start in (0, 8))
    return [x + views.concatenate([-high, low], 1)]


def recurrence(inputs):
    def step(state, x, entering, recurrent):
        return [ops.Tanh()(MATMUL(x, entering) + MATMUL(state, recurrent))]

    weights = [inputs.normal((8, 8), scale=0.3) for _ in range(2)]
    given = [inputs.normal((6, 8))], [inputs.normal((3, 6, 8))], weights
    return inputs.with_gradients(*control.scan(step, 3, *given))


def stacked_state(inputs):
    def step(state, x):
        first, second = (views.narrow(state, 0, index, 1) for index in range(2))
        return [views.concatenate([first * x, second + x], 0)]

    return control.scan(step, 3, [inputs.normal((2, 9))], [inputs.normal((3, 1, 9))])


def convolved(inputs, x, size, strides=(1, 1)):
    op = ops.Conv(strides, ((size // 2, size // 2),) * 2, (1, 1), (1, 1))
    return op(x, inputs.normal((size, size, 4, 4)))


def strided_pixels(inputs):
    x = inputs.normal((2, 9, 8, 4))
    y = ops.Relu()(convolved(inputs, convolved(inputs, x, 3), 1) + x)
    return [convolved(inputs, y, 1, (2, 3)), views.narrow(convolved(inputs, y, 1, (2, 1)), 3, 1, 2)]


def channels_first(inputs):
    y = views.move_axis(convolved(inputs, inputs.normal((2, 5, 6, 4)), 3), 3, 1)
    y = views.concatenate([ops.Relu()(y * inputs.normal((4, 1, 1))), y], 3)
    y = ops.Pad(((0, 0), (0, 0), (1, 2), (0, 1)))(views.narrow(y, 2, 1, 3), inputs.normal(()))
    return [ops.Reduce("sum", (2,))(y), convolved(inputs, views.move_axis(y, 1, 3), 1)]


def two_orders(inputs):
    """Neither result's order can give way to the other's."""
    a, b = (convolved(inputs, inputs.normal((2, 4, 4, 4)), 1) for _ in range(2))
    swapped, moved = views.transpose(b, (0, 2, 1, 3)), views.move_axis(a, 3, 1)
    return [a + swapped, moved * swapped, views.concatenate([a, swapped], 3)]


def embedding(inputs):
    return inputs.with_gradients(
        ops.Gather()(inputs.normal((90, 16)), inputs.of([3, 8, 3], "int32"))
    )


def work_on_weights(inputs):
    scale, weights = (inputs.fix(inputs.normal(shape)) for shape in [(33,), (21, 33)])
    return [MATMUL(inputs.normal((9, 21)), weights) * (scale / ops.Sqrt()(scale * scale + 1))]


def long_sum(inputs):
    x = inputs.normal((70_000, 3))
    return [ops.Reduce(kind, (0,))(x) for kind in ("sum", "max")]


def scaled_bytes(inputs):
    weights = cast(inputs.whole((45, 40), "int8", 127), "float32") * inputs.normal((45, 1))
    return [MATMUL(inputs.normal((20, 45)), weights)]


def interleaved(inputs):
    a, b = (views.dilate(inputs.normal((4, 5, 3)), (2, 2, 1)) for _ in range(2))
    return [a / b, views.dilate(inputs.normal((4, 5, 3)), (3, 2, 1))]


def row_replaced_in_a_branch(inputs):
    def replaced(x, row, at):
        return [ops.DynamicUpdate()(x, row, at, at * 0)]

    x, row, at = inputs.normal((6, 9)), inputs.normal((1, 9)), inputs.of(2, "int32")
    branches = [lambda x, *_: [x], replaced]
    (y,) = control.switch(inputs.of(1, "int32"), branches, [x * 2, row, at])
    return [y, views.narrow(x * 2, 0, 2, 1) + views.narrow(y, 0, 2, 1)]


def eight_bit_floats(inputs):
    return [cast(cast(inputs.normal((5, 9)), dtype), "float32") for dtype in FLOAT8]


# With each, the function that must change it, unless its pass is one that every graph meets.
PASSES = {
    "simplify": (neutral_operands, lowering, "simplify"),
    "cropping": (last_token, lowering, "crop"),
    "cropping of convolutions": (strided_pixels, lowering, "crop"),
    "layout": (channels_first, lowering, "sink_transposes"),
    "layout of a sum": (two_orders, None, None),
    "products": (dense_then_mean, lowering, "lower_dot"),
    "stacks": (swapped_halves, lowering, "joined_view"),
    "loops": (recurrence, lowering, "batch_products"),
    "carries": (stacked_state, lowering, "split_carries"),
    "sparse gradients": (embedding, lowering, "_gathered_sums"),
    "regions": (interleaved, regions, "_joined"),
    "in_place": (row_replaced_in_a_branch, lowering, "branch_in_place"),
    "float8": (eight_bit_floats, float8, "lower_cast"),
    "hoisting and fusion": (work_on_weights, None, None),
    "split_reduction": (long_sum, None, None),
    "prologues": (scaled_bytes, products, "with_prologue"),
}


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("device", DEVICES)
def test_a_pass_keeps_the_meaning(device, name, monkeypatch):
    build, module, function = PASSES[name]
    inputs, changes = Inputs(0), []
    if module:
        original = getattr(module, function)

        def watched(given, *rest):
            result = original(given, *rest)
            changes.append(result is not None and result is not given)
            return result

        monkeypatch.setattr(module, function, watched)
    trial = inputs.trial(build(inputs))
    for seed in range(6):
        with_hostile_data(trial, seed).check(find_device(device))
    assert not module or any(changes) or (name, device) == ("prologues", "llvm_cpu")


def byte_codes(inputs):
    return inputs.whole((128, 64), "int8", 127)


def half_byte_codes(inputs):
    pairs = inputs.whole((64, 64), "int8", 127)
    halves = [views.reshape(half >> 4, (64, 1, 64)) for half in (pairs << 4, pairs)]
    return views.reshape(views.concatenate(halves, 1), (128, 64))


@pytest.mark.parametrize(
    ("build", "scaled", "packed_axis"),
    [(byte_codes, mul, None), (byte_codes, truediv, None), (half_byte_codes, mul, 0)],
)
@pytest.mark.parametrize("device", DEVICES)
def test_a_recognised_quantized_product_keeps_the_meaning(device, build, scaled, packed_axis):
    inputs = Inputs(0)
    codes, groups = build(inputs), inputs.of(np.arange(128) // 32, "int32")
    tables = inputs.whole((4, 64), "int8"), inputs.normal((4, 64))
    zeros, scales = (cast(ops.Gather()(table, groups), "float32") for table in tables)
    weights = scaled(cast(codes, "float32") - zeros, scales)
    spelled = [MATMUL(inputs.normal((rows, 128)), weights) for rows in (1, 20)]
    fast = list(map(recognized, spelled))
    assert [node.op for node in fast] == [ops.QuantizedDot(64, packed_axis)] * 2
    upstream, sources = inputs.normal((20, 64)), [spelled[1].inputs[0], tables[1]]
    plain, found = (
        inputs.trial([*ys, *backpropagate(ys[1:], [upstream], sources)]) for ys in (spelled, fast)
    )

    class Recognising(Trial):
        def compiled(self, device):
            return found.compiled(device)

    for seed in range(9):
        with_hostile_data(Recognising(plain.graph, plain.arrays), seed).check(find_device(device))


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 100), marks=pytest.mark.full)])
def test_random_graphs_on_hostile_data(seeds):
    for seed in seeds:
        check_seed(find_device("llvm_cpu"), seed, hostile=True)


def random_attention(seed):
    """Its scores may lie hundreds apart, and span several blocks of keys."""
    choice, inputs = Random(seed).choice, Inputs(seed)
    causal, biased, masked, has_offset = (choice([False, False, True]) for _ in range(4))
    settings = choice([0.25, 3.0, 12.0]), causal, biased, masked, causal and has_offset
    settings += choice([0, 0, 0.25, 0.9]), choice([0, 0, 0, 2.0])
    op = ops.Attention(*settings)
    if fill := choice([None, None, None, -2.0, -1e9, -np.inf]):
        op = FilledAttention(*settings, fill=fill, zeroes_hidden=choice([False, True]))
    queries, keys = choice([1, 2, 9, 70]), choice([1, 3, 40, 300, 1100])
    sizes = 2, queries, keys, choice([2, 4]), choice([1, 2]), choice([5, 16]), choice([3, 16])
    given = attention_operands(op, sizes, choice(["float32", *HALVES]), inputs)
    output = op(*given.present()).results()[0]
    return inputs.trial(inputs.with_gradients(output) if keys < 1000 else [output])


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.full)])
@pytest.mark.parametrize("device", DEVICES)
def test_attention_on_hostile_data(device, seeds):
    for seed in seeds:
        for data in range(3):
            with_hostile_data(random_attention(seed), 3 * seed + data).check(find_device(device))


def test_adding_zero_clears_the_sign_of_a_zero():
    found = gingham.jit(lambda x: (1 / (x + 0.0), 1 / (x - 0.0)))(np.array([-0.0], "float32"))
    assert [each.tolist() for each in found] == [[np.inf], [-np.inf]]


def test_a_product_is_summed_after_it_is_made():
    x, weights = np.zeros((1000, 64), "float32"), np.zeros((64, 64), "float32")
    x[:, 0] = 1e7 + np.arange(1000)
    x[:, 1], x[:4, 2] = x[:, 0] + np.arange(1000) % 2, -3.4e38
    weights[0], weights[1] = -1, 1
    assert gingham.jit(lambda x, w: (x @ w).sum(0))(x, weights).tolist() == [500] * 64


def test_bytes_are_divided_before_the_product():
    x, codes = np.full((1, 64), 1e-4, "float16"), np.full((64, 4), 127, "int8")
    product = gingham.jit(lambda x, codes, scales: x @ (codes.astype("float16") / scales))
    found = product(x, codes, np.full((64, 1), 6000, "float16"))
    np.testing.assert_allclose(found, x.astype("float64") @ (codes / 6000), rtol=1e-2)


def test_weights_made_from_bytes_have_a_gradient():
    codes, x = np.ones((3, 2, 4), "int8"), np.ones((5, 3), "float32")

    @gingham.jit
    def gradient(x, codes):
        weights = codes.astype("float32")
        return gingham.grad(lambda w: keras.ops.einsum("mk,kab->mab", x, w).sum())(weights)

    assert (np.asarray(gradient(x, codes)) == 5).all()
