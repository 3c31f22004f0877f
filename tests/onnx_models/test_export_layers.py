"""Each activation, pool, norm and resize that ONNX has an op for is exported as that op."""

import itertools
from functools import partial

import numpy as np
import pytest
from keras import activations, layers, ops

from gingham.library.activations import Activation
from gingham.onnx.export.layers import RULES
from onnx_models.making import normal, session
from onnx_models.test_export import exported, on_the_reference, stack  # noqa: F401

ACTIVATIONS = {
    "celu": ("Celu", partial(ops.celu, alpha=0.7)),
    "elu": ("Elu", partial(ops.elu, alpha=0.7)),
    "gelu": ("Gelu", partial(ops.gelu, approximate=False)),
    "gelu_tanh": ("Gelu", partial(ops.gelu, approximate=True)),
    "hard_shrink": ("Shrink", ops.hard_shrink),
    "hard_sigmoid": ("HardSigmoid", ops.hard_sigmoid),
    "hard_silu": ("HardSwish", ops.hard_silu),
    "hard_tanh": ("Clip", ops.hard_tanh),
    "leaky_relu": ("LeakyRelu", ops.leaky_relu),
    "log_softmax": ("LogSoftmax", ops.log_softmax),
    "mish": ("Mish", activations.mish),
    "relu": ("Relu", ops.relu),
    "relu6": ("Clip", ops.relu6),
    "selu": ("Selu", ops.selu),
    "sigmoid": ("Sigmoid", ops.sigmoid),
    "silu": ("Swish", ops.silu),
    "soft_shrink": ("Shrink", ops.soft_shrink),
    "softmax": ("Softmax", ops.softmax),
    "softplus": ("Softplus", ops.softplus),
    "softsign": ("Softsign", ops.softsign),
    "tanh": ("Tanh", ops.tanh),
    "threshold": ("ThresholdedRelu", partial(ops.threshold, threshold=0.3, default_value=0)),
}
LAYERS = {
    "max_pool": ("MaxPool", partial(layers.MaxPooling2D, 3, 2, "same")),
    "average_pool": ("AveragePool", partial(layers.AveragePooling2D, 3, 2, "same")),
    "global_max_pool": ("GlobalMaxPool", layers.GlobalMaxPooling2D),
    "global_average_pool": ("GlobalAveragePool", layers.GlobalAveragePooling2D),
    "kept_global_pool": (
        "GlobalAveragePool",
        partial(layers.GlobalAveragePooling2D, keepdims=True),
    ),
    "parametric_relu": ("PRelu", partial(layers.PReLU, "glorot_uniform", shared_axes=[1, 2])),
    "batch_norm": ("BatchNormalization", layers.BatchNormalization),
    "bare_batch_norm": (
        "BatchNormalization",
        partial(layers.BatchNormalization, center=False, scale=False),
    ),
    "layer_norm": ("LayerNormalization", layers.LayerNormalization),
    "rms_norm": ("RMSNormalization", layers.RMSNormalization),
    "bilinear": ("Resize", partial(layers.Resizing, 9, 30)),
    "bicubic": ("Resize", partial(layers.Resizing, 9, 30, "bicubic")),
    "antialiased": ("Resize", partial(layers.Resizing, 9, 30, antialias=True)),
    "nearest": ("Resize", partial(layers.Resizing, 24, 36, "nearest")),
}
AROUND = {"Identity", "Transpose", "Reshape", "Shape", "Gather", "Concat"}  # These move no value.


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_one_op(name, tmp_path):
    type_, function = ACTIVATIONS[name]
    model = stack((7,), function)
    found = exported(model, tmp_path, [(3, 7)], opset_version=24 if name == "silu" else None)
    assert set(found) - {"Identity", *("Equal", "Where") * (type_ == "Shrink")} == {type_}
    far = np.array([[-200, -6, -3, 0, 3, 6, 200], [np.nan] * 7], "float32")
    answers = session(tmp_path / "model.onnx").run(None, {model.inputs[0].name: far})
    np.testing.assert_allclose(answers[0], model(far), rtol=1e-5, atol=1e-6)


def test_every_activation_of_the_library_has_a_rule():
    assert set(Activation.__subclasses__()) <= RULES.keys()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("side", [12, None])
def test_a_layer_is_one_op(name, side, tmp_path):
    type_, make = LAYERS[name]
    found = exported(stack((side, side, 3), make()), tmp_path)
    if side is None:  # Sizes are worked out beside it. Nearest neighbours then need integers.
        assert found[type_] == (name != "nearest")
    else:
        assert set(found) - AROUND <= {type_, "Mul"} and found[type_] == 1


@pytest.mark.parametrize(("opset", "dtype"), [(13, "float32"), (23, "float64")])
def test_where_there_is_no_such_op_the_formula_is_written(opset, dtype, tmp_path):
    steps = [layers.Activation(name, dtype=dtype) for name in ("hard_silu", "silu", "softsign")]
    found = exported(stack((7,), *steps, dtype=dtype), tmp_path, opset_version=opset)
    assert not {"HardSwish", "Swish"} & found.keys()


def assert_same_in_the_file(model, x, folder):
    model.export(folder / "model.onnx", format="onnx", verbose=False)
    (found,) = session(folder / "model.onnx").run(None, {model.inputs[0].name: x})
    np.testing.assert_allclose(found, model(x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("old", ["float16", "float32", "float64"])
@pytest.mark.parametrize("new", ["uint8", "int16"])
def test_a_pixel_or_a_sample_saturates(old, new, tmp_path):
    model = stack((7,), layers.Lambda(partial(ops.cast, dtype=new), dtype=old), dtype=old)
    x = np.array([[-np.inf, -4e4, -3.5, 100.7, 256.5, 32768, np.inf]], old)
    assert_same_in_the_file(model, x, tmp_path)


@pytest.mark.parametrize("old", ["float16", "float32", "float64"])
@pytest.mark.parametrize("new", ["int32", "uint32", "int64"])
def test_a_wide_integer_saturates(old, new, tmp_path):
    model = stack((9,), layers.Lambda(partial(ops.cast, dtype=new), dtype=old), dtype=old)
    with np.errstate(over="ignore"):
        x = np.array([[-np.inf, -3e9, -3.5, 100.7, 2**31 - 128, 2**31, 2**63, np.inf, np.nan]], old)
    assert_same_in_the_file(model, x, tmp_path)


def test_an_angle_tells_the_two_zeros_apart(tmp_path):
    pairs = np.array([*itertools.product([-2, -0.0, 0, 3], repeat=2)], "float32")
    assert_same_in_the_file(stack((2,), lambda x: ops.arctan2(x[:, 0], x[:, 1])), pairs, tmp_path)


@pytest.mark.parametrize("low", [-1e4, float(np.finfo("float32").min), -np.inf])
def test_attention_whose_bias_hides_every_key(low, tmp_path):
    def attend(x):
        return ops.softmax(x @ ops.swapaxes(x, 1, 2) + ops.where(x[:, None, :, 0] > 0, 0, low)) @ x

    x = np.round(normal(2, 5, 4))
    x[0, :, 0] = -1
    assert_same_in_the_file(stack((None, 4), attend), x, tmp_path)
