"""`TextVectorization`: texts to rows of tokens, and those to ids or vectors.

It works on UTF-8 bytes, as TensorFlow does, so only ASCII has case, punctuation and spaces.
"""

import functools
import itertools
import math
import operator
import string
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_gingham.src.internals import inside
from keras_gingham.src.preprocessing import inputs, lookups
from keras_gingham.src.preprocessing.encodings import encode, encode_rows
from keras_gingham.src.preprocessing.search import Packed, count_into
from keras_gingham.src.preprocessing.stand_in import is_tensorflows, needs_tensorflow
from keras_gingham.src.preprocessing.tables import DROPPED

Rows = list[list[bytes]]
Block = tuple[inputs.Texts | Packed, np.ndarray]
"""The tokens of some rows one after another, and the number in each row."""

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_PUNCTUATION = string.punctuation.encode()
_TRANSLATIONS = {
    "lower": (_LOWER, b""),
    "strip_punctuation": (None, _PUNCTUATION),
    "lower_and_strip_punctuation": (_LOWER, _PUNCTUATION),
}
_BLOCK = 1024  # Texts that are split at once. Of sentences, the tokens then stay in the cache.


def text_vectorization_call(original: Any, layer: Any, texts: Any) -> Any:
    if needs_tensorflow(texts):
        return original(layer, texts)
    lookup = inside(layer).lookup_layer
    inside(lookup).ensure_known_vocab_size()
    shape, blocks = _tokenized(layer, texts)
    found = [(lookups.ids_for(lookup, lookup.lookup_table, tokens), n) for tokens, n in blocks]
    ids, lengths = map(np.concatenate, zip(*found or [(np.arange(0), np.arange(0))], strict=True))
    if inside(layer).output_mode == "int":
        padded = _padded(ids, lengths, inside(layer).output_sequence_length, 0)
        is_one_token = inside(layer).split is None and not np.ndim(texts) and padded.size == 1
        return inputs.to_tensor(padded.reshape(() if is_one_token else (*shape, padded.shape[1])))
    if inside(layer).output_mode == "one_hot" and inside(layer).split is not None:
        padded = _padded(ids, lengths, None, DROPPED)
        encoder = functools.partial(encode, padded.reshape(*shape, padded.shape[1], 1))
    elif inside(layer).output_mode == "one_hot" or len(shape) != 1:
        padded = _padded(ids, lengths, None, DROPPED)
        encoder = functools.partial(encode, padded.reshape(*shape, padded.shape[1]))
    else:
        encoder = functools.partial(encode_rows, ids, lengths)
    return lookups.vectors(lookup, encoder)


def text_vectorization_adapt(
    original: Any, layer: Any, data: Any, batch_size: int | None = None, steps: int | None = None
) -> None:
    if (
        inside(layer).split is None
        and not inputs.is_stream(data)
        and lookups.uneven_rows(data) is None
    ):
        array, _ = inputs.cells_of(data, inputs.source_for(layer))
        data = array[:, None] if array.ndim == 1 else data  # Each cell is a document.
    lookups.index_lookup_adapt(original, layer, data, steps)


def text_vectorization_update_state(original: Any, layer: Any, texts: Any) -> None:
    lookup = inside(layer).lookup_layer
    if inside(lookup).has_input_vocabulary:
        lookup.update_state(texts)  # It refuses.
    if lookups.uneven_rows(texts) is not None:
        original(layer, texts)
        return
    blocks = _tokenized(layer, texts)[1]
    if inside(layer).output_mode != "tf_idf":
        count_into(lookup.token_counts.counts, (tokens for tokens, _ in blocks))
        return
    for tokens, lengths in blocks:
        each = iter(tokens.picked())
        lookups.count_rows(lookup, [list(itertools.islice(each, n)) for n in lengths.tolist()])


def _tokenized(layer: Any, texts: Any) -> tuple[tuple[int, ...], Iterator[Block]]:
    """Return the shape in which the rows of tokens stand, and the rows, a block at a time."""
    array, source = inputs.cells_of(texts, inputs.source_for(layer))
    if callable(inside(layer).standardize):
        given = inputs.tokens_in(array, source)
        result = _called(inside(layer).standardize, given, array.shape, inside(layer).encoding)
        array, source = inputs.cells_of(result, source)
    if inside(layer).split is not None and array.ndim > 1 and array.shape[-1] != 1:
        fix = "Join the columns into one, or give each its own TextVectorization."
        raise source.fault((), f"shape {array.shape}", "one text in each row", fix)
    shape = array.shape[:-1] if inside(layer).split is None or array.ndim > 1 else array.shape
    blocks: Any = (
        _standardized(layer, each) for each in inputs.token_blocks(array, source, _BLOCK)
    )
    if inside(layer).split == "whitespace" and inside(layer).ngrams is None:
        return shape, map(Packed.words_of, blocks)
    if inside(layer).split is None:
        blocks = [lookups.rows_of([*itertools.chain.from_iterable(blocks)], math.prod(shape))]
    elif callable(inside(layer).split):
        cells = [*itertools.chain.from_iterable(blocks)]
        blocks = [
            _rows_in(_called(inside(layer).split, cells, shape, inside(layer).encoding), len(shape))
        ]
    else:
        split = bytes.split if inside(layer).split == "whitespace" else _characters
        blocks = (list(map(split, block)) for block in blocks)
    if inside(layer).ngrams is not None:
        blocks = ([_ngrams(row, inside(layer).ngrams) for row in rows] for rows in blocks)
    return shape, map(_flattened, blocks)


def _flattened(rows: Rows) -> Block:
    tokens: list[bytes] = functools.reduce(operator.iadd, rows, [])
    return inputs.Texts.of(tokens), np.array(list(map(len, rows)), np.int64)


def _standardized(layer: Any, texts: inputs.Texts) -> list[bytes]:
    """Translate all the texts as one, unless one has the character that would part them again."""
    table, deleted = (
        _TRANSLATIONS[inside(layer).standardize]
        if isinstance(inside(layer).standardize, str)
        else (None, b"")
    )
    if len(parts := texts.joined.translate(table, deleted).split(b"\0")) == len(texts):
        return parts
    return [text.translate(table, deleted) for text in texts.picked()]


def _characters(text: bytes) -> list[bytes]:
    return list(map(str.encode, text.decode("utf-8", "replace")))


def _ngrams(tokens: list[bytes], widths: tuple[int, ...]) -> list[bytes]:
    grams: list[bytes] = []
    for width in widths:
        shifted = [tokens[start:] for start in range(width)]
        grams += tokens if width == 1 else map(b" ".join, zip(*shifted, strict=False))
    return grams


def _called(function: Any, texts: Any, shape: tuple[int, ...], encoding: str) -> Any:
    """Call a user's function on an array of `str`, or failing that on TensorFlow's own tensor."""
    texts = [inputs.decoded([x], encoding)[0] if isinstance(x, bytes) else x for x in texts]
    try:
        return function(np.array(texts, str).reshape(shape))
    except (AttributeError, TypeError):
        if (tf := sys.modules.get("tensorflow")) is None:
            raise
        return function(tf.constant(inputs.encoded(texts), "string", shape))


def _rows_in(result: Any, rank: int) -> Rows:
    """Return what a user's `split` gave: lists of tokens, nested `rank` deep."""
    if is_tensorflows(result):
        result = result.to_list() if hasattr(result, "to_list") else result.numpy()
    rows = [result.tolist() if isinstance(result, np.ndarray) else result]
    for _ in range(rank):
        rows = list(itertools.chain.from_iterable(rows))
    if any(isinstance(row, str | bytes) for row in rows):
        raise TypeError("`split` must return a list of tokens for each text, but returned a text.")
    return list(map(inputs.encoded, rows))


def _padded(ids: np.ndarray, lengths: np.ndarray, width: int | None, filler: int) -> np.ndarray:
    """Return the rows, which `ids` holds one after another, cut or filled to one width."""
    longest = int(lengths.max(initial=0))
    width = longest if width is None else width
    if longest > width:
        ids = ids[np.arange(len(ids)) - np.repeat(np.cumsum(lengths) - lengths, lengths) < width]
    padded = np.full((len(lengths), width), filler, inputs.id_dtype(0))
    padded[np.arange(width) < lengths[:, None]] = ids
    return padded
