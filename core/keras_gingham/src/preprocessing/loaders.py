"""The dataset loaders of `keras.utils`, where TensorFlow is not installed.

Where it is, they give `tf.data` datasets as before, since programs map its functions over them.
"""

import importlib.util
import inspect
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from keras.src import tree
from keras.src.utils import dataset_utils, file_utils

from gingham.core import feeds
from gingham.core.feeds import Source
from gingham.support.processors import processor_count
from keras_gingham.src.internals import inside
from keras_gingham.src.preprocessing import datasets, inputs
from keras_gingham.src.preprocessing.datasets import Dataset


def _has_tensorflow() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def image_dataset_from_directory(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras lists and decodes the files for Grain, whose batches have no length and one order."""
    call = inspect.signature(original).bind(*args, **kwargs)
    if "format" in call.arguments or _has_tensorflow():
        return original(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    seed = np.random.randint(2**31) if given["seed"] is None else given["seed"]
    seed = seed if given["shuffle"] else None
    loaded = original(**{**given, "format": "grain", "batch_size": None})
    if given["subset"] != "both":
        return _batches(loaded, given["batch_size"], seed)
    training, validation = loaded
    size = given["batch_size"]
    return type(loaded)([_batches(training, size, seed), _batches(validation, size, None)])


text_dataset_from_directory = audio_dataset_from_directory = image_dataset_from_directory


def _batches(loaded: Any, batch_size: int | None, seed: int | None) -> Dataset:
    (samples,) = loaded.parents

    def take(positions: np.ndarray) -> Any:
        with ThreadPoolExecutor(processor_count()) as readers:  # Decoding lets go of the GIL.
            return datasets.stacked(list(readers.map(samples.__getitem__, positions.tolist())))

    dataset = datasets.of_rows(take, len(samples), batch_size, seed)
    for name in ("class_names", "file_paths"):
        if hasattr(loaded, name):
            setattr(dataset, name, getattr(loaded, name))
    return dataset


def path_to_string_content_grain(original: Any, path: str, max_length: int | None) -> str:
    """Read UTF-8 as TensorFlow does, not the system's encoding, and keep any stray byte."""
    if file_utils.is_remote_path(path):
        return original(path, max_length)
    return Path(path).read_text("utf-8-sig", "surrogateescape")[:max_length]


def timeseries_dataset_tf(original: Any, **given: Any) -> Any:
    """Windows are cut as they are read. Keras's code for Grain would hold them all at once."""
    if _has_tensorflow():
        return original(**given)
    kept = slice(given["start_index"], given["end_index"])
    series = _rows(given["data"], "data")[kept]
    targets = None if given["targets"] is None else _rows(given["targets"], "targets")[kept]
    window = np.arange(given["sequence_length"]) * given["sampling_rate"]
    count = len(series) - window[-1]
    count = count if targets is None else min(count, len(targets))
    starts = np.arange(0, count, given["sequence_stride"])

    def take(positions: np.ndarray) -> Any:
        windows = series[starts[positions, None] + window]
        return windows if targets is None else (windows, targets[starts[positions]])

    seed = np.random.randint(2**31) if given["seed"] is None else given["seed"]
    seed = seed if given["shuffle"] else None
    return datasets.of_rows(take, len(starts), given["batch_size"], seed)


def split_dataset(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    data = given["dataset"]
    is_torchs = dataset_utils.is_torch_dataset(data) or given["preferred_backend"] == "torch"
    if not isinstance(data, Dataset) and (is_torchs or _has_tensorflow()):
        return original(*args, **kwargs)
    if given["left_size"] is None and given["right_size"] is None:
        raise ValueError("split_dataset needs a `left_size` or a `right_size`.")
    columns, batch_size = _columns(data)
    order = list(range(len(tree.flatten(columns)[0])))
    if given["shuffle"]:
        seed = random.randrange(2**31) if given["seed"] is None else given["seed"]
        random.Random(seed).shuffle(order)
    sizes = given["left_size"], given["right_size"]
    left, right = inside(dataset_utils).rescale_dataset_split_sizes(*sizes, len(order))

    def part(rows: np.ndarray) -> Dataset:
        def take(positions: np.ndarray) -> Any:
            return tree.map_structure(lambda column: column[rows[positions]], columns)

        return datasets.of_rows(take, len(rows), batch_size, None)

    return part(np.array(order[:left])), part(np.array(order[-right:]))


def _columns(data: Any) -> tuple[Any, int | None]:
    """Return a nest of arrays with a row for each sample, and the size of the data's batches."""
    if isinstance(data, Dataset):
        samples = data.unbatch() if data.batch_size else data
        return datasets.stacked(list(samples.as_numpy_iterator())), data.batch_size
    if not isinstance(data, list | tuple):
        return _rows(data, "dataset"), None
    columns = tuple(_rows(part, f"dataset[{number}]") for number, part in enumerate(data))
    if len(lengths := {len(column) for column in columns}) != 1:
        raise ValueError(f"The arrays to split must have one length, but have {sorted(lengths)}.")
    return columns, None


def _rows(value: Any, name: str) -> np.ndarray:
    """Return a copy, since the caller may change the array while the dataset lives."""
    array, source = inputs.cells_of(value, Source(name))
    if array.dtype == object:
        array = feeds.check(array, source, may_be_text=True).array
    if not array.ndim:
        raise source.fault((), "a single value", "an array with a row for each sample")
    return np.array(array)
