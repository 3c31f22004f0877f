"""What people bring from other backends: tables, steps and sample weights."""

import copy
import io
import warnings
import zipfile

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
from keras import layers

import gingham
from gingham.core.feeds import FeedWarning

HEADER, ROWS = "age,fare,children\n", "22,7.25,0\n38,71.28,1\n26,7.92,3\n"
SHUFFLED = ["fare", "children", "age"]


def read(text=HEADER + ROWS, **options):
    return pd.read_csv(io.StringIO(text), **options)


@pytest.fixture(scope="module")
def fitted():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(read(), read()[["age", "fare"]], verbose=0)
    return model


def test_columns_are_matched_by_name(fitted, tmp_path):
    table = read()
    expected = table.to_numpy() @ fitted.get_weights()[0] + fitted.get_weights()[1]
    fitted.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    with warnings.catch_warnings(action="error", category=FeedWarning):
        for found in (
            fitted.predict(table[SHUFFLED], verbose=0),
            fitted(table[SHUFFLED]),
            fitted(table[SHUFFLED].rename(columns=lambda name: f" {name.title()}")),
            fitted.predict(iter([(table[SHUFFLED],)]), verbose=0),
            fitted.predict_on_batch(pl.DataFrame(table[SHUFFLED].to_dict("list"))),
            fitted.predict_on_batch(pd.DataFrame(table.to_numpy())),
            loaded.predict_on_batch(table[SHUFFLED]),
            copy.deepcopy(fitted).predict_on_batch(table[SHUFFLED]),
        ):
            np.testing.assert_allclose(found, expected, 1e-5)
        loss = np.mean((expected - table[["age", "fare"]].to_numpy()) ** 2)
        swapped = table[SHUFFLED], table[["fare", "age"]]
        history = fitted.fit(*swapped, validation_data=swapped, verbose=0).history
        assert history["loss"] + history["val_loss"] == pytest.approx([loss, loss], 1e-5)
    assert "assets/gingham_columns.json" in zipfile.ZipFile(tmp_path / "model.keras").namelist()


def test_missing_and_new_names(fitted):
    for table in (read(), read()[SHUFFLED]):
        with pytest.raises(gingham.FeedError, match=r"Missing: 'fare'\. New: 'id'"):
            fitted.predict_on_batch(table.rename(columns={"fare": "id"}))
    with pytest.warns(FeedWarning, match="New: 'a', 'b', 'c'"):
        found = fitted.predict_on_batch(read().set_axis(["a", "b", "c"], axis=1))
    np.testing.assert_array_equal(found, fitted.predict_on_batch(read()))
    with pytest.raises(gingham.FeedError, match="New: 'a', 'b'"):
        fitted.predict_on_batch(read().set_axis(["a", "b", "age"], axis=1))
    with pytest.warns(FeedWarning, match="New: 'id'"), pytest.raises(gingham.FeedError):
        fitted.fit(read().assign(id=1), np.ones((3, 2)), verbose=0)
    with warnings.catch_warnings(action="error"):  # The refused table's names were not kept.
        fitted.predict_on_batch(read())


@pytest.mark.parametrize(
    ("text", "advice", "options"),
    [
        ("Passengers,,\n" + HEADER + ROWS, "title.*header=1", {"header": 1}),
        ("Passengers\n" + HEADER + ROWS, "title.*header=1", {"header": 1}),
        ("Passengers,,\nMay,,\n,,\n\n" + HEADER + ROWS, "title.*header=3", {"header": 3}),
        ("sep=,\n" + HEADER + ROWS, "skiprows=1 and sep=','", {"skiprows": 1}),
        ("sep=;\n" + (HEADER + ROWS).replace(",", ";"), "sep=';'", {"skiprows": 1, "sep": ";"}),
        (HEADER + "years,USD,\n" + ROWS, r"second header.*skiprows=\[1\]", {"skiprows": [1]}),
        (HEADER + ROWS + HEADER, "repeats the header", {"nrows": 3}),
        (HEADER + ROWS + "Total,86.45,4\n", "skipfooter=1", {"skipfooter": 1, "engine": "python"}),
    ],
)
def test_stray_lines_are_named_and_the_advice_works(fitted, text, advice, options):
    with pytest.raises(gingham.FeedError, match=advice):
        fitted.predict(read(text), verbose=0)
    pd.testing.assert_frame_equal(read(text, **options), read())


@pytest.mark.parametrize("first", ["male,red,cat", "?,?,?", "22,free,0"])
def test_other_text_is_not_taken_for_a_header(fitted, first):
    rest = "female,blue,dog\n" if first.startswith("male") else ROWS
    with pytest.raises(gingham.FeedError) as raised:
        fitted.predict(read(f"{HEADER}{first}\n{rest}"), verbose=0)
    assert "header" not in str(raised.value)


def test_empty_rows_and_columns_are_pointed_out_in_predict(fitted):
    with pytest.warns(FeedWarning, match="row 3: the whole row is empty.*1 more"):
        fitted.predict(read(HEADER + ROWS + ",,\n,,\n"), verbose=0)
    with pytest.warns(FeedWarning, match="(?s)'children': the whole column.*index_col=False"):
        fitted.predict(read(HEADER + ROWS.replace("\n", ",\n")), verbose=0)
    with pytest.raises(gingham.FeedError, match="whole row is empty"):
        fitted.predict(pl.read_csv(io.StringIO(HEADER + ROWS + ",,\n")), verbose=0)
    with pytest.warns(FeedWarning, match="'Unnamed: 3': the whole column is empty"):
        keras.Sequential([layers.Dense(1)]).predict(
            read((HEADER + ROWS).replace("\n", ",\n")), verbose=0
        )


class ForJax(keras.Sequential):
    def train_step(self, state, data):
        return {}, state


class ForTorch(keras.Sequential):
    def train_step(self, data):
        self.compute_loss(y=data[1], y_pred=self(data[0])).backward()


class ForTensorFlow(keras.Sequential):
    def train_step(self, data):
        return self.gradients(data)

    def gradients(self, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)


class ForEachOther(keras.Sequential):
    def train_step(self, *args):
        if keras.backend.backend() in ("jax", "torch"):
            return self.step(*args)
        return None


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize(
    "kind", [ForJax, ForTorch, ForEachOther, pytest.param(ForTensorFlow, marks=pytest.mark.full)]
)
def test_steps_for_other_backends(kind, run_eagerly):
    model = kind([layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=run_eagerly)
    with pytest.raises(gingham.GinghamError, match=r"gingham\.value_and_grad"):
        model.fit(np.ones((4, 3)), np.ones(4), verbose=0)


def test_sample_weights_by_the_names_of_listed_outputs():
    x = keras.Input((1,))
    model = keras.Model(x, [layers.Identity(name="b")(x), layers.Identity(name="a")(x)])
    model.compile(loss=["mae", "mae"], weighted_metrics=["mae", "mae"])
    zeros, b, a, weights = (
        np.zeros((2, 1)),
        np.array([1.0, 3]),
        np.array([10.0, 30]),
        np.array([2.0, 0]),
    )
    for y in ([b, a], {"a": a, "b": b}):
        logs = model.evaluate(zeros, y, sample_weight={"a": weights}, verbose=0, return_dict=True)
        assert (logs["loss"], logs["a_mae"], logs["b_mae"]) == (12, 10, 2)
    with pytest.raises(gingham.FeedError, match="names of outputs: 'b', 'a'"):
        model.evaluate(zeros, [b, a], sample_weight={"c": weights}, verbose=0)
