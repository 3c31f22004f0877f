"""Seeded uses of the preprocessing layers, which run on any backend.

As a script, under another backend: FOLDER. It writes its results there, with the predictions of
the models that it finds there, and its own models.
"""

import itertools
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

WORDS = [
    *(
        "cat",
        "Cat",
        "CAT!",
        "dog,",
        "it's",
        "[UNK]",
        "...",
        "a-b",
        "7",
        "x" * 70,
        "y" * 300,
    ),
    *("café", "CAFÉ", "cafe\u0301", "Straße", "İstanbul", "Привет", "привет!", "東京", "東京。"),
    *("مرحبا", "नमस्ते", "🙂", "¿qué?", "no\u00a0break", "wide\u3000space", "file\x1csep"),
]
LINE_BREAKERS = ["two\nlines", "cr\r", "nel\x85", "ls\u2028", "ff\x0c", ""]
VECTOR_MODES = ("one_hot", "multi_hot", "count", "tf_idf")


def words(seed, *shape):
    pool = np.array([*WORDS, "", " ", "two words", "nul\0inside"], object)
    return np.random.default_rng(seed).choice(pool, shape)


def texts(seed, count):
    random = np.random.default_rng(seed)
    spaces = [" ", "  ", "\t", "\n", "\r\n", "\x0b", "\x0c"]
    rows = [random.choice(WORDS, random.integers(9)) for _ in range(count)]
    return np.array([random.choice(spaces).join(row) for row in rows], object)


def integers(seed, *shape):
    pool = [
        *range(-9, 30),
        2**31,
        -(2**31) - 1,
        2**40,
        2**63 - 1,
        -(2**63),
        *range(0, 2**20, 2**15),
    ]
    return np.random.default_rng(seed).choice(pool, shape)


def table(seed, rows):
    random = np.random.default_rng(seed)
    return {
        "town": words(seed, rows),
        "name": words(seed + 1, rows),
        "rooms": random.integers(1, 7, rows),
        "code": random.integers(-(10**6), 10**6, rows),
        "area": random.normal(90, 30, rows).astype("float32"),
        "age": random.gamma(2, 20, rows).astype("float32"),
    }


def plain(result):
    return np.asarray(keras.ops.convert_to_numpy(result))


def lookups():
    kinds = [(layers.StringLookup, words, "", {}), (layers.IntegerLookup, integers, 0, {})]
    kinds.append((layers.IntegerLookup, integers, 3, {"oov_method": "farmhash"}))
    for (kind, make, mask, more), mode in itertools.product(kinds, ("int", *VECTOR_MODES)):
        salt = {"salt": [7, 2**40]} if more or make is words else {}
        for number, options in enumerate(
            [
                {},
                {"mask_token": mask, "num_oov_indices": 3, "max_tokens": 12},
                {"num_oov_indices": 4, "max_tokens": 90, "pad_to_max_tokens": True, **salt},
            ]
        ):
            layer = kind(output_mode=mode, **options, **more)
            layer.adapt([make(1, 9, 3), make(1, 25), iter([make(1, 5, 2), make(2, 7, 2)])][number])
            shapes = [(), (1,), (40,), (9, 1), (9, 5), (3, 4, 2), (0, 2)]
            found = [
                plain(layer(np.asarray(make(3, *shape), make(0, 1).dtype))) for shape in shapes
            ]
            yield f"{kind.__name__} {more} {mode} {number}", [layer.get_vocabulary(), *found]
    for kind, make, mask, _ in kinds[:2]:
        layer = kind(invert=True, mask_token=mask, num_oov_indices=2)
        layer.adapt(make(1, 9))
        found = layer(np.arange(-2, 16).reshape(3, 6))
        yield f"{kind.__name__} inverted", [found.numpy() if make is words else plain(found) % 1024]


def vectorizations():
    choices = [
        {},
        {"output_sequence_length": 4, "max_tokens": 9},
        {"standardize": "lower", "ngrams": 2},
        {"standardize": "strip_punctuation", "ngrams": (3, 1), "output_sequence_length": 30},
        {"standardize": None, "split": "character", "output_sequence_length": 20},
        {"split": None},
        {"split": None, "output_mode": "one_hot"},
        {"split": None, "output_mode": "tf_idf"},
        {"output_mode": "multi_hot", "max_tokens": 60, "pad_to_max_tokens": True},
        {"output_mode": "count", "ngrams": 2},
        {"output_mode": "tf_idf"},
        {"output_mode": "tf_idf", "max_tokens": 11, "split": "character"},
    ]
    for options in choices:
        layer = layers.TextVectorization(**options)
        layer.adapt(texts(1, 12))
        given = [texts(2, 600), texts(3, 5)[:, None], np.array(["", " "], object), "the CAT!"]
        found = [plain(layer(each)) for each in given]
        yield f"TextVectorization {options}", [layer.get_vocabulary(), *found]


def hashes():
    for mode, salt in itertools.product(("int", *VECTOR_MODES[:3]), (None, 133, [5, 2**62])):
        bins = 2**31 - 1 if mode == "int" else 11
        for make, mask in ((words, None), (words, ""), (integers, None), (integers, 7)):
            layer = layers.Hashing(bins, mask, salt, mode)
            found = [plain(layer(make(4, *shape))) for shape in [(90,), (7, 1), (7, 3)]]
            yield f"Hashing {mode} {salt} {make.__name__} {mask!r}", found
    others = [np.array([1.9, -2.5, 3e9]), np.array([True, False])]
    yield "Hashing other dtypes", [plain(layers.Hashing(1000)(each)) for each in others]
    for mode, shape in itertools.product(("int", "one_hot"), [(60,), (60, 1)]):
        layer = layers.HashedCrossing(10**9 if mode == "int" else 7, mode)
        features = [words(5, *shape), integers(6, *shape), words(7, *shape)]
        yield f"HashedCrossing {mode} {shape}", [plain(layer(features[:n])) for n in (2, 3)]


def feature_space(output_mode="concat", data=None):
    features = {
        "town": "string_categorical",
        "name": "string_hashed",
        "age": "float_discretized",
        "rooms": "integer_categorical",
        "code": "integer_hashed",
        "area": "float_normalized",
    }
    crosses = [("town", "rooms"), ("age", "name")]
    space = keras.utils.FeatureSpace(features, output_mode, crosses, num_discretization_bins=6)
    space.adapt(table(1, 500) if data is None else data, verbose=0)
    return space


def numbers():
    values = np.random.default_rng(0).gamma(2, 20, (3000, 2)).astype("float32")
    for name, data in (("array", values), ("stream", iter(np.split(values, 10)))):
        (layer := layers.Discretization(num_bins=7)).adapt(data)
        yield f"Discretization {name}", [np.array(layer.bin_boundaries), plain(layer(values))]
    for mode in ("concat", "dict"):
        space, batch = feature_space(mode), table(2, 30)
        found = [space(batch), space({name: column[:1][0] for name, column in batch.items()})]
        yield f"FeatureSpace {mode}", [plain(each) for each in keras.tree.flatten(found)]


GROUPS = (lookups, vectorizations, hashes, numbers)
ROWS = table(3, 20)
MODEL_INPUTS = {
    **{name: column[:, None] for name, column in ROWS.items()},
    "note": texts(3, 20),
    "label": np.array([*LINE_BREAKERS, "plain"] * 3, object)[:20],
}


def model(with_line_breaks):
    """Return a model with every kind of layer, whose vocabularies are adapted or given."""
    space = feature_space()
    x = dict(space.get_inputs())
    x |= {name: keras.Input((), dtype="string", name=name) for name in ("note", "label")}
    (weighted := layers.TextVectorization(output_mode="tf_idf", ngrams=2)).adapt(texts(1, 30))
    weighted = weighted if with_line_breaks else layers.TextVectorization(output_mode="count")
    weighted.adapt(np.array([text.replace("\x1c", "") for text in texts(1, 30)], object))
    given = layers.TextVectorization(vocabulary=["cat", "東京"], output_sequence_length=3)
    labels = layers.StringLookup(output_mode="one_hot")
    labels.adapt(MODEL_INPUTS["label"] if with_line_breaks else ["plain", "é"])
    embedded = layers.Flatten()(layers.Embedding(4, 2)(given(x["note"])))
    parts = [space.get_encoded_features(), weighted(x["note"]), labels(x["label"]), embedded]
    return keras.Model(x, layers.Dense(3)(layers.Concatenate()(parts)))


if __name__ == "__main__":
    import tensorflow as tf

    folder = Path(sys.argv[1])
    results = {group.__name__: dict(group()) for group in GROUPS}
    tensors = {name: tf.constant(column) for name, column in MODEL_INPUTS.items()}
    results["ours"] = plain(keras.saving.load_model(folder / "ours.keras")(tensors))
    (theirs := model(with_line_breaks=False)).save(folder / "theirs.keras")
    results["theirs"] = plain(theirs(tensors))
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
