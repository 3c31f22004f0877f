"""Find many integers or strings at once, in NumPy.

A dict takes twice as long for a string, and far longer for a word that must be cut out of its text.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from keras_gingham.src.preprocessing.inputs import Texts

UNKNOWN = -1

_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio: it spreads any run evenly.
_SLOTS_PER_KEY = 8  # At least. Few keys then need a second probe.
_WIDEST = 64  # Bytes. A dict is as quick for longer tokens.
_FEW = 512  # Tokens that a dict finds in the time that NumPy's calls take to start.


class IntegerIndex:
    """A hash table with linear probing, in which all keys take each probe together."""

    def __init__(self, keys: np.ndarray, positions: np.ndarray) -> None:
        """Hold the keys at `positions`. Of equal ones, one is found."""
        self._size = size = 1 << max(10, (_SLOTS_PER_KEY * len(positions)).bit_length())
        self._keys, self._slots = np.append(keys, 0), np.full(size, UNKNOWN, np.int32)
        waiting = positions[::-1]  # The last to ask gets a slot, and the first keys are the common.
        slots = self._first_slots(keys[waiting])
        while len(waiting):
            free = self._slots[slots] == UNKNOWN
            self._slots[slots[free]] = waiting[free]
            left = keys[self._slots[slots]] != keys[waiting]
            waiting, slots = waiting[left], (slots[left] + 1) % size

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return each key's position, or UNKNOWN."""
        slots = self._first_slots(keys)
        found, waiting = self._probe(keys, slots)
        while len(waiting):
            slots[waiting] = following = (slots[waiting] + 1) & (self._size - 1)
            found[waiting], left = self._probe(keys[waiting], following)
            waiting = waiting[left]
        return found

    def _probe(self, keys: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what the slots hold, and which of them hold another key."""
        met = self._slots.take(slots, mode="clip").astype(np.intp)
        # "clip" spares a branch on each sign, which is hard to predict.
        return met, np.flatnonzero((self._keys.take(met, mode="clip") != keys) & (met != UNKNOWN))

    def _first_slots(self, keys: np.ndarray) -> np.ndarray:
        scrambled = keys.view(np.uint64) * _SCRAMBLE
        scrambled >>= np.uint64(65 - self._size.bit_length())
        return scrambled.view(np.int64)


@dataclass(frozen=True)
class Packed:
    """Tokens that lie in one string of bytes, which ends in `_WIDEST` spare ones."""

    data: bytes
    starts: np.ndarray
    lengths: np.ndarray
    has_nul: bool  # Inside a token, where it would look like the zeros that fill one up.

    @classmethod
    def of(cls, texts: Texts) -> Packed:
        data = texts.joined + bytes(1 + _WIDEST)
        ends = np.flatnonzero(np.frombuffer(data, np.uint8)[:-_WIDEST] == 0)
        if has_nul := len(ends) != len(texts):
            ends = _ends(texts.picked())
        starts = np.concatenate([[0], ends[:-1] + 1])
        return cls(data, starts, ends - starts, has_nul)

    @classmethod
    def words_of(cls, texts: list[bytes]) -> tuple[Packed, np.ndarray]:
        """Split texts as `bytes.split` does. Return all their words, and how many each has."""
        data = b" ".join([b"", *texts, b" " * _WIDEST])
        codes = np.frombuffer(data, np.uint8)
        is_space = (codes == ord(" ")) | (codes - np.uint8(ord("\t")) <= ord("\r") - ord("\t"))
        edges = np.flatnonzero(is_space[1:] != is_space[:-1]) + 1
        starts = edges[::2].copy()
        counts = np.diff(np.searchsorted(starts, _ends(texts) + 1), prepend=0)
        return cls(data, starts, edges[1::2] - starts, b"\0" in data), counts

    def __len__(self) -> int:
        return len(self.starts)

    def picked(self, places: np.ndarray | None = None) -> list[bytes]:
        chosen = slice(None) if places is None else places
        starts = self.starts[chosen]
        spans = map(slice, starts.tolist(), (starts + self.lengths[chosen]).tolist())
        return list(map(self.data.__getitem__, spans))

    def heads(self, width: int) -> np.ndarray:
        """Return the first `width` bytes of each token, filled with zeros, as rows of uint64."""
        windows = np.ndarray(len(self.data) - width, f"V{width}", self.data, strides=(1,))
        heads = windows[self.starts].view(np.uint64)
        heads &= _masks(width).take(self.lengths, mode="clip").view(np.uint64)
        return heads.reshape(-1, width // 8)


class TextIndex:
    """Finds a token by a hash of its bytes, and then compares them. A dict takes the odd ones."""

    def __init__(self, tokens: list[bytes]) -> None:
        self._tokens = tokens

    def find(self, tokens: Texts | Packed) -> np.ndarray:
        """Return each token's position among those of the index, or UNKNOWN."""
        if len(tokens) < _FEW or not self._tokens:
            return self._one_by_one(tokens.picked())
        packed = tokens if isinstance(tokens, Packed) else Packed.of(tokens)
        if packed.has_nul:
            return self._one_by_one(tokens.picked())
        index, known = self._arrays
        heads = packed.heads(8 * len(known))
        found = index.find(_hashes(heads))
        is_doubted = packed.lengths > 8 * len(known)
        for ours, theirs in zip(known[:-1], heads.T, strict=False):
            is_doubted |= (ours.take(found, mode="clip") != theirs) & (found != UNKNOWN)
        doubted = np.flatnonzero(is_doubted)
        if len(doubted):
            found[doubted] = self._one_by_one(tokens.picked(doubted))
        return found

    def _one_by_one(self, tokens: list[bytes]) -> np.ndarray:
        found = map(self._positions.get, tokens, itertools.repeat(UNKNOWN))
        return np.fromiter(found, np.int32, len(tokens))

    @functools.cached_property
    def _positions(self) -> dict[bytes, int]:
        return dict(zip(self._tokens, itertools.count()))

    @functools.cached_property
    def _arrays(self) -> tuple[IntegerIndex, np.ndarray]:
        """The tokens' positions by their hashes, and their heads as columns."""
        packed = Packed.of(Texts.of(self._tokens))
        usual = int(np.percentile(packed.lengths, 99, method="higher"))  # A few may be far longer.
        width = min(_WIDEST, max(8, -(-usual // 8) * 8))
        heads, fits = packed.heads(width), packed.lengths <= width
        if packed.has_nul:
            fits &= [b"\0" not in token for token in self._tokens]
        return IntegerIndex(_hashes(heads), np.flatnonzero(fits)), heads.T.copy()


def count_into(counts: Counter[bytes], blocks: Iterable[Texts | Packed]) -> None:
    """Count tokens, finding those that were seen earlier in an index.

    It is made anew whenever the other tokens have cost about as much as making it does.
    """
    known: list[bytes] = []
    index, hits, missed = TextIndex(known), np.zeros(1, np.int64), 0

    def settle() -> None:
        counts.update(dict(zip(known, hits.tolist(), strict=False)))

    for block in blocks:
        if missed > _FEW + 2 * len(counts):
            settle()
            index, hits, missed = (
                TextIndex(known := list(counts)),
                np.zeros(len(counts) + 1, int),
                0,
            )
        if known:
            np.add.at(hits, found := index.find(block), 1)  # The last place takes the unknown.
        counts.update(others := block.picked(np.flatnonzero(found == UNKNOWN) if known else None))
        missed += len(others)
    settle()


def _ends(tokens: list[bytes]) -> np.ndarray:
    """Return where each token ends, if they are joined by one byte."""
    return np.cumsum(np.fromiter(map(len, tokens), np.int64, len(tokens)) + 1) - 1


@functools.cache
def _masks(width: int) -> np.ndarray:
    """For each length up to `width`, so many bytes of ones and then zeros."""
    return np.tril(np.full((width + 1, width), 255, np.uint8), -1).view(f"V{width}").ravel()


def _hashes(heads: np.ndarray) -> np.ndarray:
    """Rows that differ in their last column alone never have the same hash."""
    hashes = heads[:, 0].copy()
    for column in heads.T[1:]:
        hashes *= _SCRAMBLE
        hashes ^= hashes >> np.uint64(29)
        hashes += column
    return hashes.view(np.int64)
