"""Keras on OpenCL, beside the CPU."""

import random

import keras
import numpy as np
import pytest
from keras import layers

import gingham
from gingham.core.devices import using
from gingham.gpu.device import GpuDevice
from gingham.gpu.runtime.replay import GpuExecutable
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


def builds_by_length(device, monkeypatch, lengths, look=lambda length: None):
    """Return for each length how many graphs were compiled, and whether a kernel was built."""
    built, compiled, build, compile = [], [], Builder.build_program, GpuDevice.compile
    monkeypatch.setattr(Builder, "build_program", lambda x, k: built.extend(k) or build(x, k))
    monkeypatch.setattr(GpuDevice, "compile", lambda *x: compiled.append(1) or compile(*x))
    layer, counts = layers.Conv1D(8, 3, padding="same"), []
    layer.build((None, None, 4))

    @gingham.jit
    def step(x):
        look(x.shape[1])
        return gingham.grad(lambda: (layer(x) ** 2).sum(), layer.weights)()

    for length in lengths:
        x = np.random.default_rng(length).normal(size=(3, length, 4)).astype("float32")
        del built[:], compiled[:]
        with using(device):
            found = step(x)
        counts.append((len(compiled), bool(built)))
        with using("numpy"):
            for gradient, expected in zip(found, step(x), strict=True):
                np.testing.assert_allclose(gradient, expected, 1e-4, 1e-4)
    return counts


def test_after_two_lengths_a_new_one_compiles_and_builds_nothing(device, monkeypatch):
    counts = builds_by_length(device, monkeypatch, (21, 32, 25, 4, 64, 131))
    assert counts == [(1, True)] * 2 + [(0, False)] * 4


def test_lengths_that_cannot_be_open_soon_build_no_kernel(device, monkeypatch):
    monkeypatch.setattr("gingham.gpu.device._MOST_OWN_BUILDS", 0)
    counts = builds_by_length(device, monkeypatch, (21, 27, 25), look=int)
    assert counts == [(1, True), (1, False), (1, False)]


def test_a_size_that_cannot_be_filled_in_is_compiled_by_itself(device, monkeypatch):
    def refuse(executable, sizes):
        if sizes == (25,) and executable._filled:
            raise OverflowError
        return at(executable, sizes)

    at = GpuExecutable.at
    monkeypatch.setattr(GpuExecutable, "at", refuse)
    counts = builds_by_length(device, monkeypatch, (21, 32, 25, 40))
    assert [compiles for compiles, _ in counts] == [1, 1, 1, 0]
