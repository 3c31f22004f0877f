"""`FeatureSpace`: `adapt` and calls, on dicts of columns, tables and streams of them."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from keras.src import layers, tree

from gingham.core import feeds
from gingham.core.feeds import TEXT, FeedError, Source, containers, tables
from gingham.tensor import Tensor
from keras_gingham.src.internals import inside
from keras_gingham.src.preprocessing import inputs, statistics
from keras_gingham.src.preprocessing.stand_in import is_tensorflows, needs_tensorflow

Columns = dict[str, Any]

_BATCH = 32  # Keras cuts columns so, and the bins of a Discretization depend on it.


def feature_space_call(original: Any, space: Any, data: Any) -> Any:
    if needs_tensorflow(*data.values() if isinstance(data, Mapping) else ()):
        return original(space, data)
    inside(space).check_if_built()
    columns = _columns(space, data, list(space.features), inputs.source_for(space))
    is_one_sample = any(not column.ndim for column in columns.values())
    features = inside(space).preprocess_features(
        {name: _batch(each) for name, each in columns.items()}
    )
    merged = inside(space).merge_features(features, inside(space).cross_features(features))
    return tree.map_structure(lambda batch: batch[0], merged) if is_one_sample else merged


def feature_space_adapt(original: Any, space: Any, dataset: Any, verbose: int = 1) -> None:
    if names := inside(space).list_adaptable_preprocessors():
        _adapt({name: space.preprocessors[name] for name in names}, space, dataset, bool(verbose))
    inside(space).is_adapted = True
    space.get_encoded_features()
    space.built = inside(space).sublayers_built = True


def _adapt(preprocessors: dict[str, Any], space: Any, dataset: Any, verbose: bool) -> None:
    """Layers that count tokens take each batch as it comes. The others' columns are kept."""
    kept: dict[str, list[np.ndarray]] = {}
    for name, layer in preprocessors.items():
        if isinstance(layer, layers.Discretization) or not hasattr(layer, "update_state"):
            kept[name] = []
        elif hasattr(layer, "reset_state"):
            layer.reset_state()
    for columns in _batches(space, dataset, list(preprocessors), verbose):
        for name, column in columns.items():
            (kept[name].append if name in kept else preprocessors[name].update_state)(column)
    for name, layer in preprocessors.items():
        if name not in kept:
            layer.finalize_state()
        elif not isinstance(layer, layers.Discretization):
            layer.adapt(np.concatenate(kept[name]))
        elif inputs.is_stream(dataset):
            statistics.summarize(layer, kept[name])
        else:
            (whole,) = kept[name]
            statistics.summarize(layer, np.split(whole, range(_BATCH, len(whole), _BATCH)))


def _batches(space: Any, dataset: Any, names: list[str], verbose: bool) -> Iterator[Columns]:
    source = inputs.source_for(space)
    parts: Any = [(dataset, source)]
    if inputs.is_stream(dataset):
        parts = inputs.batches_of(dataset, source, verbose=verbose)
    read = (_columns(space, part, names, place) for part, place in parts)
    count = 0
    for count, columns in enumerate(read, 1):  # noqa: B007 - It is read after the loop.
        if not columns[names[0]].ndim:  # A stream of single samples.
            samples = [columns, *itertools.islice(read, _BATCH - 1)]
            columns = {name: np.stack([sample[name] for sample in samples]) for name in names}
        yield {name: _batch(np.array(column)) for name, column in columns.items()}
    if not count:
        raise FeedError("adapt() got an empty dataset, but needs at least one batch.")


def _columns(space: Any, data: Any, names: list[str], source: Source) -> Columns:
    """Return the named columns, checked against their features' dtypes."""
    source = containers.describe(data, source)
    if not isinstance(data, Mapping) and not len(source.columns):
        raise source.fault((), f"a {type(data).__name__}", "a dict or a table of features")

    def read(name: str, column: Any) -> Any:
        return _column(column, space.features[name].dtype, replace(source, columns=[name]))

    return tables.read_by_name(data, names, source, read)


def _column(value: Any, dtype: str, source: Source) -> Any:
    if isinstance(value, Tensor):
        return value
    if is_tensorflows(value):
        value = np.array(value.numpy(), object if dtype == TEXT else None)
    array, _ = inputs.cells_of(value, source)
    return feeds.check(array, source, "int64" if "int" in dtype else dtype).take(...)


def _batch(column: Any) -> Any:
    return column.reshape(-1, 1) if column.ndim < 2 else column
