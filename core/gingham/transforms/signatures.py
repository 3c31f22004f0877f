"""What a compiled function keeps for its signatures, within a bound on memory."""

from __future__ import annotations

import random
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Protocol, TypeVar

import numpy as np

from gingham.core.devices import Buffer
from gingham.errors import warn
from gingham.support.lru import LruCache
from gingham.tensor.storage import Storage

MOST_BYTES = 2**30
MOST_SIZES = 128  # Of shapes that share a compile. One that is dropped is soon filled in again.
_FEWEST = 8  # Kept whatever they hold: a full and a short batch must never take turns compiling.
_LEAST_SHARED_BYTES = 2**16  # Smaller buffers weigh less than a signature's schedule does.
_SAMPLES = 64  # Bytes that tell buffers apart, before they are compared whole.


class Weighed(Protocol):
    @property
    def held_bytes(self) -> int: ...


Value = TypeVar("Value", bound=Weighed)


class Signatures(LruCache[Value]):
    """Past the bound, entries go at random.

    Epochs visit their shapes in a cycle, and one shape too many would make a cache that drops the
    least recently used miss every time.
    """

    def __init__(self, name: str) -> None:
        super().__init__(_FEWEST)
        self._name = name
        self._chooser = random.Random(0)
        self._has_warned = False
        self._weightless: deque[Hashable] = deque()

    def _trim(self) -> None:
        newest = next(reversed(self._values))
        if not self._values[newest].held_bytes:
            self._weightless.append(newest)
            if len(self._weightless) > MOST_SIZES:
                self._values.pop(self._weightless.popleft(), None)
            return
        older = [key for key, value in self._values.items() if value.held_bytes][:-1]
        excess = sum(value.held_bytes for value in self.values()) - MOST_BYTES
        while excess > 0 and len(older) >= self._capacity:
            excess -= self._values.pop(older.pop(self._chooser.randrange(len(older)))).held_bytes
            if not self._has_warned:
                self._has_warned = True
                warn(
                    f"{self._name} has been compiled for {len(older) + 2} shapes or values of its "
                    f"arguments, which fill the {MOST_BYTES // 2**20:,} MB kept for them. Some "
                    "will now be compiled again each time they come. Pad the data to fewer shapes, "
                    "such as lengths that are multiples of 32 (see keras.utils.pad_sequences), and "
                    "pass changing numbers as arrays.",
                )


class Shared:
    """What a function's signatures have in common: constants, and weights packed for the device."""

    def __init__(self) -> None:
        self._constants: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._buffers: weakref.WeakValueDictionary[object, np.ndarray] = (
            weakref.WeakValueDictionary()
        )

    def new_bytes(self, constants: Sequence[Storage]) -> int:
        """Return the size of those that no other signature holds."""
        new = [storage for storage in constants if storage not in self._constants]
        self._constants.update(new)
        return sum(storage.spec.nbytes for storage in new)

    def merged(
        self, prepared: Sequence[Buffer], fixed: Sequence[Buffer]
    ) -> tuple[list[Buffer], int]:
        """Replace each buffer made from `fixed` by an equal one held already, and count the bytes.

        Only those in the host's memory can be compared at little cost.
        """
        given, buffers, saved = set(map(id, fixed)), list(prepared), 0
        for position, buffer in enumerate(buffers):
            is_large = isinstance(buffer, np.ndarray) and buffer.nbytes >= _LEAST_SHARED_BYTES
            if is_large and id(buffer) not in given:
                bits = buffer.reshape(-1).view("uint8")
                sample = bits[:: len(bits) // _SAMPLES | 1].tobytes()
                held = self._buffers.setdefault((buffer.shape, buffer.dtype, sample), buffer)
                if held is not buffer and np.array_equal(held.reshape(-1).view("uint8"), bits):
                    buffers[position], saved = held, saved + buffer.nbytes
        return buffers, saved
