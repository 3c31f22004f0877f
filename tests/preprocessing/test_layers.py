"""Text, lookups and `adapt` on their own. The values written here are TensorFlow's."""

import collections
import copy
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import gingham
from gingham.core.feeds import FeedError
from preprocessing import scenarios

TOWNS = ["Oslo", "Lima", "Oslo", "Pune", "Köln", "Lima", "Oslo"]


@pytest.mark.full
def test_tensorflow_is_never_imported(tmp_path):
    script = """
import sys, keras
from preprocessing import scenarios
for group in scenarios.GROUPS:
    next(group())
scenarios.model(with_line_breaks=True).save(sys.argv[1])
keras.saving.load_model(sys.argv[1]).predict(scenarios.MODEL_INPUTS, verbose=0)
assert "tensorflow" not in sys.modules
"""
    tests = scenarios.__file__.rpartition("preprocessing")[0]
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.keras"], check=True, cwd=tests)


@pytest.mark.parametrize(
    "hold",
    [
        *(list, np.array, pd.Series, pl.Series, pa.array, pd.Categorical),
        lambda towns: pd.DataFrame({"town": towns}),
        lambda towns: np.array(towns, np.dtypes.StringDType()),
        lambda towns: [town.encode() for town in towns],
        lambda towns: [town.encode() if number % 2 else town for number, town in enumerate(towns)],
    ],
)
def test_every_container_gives_one_vocabulary(hold):
    (lookup := layers.StringLookup()).adapt(hold(TOWNS))
    assert lookup.get_vocabulary() == ["[UNK]", "Oslo", "Lima", "Pune", "Köln"]
    assert_array_equal(np.ravel(lookup(hold(TOWNS))), [1, 2, 1, 3, 4, 2, 1])


def test_a_stream_is_read_for_its_steps_and_its_targets_are_left_out():
    stream = ((np.array([town]), np.zeros(1)) for town in TOWNS)
    (lookup := layers.StringLookup()).adapt(stream, steps=3)
    assert lookup.get_vocabulary() == ["[UNK]", "Oslo", "Lima"]
    assert next(stream)[0] == "Pune"


def test_faults_are_located_and_leave_the_vocabulary():
    (lookup := layers.StringLookup(num_oov_indices=0, name="towns")).adapt(TOWNS)
    with pytest.raises(FeedError, match=r"'towns', row 1, column 'town': found nan.*\n.*fillna"):
        lookup.adapt(pd.Series(["Rome", None], name="town"))
    with pytest.raises(FeedError, match="row 1: found 'Rome', but expected a token of the vocab"):
        lookup(["Oslo", "Rome"])
    with pytest.raises(FeedError, match=r"row 1.*found nan"):
        layers.IntegerLookup().adapt(pd.Series([1, None]))
    assert lookup.vocabulary_size() == 4


@pytest.mark.parametrize("size", [1, 300, 70_000])
def test_integers_are_found_however_they_collide(size):
    random = np.random.default_rng(size)
    pool = np.unique([random.integers(-(2**63), 2**63, size), np.arange(1, size + 1) << 32])
    vocabulary = random.permutation(pool)[:size]
    ids = {token: number for number, token in enumerate(vocabulary.tolist(), 1)}
    wanted = random.choice([*pool, 0], 100_000)
    found = layers.IntegerLookup(vocabulary=vocabulary)(wanted)
    assert_array_equal(found, [ids.get(token, 0) for token in wanted.tolist()])


def test_hashes():
    letters = np.array(list("ABCDE"))
    assert_array_equal(layers.Hashing(3)(letters), [1, 0, 1, 1, 2])
    assert_array_equal(layers.Hashing(3, salt=[133, 137])(letters), [1, 2, 1, 0, 2])
    features = np.array(list("ABABA")), np.array([101, 101, 101, 102, 102])
    assert_array_equal(layers.HashedCrossing(5)(features), [1, 4, 1, 1, 3])


@pytest.mark.parametrize("mode", ["int", *scenarios.VECTOR_MODES])
def test_integers_are_looked_up_inside_a_compiled_function(mode):
    data = np.random.default_rng(0).integers(0, 9, (6, 3)).astype("int32")
    (lookup := layers.IntegerLookup(5, 2, mask_token=0, output_mode=mode)).adapt(data)
    hashing, crossing = layers.Hashing(7), layers.HashedCrossing(4, "one_hot")

    def function(x):
        return lookup(x + 1), hashing(x), crossing([x[:, 0], x[:, 1]]), lookup(x)

    for found, expected in zip(gingham.jit(function)(data), function(data), strict=True):
        assert_allclose(found, expected, rtol=1e-6)


def test_functions_for_standardizing_and_splitting_get_arrays():
    layer = layers.TextVectorization(
        standardize=np.strings.lower, split=lambda texts: np.char.split(texts, "|")
    )
    layer.adapt(np.array(["É|b c", "B C"], object))
    assert layer.get_vocabulary() == ["", "[UNK]", "b c", "é"]
    assert_array_equal(layer(["x|é", "É"]), [[1, 3], [3, 0]])


def test_a_vocabulary_file_as_windows_saves_it(tmp_path):
    (path := tmp_path / "towns.txt").write_bytes("Köln\r\nOslo\r\n".encode("utf-8-sig"))
    assert_array_equal(layers.StringLookup(vocabulary=str(path))(["Köln", "Oslo"]), [1, 2])


@pytest.mark.parametrize("token", scenarios.LINE_BREAKERS)
@pytest.mark.parametrize("options", [{}, {"output_mode": "tf_idf", "pad_to_max_tokens": True}])
def test_any_token_survives_saving(token, options):
    (lookup := layers.StringLookup(6, **options)).adapt(["b", "b", "é", "é", token])
    assert copy.deepcopy(lookup).get_vocabulary() == ["[UNK]", "é", "b", token]
    assert_array_equal(copy.deepcopy(lookup)([[token, "b"]]), lookup([[token, "b"]]))


def test_a_vocabulary_from_a_table_is_saved():
    lookup = layers.StringLookup(vocabulary=pd.Series(TOWNS).unique())
    assert copy.deepcopy(lookup).get_vocabulary()[1:] == ["Oslo", "Lima", "Pune", "Köln"]


@pytest.mark.parametrize("hold", [np.asarray, pd.DataFrame, lambda x: iter(np.split(x, 7))])
def test_normalization_is_right_on_millions_of_rows(hold):
    x = np.random.default_rng(0).standard_normal((2_100_000, 2), "float32") + np.float32(1000)
    (layer := layers.Normalization()).adapt(hold(x))
    assert_allclose(layer.mean[0], x.mean(0, "float64"), rtol=1e-7)
    assert_allclose(layer.variance[0], x.var(0, "float64"), rtol=1e-6)


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (1, 2)])
def test_normalization_on_any_axes_passes_over_missing_values(axis):
    x = np.random.default_rng(0).normal(5, 2, (900, 3, 70))
    x[x > 8] = np.nan
    (layer := layers.Normalization(axis)).adapt(x)
    assert_allclose(layer.mean, np.nanmean(x, layer._reduce_axis, keepdims=True), rtol=1e-6)
    assert_allclose(layer.variance, np.nanvar(x, layer._reduce_axis, keepdims=True), rtol=1e-6)


def test_numbers_that_cannot_be_adapted_to():
    for column, message in [
        ([1, np.inf], "row 1, column 'b': found inf"),
        ([np.nan, np.nan], "'b'"),
        (["1,5", "2,5"], 'decimal=","'),
    ]:
        with pytest.raises(FeedError, match=message):
            layers.Normalization().adapt(pd.DataFrame({"a": [1, 2], "b": column}))


def test_discretization_takes_lists_and_tables_with_gaps():
    values = np.arange(1000.0)
    (plain := layers.Discretization(num_bins=4)).adapt(values)
    for data in (values.tolist(), pd.DataFrame({"a": [*values, *[np.nan] * 400]})):
        (layer := layers.Discretization(num_bins=4)).adapt(data)
        assert layer.bin_boundaries == plain.bin_boundaries == pytest.approx([249, 499, 749])


def test_a_feature_space_takes_tables_and_streams():
    columns, space = scenarios.table(1, 500), scenarios.feature_space()
    frame, expected = pd.DataFrame({**columns, "unused": None}), space(columns)
    batches = ((frame[at : at + 32], None) for at in range(0, 500, 32))
    for data in (frame, batches, iter(frame.to_dict("records"))):
        assert_allclose(scenarios.feature_space(data=data)(frame), expected, atol=1e-6)
    assert_allclose(copy.deepcopy(space)(pl.DataFrame(frame[list(columns)])), expected)
    with pytest.raises(FeedError, match="expected 'town' among them"):
        space(frame.drop(columns="town"))
    frame.loc[7, "town"] = None
    with pytest.raises(FeedError, match="row 7, column 'town': found nan"):
        space(frame)


def test_a_float64_layer_adapts_in_float64():
    x = 1e9 + np.arange(6.0).reshape(3, 2) / 8
    (layer := layers.Normalization(dtype="float64")).adapt(x)
    assert_array_equal(layer.mean[0], x.mean(0))


def test_ids_of_64_bits_are_inverted_whole():
    lookup = layers.IntegerLookup(vocabulary=[-(2**63), 5], invert=True)
    assert_array_equal(lookup(np.array([1, 2, 0])), [-(2**63), 5, -1])


@pytest.mark.parametrize(("longest", "odd"), [(3, b"b"), (9, b"\0"), (24, b"b"), (150, b"b")])
def test_many_strings_are_counted_and_found_as_a_dict_would(longest, odd):
    """Few letters make tokens that share their heads, or differ only in a NUL at the end."""
    random = np.random.default_rng(longest)
    letters = np.array([b"a", odd, b"\xff", "é".encode()], object)
    sizes = random.integers(1, longest, 3000)
    pool = [b"a" * (size // 2) + b"".join(random.choice(letters, size % 5 + 1)) for size in sizes]
    pool = np.array([*pool, *[token[::-1] for token in pool], b"a" * 500], object)
    seen, wanted = random.choice(pool[::2], 40_000), random.choice(pool, 20_000)
    counts = collections.Counter(seen)
    ranked = sorted(counts, key=lambda token: (counts[token], token), reverse=True)
    ids = {token: number for number, token in enumerate(ranked, 2)}
    expected = [ids.get(token, 1) for token in wanted]

    (lookup := layers.StringLookup(mask_token="")).adapt(seen)
    assert_array_equal(lookup(wanted), expected)
    words = layers.TextVectorization(standardize=None)
    words.adapt(np.array([b" \t".join(row) for row in seen.reshape(-1, 8)], object))
    texts = np.array([b"\n".join(row) for row in wanted.reshape(-1, 4)], object)
    assert_array_equal(np.ravel(words(texts)), expected)
