"""Batches from generators, PyDatasets and other libraries' loaders, checked as they come."""

import contextlib
import contextvars
import itertools
import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDataset

from gingham.core.feeds import FeedError, Source
from keras_gingham.src.internals import inside
from keras_gingham.src.trainer.data.batches import Feed, Group
from keras_gingham.src.trainer.data.class_weights import ClassWeights
from keras_gingham.src.trainer.data.examples import Examples, Reader
from keras_gingham.src.trainer.data.gap_search import GapSearch

_READ_AHEAD = 2  # Enough to hide an uneven loader, and few enough to hold little memory.
_PATIENCE = 1.0  # Seconds to wait for a stream that is in the middle of a batch when we stop.


def is_stream(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return False
    return (
        isinstance(x, Iterator | PyDataset | DataAdapter)
        or data_adapters.is_tf_dataset(x)
        or data_adapters.is_torch_dataloader(x)
        or data_adapters.is_grain_dataset(x)
    )


class _Numbered(PyDataset):
    """Gives each batch with its index, so that an error can name it however they are shuffled."""

    def __init__(self, dataset: PyDataset) -> None:
        super().__init__(dataset.workers, dataset.use_multiprocessing, dataset.max_queue_size)
        self._dataset = dataset

    def __getitem__(self, index: int) -> tuple[int, Any]:
        return index, self._dataset[index]

    @property
    def num_batches(self) -> int | None:
        return self._dataset.num_batches

    def on_epoch_begin(self) -> None:
        self._dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._dataset.on_epoch_end()


class Stream(Feed):
    """A stream of batches, read on a thread."""

    def __init__(
        self,
        stream: Any,
        reader: Reader,
        prefix: str,
        shuffle: bool | str,
        class_weight: ClassWeights | None,
        is_training: bool,
    ) -> None:
        self._stream, self._reader, self._prefix = stream, reader, prefix
        self._class_weight, self._is_training = class_weight, is_training
        self._is_shuffled = False
        self._keras = DataAdapter()
        self._remaining: Iterator[Examples] | None = None  # Of a stream that cannot start again.
        if isinstance(stream, PyDataset):
            self._is_shuffled = bool(shuffle) and stream.num_batches is not None
            numbered = _Numbered(stream)
            self._keras = data_adapters.get_data_adapter(numbered, shuffle=self._is_shuffled)
        elif isinstance(stream, Iterator):
            self._remaining = self._checked(enumerate(stream))
        else:
            self._keras = data_adapters.get_data_adapter(stream)

    @property
    def num_batches(self) -> int | None:
        return None if self._remaining else self._keras.num_batches

    def on_epoch_begin(self) -> None:
        self._keras.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._keras.on_epoch_end()

    def get_numpy_iterator(self) -> Iterator[Examples]:
        # Where Keras's own conversion would lose column names, masks or text, it is bypassed.
        if self._remaining:
            return self._remaining
        if isinstance(self._stream, PyDataset):
            return self._checked(inside(self._keras).get_iterator())
        is_torch = data_adapters.is_torch_dataloader(self._stream)
        return self._checked(
            enumerate(self._stream if is_torch else self._keras.get_numpy_iterator())
        )

    def prepare(self) -> None:
        if (first := next(self._first_batch(), None)) is None:
            raise FeedError(f"The {self._prefix}data is empty: it must yield at least one batch.")
        if self._remaining:
            self._remaining = itertools.chain([first], self._remaining)
        self._admit(first, self._cut(first, ...))

    def epoch(self) -> Generator[Group, None, None]:
        with contextlib.closing(_read_ahead(self.epochs)) as groups:
            for begin, end, group in groups:
                batches = [self._cut(examples, ...) for examples in group]
                for examples, batch in zip(group, batches, strict=True):
                    self._admit(examples, batch)
                self.gaps = next((examples.gaps for examples in group if examples.gaps), ())
                yield begin, end, batches

    def _first_batch(self) -> Iterator[Examples]:
        if not isinstance(dataset := self._stream, PyDataset):
            return self.get_numpy_iterator()
        # Not through Keras's workers, whose spare batches would go to the start of the first epoch.
        dataset.on_epoch_begin()
        first = list(self._checked([] if dataset.num_batches == 0 else [(0, dataset[0])]))
        dataset.on_epoch_end()
        return iter(first)

    def _checked(self, batches: Iterable[tuple[int, Any]]) -> Iterator[Examples]:
        rows = 0
        for number, batch in batches:
            origin = Source(self._prefix, batch=number, first_row=0 if self._is_shuffled else rows)
            examples = self._reader.batch(batch, origin).weighted(self._class_weight)
            if isinstance(self._stream, Iterator | PyDataset):
                examples = examples.detached()
            if self._is_training:
                examples.gaps = GapSearch(examples.leaves).gaps()
            rows += examples.rows
            yield examples


def _read_ahead(items: Iterable[Any]) -> Generator[Any, None, None]:
    """Yield the items, which a thread fetches. An error is raised in its turn."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(_READ_AHEAD - 1), threading.Event()

    def fetch() -> None:
        try:
            for item in items:
                ready.put((item, None))
                room.acquire()
                if stopped.is_set():
                    return
            ready.put((None, StopIteration()))
        except BaseException as error:
            ready.put((None, error))

    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=[fetch], name="gingham-feed", daemon=True)
    thread.start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield item
    finally:
        stopped.set()
        room.release()
        thread.join(_PATIENCE)
