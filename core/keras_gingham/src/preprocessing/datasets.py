"""What the loaders return without TensorFlow: a sequence with the usual methods of `tf.data`."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from keras.src import tree
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from keras_gingham.src.preprocessing.inputs import Array


class Dataset(DataAdapter):
    """Elements that can be read any number of times. Each is a NumPy array, or a nest of them."""

    batch_size: int | None = None
    """Of a dataset that comes straight from a loader or from `batch`."""

    def __init__(
        self, read: Callable[[], Iterable[Any]], length: int | None, batch_size: int | None = None
    ) -> None:
        self._read, self._length, self.batch_size = read, length, batch_size

    def __iter__(self) -> Iterator[Any]:
        return (tree.map_structure(_with_numpy_method, element) for element in self._read())

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The length of this dataset is not known without reading it.")
        return self._length

    def __bool__(self) -> bool:
        return True

    @property
    def num_batches(self) -> int | None:
        return self._length

    def get_numpy_iterator(self) -> Iterator[Any]:
        return iter(self._read())

    as_numpy_iterator = get_numpy_iterator

    def cardinality(self) -> Array:
        """Return the length, or -2 if it is not known."""
        return np.array(-2 if self._length is None else self._length).view(Array)

    def map(self, map_func: Callable[..., Any], *hints: Any, **named_hints: Any) -> Dataset:
        def read() -> Iterator[Any]:
            for element in self._read():
                yield tree.map_structure(_array, _applied(map_func, element))

        return Dataset(read, self._length)

    def filter(self, predicate: Callable[..., Any]) -> Dataset:
        return Dataset(lambda: (each for each in self._read() if _applied(predicate, each)), None)

    def take(self, count: int) -> Dataset:
        return self._slice(0, int(count)) if count >= 0 else self

    def skip(self, count: int) -> Dataset:
        return self._slice(int(count), None)

    def batch(self, batch_size: int, drop_remainder: bool = False, **hints: Any) -> Dataset:
        return self._batched(batch_size, drop_remainder, np.stack)

    def padded_batch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        return self._batched(batch_size, drop_remainder, _padded_stack)

    def unbatch(self) -> Dataset:
        def read() -> Iterator[Any]:
            for batch in self._read():
                for row in zip(*tree.flatten(batch), strict=True):
                    yield tree.pack_sequence_as(batch, list(map(_array, row)))

        return Dataset(read, None)

    def shuffle(
        self, buffer_size: int, seed: int | None = None, reshuffle_each_iteration: bool = True
    ) -> Dataset:
        seed = np.random.randint(2**31) if seed is None else seed
        passes = itertools.count() if reshuffle_each_iteration else itertools.repeat(0)

        def read() -> Iterator[Any]:
            random, elements = np.random.default_rng([seed, next(passes)]), iter(self._read())
            buffer = list(itertools.islice(elements, int(buffer_size)))
            for element in elements:
                yield buffer[place := random.integers(len(buffer))]
                buffer[place] = element
            yield from map(buffer.__getitem__, random.permutation(len(buffer)))

        return Dataset(read, self._length)

    def repeat(self, count: int | None = None) -> Dataset:
        def read() -> Iterator[Any]:
            for _ in itertools.count() if count is None else range(count):
                yield from self._read()

        return Dataset(read, None if count is None or self._length is None else count * len(self))

    def concatenate(self, dataset: Dataset) -> Dataset:
        known = None not in (self._length, dataset._length)
        length = len(self) + len(dataset) if known else None
        return Dataset(lambda: itertools.chain(self._read(), dataset._read()), length)

    def cache(self) -> Dataset:
        whole: collections.deque[list[Any]] = collections.deque(maxlen=1)

        def fill() -> Iterator[Any]:
            seen = []
            for element in self._read():
                seen.append(element)
                if len(seen) == self._length:  # `fit` asks for no element after the last.
                    whole.append(seen)
                yield element
            whole.append(seen)

        return Dataset(lambda: whole[0] if whole else fill(), self._length)

    def prefetch(self, buffer_size: int | None = None) -> Dataset:
        """`fit` reads ahead in any case."""
        return self

    def _slice(self, start: int, stop: int | None) -> Dataset:
        length = None if self._length is None else len(range(self._length)[start:stop])
        return Dataset(lambda: itertools.islice(self._read(), start, stop), length)

    def _batched(self, size: int, drop_remainder: bool, stack: Callable[..., Any]) -> Dataset:
        def read() -> Iterator[Any]:
            elements = iter(self._read())
            while group := list(itertools.islice(elements, size)):
                if len(group) == size or not drop_remainder:
                    yield tree.map_structure(lambda *parts: stack(parts), *group)

        rounded = math.floor if drop_remainder else math.ceil
        return Dataset(read, None if self._length is None else rounded(self._length / size), size)


def of_rows(
    take: Callable[[np.ndarray], Any], count: int, batch_size: int | None, seed: int | None
) -> Dataset:
    """Return the batches that `take(positions)` gives. A `seed` shuffles anew for each pass."""
    passes, size = itertools.count(), batch_size or 1

    def read() -> Iterator[Any]:
        order = np.arange(count)
        if seed is not None:
            np.random.default_rng([seed, next(passes)]).shuffle(order)
        for start in range(0, count, size):
            batch = take(order[start : start + size])
            yield batch if batch_size else tree.map_structure(lambda rows: rows[0, ...], batch)

    return Dataset(read, math.ceil(count / size), batch_size)


def stacked(samples: list[Any]) -> Any:
    """Return a batch of samples, with the shorter ones padded with zeros."""
    return tree.map_structure(lambda *parts: _padded_stack(list(map(_array, parts))), *samples)


def _padded_stack(parts: list[np.ndarray]) -> np.ndarray:
    shape = np.max([part.shape for part in parts], axis=0).astype(int)
    batch = np.zeros((len(parts), *shape), parts[0].dtype)
    for row, part in enumerate(parts):
        batch[row, ...][tuple([slice(extent) for extent in part.shape])] = part[()]
    return batch


def _applied(function: Callable[..., Any], element: Any) -> Any:
    return function(*element) if isinstance(element, tuple) else function(element)


def _array(value: Any) -> np.ndarray:
    return np.asarray(value, object if isinstance(value, str | bytes) else None)


def _with_numpy_method(array: np.ndarray) -> Array:
    return array.view(Array)
