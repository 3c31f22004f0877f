"""Put a model back as it was, if a block that changes it fails."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import IO, Any

import numpy as np

from gingham.core.dtypes import numpy_dtype
from gingham.tensor import State, Tensor, as_tensor, is_tracing
from gingham.tensor.context import set_aside
from keras_gingham.src.internals import inside

_MOST_HELD = 2**28  # Bytes of old values in memory. The rest wait in a temporary file.


class Journal:
    """The values that variables had before a block first assigned them."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup, self._held = cleanup, 0
        self._file: IO[bytes] | None = None
        self._old: dict[State, Tensor | int] = {}  # A value, or its place in the file.

    def keep(self, state: State) -> None:
        if state in self._old or is_tracing():
            return
        with set_aside():  # Random weights that nobody has read stay uncomputed, and take no room.
            self._old[state] = old = state.read_now()
        if old.storage is None:
            return
        if self._held + old.spec.nbytes > _MOST_HELD:
            with contextlib.suppress(OSError):  # With no room on the disk, it stays in memory.
                self._old[state] = self._spilled(old.storage.array())
                return
        self._held += old.spec.nbytes

    def _spilled(self, array: np.ndarray) -> int:
        if self._file is None:
            self._file = self._cleanup.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        place = self._file.tell()
        array.reshape(-1).view("uint8").tofile(self._file)
        return place

    def undo(self) -> None:
        for state, old in self._old.items():
            state.write_now(old if isinstance(old, Tensor) else self._fetched(state, old))

    def _fetched(self, state: State, place: int) -> Tensor:
        assert self._file is not None
        self._file.seek(place)
        spec = state.spec
        array = np.fromfile(self._file, "uint8", spec.nbytes).view(numpy_dtype(spec.dtype))
        return as_tensor(array.reshape(spec.shape), spec.dtype)


journal: ContextVar[Journal | None] = ContextVar("gingham_journal", default=None)


@contextlib.contextmanager
def all_or_nothing(model: Any) -> Iterator[None]:
    """If the block raises, undo its assignments, and its changes to the model's layers."""
    layers = inside(model).flatten_layers() if hasattr(model, "built") else ()
    restorers = [_restorer(layer) for layer in layers]
    with contextlib.ExitStack() as cleanup:
        assignments = Journal(cleanup)
        cleanup.callback(journal.reset, journal.set(assignments))
        try:
            yield
        except BaseException:
            assignments.undo()
            for restore in restorers:
                restore()
            raise


def _restorer(layer: Any) -> Callable[[], None]:
    """A load may also derive attributes from weights, quantize a layer, or give it LoRA."""
    attributes, tracker = dict(vars(layer)), inside(layer).tracker
    stores = {name: list(store) for name, (_, store) in tracker.config.items()}
    own = [(each, each.trainable) for each in inside(layer).trainable_variables]

    def restore() -> None:
        vars(layer).clear()
        vars(layer).update(attributes)
        for name, members in stores.items():
            tracker.config[name][1][:] = members
            tracker.stored_ids[name] = set(map(id, members))
        for variable, is_trainable in own:
            variable.trainable = is_trainable

    return restore
