"""A lookup's vocabulary in configs and in files, which every backend reads."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from gingham.core.feeds.faults import quote
from keras_gingham.src.internals import inside
from keras_gingham.src.preprocessing.lookups import takes_text
from keras_gingham.src.preprocessing.tables import Table

_FILE = "vocabulary.txt"


def index_lookup_get_config(original: Any, layer: Any) -> dict[str, Any]:
    """Put the vocabulary in the config if a file with a token on each line would change it."""
    config = original(layer)
    lookup = getattr(inside(layer), "lookup_layer", layer)
    if lookup.input_vocabulary is None and not _fits_lines(lookup):
        config["vocabulary"] = lookup.get_vocabulary()
        if lookup.output_mode == "tf_idf":
            config["idf_weights"] = lookup.idf_weights_const[: lookup.vocabulary_size()]
    for name in ("vocabulary", "idf_weights"):
        if hasattr(config[name], "__array__"):
            config[name] = np.asarray(config[name]).tolist()
    return config


text_vectorization_get_config = index_lookup_get_config


def _fits_lines(layer: Any) -> bool:
    if not takes_text(layer) or not len(layer.lookup_table.tokens):
        return True
    tokens = layer.get_vocabulary(include_special_tokens=False)
    return "\n".join(tokens).splitlines() == tokens


def index_lookup_save_assets(original: Any, layer: Any, dir_path: str) -> None:
    if layer.input_vocabulary is None:
        lines = "\n".join(map(str, layer.get_vocabulary()))
        Path(dir_path, _FILE).write_text(lines, "utf-8", "surrogateescape")


def index_lookup_load_assets(original: Any, layer: Any, dir_path: str) -> None:
    if layer.input_vocabulary is not None:
        return
    lines = Path(dir_path, _FILE).read_text("utf-8", "surrogateescape").split("\n")
    while lines and not lines[-1] and len(lines) != inside(layer).frozen_vocab_size:
        lines.pop()
    tokens = lines if takes_text(layer) else list(map(int, lines))
    weights = layer.idf_weights_const[: len(tokens)] if layer.output_mode == "tf_idf" else None
    layer.set_vocabulary(tokens, weights)


def index_lookup_save_own_variables(original: Any, layer: Any, store: Any) -> None:
    if layer.output_mode == "tf_idf":
        store["idf_weights"] = layer.idf_weights_const


def index_lookup_lookup_table_from_file(original: Any, layer: Any, filename: str) -> Table:
    lines = Path(filename).read_text("utf-8-sig", "surrogateescape").rstrip("\n").split("\n")
    tokens = lines if takes_text(layer) else list(map(int, lines))
    token, count = Counter(tokens).most_common(1)[0]
    if count > 1:
        raise ValueError(f"The vocabulary file {filename} has {quote(token)} on {count} lines.")
    return inside(layer).lookup_table_from_tokens(tokens)
