"""Only the part of a value that is sliced out is computed."""

import keras
import numpy as np
import pytest

import gingham
from gingham.cli.subjects.arithmetic import flops
from gingham.compiler.passes.cropping import crop
from gingham.core import ops
from gingham.core.devices import find_device
from gingham.core.ops import Graph, views
from gingham.testing import Inputs


@pytest.mark.parametrize(("causal", "token"), [(False, 0), (True, -1), (True, 5)])
def test_a_block_is_computed_for_the_one_token_that_is_read(causal, token):
    x = keras.Input((12, 16))
    normed = keras.layers.LayerNormalization()(x)
    y = x + keras.layers.MultiHeadAttention(2, 8)(normed, normed, use_causal_mask=causal)
    y = y + keras.layers.Dense(16)(keras.layers.Dense(64, "gelu")(y))
    model = keras.Model(x, keras.layers.LayerNormalization()(y))
    data = np.random.default_rng(0).standard_normal((3, 12, 16), "float32")
    function = gingham.jit(lambda x: model(x)[:, token])
    graph = function.compiled_for(data).traced.graph
    assert flops(crop(graph).nodes) < 0.3 * flops(graph.nodes)
    np.testing.assert_allclose(function(data), np.asarray(model(data))[:, token], atol=1e-5)


def test_what_is_also_read_whole_or_in_another_part_is_computed_once():
    inputs = Inputs(0)
    product = ops.Dot("mk", "kn", "mn")(inputs.normal((8, 4)), inputs.normal((4, 6)))
    for other in (product, views.narrow(product, 0, 4, 2), ops.Softmax((0,))(product)):
        graph = Graph(inputs.arrays, [views.narrow(product, 0, 0, 2), other])
        assert crop(graph) is graph
    output, peak, _ = ops.Attention(1.0)(*[inputs.normal((1, 8, 1, 4))] * 3).results()
    graph = Graph(inputs.arrays, [views.narrow(output, 1, 0, 2), peak])
    assert crop(graph) is graph


def test_attention_keeps_its_mask_bias_and_offset_for_the_queries_that_are_read():
    inputs, op = (
        Inputs(0),
        ops.Attention(0.5, causal=True, biased=True, masked=True, has_offset=True),
    )
    operands = [inputs.normal((2, n, 2, 4)) for n in (9, 14, 14)]
    operands += [
        inputs.normal((1, 2, 9, 14)),
        inputs.normal((2, 1, 1, 14), "bool"),
        inputs.of(3, "int32"),
    ]
    output = views.transpose(op(*operands).results()[0], (0, 2, 1, 3))
    trial = inputs.trial([views.narrow(output, 2, 3, 4)])
    assert flops(crop(trial.graph).nodes) < 0.5 * flops(trial.graph.nodes)
    trial.check(find_device("llvm_cpu"))


def test_a_strided_slice_of_causal_attention_keeps_each_query_in_its_place():
    inputs = Inputs(0)
    output = ops.Attention(0.5, causal=True)(*[inputs.normal((1, 9, 2, 4))] * 3).results()[0]
    inputs.trial([views.narrow(output * 2, 1, 1, 3, 3)]).check(find_device("llvm_cpu"))


def test_a_slice_of_a_slice_reaches_through_a_sum_along_two_axes():
    inputs = Inputs(0)
    product = ops.Dot("bmk", "kn", "bmn")(inputs.normal((6, 12, 4)), inputs.normal((4, 5)))
    every_other = ops.Slice((1, 0), (3, 6), (1, 2))(ops.Reduce("sum", (2,))(ops.Tanh()(product)))
    trial = inputs.trial([views.narrow(every_other, 1, 2, 2)])
    assert [n.shape for n in crop(trial.graph).nodes if n.op.name == "dot"] == [(3, 2, 5)]
    trial.check(find_device("llvm_cpu"))
