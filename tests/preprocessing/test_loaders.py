"""The dataset loaders, as they are where TensorFlow is not installed."""

import platform
import sys

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, utils
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.io import wavfile

from keras_gingham.src.preprocessing import loaders


@pytest.fixture(autouse=True)
def no_tensorflow(monkeypatch):
    monkeypatch.setattr(loaders, "_has_tensorflow", lambda: False)


def folder_of(root, write):
    """Ten files: the even numbers in one class and the odd in another."""
    if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        pytest.skip("Grain has no wheel for Intel Macs.")
    for number in range(10):
        (folder := root / ("odd" if number % 2 else "even")).mkdir(exist_ok=True)
        write(folder / str(number), number)
    return root


def joined(dataset):
    return [np.concatenate(parts) for parts in zip(*dataset, strict=True)]


def trained(stack, dataset, **options):
    model = keras.Sequential([*stack, layers.Dense(2)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(dataset, epochs=2, verbose=0, **options)
    return int(model.optimizer.iterations)


@pytest.mark.filterwarnings("error::UserWarning")
def test_images(tmp_path):
    folder_of(tmp_path, lambda path, n: Image.new("RGB", (5, 7), (n, 0, 0)).save(f"{path}.png"))
    training, validation = utils.image_dataset_from_directory(
        tmp_path, image_size=(4, 4), batch_size=3, validation_split=0.2, subset="both", seed=1
    )
    assert (len(training), len(validation), training.class_names) == (3, 1, ["even", "odd"])
    (images, labels), (again, _), (held_out, _) = map(joined, (training, training, validation))
    numbers, second, rest = (np.rint(each[:, 0, 0, 0]) for each in (images, again, held_out))
    assert_array_equal(numbers % 2, labels)
    assert sorted([*numbers, *rest]) == list(range(10))
    assert sorted(second) == sorted(numbers) and list(second) != list(numbers)
    ((first, _),) = training.take(1)
    assert first[0].numpy().shape == (4, 4, 3)
    scaled = training.map(lambda x, y: (layers.Rescaling(0.1)(x), y)).cache().shuffle(9).prefetch(2)
    assert trained([layers.Flatten()], scaled, validation_data=validation) == 6


def test_texts(tmp_path):
    folder_of(tmp_path, lambda path, n: path.with_suffix(".txt").write_text(f"né {n}", "utf-8"))
    dataset = utils.text_dataset_from_directory(tmp_path, batch_size=4)
    texts, labels = joined(dataset)
    assert [int(text[-1:]) % 2 for text in texts] == labels.tolist()
    (words := layers.TextVectorization(output_mode="count")).adapt(dataset.map(lambda x, y: x))
    assert words.get_vocabulary()[:3] == ["[UNK]", "né", "9"]
    assert trained([keras.Input((), dtype="string"), words], dataset) == 6
    assert trained([], dataset.map(lambda x, y: (words(x), y))) == 6


def test_sounds_are_padded_to_the_longest(tmp_path):
    folder_of(tmp_path, lambda path, n: wavfile.write(f"{path}.wav", 8000, np.ones(n + 1, "int16")))
    ((sounds, labels),) = utils.audio_dataset_from_directory(tmp_path, label_mode="categorical")
    assert sounds.shape == (10, 10, 1)
    assert_array_equal(labels, np.eye(2)[((sounds > 0).sum((1, 2)) - 1) % 2])


def test_grain_can_still_be_asked_for(tmp_path):
    folder_of(tmp_path, lambda path, n: path.with_suffix(".txt").write_text("a"))
    assert "grain" in type(utils.text_dataset_from_directory(tmp_path, format="grain")).__module__


SERIES = np.arange(60.0).reshape(30, 2)
WINDOWS = [
    {"sequence_length": 3},
    {"sequence_length": 4, "sequence_stride": 3, "sampling_rate": 2, "batch_size": 2},
    {"sequence_length": 2, "start_index": 3, "end_index": 20, "batch_size": None},
]


def test_windows_of_a_table():
    dataset = utils.timeseries_dataset_from_array(pd.DataFrame(SERIES), SERIES[:, 0], **WINDOWS[1])
    windows, targets = joined(dataset)
    assert_array_equal(windows, [SERIES[at : at + 8 : 2] for at in range(0, 24, 3)])
    assert_array_equal(targets, windows[:, 0, 0])


def test_splitting():
    left, right = utils.split_dataset((SERIES, np.arange(30)), 0.8, shuffle=True, seed=0)
    assert (len(left), int(right.cardinality())) == (24, 6)
    x, y = joined(left.concatenate(right).batch(7))
    assert_array_equal(x, SERIES[y])
    assert sorted(y) == list(range(30)) != list(y)
    first, second = utils.split_dataset(left.batch(5), right_size=4)
    assert [len(y) for _, y in first.concatenate(second)] == [5, 5, 5, 5, 4]
    odd = right.filter(lambda x, y: y % 2).repeat(2).skip(1)
    assert [int(y) for _, y in odd] == ([n for n in y[24:] if n % 2] * 2)[1:]


@pytest.mark.full
@pytest.mark.parametrize(
    "load",
    [
        *[
            lambda options=options: utils.timeseries_dataset_from_array(SERIES, SERIES, **options)
            for options in WINDOWS
        ],
        lambda: utils.split_dataset([SERIES, np.arange(30)], 7, 0.5, shuffle=True, seed=3)[1],
    ],
)
def test_elements_are_those_of_tf_data(load, monkeypatch):
    ours = load()
    monkeypatch.undo()
    for found, expected in zip(*map(keras.tree.flatten, (list(ours), list(load()))), strict=True):
        assert_allclose(found, expected, strict=True)
