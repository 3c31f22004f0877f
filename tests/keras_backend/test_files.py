"""Saved models, on this backend and to and from JAX."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

TOKENS = np.random.default_rng(0).integers(0, 9, (8, 6))
TARGETS = TOKENS[:, :2] / 9


def network():
    model = keras.Sequential(
        [
            keras.Input((6,), dtype="int32"),
            layers.Embedding(9, 4),
            layers.Conv1D(4, 3),
            layers.BatchNormalization(),
            layers.Bidirectional(layers.LSTM(3)),
            layers.Dense(2),
        ]
    )
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), keras.losses.MeanSquaredError())
    return model


def write(folder):
    """Save a model in each format, with its outputs then and after one more step."""
    keras.utils.set_random_seed(0)
    model = network()
    model.train_on_batch(TOKENS, TARGETS)
    model.save(folder / "model.keras")
    model.save(folder / "legacy.h5")
    model.save_weights(folder / "model.weights.h5")
    saved = model.predict_on_batch(TOKENS)
    model.train_on_batch(TOKENS, TARGETS)
    np.save(folder / "outputs.npy", [saved, model.predict_on_batch(TOKENS)])


def read(folder):
    saved, resumed = np.load(folder / "outputs.npy")
    whole, legacy = (
        keras.saving.load_model(folder / name) for name in ("model.keras", "legacy.h5")
    )
    rebuilt = keras.models.clone_model(whole)
    rebuilt.load_weights(folder / "model.weights.h5")
    for model in (whole, legacy, rebuilt):
        np.testing.assert_allclose(model(TOKENS), saved, atol=1e-5)
    whole.train_on_batch(TOKENS, TARGETS)
    np.testing.assert_allclose(whole(TOKENS), resumed, atol=1e-5)


def test_every_format_reloads(tmp_path):
    write(tmp_path)
    read(tmp_path)


@pytest.mark.full
def test_files_move_to_jax_and_back(tmp_path):
    write(tmp_path)
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True)
    read(tmp_path)


if __name__ == "__main__":
    read(Path(sys.argv[1]))
    write(Path(sys.argv[1]))
