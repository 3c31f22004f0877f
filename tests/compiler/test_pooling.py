"""A sum over the rows of a product is taken before it."""

import keras
import numpy as np
import pytest

import gingham
from gingham import ops
from gingham.cli.arithmetic import flops
from gingham.compiler.passes.pooling import pool_before_products
from gingham.devices import find_device
from gingham.ops import Graph
from gingham.testing import Inputs


def product(inputs, dtype="float32"):
    left, right = inputs.normal((3, 60, 130), dtype), inputs.normal((130, 100), dtype)
    return ops.Dot("bmk", "kn", "bmn")(left, right)


def test_a_dense_layer_before_average_pooling_runs_once():
    x = keras.Input((200, 96))
    dense = keras.layers.Dense(96, bias_initializer="random_normal")
    model = keras.Model(x, keras.layers.GlobalAveragePooling1D()(x + dense(x) * 0.5))
    function = gingham.jit(model)
    for length in (3, 2, 5):
        data = np.random.default_rng(0).standard_normal((length, 200, 96), "float32") + 100
        data[1, 7, 0] = np.nan
        graph = function.compiled_for(data).traced.graph
        assert flops(pool_before_products(graph).nodes) < 0.01 * flops(graph.nodes)
        wide = data.astype("float64")
        expected = (wide + (wide @ dense.kernel.numpy() + dense.bias.numpy()) * 0.5).mean(1)
        np.testing.assert_allclose(function(data), expected, atol=2e-4)


@pytest.mark.parametrize("axes", [(1,), (0, 1), (2,), (0, 1, 2)])
def test_sums_pass_through_differences_and_scales(axes):
    inputs = Inputs(0)
    scale = inputs.normal([1 if axis in axes else n for axis, n in enumerate((3, 60, 100))])
    linear = inputs.normal((60, 1)) - scale * (product(inputs) - inputs.normal((100,)))
    trial = inputs.trial([ops.Reduce("sum", axes)(linear)])
    assert flops(pool_before_products(trial.graph).nodes) < 0.02 * flops(trial.graph.nodes)
    trial.check(find_device("llvm_cpu"))


def test_what_is_not_linear_or_is_read_elsewhere_stays():
    inputs, total = Inputs(0), ops.Reduce("sum", (1,))
    x, square = product(inputs), inputs.normal((40, 40, 40))
    for outputs in [
        [total(x), x],
        [total(x + x)],
        [total(x * inputs.normal((60, 1)))],
        [total(ops.Relu()(x))],
        [ops.Reduce("max", (1,))(x)],
        [total(product(inputs, "float16"))],
        [total(ops.Dot("mbk", "bkn", "mbn")(square, square))],
    ]:
        graph = Graph(inputs.arrays, outputs)
        assert pool_before_products(graph) is graph
