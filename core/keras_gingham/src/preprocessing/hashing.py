"""`Hashing` and `HashedCrossing`, with TensorFlow's hashes: FarmHash, and SipHash if salted."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import siphashc

from gingham.core.feeds import FeedError, Source
from gingham.core.feeds.arrays import has_text
from gingham.errors import MissingExtraError
from gingham.tensor import Tensor
from keras_gingham.src.internals import inside
from keras_gingham.src.preprocessing import inputs
from keras_gingham.src.preprocessing.encodings import encode
from keras_gingham.src.preprocessing.stand_in import needs_tensorflow

# What `tf.sparse.cross_hashed` starts from, and the multiplier with which it joins two hashes.
_CROSS_SEED = 0xDECAFCAFFE
_JOIN = np.uint64(0xC6A4A7935BD1E995)


def hashes(tokens: inputs.Tokens | np.ndarray, salt: Sequence[int] | None) -> np.ndarray:
    """Return 64 bits for each token. An integer is hashed as its digits."""
    if isinstance(tokens, np.ndarray):
        distinct, places = np.unique(tokens, return_inverse=True)
        return hashes(list(map(str, distinct.tolist())), salt)[places]
    if salt is None:
        function = _fingerprint()
    else:
        key = struct.pack("<2Q", *[part % 2**64 for part in salt])
        function = functools.partial(siphashc.siphash, key)
    return np.fromiter(map(function, tokens), np.uint64, len(tokens))


def buckets(hashed: np.ndarray, count: int) -> np.ndarray:
    return (hashed % np.uint64(count)).view(np.int64)


def hashing_call(original: Any, layer: Any, value: Any) -> Any:
    if needs_tensorflow(value):
        return original(layer, value)
    find = functools.partial(
        _bins, inputs.source_for(layer), layer.num_bins, layer.mask_value, layer.salt
    )
    ids = inputs.looked_up(find, inputs.id_dtype(layer.num_bins), value)
    if layer.output_mode == "one_hot" and ids.shape[-1:] == (1,):
        ids = ids.reshape(ids.shape[:-1])
    return _output(layer, ids)


def hashed_crossing_call(original: Any, layer: Any, features: Any) -> Any:
    inside(layer).check_at_least_two_inputs(features)
    if needs_tensorflow(*features):
        return original(layer, features)
    find = functools.partial(_crossed_bins, inputs.source_for(layer), layer.num_bins)
    return _output(layer, inputs.looked_up(find, inputs.id_dtype(layer.num_bins), *features))


def _output(layer: Any, ids: np.ndarray | Tensor) -> Tensor:
    if layer.sparse:
        raise ValueError("`sparse=True` can only be used with the TensorFlow backend.")
    if layer.output_mode != "int":
        ids = encode(ids, layer.output_mode, layer.num_bins, layer.dtype)
    return inputs.to_tensor(ids)


def _bins(source: Source, count: int, mask: Any, salt: Any, dtype: str, value: Any) -> np.ndarray:
    def find(block: Any) -> np.ndarray:
        tokens = getattr(block, "tokens", block)
        if mask is None or count == 1:
            return buckets(hashes(tokens, salt), count)
        if isinstance(tokens, np.ndarray):
            masked = tokens == mask
        else:
            spellings = {*inputs.encoded([mask]), *inputs.decoded(inputs.encoded([mask]))}
            masked = np.fromiter(map(spellings.__contains__, tokens), bool, len(tokens))
        return np.where(masked, 0, buckets(hashes(tokens, salt), count - 1) + 1)

    array, source = inputs.cells_of(value, source)
    if array.dtype == bool:
        array = np.where(array, "true", "false")
    return inputs.mapped(find, array, source, has_text(array), dtype)


def _crossed_bins(source: Source, count: int, dtype: str, *features: Any) -> np.ndarray:
    read = [inputs.cells_of(feature, source) for feature in features]
    shape, *others = shapes = [array.shape for array, _ in read]
    if shape[1:] not in ((), (1,)) or any(other != shape for other in others):
        raise FeedError(
            "All `HashedCrossing` inputs should have shape `()`, `(batch_size,)` or "
            f"`(batch_size, 1)`, and the same one, but they have {', '.join(map(str, shapes))}."
        )
    crossed = np.full(read[0][0].size, _CROSS_SEED, np.uint64)
    for array, place in read:
        if array.dtype.kind in "fb":
            raise FeedError(
                "All `HashedCrossing` inputs should have an integer or string dtype, but one has "
                f"{array.dtype}. Put fractions into bins first, with keras.layers.Discretization."
            )
        if has_text(array):
            bits = inputs.mapped(lambda x: hashes(x.tokens, None), array, place, True, "uint64")
        else:
            bits = inputs.integers_in(array, place)
        crossed ^= _JOIN ^ (_folded(bits.ravel().view(np.uint64) * _JOIN) * _JOIN)
        crossed = _folded(_folded(crossed * _JOIN) * _JOIN)
    return buckets(crossed, count).astype(dtype).reshape(shape)


def _folded(bits: np.ndarray) -> np.ndarray:
    return bits ^ (bits >> np.uint64(47))


@functools.cache
def _fingerprint() -> Callable[[Any], int]:
    try:
        from farmhash import Fingerprint64  # It has no wheels for some Pythons.
    except ModuleNotFoundError:
        raise MissingExtraError("Hashing needs FarmHash: pip install cityhash") from None
    return Fingerprint64
