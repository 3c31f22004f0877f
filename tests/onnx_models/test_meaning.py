"""What is rewritten on the way in or out keeps its meaning, on zeros, outliers and NaN."""

from functools import partial

import numpy as np
import pytest
from keras import layers

from gingham.onnx import load
from gingham.onnx.operators.integers import Quantized
from onnx_models.making import normal, parsed
from onnx_models.test_export import stack

pytestmark = pytest.mark.filterwarnings("ignore:.*found NaN")

RARE = [1e15, np.nan, np.inf, -np.inf]


def hostile(seed, *shape):
    random = np.random.default_rng(seed)
    x = normal(*shape, seed=seed) * (random.random(shape) < 0.7)
    x.flat[random.integers(0, x.size, 2)] = RARE[seed % len(RARE)]
    return x


def assert_close(found, expected):
    """Each row is held to its own size, so that an outlier hides nothing."""
    sizes = np.abs(np.where(np.isfinite(expected), expected, 0)).max(-1, keepdims=True) + 1e-30
    np.testing.assert_allclose(found / sizes, expected / sizes, atol=1e-5)


@pytest.mark.parametrize(
    ("node", "shape", "weights", "tables", "settings"),
    [
        ("MatMul (a, b)", [20, 64], (64, 24), (24,), "axis = 1"),
        ("Gemm <transB = 1> (a, b)", [2, 64], (24, 64), (24,), "axis = 0"),
        ("Conv <pads = [1, 2]> (a, b)", [2, 4, 30], (6, 4, 3), (6,), "axis = 0"),
        ("MatMul (x, b)", [3, 64], (64, 24), (4, 24), "axis = 0, block_size = 16"),
    ],
)
def test_a_product_of_dequantized_bytes(node, shape, weights, tables, settings, monkeypatch):
    text = f"""net (float{shape} x) => (float[{", ".join("?" * len(shape))}] y) {{
        q = QuantizeLinear (x, step, zero) a = DequantizeLinear (q, step, zero)
        b = DequantizeLinear <{settings}> (codes, scales, zeros) y = {node}
    }}"""
    whole = partial(np.random.default_rng(0).integers, 0, 256, dtype="uint8")
    stored = {"codes": whole(weights), "zeros": whole(tables), "scales": abs(normal(*tables))}
    model = parsed(text, step=np.float32(0.05), zero=np.uint8(120), **stored)
    feeds = [{"x": hostile(seed, *shape)} for seed in range(8)]
    found = list(map(load(model).run, feeds))
    monkeypatch.setattr(Quantized, "behind", lambda _: None)
    for (y,), (expected,) in zip(found, map(load(model).run, feeds), strict=True):
        assert_close(y, expected)


@pytest.mark.parametrize(
    "make",
    [
        partial(layers.Activation, "mish"),
        partial(layers.PReLU, "glorot_uniform", shared_axes=[1, 2]),
        layers.GlobalAveragePooling2D,
        layers.GlobalMaxPooling2D,
    ],
)
def test_a_layer_that_is_known_by_its_spelling(make, tmp_path):
    model = stack((5, 6, 3), make())
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    loaded = load(tmp_path / "model.onnx")
    for seed in range(8):
        x = hostile(seed, 4, 5, 6, 3)
        assert_close(loaded.run({model.inputs[0].name: x})[0], np.asarray(model(x)))
