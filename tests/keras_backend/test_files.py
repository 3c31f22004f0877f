"""Saved models, on this backend and to and from JAX."""

import contextlib
import os
import signal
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


@contextlib.contextmanager
def full_disk():
    resource = pytest.importorskip("resource")
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


SAVES = {
    "m.keras": lambda model, path: model.save(path),
    "m.h5": lambda model, path: model.save(path),
    "m.weights.h5": lambda model, path: model.save_weights(path),
    "m.weights.json": lambda model, path: model.save_weights(path, max_shard_size=0.0004),
    "m.bmp": lambda model, path: keras.utils.save_img(path, np.dstack(model.weights[:1] * 3) % 2),
    "folder": lambda model, path: model.save(path, zipped=False),
}


@pytest.mark.parametrize("name", SAVES)
def test_a_save_that_fills_the_disk_changes_no_file(tmp_path, name):
    def files():
        found = [each for each in tmp_path.rglob("*") if each.is_file()]
        return {each: (each.read_bytes(), each.stat().st_mode) for each in found}

    model = keras.Sequential([keras.Input((300,)), layers.Dense(300), layers.Dense(300)])
    SAVES[name](model, tmp_path / name)
    for each in files():
        each.chmod(0o600)
    before = files()
    model.set_weights([each + 1 for each in model.get_weights()])
    with full_disk(), pytest.raises((OSError, RuntimeError)):  # h5py raises both.
        SAVES[name](model, tmp_path / name)
    assert files() == before
    SAVES[name](model, tmp_path / name)
    assert files() != before
    assert {k: mode for k, (_, mode) in files().items()} == {k: v[1] for k, v in before.items()}


def test_a_backup_is_replaced_together_with_its_epoch(tmp_path, monkeypatch):
    def fit(epochs):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path), "epoch", True, False)
        return model.fit(np.ones((1, 1)), np.ones(1), epochs=epochs, callbacks=[backup], verbose=0)

    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    fit(2)
    before = {each.name: each.read_bytes() for each in tmp_path.iterdir()}
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.setattr("keras.src.callbacks.backup_and_restore.json.dumps", lambda _: None.full)
        fit(3)
    assert len(before) == 4 and {x.name: x.read_bytes() for x in tmp_path.iterdir()} == before
    assert fit(3).epoch == [2]


@pytest.mark.full
def test_files_move_to_jax_and_back(tmp_path):
    write(tmp_path)
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True)
    read(tmp_path)


if __name__ == "__main__":
    read(Path(sys.argv[1]))
    write(Path(sys.argv[1]))
