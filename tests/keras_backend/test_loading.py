"""Weights are loaded whole or not at all."""

import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers

from keras_gingham.src import undoing

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def network(outputs, shift=0, dtype="bfloat16"):
    scaler = layers.Normalization(name="scaler")
    scaler.adapt(X + shift)
    hidden = layers.Dense(6, dtype=dtype, name="hidden")
    return keras.Sequential([keras.Input((4,)), scaler, hidden, layers.Dense(outputs, name="last")])


def assert_unchanged_by(model, change, error=ValueError):
    weights, outputs = model.get_weights(), model.predict(X, verbose=0)
    with pytest.raises(error):
        change()
    for found, wanted in zip(model.get_weights(), weights, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    np.testing.assert_array_equal(model.predict(X, verbose=0), outputs)


@pytest.mark.parametrize("most_held", [0, 2**28])
@pytest.mark.parametrize("name", ["m.weights.h5", "m.keras", "m.h5"])
def test_a_refused_file_changes_nothing(name, most_held, tmp_path, monkeypatch):
    monkeypatch.setattr(undoing, "_MOST_HELD", most_held)
    dtype = "float16" if name == "m.h5" else "bfloat16"  # Keras 2's format has no bfloat16.
    other, model = network(3, 5, dtype), network(2, 0, dtype)
    (other.save_weights if "weights" in name else other.save)(tmp_path / name)
    assert_unchanged_by(model, lambda: model.load_weights(tmp_path / name))
    with pytest.warns(UserWarning):
        model.load_weights(tmp_path / name, skip_mismatch=True)
    np.testing.assert_array_equal(model.layers[1].kernel, other.layers[1].kernel)


def test_a_refused_list_changes_nothing():
    model = network(2)
    assert_unchanged_by(model, lambda: model.set_weights(network(3).get_weights()))


def test_an_interrupted_load_that_changed_layers_is_undone(tmp_path):
    model = network(2)
    model.save_weights(tmp_path / "m.weights.h5")

    def interrupted(store):
        model.layers[1].enable_lora(2)
        model.layers[2].quantize("int8")
        raise KeyboardInterrupt

    model.layers[2].load_own_variables = interrupted
    load = lambda: model.load_weights(tmp_path / "m.weights.h5")  # noqa: E731
    assert_unchanged_by(model, load, KeyboardInterrupt)
    assert len(model.trainable_weights) == 4


def test_old_weights_beyond_a_limit_leave_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(undoing, "_MOST_HELD", 2**20)
    model = keras.Sequential([keras.Input((512,)), *[layers.Dense(512) for _ in range(24)]])
    model.save_weights(tmp_path / "m.weights.h5")
    tracemalloc.start()
    try:
        for _ in range(2):
            model.load_weights(tmp_path / "m.weights.h5")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 24 * 2**20 < peak < 32 * 2**20
