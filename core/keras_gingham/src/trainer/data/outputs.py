"""Brings predictions back from the device without waiting for each batch."""

from collections import deque
from typing import Any

import numpy as np
from keras.src import backend, tree

from gingham.core.feeds import FeedError

# While the host reads one batch, the device has this many to get on with, and holds no more.
_IN_FLIGHT = 4


def to_numpy(outputs: Any) -> Any:
    if backend.ops.is_tensor(outputs):
        return backend.ops.convert_to_numpy(outputs)
    return tree.map_structure(backend.ops.convert_to_numpy, outputs, none_is_leaf=False)


def concatenated(batches: list[Any]) -> Any:
    """Join nests of arrays, row after row."""

    def join(*parts: Any) -> Any:
        return None if parts[0] is None else np.concatenate([np.atleast_1d(p) for p in parts])

    return batches[0] if len(batches) == 1 else tree.map_structure(join, *batches)


class Outputs:
    """The outputs of the batches so far."""

    def __init__(self) -> None:
        self._pending: deque[Any] = deque()
        self._arrived: list[Any] = []

    def add(self, outputs: Any) -> dict[str, Any]:
        """Take one batch's outputs, and return them as the logs that callbacks expect."""
        self._pending.append(outputs)
        if len(self._pending) > _IN_FLIGHT:
            self._arrived.append(to_numpy(self._pending.popleft()))
        return {"outputs": outputs}

    def joined(self) -> Any:
        if not self._pending:
            raise FeedError("The data is empty: it must yield at least one batch.")
        return concatenated([*self._arrived, *map(to_numpy, self._pending)])
