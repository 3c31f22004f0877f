"""What the compiler makes of common patterns. The conformance kit checks that the values hold."""

import numpy as np
import pytest
from keras import layers, ops

import gingham
from gingham.compiler import Target, plan
from gingham.compiler.kernels import Anchored, Nest
from gingham.compiler.program import Launch, Loop, walk
from gingham.core.devices import find_device
from gingham.core.ops import Conv, Op
from gingham.errors import DeviceError, LimitError
from gingham.tensor import State, apply, as_tensor
from gingham.testing import Case
from gingham.transforms import tracing


def planned(function, *shapes):
    arrays = [np.zeros(shape, "float32") for shape in shapes]
    traced = gingham.jit(function).compiled_for(*arrays).traced
    return plan(traced.graph, traced.roles, Target(find_device("numpy")))


def kernels(steps):
    return [step.kernel for step in walk(steps) if isinstance(step, Launch)]


def weights(*shape):
    return State(as_tensor(np.ones(shape, "float32")))


def test_views_and_elementwise_ops_are_one_kernel_with_no_memory():
    main = planned(lambda x, y: ops.exp(x.T[::2, 1:] * y).reshape(-1) + 1, (9, 64), (8,)).main
    assert len(main.steps) == 1
    assert main.arena_bytes == 0


def test_softmax_is_one_row_kernel():
    (kernel,) = kernels(planned(ops.softmax, (64, 100)).main.steps)
    assert len(kernel.phases) == 3


def test_sibling_reductions_share_a_pass():
    (kernel,) = kernels(planned(lambda x: (x.sum(0), (x * x).sum(0)), (500, 40)).main.steps)
    assert len(kernel.indices_of("fold")) == 2


def test_a_sum_starts_from_one_over_fewer_axes():
    first, second = kernels(planned(lambda x: (x.sum(1), x.sum((0, 1))), (30, 50, 8)).main.steps)
    assert (first.size, second.size) == (30 * 50 * 8, 30 * 8)


def test_the_gradients_of_strided_convolutions_are_assembled_once():
    def loss(x, *filters):
        return sum(ops.sum(ops.conv(x, each, 2) ** 2) for each in filters)

    steps = planned(gingham.grad(loss), (2, 16, 16, 8), (1, 1, 8, 8), (1, 1, 8, 16)).main.steps
    maps = [kernel for kernel in kernels(steps) if isinstance(kernel, Nest)]
    assert [each.size for each in maps if not each.indices_of("load")] == [1024, 2048]
    assert all(each.size < 2048 for each in maps if each.indices_of("load"))


def test_group_normalization_walks_its_input_once_for_the_sums_of_its_gradient():
    (layer := layers.GroupNormalization(4)).build(shape := (3, 16, 16, 16))

    def gradients(x, upstream):
        return gingham.grad(lambda x: ops.sum(layer(x) * upstream))(x)

    nests = kernels(planned(gradients, shape, shape).main.steps)
    whole = [each for each in nests if each.size == np.prod(shape)]
    assert all(each.extents == (3, 256, 16) for each in whole)
    assert [len(each.indices_of("fold")) for each in whole] == [1, 2, 2, 0]


def test_bias_activation_and_residual_join_the_product():
    main = planned(lambda x, w, b: ops.relu(x @ w + b) + x, (32, 48), (48, 48), (48,)).main
    assert [type(kernel) for kernel in kernels(main.steps)] == [Anchored]


def test_an_update_is_the_epilogue_of_its_gradient_and_in_place():
    kernel = weights(48, 40)

    def step(x, upstream):
        kernel.write(kernel.read() - 0.1 * (x.T @ upstream))

    main = planned(step, (32, 48), (32, 40)).main
    assert (len(main.steps), main.arena_bytes, main.outputs) == (1, 0, ())


def test_work_on_weights_alone_is_done_beforehand():
    variance = weights(40)
    whole = planned(lambda x: x / ops.sqrt(variance.read() + 1e-3), (32, 40))
    assert [len(program.steps) for program in (whole.prepare, whole.main)] == [1, 1]


def test_a_recurrence_keeps_only_its_recurrent_products_in_the_loops():
    def loss(inputs, recurrent, xs):
        def cell(state, x):
            return ops.tanh(x @ inputs + state @ recurrent), None

        return ops.scan(cell, ops.zeros((8, 32)), xs)[0].sum()

    main = planned(gingham.grad(loss, (0, 1, 2)), (20, 32), (32, 32), (1000, 8, 20)).main
    loops = [step for step in main.steps if isinstance(step, Loop)]
    products = [[k for k in kernels(loop.body) if isinstance(k, Anchored)] for loop in loops]
    assert [len(each) for each in products] == [1, 1]
    assert len(kernels(main.steps)) < 15


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
@pytest.mark.parametrize("return_sequences", [False, True])
def test_a_recurrent_layer_keeps_one_product_and_little_else_in_each_loop(kind, return_sequences):
    layer = kind(32, return_sequences=return_sequences)
    layer.build((8, 20, 16))
    step = gingham.grad(lambda x, *weights: layer(x) ** 2, (0, 1, 2, 3))
    main = planned(lambda x: step(x, *layer.trainable_weights), (8, 20, 16)).main
    for loop in [step for step in main.steps if isinstance(step, Loop)]:
        large = [k for k in kernels(loop.body) if isinstance(k, Anchored) or k.size > 1]
        assert sum(isinstance(k, Anchored) for k in large) == 1
        assert len(large) <= (3 if return_sequences else 2)


def test_a_long_map_does_not_hold_the_products_of_all_its_steps():
    def nearest(queries, points):
        return ops.map(lambda query: ops.argmax(points @ query), queries)

    assert planned(nearest, (20_000, 4), (100_000, 4)).main.arena_bytes < 2**22


def test_a_loop_updates_a_slice_of_its_carry_without_copying_it():
    def fill(cache, row):
        return ops.fori_loop(0, 100, lambda i, held: ops.slice_update(held, (i, 0), row), cache)

    (loop,) = [s for s in planned(fill, (100, 64), (1, 64)).main.steps if isinstance(s, Loop)]
    assert max(k.size for k in kernels(loop.body) if isinstance(k, Nest)) == 64


def test_memory_does_not_grow_with_the_depth_of_inference():
    def deep(depth):
        def network(x, w):
            for _ in range(depth):
                x = ops.tanh(x @ w)
            return x

        return planned(network, (64, 64), (64, 64)).main.arena_bytes

    assert deep(50) == deep(5) == 2 * 64 * 64 * 4


def test_a_long_chain_needs_no_deep_recursion():
    def chain(x):
        for _ in range(2000):
            x = ops.sin(x) + x
        return x

    assert 1 < len(planned(chain, (10,)).main.steps) < 100


def test_float8_casts_are_generated_code():
    main = planned(lambda x: (x * 2).astype("float8_e4m3fn").astype("float32") + 1, (50,)).main
    assert [type(step) for step in main.steps] == [Launch]


@pytest.mark.parametrize(
    ("function", "shape", "refusal"),
    [
        (lambda x: (x @ x).sum(1), (64, 64), "an epilogue cannot reduce"),
        (lambda x: x - x.sum(0), (64, 64), "it needs a whole reduction over outer axes"),
        (lambda x: x - x.sum(1, keepdims=True), (64, 2**16), "a row would not stay in cache"),
    ],
)
def test_a_refused_fusion_has_its_reason(function, shape, refusal):
    assert [step.refusal for step in planned(function, shape).main.steps] == ["", refusal]


def test_cross_entropy_keeps_no_float32_copy_of_half_logits():
    def loss(x, w):
        logits = (x.astype("bfloat16") @ w.astype("bfloat16")).astype("float32")
        return ops.sparse_categorical_crossentropy(ops.arange(512), logits, from_logits=True)

    main = planned(gingham.value_and_grad(loss, (0, 1)), (512, 8), (8, 50_257)).main
    assert main.arena_bytes < 1.05 * 2 * (512 * 50_257 * 2)  # The logits and their gradient.


def test_a_large_embedding_is_updated_in_one_pass_with_no_gradient_of_its_size():
    table, first, second = (weights(10_000, 32) for _ in range(3))

    def step(ids):
        gradient = gingham.grad(lambda t: ops.take(t, ids.astype("int32"), 0) ** 2)(table.read())
        first.write(0.9 * first.read() + gradient)
        second.write(0.9 * second.read() + gradient * gradient)
        table.write(table.read() - first.read() / ops.sqrt(second.read()))

    main = planned(step, (64,)).main
    assert [k.size for k in kernels(main.steps) if isinstance(k, Nest)].count(320_000) == 1
    assert main.arena_bytes < 320_000 * 4 / 10


def test_a_half_float_is_stored_as_such_and_not_widened():
    def centred(x):
        wide = ops.sin(x.astype("bfloat16")).astype("float32")
        return wide - wide.sum(0)

    assert 64 * 64 * 2 <= planned(centred, (64, 64)).main.arena_bytes < 64 * 64 * 3


def test_an_op_with_no_kernel_is_refused_by_name():
    class Mystery(Op):
        def infer(self, x):
            return x.spec

    with pytest.raises(DeviceError, match=r"numpy cannot run the op 'mystery' on \(float32\[3\]\)"):
        planned(lambda x: apply(Mystery(), x), (3,))


def test_too_many_ops_are_refused_while_tracing(monkeypatch):
    monkeypatch.setattr(tracing, "MOST_OPS", 50)

    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(LimitError, match="fori_loop"):
        planned(endless, (3,))


def test_a_convolution_of_padding_alone_keeps_a_nan_of_its_kernel():
    def convolution(inputs):
        kernel = inputs.of([[[1, float("nan")]], [[2, 3]]], "float32")
        return [Conv((1,), ((2, 2),), (1,), (1,))(inputs.normal((3, 0, 1)), kernel)]

    Case("padding", convolution).check(find_device("llvm_cpu"))
