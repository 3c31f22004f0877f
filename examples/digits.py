"""Train a small convolutional network on scikit-learn's digits, save it, and use the saved copy.

Run it with `make demo`, or with `python examples/digits.py` where scikit-learn is installed.
"""

import argparse
from pathlib import Path

from gingham.devices import current_device
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gingham

gingham.install_backend()  # Before Keras is imported. `gingham run script.py` does the same.

import keras  # noqa: E402
from keras import layers  # noqa: E402


def build_model() -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Rescaling(1 / 16),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.Conv2D(64, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy", metrics=["acc"])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/digits.keras"))
    path = parser.parse_args().output

    device = current_device()
    print(f"Device: {device.name} ({device.description})")
    keras.utils.set_random_seed(0)
    digits = load_digits()
    x_train, x_test, y_train, y_test = train_test_split(
        digits.images[..., None], digits.target, test_size=0.25, random_state=0
    )

    model = build_model()
    model.fit(x_train, y_train, batch_size=32, epochs=12, verbose=2)
    _, accuracy = model.evaluate(x_test, y_test, verbose=0)
    print(f"Held-out accuracy: {accuracy:.1%} of {len(x_test)} images")

    path.parent.mkdir(parents=True, exist_ok=True)
    model.save(path)
    guesses = keras.saving.load_model(path).predict(x_test[:10], verbose=0).argmax(axis=1)
    print(f"Reloaded from {path}, the model reads {guesses}; the digits are {y_test[:10]}.")


if __name__ == "__main__":
    main()
