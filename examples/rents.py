"""Learn rents from a table with text and number columns, save the model, and use the saved copy.

Run it with `gingham run examples/rents.py [CSV]`, where pandas is installed. The flats in
rents.csv are made up, by a formula with noise of about 25.
"""

import argparse
from pathlib import Path
from unicodedata import normalize

import keras
import pandas as pd
from keras import layers
from keras.utils import FeatureSpace


def read_table(path: Path) -> pd.DataFrame:
    table = pd.read_csv(
        path, sep=None, engine="python", encoding="utf-8-sig", skipinitialspace=True
    )
    table = table.rename(columns=lambda name: name.strip().lower()).dropna(how="all")
    # An accent can be stored in two ways, which a lookup would take for two towns.
    return table.map(lambda cell: normalize("NFC", cell.strip()) if isinstance(cell, str) else cell)


def build_model(table: pd.DataFrame) -> keras.Model:
    space = FeatureSpace(
        {"town": "string_categorical", "rooms": "integer_categorical", "area": "float_normalized"}
    )
    space.adapt(table)
    words = layers.TextVectorization(output_mode="multi_hot")
    words.adapt(table["description"])
    rents = layers.Normalization(invert=True)  # The network works in standard deviations.
    rents.adapt(table["rent"])

    description = keras.Input((), dtype="string", name="description")
    inputs = {**space.get_inputs(), "description": description}
    features = layers.concatenate([space.get_encoded_features(), words(description)])
    hidden = layers.Dense(32, activation="gelu")(features)
    model = keras.Model(inputs, rents(layers.Dense(1)(hidden)))
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, default=Path(__file__).with_suffix(".csv"))
    parser.add_argument("--output", type=Path, default=Path("build/rents.keras"))
    arguments = parser.parse_args()

    keras.utils.set_random_seed(0)
    table = read_table(arguments.csv)
    training, held_out = table[:-40], table[-40:]
    model = build_model(training)
    model.fit(training, training["rent"], epochs=40, verbose=0)
    _, error = model.evaluate(held_out, held_out["rent"], verbose=0)
    print(f"Trained on {len(training)} flats. Mean error on {len(held_out)} others: {error:.0f}")

    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    model.save(arguments.output)
    flat = {"town": ["Köln"], "description": ["Sunny balcony"], "rooms": [2], "area": [55.0]}
    rent = keras.saving.load_model(arguments.output).predict(pd.DataFrame(flat), verbose=0)
    print(f"The saved model prices two sunny rooms in Köln at {rent.item():.0f}.")


if __name__ == "__main__":
    main()
