"""Exported models pass the checker, and give gingham's outputs in ONNX Runtime at other sizes."""

import runpy
from collections import Counter
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
from keras import layers, ops

import gingham
from gingham.core.devices.choice import using
from gingham.onnx import OnnxError
from gingham.onnx.export import builder
from onnx_models.making import assert_same, normal, session

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


@pytest.fixture(autouse=True)
def on_the_reference():
    """What is tested is the file, and each size would otherwise be compiled twice."""
    keras.utils.set_random_seed(0)
    with using("numpy"):
        yield


def stack(shape, *steps, dtype=None):
    steps = [step if isinstance(step, keras.Layer) else layers.Lambda(step) for step in steps]
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *steps])
    for vector in [each for each in model.weights if len(each.shape) == 1]:
        vector.assign(0.5 + abs(normal(*vector.shape)))  # Zeros and ones would hide a mix-up.
    return model


def exported(model, folder, sizes=((1, 14), (5, 22), (11, 46)), tolerance=1e-4, **options):
    """Return how often each op is in the file, having run it at each batch size and length."""
    path = folder / "model.onnx"
    model.export(path, format="onnx", verbose=False, **options)
    onnx.checker.check_model(path, full_check=True)
    runtime, loaded = session(path), gingham.onnx.load(path)
    for rows, length in sizes:
        extents, feed = {"batch": rows}, {}
        for number, each in enumerate(loaded.inputs):
            shape = [
                n if isinstance(n, int) else extents.setdefault(n, length + 2 * len(extents) - 2)
                for n in each.shape
            ]
            values = normal(*shape, seed=number)
            feed[each.name] = (values if "float" in each.dtype else values > -0.5).astype(
                each.dtype
            )
        x = feed if isinstance(getattr(model, "input", None), dict) else list(feed.values())
        outputs = keras.tree.flatten(model(x if len(x) > 1 else x[0]))
        expected = [np.asarray(y, "float32" if y.dtype == "bfloat16" else None) for y in outputs]
        assert_same(runtime.run(None, feed), expected, tolerance)
        assert_same(loaded.run(feed), expected, tolerance)
    return Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)


def convolutional():
    return stack(
        (None, None, 3),
        layers.Conv2D(4, 3, 2, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(6.0),
        layers.ZeroPadding2D(1),
        layers.DepthwiseConv2D(3),
        layers.LeakyReLU(0.1),
        layers.MaxPooling2D(3, 2, padding="same"),
        layers.AveragePooling2D(2, 1, padding="same"),
        layers.Cropping2D(((1, 0), (0, 1))),
        layers.GlobalAveragePooling2D(),
    )


def transformer():
    ids = keras.Input((None,), dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(5, 8, mask_zero=True)(ids))
    x = x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    return keras.Model(ids, layers.Dense(8, activation="gelu")(layers.RMSNormalization()(x)))


def test_images_of_any_size_use_the_ops_of_onnx(tmp_path):
    found = exported(convolutional(), tmp_path, sizes=[(1, 9), (5, 22), (2, 47)])
    own = {"Conv": 2, "BatchNormalization": 1, "MaxPool": 1, "AveragePool": 1, "Transpose": 1}
    assert {name: found[name] for name in own} == own


def test_a_network_that_shrinks_usual_images_to_one_pixel(tmp_path):
    model = stack((None, None, 1), layers.MaxPooling2D(100), layers.GlobalAveragePooling2D())
    exported(model, tmp_path, sizes=[(1, 100), (2, 450)])


def test_text_of_any_length_uses_the_ops_of_onnx(tmp_path):
    found = exported(transformer(), tmp_path, sizes=[(1, 1), (5, 22), (2, 333)])
    assert {"Attention", "LayerNormalization", "RMSNormalization", "Gelu"} <= found.keys()


@pytest.mark.parametrize("opset", [13, 18])
def test_older_opsets(tmp_path, opset):
    assert "Attention" not in exported(transformer(), tmp_path, opset_version=opset)
    exported(convolutional(), tmp_path, opset_version=opset)
    assert onnx.load(tmp_path / "model.onnx").opset_import[0].version == opset


def test_a_masked_bidirectional_lstm_stays_a_loop(tmp_path):
    recurrent = layers.Bidirectional(layers.LSTM(5, return_sequences=True))
    model = stack((None,), layers.Embedding(5, 4, mask_zero=True), recurrent, dtype="int32")
    assert exported(model, tmp_path, sizes=[(1, 1), (5, 22)])["Scan"] == 2


def test_axes_share_a_name_only_if_they_must_be_equal(tmp_path):
    a, b, c = (keras.Input((None, 8), name=name) for name in "abc")
    exported(keras.Model([a, b, c], layers.GroupQueryAttention(4, 4, 2)(a, b + c)), tmp_path)
    loaded = gingham.onnx.load(tmp_path / "model.onnx")
    lengths = [each.shape[1] for each in (*loaded.inputs, *loaded.outputs)]
    assert lengths == ["a_axis1", "b_axis1", "b_axis1", "a_axis1"]


def test_named_inputs_and_a_short_table_of_positions_as_in_bert(tmp_path):
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in ("ids", "mask")}
    placed = layers.Lambda(lambda x: x + ops.array(normal(48, 8))[: x.shape[1]], (None, 8))
    x = placed(layers.Embedding(5, 8)(inputs["ids"]))
    y = layers.MultiHeadAttention(2, 4)(x, x, attention_mask=inputs["mask"][:, None])
    found = exported(keras.Model(inputs, {"all": y, "first": y[:, 0]}), tmp_path, [(3, 2), (1, 48)])
    assert found["Attention"] == 1


def u_net():
    image = keras.Input((None, None, 3))
    down = layers.MaxPooling2D()(layers.Conv2D(4, 3, padding="same")(image))
    ups = [layers.UpSampling2D(interpolation=way)(down) for way in ("nearest", "bilinear")]
    ups.append(layers.Conv2DTranspose(4, 3, 2, padding="same")(down))
    return keras.Model(image, layers.Concatenate()([image, *ups]))


def control(x):
    (grown,) = ops.while_loop(lambda a: ops.max(ops.abs(a)) < 9, lambda a: (a * 2,), (x,))
    chosen = ops.switch(ops.argmax(x[0, :3]), [ops.sin, ops.cos, ops.arctan], x)
    return grown + chosen + ops.fori_loop(0, 3, lambda _, a: a + x, x)


def quantized(mode):
    model = stack((16,), layers.Dense(8))
    model.quantize(mode)
    return model


MODELS = {
    "u_net": u_net,
    "resizing": lambda: stack(
        (None, None, 3),
        layers.Resizing(16, 13, "nearest"),
        layers.Resizing(26, 7, "bicubic"),
        layers.Resizing(9, 9, antialias=True),
    ),
    "adaptive_pool": lambda: stack((None, None, 2), layers.AdaptiveAveragePooling2D(1)),
    "group_norm": lambda: stack((None, None, 4), layers.GroupNormalization(2)),
    "over_time": lambda: stack(
        (None, 4),
        layers.Conv1D(3, 3, padding="causal", dilation_rate=2),
        layers.TimeDistributed(layers.Dense(2)),
        layers.GRU(3, go_backwards=True),
    ),
    "lengths_as_numbers": lambda: stack(
        (None, 5), lambda x: ops.cumsum(x, 1)[:, ::-1] / ops.shape(x)[1] ** 0.5 + ops.shape(x)[0]
    ),
    "slices": lambda: stack((None, 5), lambda x: x[:, :20:2] + ops.mean(x[:, -3:]) + x[:, -1:]),
    "halves": lambda: stack((None, 5), lambda x: x[:, ops.shape(x)[1] // 2 :]),
    "padded_to_blocks": lambda: stack(
        (None, 5), lambda x: ops.pad(x, [(0, 0), (0, -ops.shape(x)[1] % 8), (0, 0)])
    ),
    "ordering": lambda: stack((None, 5), lambda x: ops.top_k(x, 2)[0] + ops.sort(x, 1)[..., :2]),
    "updates": lambda: stack(
        (6,),
        lambda x: ops.slice_update(x, [0, ops.argmax(x[0, :3])], x[:, :2]),
        lambda x: ops.segment_sum(x.T, ops.array([0, 1, 1, 0, 7, 2]), 3).T,
    ),
    "control": lambda: stack((5,), control),
    "int4": lambda: quantized("int4"),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_of_other_kinds(tmp_path, name):
    exported(MODELS[name](), tmp_path)


def test_an_int8_layer_multiplies_bytes(tmp_path):
    assert exported(quantized("int8"), tmp_path)["MatMulInteger"] == 1


def test_bfloat16_is_written_as_float32(tmp_path):
    exported(stack((7,), layers.Dense(5, dtype="mixed_bfloat16")), tmp_path, tolerance=2e-2)


def test_a_signature_fixes_an_axis_and_names_the_input(tmp_path):
    model = stack((None, 3), lambda x: ops.sin(x) if x.shape[1] % 2 else x)
    signature = [keras.InputSpec(shape=(None, 7, 3), dtype="float32", name="steps")]
    exported(model, tmp_path, input_signature=signature)
    (declared,) = gingham.onnx.load(tmp_path / "model.onnx").inputs
    assert str(declared) == "'steps': float32[batch, 7, 3]"


def test_a_subclass_with_named_outputs(tmp_path, capsys):
    class Both(keras.Model):
        def call(self, x, training=True):
            return {"same": x, "twice": x * (0 if training else 2)}

    model = Both()
    model(normal(2, 3))
    model.export(str(tmp_path / "m.onnx"), "onnx")
    assert "Saved artifact" in capsys.readouterr().out
    found = session(tmp_path / "m.onnx").run(["twice", "same"], {"input_0": normal(4, 3)})
    assert_same(found, [2 * normal(4, 3), normal(4, 3)])


def test_a_model_that_keeps_state_is_refused(tmp_path):
    model = keras.Sequential([keras.Input((4, 3), batch_size=2), layers.GRU(2, stateful=True)])
    signature = [keras.InputSpec(shape=(2, 4, 3), dtype="float32")]
    with pytest.raises(OnnxError, match="changes its variable"):
        model.export(tmp_path / "m.onnx", format="onnx", input_signature=signature)


def test_weights_that_no_protobuf_holds_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "MOST_EMBEDDED_BYTES", 2**14)
    exported(stack((64,), layers.Dense(64), layers.Dense(64)), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert (tmp_path / "model.onnx").stat().st_size < 2**12


@pytest.mark.parametrize("format", ["tf_saved_model", "openvino", "litert", "torch"])
def test_other_formats_are_refused_with_the_route(tmp_path, format):
    with pytest.raises(NotImplementedError, match=r"format='onnx'.*model\.save.*KERAS_BACKEND="):
        stack((3,), layers.Dense(2)).export(tmp_path / "model", format=format)


@pytest.mark.full
@pytest.mark.parametrize("name", ["convnet", "lstm", "text_gru", "transformer", "mobilenet"])
def test_the_workloads(tmp_path, name):
    path = Path(__file__).parents[2] / "benchmarks/workloads.py"
    exported(runpy.run_path(str(path))["WORKLOADS"][name].build(), tmp_path, [(1, 0), (5, 0)])
