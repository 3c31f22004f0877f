"""Promotion is Keras's, is what the manual says, and float64 is real when it is asked for."""

import itertools
from pathlib import Path

import keras
import numpy as np
import pytest

from gingham.core import dtypes
from gingham.core.dtypes.table import KINDS, promotion_table


@pytest.fixture(params=["float32", "float64"])
def floatx(request):
    keras.config.set_floatx(request.param)
    keras.config.set_dtype_policy(request.param)
    yield request.param
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")


def test_promotion_agrees_with_keras_for_every_pair(floatx):
    pairs = list(itertools.product((*KINDS, bool), repeat=2))
    ours = {pair: dtypes.promote(*pair) for pair in pairs}
    expected = {pair: keras.backend.result_type(*pair) for pair in pairs}
    for pair in pairs:  # Keras gives float32 here whatever floatx is, which would lose precision.
        if float in pair and not set(pair) & set(dtypes.FLOATS):
            assert floatx == "float64" or expected[pair] == "float32"
            expected[pair] = floatx
    assert ours == expected


def test_the_manual_shows_the_table():
    manual = Path(__file__).parents[2] / "docs" / "inputs.md"
    assert promotion_table() in manual.read_text(encoding="utf-8")


def test_a_model_computes_in_floatx(floatx):
    x = np.full((4, 1), 1 + 2.0**-40)
    dense = keras.layers.Dense(1, kernel_initializer="ones", use_bias=False)
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    expected = x.astype(floatx)
    for result in (model.predict(x, verbose=0), keras.ops.convert_to_numpy(model(x))):
        np.testing.assert_array_equal(result, expected, strict=True)
    model.fit(np.ones((4, 1)), x, verbose=0)
    np.testing.assert_array_equal(model.get_weights()[0], expected[:1], strict=True)


def test_cast_and_astype():
    tensor = keras.ops.convert_to_tensor([1.5, -2.5])
    assert tensor.cast("int32").tolist() == tensor.astype("int32").tolist() == [1, -2]
