"""Keras on OpenCL, beside the CPU."""

import random

import keras
import numpy as np
import pytest
from keras import layers

import gingham
from gingham.core.devices import using
from gingham_opencl.building import Builder

NETWORKS = {
    "dense": lambda: [keras.Input((12,)), layers.Dense(16, activation="relu"), layers.Dropout(0.1)],
    "convolutional": lambda: [
        keras.Input((8, 8, 3)),
        layers.SeparableConv2D(8, 3, padding="same", use_bias=False),
        layers.BatchNormalization(),
        layers.MaxPooling2D(),
        layers.Conv2D(8, 3, activation="relu"),
        layers.Flatten(),
    ],
    "recurrent": lambda: [keras.Input((6,), dtype="int32"), layers.Embedding(9, 8), layers.GRU(12)],
}


def trained(name, device):
    random.seed(0)
    with using(device):
        model = keras.Sequential([*NETWORKS[name](), layers.Dense(1)])
        x = np.random.default_rng(0).uniform(0, 9, (32, *model.input_shape[1:]))
        x = x.astype(model.inputs[0].dtype)
        model.compile(keras.optimizers.SGD(0.002, momentum=0.5), "mse")
        y = x.reshape(32, -1)[:, -1] / 9
        return model, x, model.fit(x, y, 16, epochs=4, shuffle=False, verbose=0).history["loss"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name != "dense")) for name in NETWORKS]
)
def test_a_model_trains_alike_on_both_devices_and_moves_between_them(device, name, tmp_path):
    runs = {each: trained(name, each) for each in (device, "llvm_cpu")}
    losses, expected = (history for _, _, history in runs.values())
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    for home, away in zip(runs, reversed(runs), strict=True):
        model, x, _ = runs[home]
        with using(home):
            model.save(tmp_path / "model.keras")
            before = model.predict(x, verbose=0)
        with using(away):
            after = keras.saving.load_model(tmp_path / "model.keras").predict(x, verbose=0)
        np.testing.assert_allclose(after, before, atol=1e-5)


def test_new_lengths_soon_build_no_kernel(device, monkeypatch):
    monkeypatch.setattr("gingham.gpu.device._MOST_OWN_BUILDS", 0)
    built, build = [], Builder.build_program
    monkeypatch.setattr(
        Builder,
        "build_program",
        lambda self, kernels: built.extend(kernels) or build(self, kernels),
    )
    layer = layers.Conv1D(8, 3, padding="same")
    layer.build((None, None, 4))
    step = gingham.jit(lambda x: gingham.grad(lambda: (layer(x) ** 2).sum(), layer.weights)())
    for length in (21, 27, 25):
        x = np.random.default_rng(length).normal(size=(3, length, 4)).astype("float32")
        built.clear()
        with using(device):
            found = step(x)
        with using("numpy"):
            for gradient, expected in zip(found, step(x), strict=True):
                np.testing.assert_allclose(gradient, expected, 1e-4, 1e-4)
        assert bool(built) == (length == 21)
