"""Quantized layers read their weights as stored, and give what float64 gives from those."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.quantizers import Int4QuantizationConfig, Int8QuantizationConfig

import gingham
from gingham.core.ops import QuantizedDot

DEPTH, COLUMNS = 192, 128
CONFIGS = {
    "int8": lambda: Int8QuantizationConfig(),
    "int8_weights": lambda: Int8QuantizationConfig(activation_quantizer=None),
    "int4": lambda: Int4QuantizationConfig(block_size=48),
    "int4_channels": lambda: Int4QuantizationConfig(block_size=-1),
}


def nibbles(packed, axis):
    halves = np.stack([(packed << 4) >> 4, packed >> 4], axis + 1)
    return halves.reshape(-1, packed.shape[1]) if axis == 0 else halves.reshape(len(packed), -1)


def expanded(mode, packed_axis, codes, scale, zero=None, groups=None):
    """Return the matrix, by the definition of Keras's formats."""
    codes = nibbles(codes, packed_axis) if "int4" in mode else codes.reshape(DEPTH, COLUMNS)
    if zero is None:
        return codes / scale.astype("float64").reshape(-1)
    groups = groups.astype(int)
    return (codes - zero[groups].astype("float64")) * scale[groups]


def dense(mode):
    layer = layers.Dense(COLUMNS, use_bias=False)
    layer.build((None, DEPTH))
    layer.quantize(config=CONFIGS[mode]())
    return layer, layer, expanded(mode, 1, *layer.get_weights())


def einsum_dense(mode):
    layer = layers.EinsumDense("auh,uhvw->avw", (4, COLUMNS // 4))
    layer.build((None, 3, DEPTH // 3))
    layer.quantize(config=CONFIGS[mode]())

    def call(x):
        return ops.reshape(layer(ops.reshape(x, (-1, 3, DEPTH // 3))), (-1, COLUMNS))

    return layer, call, expanded(mode, 1, *layer.get_weights())


def head(mode, is_tied):
    layer = layers.ReversibleEmbedding(COLUMNS, DEPTH, tie_weights=is_tied)
    layer.build()
    layer.quantize(config=CONFIGS[mode]())
    stored = {variable.name: variable.numpy() for variable in layer.weights}
    prefix = "embeddings" if is_tied else "reverse_embeddings"
    names = [name for name in (prefix, f"{prefix}_scale", f"{prefix}_zero") if name in stored]
    arrays = [stored[name].T if is_tied else stored[name] for name in names]
    matrix = expanded(mode, 0, *arrays, *[stored[name] for name in stored if name == "g_idx"])
    return layer, lambda x: layer(x, reverse=True), matrix


LAYERS = {
    "dense": dense,
    "einsum_dense": einsum_dense,
    "tied_head": lambda mode: head(mode, True),
    "untied_head": lambda mode: head(mode, False),
}


def inputs(rows):
    """Whole numbers up to 127 in every row, which quantizing the activations leaves as they are."""
    x = np.random.default_rng(rows).integers(-127, 128, (rows, DEPTH)).astype("float32")
    x[:, 0] = 127
    return x


@pytest.mark.parametrize("mode", CONFIGS)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_one_quantized_dot_and_keeps_no_expanded_weight(kind, mode):
    _, call, matrix = LAYERS[kind](mode)
    function = gingham.jit(call)
    for x in (inputs(1), inputs(13)):
        compiled = function.compiled_for(x)
        assert [node.op.name for node in compiled.traced.graph.nodes].count(QuantizedDot.name) == 1
        np.testing.assert_allclose(function(x), x @ matrix, atol=2e-5 * np.abs(x @ matrix).max())
        plan = compiled.executable.plan
        kept = sum(spec.nbytes for spec in plan.prepare.outputs)
        assert kept < matrix.size / 4  # Half of the smallest weight.
        assert plan.main.arena_bytes < matrix.size / 4 + 4 * x.nbytes


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_lora_trains_beside_a_quantized_weight_and_keeps_no_copy(mode):
    layer, _, matrix = dense(mode)
    layer.enable_lora(2)
    a, b = layer.lora_kernel_a.numpy(), np.full((2, COLUMNS), 0.01, "float32")
    layer.lora_kernel_b.assign(b)
    x = inputs(5)
    function = gingham.jit(lambda x: (layer(x), gingham.grad(lambda x: layer(x).sum())(x)))
    y, gradient = function(x)
    whole = matrix + a @ b
    np.testing.assert_allclose(y, x @ whole, atol=1e-2)
    np.testing.assert_allclose(gradient, np.tile(whole.sum(1), (5, 1)), atol=1e-4)
    kept = function.compiled_for(x).executable.plan.prepare.outputs
    assert max(spec.size for spec in kept) < matrix.size / 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 13])
def test_half_floats_get_no_second_copy_where_memory_is_short(dtype, rows, monkeypatch):
    monkeypatch.setattr("gingham_llvm_cpu.device.free_memory", lambda: 4 * DEPTH * COLUMNS)
    layer = layers.Dense(COLUMNS, use_bias=False, dtype=dtype)
    x, function = inputs(rows), gingham.jit(layer)
    y = function(x).numpy().astype("float64")
    expected = x @ layer.kernel.numpy().astype("float64")
    np.testing.assert_allclose(y, expected, rtol=2**-7, atol=1e-3)
    assert not function.compiled_for(x).executable.plan.prepare.outputs


def test_bytes_are_known_by_what_is_computed_from_them():
    codes = keras.Variable(np.arange(DEPTH * 64).reshape(DEPTH, 64).astype("uint8"), dtype="uint8")

    def product(low, high):
        def call(x):
            halves = ops.stack([low(codes.value), high(codes.value)], -1)
            return x @ ops.cast(ops.reshape(halves, (DEPTH, COLUMNS)), "float32")

        function, bytes_ = gingham.jit(call), codes.numpy()
        matrix = np.stack([low(bytes_), high(bytes_)], -1).reshape(DEPTH, COLUMNS)
        np.testing.assert_array_equal(function(inputs(2)), inputs(2) @ matrix)
        nodes = function.compiled_for(inputs(2)).traced.graph.nodes
        return next(node.op for node in nodes if isinstance(node.op, QuantizedDot))

    assert product(lambda x: x % 16, lambda x: x // 16).packed_axis == 1
    assert product(lambda x: x // 16, lambda x: x % 16).packed_axis is None


def test_quantizing_frees_the_float_weight_at_once():
    model = keras.Sequential([keras.Input((DEPTH,)), layers.Dense(COLUMNS)])
    kernel = weakref.ref(model.layers[0].kernel)
    model.quantize("int8")
    assert kernel() is None


def test_quantizing_walks_the_objects_that_exist_once_and_not_for_each_layer(monkeypatch):
    stack, walked = [layers.Dense(COLUMNS) for _ in range(3)], []
    model = keras.Sequential([keras.Input((DEPTH,)), *stack])
    monkeypatch.setattr(gc, "collect", lambda: walked.append(len(gc.get_objects())))
    model.quantize("int8")
    assert len(walked) > 3 and sorted(walked)[-2] < len(gc.get_objects()) / 100
