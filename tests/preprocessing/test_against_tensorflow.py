"""The layers give what Keras's own code gives on TensorFlow, and their files move both ways."""

import os
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers

from preprocessing import scenarios
from preprocessing.scenarios import MODEL_INPUTS, integers, texts, words

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchange")
    (ours := scenarios.model(with_line_breaks=True)).save(folder / "ours.keras")
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow", "PYTHONUTF8": "1"}
    subprocess.run([sys.executable, scenarios.__file__, folder], env=environment, check=True)
    return pickle.loads((folder / "results.pickle").read_bytes()), folder, ours


def assert_same(found, expected, name=""):
    if isinstance(expected, list):
        assert found == expected, name
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, 1e-5, 1e-5, err_msg=name)
    else:
        np.testing.assert_array_equal(found, expected, name)
    assert np.shape(found) == np.shape(expected), name


@pytest.mark.parametrize("group", scenarios.GROUPS)
def test_values(theirs, group):
    for name, results in group():
        for found, expected in zip(results, theirs[0][group.__name__][name], strict=True):
            assert_same(found, expected, name)


def test_saved_models_move_both_ways(theirs):
    results, folder, ours = theirs
    assert_same(ours.predict(MODEL_INPUTS, verbose=0), results["ours"])
    loaded = keras.saving.load_model(folder / "theirs.keras")
    assert_same(loaded.predict(MODEL_INPUTS, verbose=0), results["theirs"])


@pytest.mark.parametrize("missing", [None, np.nan])
def test_both_refuse_a_missing_cell(missing):
    import tensorflow as tf

    cells = np.array(["a", missing], object)
    with pytest.raises(ValueError):
        tf.convert_to_tensor(cells)
    for layer in (layers.StringLookup(), layers.TextVectorization(), layers.Hashing(3)):
        with pytest.raises(ValueError, match=f"row 1: found {missing}, but expected text"):
            layer(cells)


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda: layers.StringLookup(num_oov_indices=2, mask_token=""), words(1, 12, 2)),
        (lambda: layers.IntegerLookup(output_mode="tf_idf"), integers(1, 12, 2)),
        (lambda: layers.TextVectorization(output_sequence_length=3), texts(1, 12)),
    ],
)
def test_layers_adapt_to_tf_data_and_run_inside_it(make, data):
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices(data).batch(4)
    (layer := make()).adapt(dataset.take(1))
    (plain := make()).adapt(data[:4])
    assert layer.get_vocabulary() == plain.get_vocabulary()
    assert_same(np.concatenate(list(dataset.map(layer))), np.asarray(plain(data)))
    assert_same(np.asarray(layer(tf.constant(data))), np.asarray(plain(data)))


def test_ragged_data_and_functions_that_need_tensorflow():
    import tensorflow as tf

    (lookup := layers.StringLookup()).adapt(tf.ragged.constant([["a", "b"], ["b"]]))
    assert lookup.get_vocabulary() == ["[UNK]", "b", "a"]
    for split in (
        lambda text: tf.strings.split(text, "|"),
        lambda text: tf.strings.split(tf.reshape(text, text.get_shape()), "|"),
    ):
        layer = layers.TextVectorization(standardize=tf.strings.upper, split=split)
        layer.adapt(["a|b c", "b c"])
        assert layer.get_vocabulary() == ["", "[UNK]", "B C", "A"]
        assert_same(np.asarray(layer(["x|a", "a"])), np.array([[1, 3], [3, 0]]))
