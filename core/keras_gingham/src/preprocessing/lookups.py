"""`StringLookup` and `IntegerLookup`: their vocabulary, `adapt` and `call`.

A function named after a class and a method replaces that method, and gets Keras's own first.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from keras.src.backend import config

from gingham.core.feeds import Source
from gingham.core.feeds.faults import index_of, quote
from keras_gingham.src.internals import inside
from keras_gingham.src.preprocessing import hashing, inputs
from keras_gingham.src.preprocessing.encodings import encode
from keras_gingham.src.preprocessing.search import UNKNOWN, count_into
from keras_gingham.src.preprocessing.stand_in import Held, is_tensorflows, needs_tensorflow
from keras_gingham.src.preprocessing.tables import IntegerTable, Table, TextTable


def index_lookup_call(original: Any, layer: Any, value: Any) -> Any:
    if needs_tensorflow(value):
        return original(layer, value)
    inside(layer).ensure_known_vocab_size()
    table, source = layer.lookup_table, inputs.source_for(layer)
    if layer.invert:
        find = functools.partial(_tokens_of, table, source)
        if takes_text(layer):
            return find("object", value).view(inputs.Array)
        largest = max(int(table.tokens.max(initial=0)), ~int(table.tokens.min(initial=0)))
        return inputs.to_tensor(inputs.looked_up(find, inputs.id_dtype(largest + 1), value))
    find = functools.partial(_ids_of, layer, table, source)
    ids = inputs.looked_up(find, inputs.id_dtype(layer.vocabulary_size()), value)
    if layer.output_mode == "int":
        return inputs.to_tensor(ids)
    return vectors(layer, functools.partial(encode, ids))


def string_lookup_call(original: Any, layer: Any, value: Any) -> Any:
    return (
        original(layer, value) if needs_tensorflow(value) else index_lookup_call(None, layer, value)
    )


integer_lookup_call = string_lookup_call


def vectors(layer: Any, encoder: Any) -> Any:
    """Return the output of a layer whose mode is not "int", given `encoder(mode, depth, dtype)`."""
    depth = layer.max_tokens if layer.pad_to_max_tokens else inside(layer).frozen_vocab_size
    if layer.output_mode != "tf_idf":
        return inputs.to_tensor(encoder(layer.output_mode, depth, config.floatx()))
    if not hasattr(layer, "idf_weights_const"):
        raise RuntimeError(f"The layer {layer.name!r} has no idf weights. Call adapt() first.")
    counts = encoder("count", depth, config.floatx())
    counts *= layer.idf_weights_const.astype(counts.dtype)
    return inputs.to_tensor(counts)


def takes_text(layer: Any) -> bool:
    return layer.vocabulary_dtype == "string"


def ids_for(layer: Any, table: Table, tokens: Any) -> np.ndarray:
    """Return the id of each token. It is UNKNOWN only if the layer has no id for such tokens."""
    ids, count = table.find(tokens), layer.num_oov_indices
    if count > 1 and len(unknown := np.flatnonzero(ids == UNKNOWN)):
        ids[unknown] = inside(layer).oov_start_index() + _oov_buckets(layer, tokens, unknown)
    return ids


def _oov_buckets(layer: Any, tokens: Any, unknown: np.ndarray) -> np.ndarray:
    if takes_text(layer):
        tokens = tokens.picked(unknown)
    elif layer.oov_method == "farmhash":
        tokens = tokens[unknown]
    else:
        return tokens[unknown] % layer.num_oov_indices
    return hashing.buckets(hashing.hashes(tokens, layer.salt), layer.num_oov_indices)


def _ids_of(layer: Any, table: Table, source: Source, dtype: str, value: Any) -> np.ndarray:
    array, source = inputs.cells_of(value, source)
    find = functools.partial(ids_for, layer, table)
    ids = inputs.mapped(find, array, source, takes_text(layer), dtype)
    if not layer.num_oov_indices and len(unknown := np.flatnonzero(ids == UNKNOWN)):
        index, token = index_of(unknown[0], array.shape), quote(array.flat[unknown[0]])
        fix = "To give unknown tokens an id, make the layer with num_oov_indices=1."
        raise source.fault(index, token, "a token of the vocabulary", fix)
    return ids


def _tokens_of(table: Table, source: Source, dtype: str, ids: Any) -> np.ndarray:
    return table.inverse(inputs.integers_in(*inputs.cells_of(ids, source))).astype(dtype)


def _flat_tokens(layer: Any, array: np.ndarray, source: Source) -> list[Any]:
    if takes_text(layer):
        return inputs.encoded(inputs.tokens_in(array, source))
    return inputs.integers_in(array, source).ravel().tolist()


def index_lookup_set_vocabulary(
    original: Any, layer: Any, vocabulary: Any, idf_weights: Any = None
) -> None:
    """Keras checks the vocabulary, but takes only lists and arrays."""
    if not isinstance(vocabulary, str) and not is_tensorflows(vocabulary):
        vocabulary, source = inputs.cells_of(vocabulary, Source("the vocabulary"))
        _flat_tokens(layer, vocabulary, source)
    original(layer, vocabulary, None if idf_weights is None else np.asarray(idf_weights))


def index_lookup_lookup_table_from_tokens(original: Any, layer: Any, tokens: Any) -> Table:
    if takes_text(layer):
        return TextTable(layer, inputs.encoded(tokens))
    return IntegerTable(layer, np.array(tokens, np.int64))


def index_lookup_uninitialized_lookup_table(original: Any, layer: Any) -> Table:
    return inside(layer).lookup_table_from_tokens([])


def index_lookup_vocabulary_size(original: Any, layer: Any) -> int:
    return layer.lookup_table.first + len(layer.lookup_table.tokens)


def index_lookup_get_vocabulary(
    original: Any, layer: Any, include_special_tokens: bool = True
) -> list[Any]:
    special = [layer.mask_token] * inside(layer).oov_start_index()
    special += [layer.oov_token] * layer.num_oov_indices
    if takes_text(layer):
        tokens = inputs.decoded(layer.lookup_table.tokens, getattr(layer, "encoding", "utf-8"))
    else:
        tokens = layer.lookup_table.tokens.tolist()
    return special + tokens if include_special_tokens else tokens


def index_lookup_adapt(original: Any, layer: Any, data: Any, steps: int | None = None) -> None:
    """`TextVectorization` adapts in this way too."""
    layer.reset_state()
    if inputs.is_stream(data):
        for batch, _ in inputs.batches_of(data, inputs.source_for(layer), steps):
            layer.update_state(batch)
    elif getattr(layer, "output_mode", None) == "tf_idf" and not is_tensorflows(data):
        array, _ = inputs.cells_of(data, inputs.source_for(layer))
        layer.update_state(array[:, None] if array.ndim == 1 else data)  # A cell is a document.
    else:
        is_vector = is_tensorflows(data) and len(data.shape) == 1
        layer.update_state(data[:, None] if is_vector else data)
    layer.finalize_state()


def index_lookup_update_state(original: Any, layer: Any, data: Any) -> None:
    if inside(layer).has_input_vocabulary:
        original(layer, data)  # It refuses.
    if (rows := uneven_rows(data)) is not None:
        count_rows(layer, rows)
        return
    array, source = inputs.cells_of(data, inputs.source_for(layer))
    if layer.output_mode == "tf_idf":
        tokens = _flat_tokens(layer, array, source)
        documents = len(array) if array.ndim > 1 else 1
        count_rows(layer, rows_of(tokens, documents))
    elif takes_text(layer):
        count_into(layer.token_counts.counts, inputs.token_blocks(array, source))
    else:
        distinct, counts = np.unique(inputs.integers_in(array, source), return_counts=True)
        layer.token_counts.counts.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def rows_of(tokens: list[Any], count: int) -> list[list[Any]]:
    width = len(tokens) // max(count, 1)
    return [tokens[row * width : (row + 1) * width] for row in range(count)]


def uneven_rows(data: Any) -> list[list[Any]] | None:
    """Return the rows of a ragged or sparse TensorFlow tensor, and None for anything else."""
    if not is_tensorflows(data) or not hasattr(data, "values"):
        return None
    import tensorflow as tf

    ragged = tf.RaggedTensor.from_sparse(data) if isinstance(data, tf.SparseTensor) else data
    return ragged.merge_dims(1, -1).to_list()


def count_rows(layer: Any, documents: Sequence[Iterable[Any]]) -> None:
    layer.token_counts.counts.update(itertools.chain.from_iterable(documents))
    if layer.output_mode == "tf_idf":
        distinct = itertools.chain.from_iterable(map(set, documents))
        layer.token_document_counts.counts.update(distinct)
        layer.num_documents.assign(layer.num_documents.value() + len(documents))


def index_lookup_finalize_state(original: Any, layer: Any) -> None:
    if not inside(layer).has_input_vocabulary and layer.token_counts.counts:
        tokens = _commonest(layer, _ordinary(layer, layer.token_counts.counts))
        layer.lookup_table = inside(layer).lookup_table_from_tokens(tokens)
        if layer.output_mode == "tf_idf":
            layer.idf_weights = Held(_idf_weights(layer, tokens))
            layer.idf_weights_const = layer.idf_weights.value()
        layer.reset_state()
    inside(layer).record_vocabulary_size()


def index_lookup_reset_state(original: Any, layer: Any) -> None:
    if not inside(layer).has_input_vocabulary:
        layer.token_counts.counts.clear()
        if layer.output_mode == "tf_idf":
            layer.token_document_counts.counts.clear()
            layer.num_documents.assign(0)


def _ordinary(layer: Any, counts: Counter[Any]) -> dict[Any, int]:
    """Return the counts, with the special tokens taken out."""
    special = [token for token in (layer.mask_token, layer.oov_token) if token is not None]
    for token in inputs.encoded(special) if takes_text(layer) else special:
        counts.pop(token, None)
    return counts


def _commonest(layer: Any, counts: dict[Any, int]) -> Any:
    """Return the tokens that fit, by falling count and, among equal counts, by falling value."""
    room = layer.max_tokens - inside(layer).token_start_index() if layer.max_tokens else None
    if takes_text(layer):
        return sorted(sorted(counts, reverse=True), key=counts.__getitem__, reverse=True)[:room]
    tokens, times = (np.fromiter(each, np.int64) for each in (counts, counts.values()))
    return tokens[np.lexsort((tokens, times))[::-1][:room]]


def _idf_weights(layer: Any, tokens: Sequence[Any]) -> np.ndarray:
    documents = _ordinary(layer, layer.token_document_counts.counts)
    having = np.array([documents[token] for token in tokens])
    weights = np.log(1 + layer.num_documents.value() / (1 + having))
    unknown = np.full(inside(layer).token_start_index(), weights.mean() if len(weights) else 0)
    spare = layer.max_tokens - len(unknown) - len(weights) if layer.pad_to_max_tokens else 0
    return np.concatenate([unknown, weights, np.zeros(spare)]).astype(config.floatx())
