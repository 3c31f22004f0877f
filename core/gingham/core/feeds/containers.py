"""Every container of numbers as a NumPy array, by its own library's conversion.

No library is imported here: a value can only belong to one that is already loaded.
"""

import math
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.feeds import cells
from gingham.core.feeds.faults import Index, Source, first_index, quote
from gingham.core.feeds.values import find

_STORED = frozenset(map(dtypes.numpy_dtype, dtypes.ALL))


def _is_a(value: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return any(isinstance(value, getattr(module, name, ())) for name in classes)


class SparseRows:
    """A SciPy sparse matrix that is made dense a few rows at a time."""

    ndim = 2

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix.tocsr()
        self.shape, self.dtype = matrix.shape, matrix.dtype
        self.size = math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        part = self.matrix[index]
        return part.toarray() if is_sparse(part) else part

    def first_gap(self, rows: range) -> Index | None:
        stored = self.matrix[rows.start : rows.stop].tocoo()
        gaps = np.flatnonzero(~np.isfinite(stored.data))
        return (
            (rows.start + int(stored.row[gaps[0]]), int(stored.col[gaps[0]])) if len(gaps) else None
        )


def is_sparse(value: Any) -> bool:
    return _is_a(value, "scipy.sparse", "sparray", "spmatrix")


def is_series(value: Any) -> bool:
    """Return whether `value` is one column of a pandas or Polars table."""
    return _is_a(value, "pandas", "Series") or _is_a(value, "polars", "Series")


def describe(value: Any, source: Source) -> Source:
    """Return `source` with the column names and row labels that `value` carries."""
    if isinstance(value, np.ndarray):
        return replace(source, columns=value.dtype.names) if value.dtype.names else source
    if _is_a(value, "pandas", "DataFrame", "Series"):
        source = replace(source, row_labels=value.index)
    if is_series(value):
        return source if value.name in (None, "") else replace(source, columns=[value.name])
    if _is_a(value, "pandas", "DataFrame") or _is_a(value, "polars", "DataFrame"):
        return replace(source, columns=list(value.columns))
    if _is_a(value, "pyarrow", "Table", "RecordBatch"):
        return replace(source, columns=value.column_names)
    return source


def numbers_in(value: Any, source: Source) -> np.ndarray:
    """Return the real numbers in `value`, in whichever dtype holds them, copying only if needed."""
    if not _is_uniform(value) and (columns := columns_of(value)):
        return _join(columns, source)
    array = cells_in(value, source)
    kind = array.dtype.kind
    if kind in "biuf" or array.dtype in _STORED:
        return array
    if kind == "c":
        if (index := find(array, lambda block: block.imag != 0)) is not None:
            raise cells.complex_fault(array[index], index, source)
        return array.real
    if kind in "Mm" and array.size:
        index = (0,) * array.ndim
        found = f"the date or time {quote(array[index])}"
        raise source.fault(index, found, "a number", cells.TIME_FIX)
    return cells.numbers_of(array, source)


def cells_in(value: Any, source: Source) -> np.ndarray:
    """Return `value` as a plain array of any dtype, with rows held in cells stacked."""
    array = _unwrap(value, source)
    if array.dtype == object and array.ndim and array.size and cells.is_row(array.flat[0]):
        return _stack(array.tolist(), source)
    return array


def _unwrap(value: Any, source: Source) -> np.ndarray:
    if _is_a(value, "numpy.ma", "MaskedArray") and np.ma.is_masked(value):
        index = first_index(np.ma.getmaskarray(value))
        fix = "Say what masked entries stand for, as with x.filled(0)."
        raise source.fault(index, "a masked entry", "a number", fix)
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if isinstance(value, list | tuple):
        return _stack(value, source)
    if _is_a(value, "pandas", "Series", "Index") or _is_a(
        value, "pandas.api.extensions", "ExtensionArray"
    ):
        gaps = not isinstance(value.dtype, np.dtype) and value.isna().any()
        return value.to_numpy(dtype=object) if gaps else value.to_numpy()
    if _is_a(value, "polars", "Series"):
        gaps = value.null_count() or value.dtype.is_nested()
        return _stack(value.to_list(), source) if gaps else value.to_numpy()
    if _is_a(value, "pyarrow", "Array", "ChunkedArray"):
        gaps = value.null_count or value.type.num_fields
        return _stack(value.to_pylist(), source) if gaps else np.asarray(value)
    if _is_a(value, "torch", "Tensor"):
        if str(value.dtype) == "torch.bfloat16":
            return value.float().numpy(force=True).astype(dtypes.numpy_dtype("bfloat16"))
        return value.to_dense().numpy(force=True)
    if is_sparse(value):
        return value.toarray()
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def _stack(rows: Any, source: Source) -> np.ndarray:
    if any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, rows))):
        return _unwrap(np.ma.stack(rows), source)
    try:
        array = np.asarray(rows)
    except ValueError:
        raise cells.ragged_fault(rows, source) from None
    # NumPy spells every number as text if one cell is text.
    return np.array(rows, object) if array.dtype.kind in "US" else array


def columns_of(value: Any) -> list[Any]:
    """Return the columns of a table, and none for anything else."""
    if isinstance(value, np.ndarray):
        return [value[name] for name in value.dtype.names or ()]
    if _is_a(value, "pandas", "DataFrame"):
        return [column for _, column in value.items()]
    if _is_a(value, "polars", "DataFrame"):
        return value.get_columns()
    return value.columns if _is_a(value, "pyarrow", "Table", "RecordBatch") else []


def _is_uniform(value: Any) -> bool:
    """Return whether `value` is a table that need not be converted a column at a time."""
    return (
        _is_a(value, "pandas", "DataFrame")
        and len(kinds := set(value.dtypes)) == 1
        and kinds <= _STORED
    )


def _join(columns: list[Any], source: Source) -> np.ndarray:
    parts = [
        numbers_in(column, replace(source, columns=[name]))
        for name, column in zip(source.columns, columns, strict=True)
    ]
    for name, part in zip(source.columns, parts, strict=True):
        if part.shape != parts[0].shape:
            found, expected = f"shape {part.shape}", f"{parts[0].shape} like the first column"
            raise replace(source, columns=[name]).fault((), found, expected)
    return np.stack(parts, axis=1)
