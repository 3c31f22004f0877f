"""Continue rows of tokens, at a cost that depends on those read and made, and on no limit."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from gingham.errors import LimitError, OutOfRangeError
from gingham.support.lru import LruCache
from keras_gingham.src.hub import families
from keras_gingham.src.hub.cache import FREE, MOST_WRITTEN, Cache
from keras_gingham.src.internals import inside

# A cache doubles when it is full, which compiles its programs again. So the first has room for a
# long conversation, shared among the rows of a batch.
_FIRST_TOKENS, _LEAST_CAPACITY = 2048, 64
_KEPT_CACHES = 3

_models: weakref.WeakSet[Any] = weakref.WeakSet()


def decoder_of(model: Any) -> Decoder:
    if model not in _models:
        model._gingham.decoder = Decoder(model)
        _models.add(model)
    return model._gingham.decoder


def drop_decoders(layer: Any) -> None:
    """Let go of the programs that read a layer's weights, since they keep the old ones alive."""
    for model in [*_models]:
        if any(each is layer for each in inside(model).flatten_layers()):
            _models.discard(model)
            model._gingham.decoder = model.generate_function = None


class Decoder:
    """One model's caches. Answers may be made by turns, and each finds or reads what it needs."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._most_positions = families.most_positions(model)
        self._first_tokens = 0 if families.needs_short_cache(model) else _FIRST_TOKENS
        self._caches: LruCache[Cache] = LruCache(_KEPT_CACHES)
        self._seconds_a_token = float("inf")
        self._lock = threading.Lock()

    def continued(
        self, given: np.ndarray, length: int, stops: list[int], seconds: float, resumes: bool
    ) -> Iterator[np.ndarray]:
        """Yield the next few columns of tokens about every `seconds`, up to `length` in all.

        `given` holds the prompts, with `FREE` after the shorter ones. Unless it `resumes`, nothing
        that was read before is used, so that not a bit of the answer depends on earlier ones.
        """
        if (largest := given.max()) >= (size := self._model.backbone.vocabulary_size):
            raise OutOfRangeError(f"The prompt has the token {largest}, of a vocabulary of {size}.")
        with self._lock:
            is_kept = resumes and not self._model.run_eagerly  # Only a program knows what it reads.
            for cache in () if is_kept else self._caches.values():
                cache.forget()
        first = (given != FREE).sum(1).min()
        tokens, is_done = given[:, :first], np.zeros(len(given), bool)
        while (position := tokens.shape[1]) < length and not is_done.all():
            count = max(int(seconds / self._seconds_a_token), 1) if position > first + 1 else 1
            ahead = np.full(
                (len(given), min(count, MOST_WRITTEN, length - position)), FREE, "int32"
            )
            known = given[:, position : position + ahead.shape[1]]
            ahead[:, : known.shape[1]] = known
            with self._lock:
                if position == first:
                    cache = self._cache_for(tokens)
                    made = cache.choose(cache.read(tokens), ahead[:, :1])
                else:
                    if position > cache.capacity or not cache.holds(tokens[:, :-1]):
                        (cache := self._cache_for(tokens)).read(tokens[:, :-1])
                    start = time.perf_counter()
                    made = cache.write(tokens[:, -1:], ahead, stops, is_done)
                    self._seconds_a_token = (time.perf_counter() - start) / made.shape[1]
            is_done = is_done | (np.isin(made, stops) & (ahead[:, : made.shape[1]] == FREE)).any(1)
            tokens = np.concatenate([tokens, made], 1)
            yield made

    def _cache_for(self, tokens: np.ndarray) -> Cache:
        """Return a cache with room for `tokens`, and as many of them as were read before."""
        batch, length = tokens.shape
        wanted = max(length, self._first_tokens // batch, _LEAST_CAPACITY)
        capacity = 1 << (wanted - 1).bit_length()
        if self._most_positions is not None:
            capacity = min(capacity, self._most_positions)
            if length > capacity:
                raise LimitError(
                    f"The text has passed the {capacity:,} tokens that {self._model.name!r} has "
                    "positions for. Shorten the prompt, or lower max_length."
                )
        model, others = self._model, self._caches.values()
        key = (batch, capacity, model.backbone.compute_dtype, model.run_eagerly)
        cache = self._caches.get(key, lambda: Cache(model, batch, capacity))
        cache.forget_if_stale()
        for other in others:
            is_smaller = len(other.tokens) == batch and other.capacity < capacity
            if is_smaller and other.shared(tokens) > cache.shared(tokens):
                cache.take_over(other)
        return cache
