"""What a compiled function keeps for its signatures, within a bound on memory."""

from __future__ import annotations

import random
import warnings
from typing import Protocol, TypeVar

from gingham.lru import LruCache

MOST_BYTES = 2**30
_FEWEST = 8  # Kept whatever they hold: a full and a short batch must never take turns compiling.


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

    def _trim(self) -> None:
        older = list(self._values)[:-1]
        excess = sum(value.held_bytes for value in self.values()) - MOST_BYTES
        while excess > 0 and len(older) >= self._capacity:
            excess -= self._values.pop(older.pop(self._chooser.randrange(len(older)))).held_bytes
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{self._name} has been compiled for {len(older) + 2} shapes or values of its "
                    f"arguments, which fill the {MOST_BYTES // 2**20:,} MB kept for them. Some "
                    "will now be compiled again each time they come. Pad the data to fewer shapes, "
                    "such as lengths that are multiples of 32 (see keras.utils.pad_sequences), and "
                    "pass changing numbers as arrays.",
                    stacklevel=2,
                )
