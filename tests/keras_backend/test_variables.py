"""Variables, conversion, shape inference and scopes."""

import copy
import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops

import gingham
from gingham.core.devices import current_device
from gingham.tensor import evaluation
from keras_backend.oracles import assert_close, normal


def test_a_variable_shares_no_memory_with_arrays():
    source = np.ones(3, "float32")
    variable = keras.Variable(source)
    before = variable.value
    source[0] = variable.numpy()[1] = 5
    gingham.jit(lambda: variable.assign_add(1))()
    assert (before.tolist(), variable.numpy().tolist()) == ([1, 1, 1], [2, 2, 2])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
def test_a_copy_is_a_variable_of_its_own(duplicate):
    variable = keras.Variable([1.0, 2.0], name="weight")
    other = duplicate(variable)
    other.assign_add(1)
    assert (other.name, other.numpy().tolist(), variable.numpy().tolist()) == (
        "weight",
        [2, 3],
        [1, 2],
    )


def test_a_layer_built_while_compiling_is_initialised_once():
    layer = layers.Dense(2)

    @gingham.jit
    def step(x):
        y = layer(x)
        layer.bias.assign_add(x[0, :2])
        return y

    x = normal(1, 3)
    outputs = [step(x) for _ in range(3)]
    assert_close(outputs[2], x @ layer.kernel.numpy() + 2 * x[:, :2])


def test_lists_may_hold_tensors_and_numbers():
    stacked = gingham.jit(lambda x: ops.convert_to_tensor([[x, 2], [0.5, -x]]))(np.float16(1))
    assert (stacked.dtype, stacked.tolist()) == ("float16", [[1, 2], [0.5, -1]])


def test_conversion_says_what_is_wrong():
    with pytest.raises(gingham.FeedError, match="abc"):
        ops.convert_to_tensor([1.0, "abc"], "float32")
    with pytest.raises(ValueError, match="sparse=True"):
        ops.convert_to_tensor([1.0], sparse=True)


def test_shape_inference_computes_and_changes_nothing():
    counter = keras.Variable(0)

    def function(x):
        counter.assign_add(1)
        return {"pooled": ops.max_pool(x, 2), "huge": ops.zeros((2**20, 2**20)) + ops.sum(x)}

    specs = keras.src.backend.compute_output_spec(function, keras.KerasTensor((None, None, 8, 3)))
    assert (specs["pooled"].shape, specs["huge"].shape) == ((None, None, 4, 3), (2**20, 2**20))
    assert int(counter) == 0


def test_an_unknown_length_may_index_a_table_and_be_halved_many_times():
    def function(x):
        coarse = ops.repeat(ops.average_pool(x, 32), 32, axis=1)
        return x + coarse + ops.ones((100, 3))[: x.shape[1]]

    assert layers.Lambda(function)(keras.Input((None, 3))).shape == (None, None, 3)


def test_nodes_know_their_layer():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, name="head")], name="net")
    graph = gingham.jit(lambda x: model(x)).compiled_for(normal(1, 3)).traced.graph
    assert [node.origin for node in graph.nodes if node.op.name == "dot"] == ["net/head"]


def test_keras_device():
    with keras.device("numpy"):
        assert current_device().name == "numpy"
        with keras.device("cpu:0"):
            assert current_device().name == "numpy"
    with pytest.raises(gingham.DeviceError, match=r"'gpu:7'.*cpu:0"), keras.device("gpu:7"):
        pass


def test_initial_weights_that_are_replaced_are_never_computed(monkeypatch):
    layer = keras.layers.Dense(512)
    layer.build((None, 512))
    computed, evaluate = [], evaluation.evaluate
    monkeypatch.setattr(
        evaluation, "evaluate", lambda nodes: computed.extend(nodes) or evaluate(nodes)
    )
    assert float(keras.ops.sum(keras.ops.ones((300, 300)))) == 90_000
    layer.set_weights([np.ones((512, 512)), np.zeros(512)])
    assert float(layer(np.ones((1, 512)))[0, 0]) == 512
    assert computed
    assert all(node.shape != (512, 512) for node in computed)
