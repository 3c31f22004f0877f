"""Train a convolutional network and an LSTM for a few steps, and print where, and the losses."""

import json
import os
import socket

import keras
import numpy as np
from keras import layers

from gingham.core.devices import current_device
from gingham.support.processors import allowed_processors


def losses(shape, *stack):
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    x, y = random.normal(size=(16, *shape)).astype("float32"), random.integers(0, 3, 16)
    model = keras.Sequential([keras.Input(shape), *[make() for make in stack], layers.Dense(3)])
    model.compile(keras.optimizers.SGD(0.2), keras.losses.SparseCategoricalCrossentropy(True))
    return model.fit(x, y, batch_size=8, epochs=3, shuffle=False, verbose=0).history["loss"]


def train():
    def convolution():
        return layers.Conv2D(8, 3, activation="relu")

    return {
        "convnet": losses((10, 10, 3), convolution, layers.MaxPool2D, convolution, layers.Flatten),
        "lstm": losses((5, 4), lambda: layers.LSTM(8)),
    }


if __name__ == "__main__":
    report = {
        "losses": train(),
        "device": current_device().description,
        "host": socket.gethostname(),
        "processors": sorted(allowed_processors()),
    }
    os.write(1, f"{json.dumps(report)}\n".encode())  # In one piece, among other ranks' lines.
