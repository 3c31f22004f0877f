"""Models that take text, and tables with text columns."""

import contextlib
import copy
import io
import re
import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

from preprocessing import scenarios
from trainer.models import X, Y, assert_close, fit, refused


class Subclassed(keras.Model):
    def __init__(self, lookup, head):
        super().__init__()
        self.lookup, self.head = lookup, head

    def call(self, x):
        return self.head(ops.concatenate([self.lookup(x["port"]), x["fare"]], axis=1))


@pytest.mark.parametrize("functional", [True, False])
def test_lookups_take_text_outside_the_compiled_step(functional):
    lookup = layers.StringLookup(vocabulary=["C", "Q"], output_mode="one_hot")
    head = layers.Dense(2, kernel_initializer="zeros")
    model = Subclassed(lookup, head)
    if functional:
        x = {
            "fare": keras.Input((3,), name="fare"),
            "port": keras.Input((1,), dtype="string", name="port"),
        }
        model = keras.Model(x, model.call(x))
    model.compile("sgd", "mse")
    data = {"port": np.array(["C", "Q", "S"] * 4)[:, None], "fare": X}
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(model, data, Y, epochs=2, validation_data=(data, Y))
        assert not functional or keras.Model.from_config(model.get_config())
        predictions = model.predict(data, verbose=0)
    assert sum("not compiled" in str(each.message) for each in caught) == (not functional)

    numbers = np.concatenate([np.eye(3)[[1, 2, 0] * 4], X], axis=1)
    plain = keras.Sequential([layers.Dense(2, kernel_initializer="zeros")])
    plain.compile("sgd", "mse")
    fit(plain, numbers, Y, epochs=2)
    assert_close(predictions, plain.predict(numbers, verbose=0))


def test_a_text_model_takes_lists_of_strings():
    words = layers.TextVectorization(vocabulary=["good", "bad"])
    stack = [words, layers.Embedding(4, 2), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((), dtype="string"), *stack])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    fit(model, ["so good", "so bad"] * 2, [1, -1] * 2, epochs=30)
    good, bad = model.predict(["good", "bad"], verbose=0)
    assert good > 0 > bad
    assert_close(copy.deepcopy(model).predict(["good", "bad"], verbose=0), [good, bad])
    with refused(model, "row 1: found None, but expected text"):
        model.predict(["good", None], verbose=0)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("hold", [list, np.array, pd.Series, pd.DataFrame])
def test_a_column_of_text_fits_either_declared_shape(shape, hold):
    lookup = layers.StringLookup(vocabulary=["a", "b"])
    model = keras.Sequential([keras.Input(shape, dtype="string"), lookup, layers.Rescaling(2)])
    x = hold(["b", "c", "a"])
    assert_close(model(x), np.reshape([4, 0, 2], (3, *shape)))
    assert_close(model.predict(x, verbose=0), np.reshape([4, 0, 2], (3, *shape)))


def test_a_table_is_read_by_the_names_of_the_inputs():
    space, frame = scenarios.feature_space(), pd.DataFrame(scenarios.table(4, 40))
    head = layers.Dense(1)
    model = keras.Model(space.get_inputs(), head(space.get_encoded_features()))
    assert_close(model(frame), head(space(frame)))
    model.compile("sgd", "mse")
    with warnings.catch_warnings(action="error"):
        losses = model.fit(frame, frame["rooms"], epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert_close(model.predict(frame.iloc[:, ::-1], verbose=0), head(space(frame)))
    assert_close(model(dict(frame)), head(space(frame)))


def test_integer_lookups_compile_in_a_subclassed_model():
    lookup = layers.IntegerLookup(vocabulary=[70, 9], output_mode="one_hot")
    model = Subclassed(lookup, layers.Dense(2))
    model.compile("sgd", "mse")
    data = {"port": np.array([70, 9, 5] * 4)[:, None], "fare": X}
    with warnings.catch_warnings(action="error"):
        fit(model, data, Y)
    for vocabulary, ids in (([70, 9], [1, 2, 0]), ([5, 70], [2, 0, 1])):
        lookup.set_vocabulary(vocabulary)
        expected = model.head(np.concatenate([np.eye(3)[ids * 4], X], axis=1))
        assert_close(model.predict(data, verbose=0), expected)


CSV = "town,rooms\nOslo,1\nLima,2\nOslo,3\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CSV.replace("town,rooms", "TOWN ,Rooms"), None),
        (CSV.replace(",", ";"), "sep=';'"),
        (f"Flats in May,\n{CSV}", "header=1"),
        (CSV.replace("rooms", "rooms\n,count"), "second header row"),
        (CSV.replace("rooms", "size"), "found the columns 'town', 'size', but expected 'rooms'"),
    ],
)
def test_a_file_as_people_save_it(text, cause):
    space = keras.utils.FeatureSpace({"town": "string_categorical", "rooms": "float"})
    space.adapt(clean := pd.read_csv(io.StringIO(CSV)))
    model = keras.Model(space.get_inputs(), space.get_encoded_features())
    for read in (space, model):
        with pytest.raises(ValueError, match=cause) if cause else contextlib.nullcontext():
            assert_close(read(pd.read_csv(io.StringIO(text))), space(clean))


@pytest.mark.full
def test_the_example_learns(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "rents.py"
    command = [sys.executable, "-X", "utf8", script, "--output", tmp_path / "rents.keras"]
    error, rent = re.findall(r"(\d+)\.?$", subprocess.check_output(command).decode(), re.MULTILINE)
    assert int(error) < 50  # The noise alone makes 20.
    assert int(rent) == pytest.approx(200 + 55 * 13 + 120, abs=80)
