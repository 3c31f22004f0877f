"""Keras models train to the same losses as on the CPU."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers

from gingham.core.devices import using
from metal.macs import AMD, APPLE, UNRULY, shared
from metal.standin import machine

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("faults")]
SAMPLES, BATCH, EPOCHS, CLASSES = 40, 16, 4, 3  # The last batch is short.


def convolutional(random):
    x = keras.Input((10, 10, 3))
    hidden = layers.Conv2D(8, 3, padding="same", use_bias=False)(x)
    hidden = layers.MaxPooling2D()(layers.ReLU()(layers.BatchNormalization()(hidden)))
    hidden = layers.Flatten()(layers.Conv2D(12, 3, strides=2, activation="relu")(hidden))
    return x, layers.Dropout(0.2)(hidden), random.normal(size=(SAMPLES, 10, 10, 3))


def lstm(random):
    x = keras.Input((7,), dtype="int32")
    hidden = layers.LSTM(16)(layers.Embedding(20, 8)(x))
    return x, hidden, random.integers(0, 20, (SAMPLES, 7))


def attention(random):
    x = keras.Input((6, 16))
    hidden = x + layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True)
    hidden = layers.Dense(24, activation="gelu")(layers.LayerNormalization()(hidden))
    return x, layers.GlobalAveragePooling1D()(hidden), random.normal(size=(SAMPLES, 6, 16))


def train(network, device):
    with using(device):
        keras.utils.set_random_seed(0)
        random = np.random.default_rng(0)
        x, hidden, data = network(random)
        labels = random.integers(0, CLASSES, SAMPLES)
        model = keras.Model(x, layers.Dense(CLASSES, activation="softmax")(hidden))
        model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
        history = model.fit(data, labels, batch_size=BATCH, epochs=EPOCHS, verbose=0)
        return history.history["loss"], model.predict(data[:BATCH], verbose=0)


@pytest.mark.parametrize(
    ("network", "gpu", "family"),
    [
        *itertools.product([convolutional, lstm, attention], [APPLE], ["metal", "metalcompute"]),
        (convolutional, AMD, "metal"),
        (lstm, UNRULY, "metalcompute"),
    ],
    ids=lambda each: getattr(each, "name", None),
)
def test_the_losses_are_the_cpus(network, gpu, family):
    device = shared(gpu, family)
    expected_losses, expected = train(network, "llvm_cpu")
    before = machine.launches
    losses, predictions = train(network, device)
    assert machine.launches - before > EPOCHS * SAMPLES / BATCH
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    np.testing.assert_allclose(predictions, expected, atol=1e-4)
