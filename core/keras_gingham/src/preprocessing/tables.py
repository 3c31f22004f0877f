"""A vocabulary as a table from tokens to ids. A table never changes once it is made."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from keras_gingham.src.preprocessing import inputs

UNKNOWN = -1
DROPPED = -2
"""The id of the mask token, in outputs that have no place for it."""

_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio: it spreads any run evenly.
_SLOTS_PER_KEY = 4  # So few keys collide that the second probe costs a tenth of the first.
_BLOCK = 2**15  # Keys that are probed at once. Their temporaries stay in the second cache.


class Table:
    """The ids of a layer's tokens, which follow those of its mask and its unknown tokens."""

    def __init__(self, layer: Any, tokens: Any) -> None:
        self.tokens, self.first = tokens, layer._token_start_index()
        self._mask = [] if layer.mask_token is None else [layer.mask_token]
        self._mask_id = 0 if layer.output_mode == "int" else DROPPED
        self._invert, self._default = layer.invert, layer._default_value

    def find(self, tokens: Any) -> np.ndarray:
        """Return the id of each token in a flat sequence, or UNKNOWN."""
        raise NotImplementedError

    def inverse(self, ids: np.ndarray) -> np.ndarray:
        """Return the token of each id."""
        known = (ids >= 0) & (ids < len(self._by_id) - 1)
        return self._by_id[np.where(known, ids, -1).ravel()].reshape(ids.shape)

    def lookup(self, keys: Any) -> Any:
        """Keras's own `call` asks this, with a TensorFlow tensor."""
        return self._in_tensorflow.lookup(keys)

    def _array(self, tokens: Sequence[Any]) -> np.ndarray:
        raise NotImplementedError

    @cached_property
    def _by_id(self) -> np.ndarray:
        """The tokens, and last the one for any other id."""
        special = [*self._mask, *[self._default] * (self.first - len(self._mask))]
        return self._array([*special, *self.tokens, self._default])

    @cached_property
    def _in_tensorflow(self) -> Any:
        import tensorflow as tf

        with tf.init_scope():
            tokens = self._array(self.tokens)
            tokens = tf.constant(tokens, "string" if tokens.dtype == object else "int64")
            ids = tf.range(self.first, self.first + len(self.tokens), dtype="int64")
            pairs = (ids, tokens) if self._invert else (tokens, ids)
            return tf.lookup.StaticHashTable(
                tf.lookup.KeyValueTensorInitializer(*pairs), self._default
            )


class TextTable(Table):
    """Its tokens are bytes."""

    def find(self, tokens: inputs.Tokens) -> np.ndarray:
        ids = self._of_str if tokens and isinstance(tokens[0], str) else self._of_bytes
        return np.fromiter(map(ids.get, tokens, itertools.repeat(UNKNOWN)), np.int64, len(tokens))

    def _array(self, tokens: Sequence[Any]) -> np.ndarray:
        return np.array(inputs.encoded(tokens), object)

    @cached_property
    def _of_bytes(self) -> dict[Any, int]:
        return self._numbered(self.tokens, inputs.encoded(self._mask))

    @cached_property
    def _of_str(self) -> dict[Any, int]:
        return self._numbered(*map(inputs.decoded, (self.tokens, inputs.encoded(self._mask))))

    def _numbered(self, tokens: Sequence[Any], mask: Sequence[Any]) -> dict[Any, int]:
        ids = dict(zip(tokens, itertools.count(self.first)))
        ids.update(dict.fromkeys(mask, self._mask_id))
        return ids


class IntegerTable(Table):
    """A hash table with linear probing, in which all keys take each probe together."""

    def find(self, tokens: np.ndarray) -> np.ndarray:
        keys, ids = self._slots
        found = np.empty(len(tokens), np.int64)
        for start in range(0, len(tokens), _BLOCK):
            wanted, waiting = tokens[start : start + _BLOCK], np.s_[:]
            block, slots = found[start : start + _BLOCK], _home_slots(wanted, len(ids))
            while len(wanted):
                block[waiting] = met = ids.take(slots)
                others = np.flatnonzero((keys.take(slots) != wanted) & (met != UNKNOWN))
                waiting = others if isinstance(waiting, slice) else waiting[others]
                wanted, slots = wanted[others], (slots[others] + 1) % len(ids)
        return found

    def _array(self, tokens: Sequence[Any]) -> np.ndarray:
        return np.array(tokens, np.int64)

    @cached_property
    def _slots(self) -> tuple[np.ndarray, np.ndarray]:
        kept = np.flatnonzero(~np.isin(self.tokens, self._mask))
        new_keys = np.concatenate([self.tokens[kept], self._array(self._mask)])
        new_ids = np.concatenate([kept + self.first, np.full(len(self._mask), self._mask_id)])
        size = 1 << max(10, (_SLOTS_PER_KEY * len(new_keys)).bit_length())
        keys, ids = np.zeros(size, np.int64), np.full(size, UNKNOWN, np.int32)
        slots = _home_slots(new_keys, size)
        while len(slots):
            free = ids[slots] == UNKNOWN
            ids[slots[free]] = new_ids[free]  # Of several that want a slot, one gets it.
            won = ids[slots] == new_ids
            keys[slots[won]] = new_keys[won]
            new_keys, new_ids, slots = new_keys[~won], new_ids[~won], (slots[~won] + 1) % size
        return keys, ids


def _home_slots(keys: np.ndarray, size: int) -> np.ndarray:
    """Return where each key's probes start, in a table whose size is a power of two."""
    scrambled = keys.view(np.uint64) * _SCRAMBLE
    scrambled >>= np.uint64(65 - size.bit_length())
    return scrambled.view(np.int64)
