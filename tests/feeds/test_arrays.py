"""The conversions and checks, without Keras."""

import datetime
import io
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feeds.containers import CONTAINERS
from gingham.core import dtypes
from gingham.core.feeds import FeedError, IdRange, Source, check, to_array

NUMERIC = ("bool", *dtypes.INTEGERS, "float16", "float32", "float64")
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@seeded
@given(
    container=st.sampled_from(sorted(CONTAINERS)),
    held=st.sampled_from(NUMERIC),
    wanted=st.sampled_from([None, *NUMERIC[1:], "bfloat16"]),
    shape=st.tuples(st.integers(1, 5), st.integers(1, 4)),
    seed=st.integers(0, 99),
)
def test_every_container_gives_the_clean_array(container, held, wanted, shape, seed):
    clean = np.random.default_rng(seed).integers(0, 100, shape).astype(held)
    value = CONTAINERS[container](clean)
    for result in (to_array(value, wanted), check(value, Source(), wanted).take(...)):
        assert type(result) is np.ndarray and result.dtype.isnative
        np.testing.assert_array_equal(result.astype("float64"), clean.astype("float64"))
    assert wanted is None or to_array(value, wanted).dtype.name == wanted


@seeded
@given(
    container=st.sampled_from(sorted(CONTAINERS)),
    fault=st.sampled_from(
        [(1e300, "float32"), (2.0**31, "int32"), (2.5, "int32"), (-1.0, "uint8")]
    ),
    row=st.integers(0, 6),
    column=st.integers(0, 2),
)
def test_a_value_that_does_not_fit_is_located_in_every_container(container, fault, row, column):
    data = np.ones((7, 3))
    data[row, column], dtype = fault
    with pytest.raises(FeedError, match=f"x, row {row}, column '?c?{column}'?: .* fit {dtype}"):
        check(CONTAINERS[container](data), Source("x"), dtype)


def test_clean_arrays_are_not_copied():
    array = np.ones((4, 3), "float32")
    assert to_array(array) is array
    assert np.shares_memory(check(array, Source()).take(slice(1, 3)), array)
    assert check(wide := np.ones((4, 3)), Source()).array is wide


def test_only_model_inputs_refuse_fractions():
    assert to_array([1.9, -1.9], "int32").tolist() == [1, -1]


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        (None, "missing value"),
        (pd.NA, "missing value"),
        (pd.NaT, "missing value"),
        (np.ma.masked, "missing value"),
        ("C", "the text 'C'.*\n.*encode them"),
        (b"C", "the text b'C'"),
        ("1,5", '\n.*decimal=","'),
        ("1.234,5", '\n.*decimal="," and thousands="."'),
        ("1,234.5", '\n.*thousands=","'),
        ("1,234", "\n.*whichever"),
        ("1;2", '\n.*sep=";"'),
        ("?", "\n.*na_values"),
        ("#DIV/0!", "\n.*na_values"),
        ("(7.5)", "\n.*leading -"),
        ("12%", "\n.*unit"),
        ("2024-01-31", "\n.*date"),
        ("\x1b[31m" + "a" * 500, r"'\\x1b\[31ma+\.\.\., but"),
        (datetime.date(2024, 1, 31), "date or time"),
        (np.datetime64("2024"), "date or time"),
        (np.timedelta64(3, "s"), "date or time"),
        (1 + 2j, "complex"),
        (np.complex64(1 + 2j), "complex"),
        (Decimal("1e400"), "float64 can hold"),
        (Fraction(10**400), "float64 can hold"),
        (10**400, "float64 can hold"),
        ("1e400", "1e400"),
        ({1}, "type set"),
        ([1.0], "type list"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_cell_that_is_not_a_number_is_named(cell, words):
    cells = np.full((5, 3), 1.0, object)
    cells[3].__setitem__(slice(2, 3), np.fromiter([cell], object))
    with pytest.raises(FeedError, match=f"In x, row 3, column 2: .*{words}"):
        to_array(cells, name="x")


def test_cells_of_many_types_keep_their_values():
    cells = [" True", 2, Decimal("0.5"), Fraction(1, 4), " 1.5 ", np.float16(3), 4 + 0j, "inf"]
    assert to_array(np.array(cells, object)).tolist() == [1, 2, 0.5, 0.25, 1.5, 3, 4, np.inf]
    assert to_array(np.array([2**63 + 1, 1], object), "uint64").tolist() == [2**63 + 1, 1]


def test_the_one_label_is_found_in_a_column_that_pandas_read_as_text():
    table = pd.read_csv(io.StringIO("id,age,port\na,1,0\nb,2,1\nc,3,C\n"), index_col="id")
    with pytest.raises(FeedError, match=r"row 2 \(index 'c'\), column 'port': found the text 'C'"):
        to_array(table)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"a": [1, 2], "b": pd.array([1, None], "Int64")}),
        pd.DataFrame({"a": [1, 2], "b": pd.array([1.0, None], "float64[pyarrow]")}),
        pl.DataFrame({"a": [1, 2], "b": [1.0, None]}),
        pa.table({"a": [1, 2], "b": [1, None]}),
    ],
)
def test_a_null_is_not_turned_into_nan(table):
    with pytest.raises(FeedError, match="row 1, column 'b': found a missing value"):
        to_array(table)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ([[1, 2], [3], [4, 5]], "row 1: found length 1, but expected length 2"),
        ([[[1], [2]], [[3], [4, 5]]], "row 1, column 1: found length 2"),
        (pd.Series([np.ones(2), np.ones(2), np.ones(3)]), "row 2: found length 3"),
        (np.ma.array([[1, 2]], mask=[[0, 1]]), "row 0, column 1: found a masked entry"),
        ([np.ma.array([1, 2], mask=[0, 1])], "row 0, column 1: found a masked entry"),
        (np.array([1, 2j]), "row 1: found the complex number"),
        (np.array([1, 2**40]), "row 1: found 1099511627776"),
        (pd.DataFrame({"when": pd.date_range("2020", periods=2, tz="UTC")}), "'when'.* date"),
    ],
)
def test_meaning_is_never_dropped(value, words):
    with pytest.raises(FeedError, match=words):
        to_array(value)


def test_scans_count_rows_across_blocks():
    ids = np.zeros((3000, 100), "int32")
    ids[2999, 7], ids[5, 5] = 10, -1
    with pytest.raises(IndexError, match=r"row 2999, column 7: found 10, .* from 0 to 9"):
        check(ids, Source()).require_ids(IdRange(10, ignored=(-1,)))
    assert check(np.where(ids == 10, np.nan, 0), Source()).first_gap(range(9, 3000)) == (2999, 7)


def test_feeds_load_no_table_library_and_no_keras():
    script = (
        "import sys, gingham.core.feeds; gingham.core.feeds.to_array([[1, '2']]);"
        "assert not {'keras', 'pandas', 'polars', 'pyarrow', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
