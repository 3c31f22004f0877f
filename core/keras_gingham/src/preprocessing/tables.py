"""A vocabulary as a table from tokens to ids. A table never changes once it is made."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from keras_gingham.src.internals import inside
from keras_gingham.src.preprocessing import inputs
from keras_gingham.src.preprocessing.search import UNKNOWN, IntegerIndex, TextIndex

DROPPED = -2
"""The id of the mask token, in outputs that have no place for it."""


class Table:
    """The ids of a layer's tokens, which follow those of its mask and its unknown tokens."""

    def __init__(self, layer: Any, tokens: Any) -> None:
        self.tokens, self.first = tokens, inside(layer).token_start_index()
        self._mask = [] if layer.mask_token is None else [layer.mask_token]
        self._mask_id = 0 if layer.output_mode == "int" else DROPPED
        self._unknown_id = self.first - 1 if layer.num_oov_indices == 1 else UNKNOWN
        self._invert, self._default = layer.invert, inside(layer).default_value

    def find(self, tokens: Any) -> np.ndarray:
        """Return the id of each token in a flat sequence. It may be UNKNOWN, or DROPPED."""
        index, ids = self._search
        return ids.take(index.find(tokens) - UNKNOWN, mode="clip")

    def inverse(self, ids: np.ndarray) -> np.ndarray:
        """Return the token of each id."""
        known = (ids >= 0) & (ids < len(self._by_id) - 1)
        return self._by_id[np.where(known, ids, -1).ravel()].reshape(ids.shape)

    def lookup(self, keys: Any) -> Any:
        """Keras's own `call` asks this, with a TensorFlow tensor."""
        return self._in_tensorflow.lookup(keys)

    def _array(self, tokens: Sequence[Any]) -> np.ndarray:
        raise NotImplementedError

    def _index_of(self, keys: np.ndarray) -> Any:
        raise NotImplementedError

    @cached_property
    def _search(self) -> tuple[Any, np.ndarray]:
        """An index of the tokens and the mask, and their ids after that of any other token."""
        tokens, mask = self._array(self.tokens), self._array(self._mask)
        kept = np.flatnonzero(tokens != mask) if len(mask) else np.arange(len(tokens))
        ids = np.r_[self._unknown_id, kept + self.first, np.full(len(mask), self._mask_id)]
        return self._index_of(np.concatenate([tokens[kept], mask])), ids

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

    def _array(self, tokens: Sequence[Any]) -> np.ndarray:
        return np.array(inputs.encoded(tokens), object)

    def _index_of(self, keys: np.ndarray) -> TextIndex:
        return TextIndex(keys.tolist())


class IntegerTable(Table):
    def _array(self, tokens: Sequence[Any]) -> np.ndarray:
        return np.array(tokens, np.int64)

    def _index_of(self, keys: np.ndarray) -> IntegerIndex:
        return IntegerIndex(keys, np.arange(len(keys)))
