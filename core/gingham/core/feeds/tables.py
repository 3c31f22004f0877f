"""What a table shows of the file that it was read from: stray lines, and empty rows and columns."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from gingham.core.feeds import cells, containers
from gingham.core.feeds.faults import (
    UNNAMED_FIX,
    FeedError,
    FeedWarning,
    Source,
    is_unnamed,
    listed,
    quote,
)
from gingham.errors import warn

Item = TypeVar("Item")

_MOST_TITLE_ROWS = 20
_SEPARATORS = ";\t|"
EMPTY_ROWS_FIX = 'A line of nothing but separators is read so. Drop it with dropna(how="all").'
_EMPTY_COLUMN_FIX = (
    "Fill it in or drop it. If each row but the header ends in a separator, pandas has moved the "
    "values one column to the left: read the file with index_col=False."
)


def require_split(table: Any, source: Source) -> None:
    """Refuse a table whose file was split at its decimal commas, and not at its separators.

    pandas makes an index of the fields that the header does not name, so the rest are numbers.
    """
    labels = source.row_labels
    if labels is None or not len(labels) or not isinstance(labels[0], str | tuple):
        return
    for separator in _SEPARATORS:
        is_in_names = not source.columns or any(separator in str(name) for name in source.columns)
        parts = labels[0] if isinstance(labels[0], tuple) else [labels[0]]
        is_in_index = any(
            re.search(rf"\d\s*[{separator}]|[{separator}]\s*-?\d", str(x)) for x in parts
        )
        if is_in_names and is_in_index and (source.columns or not table.size):
            found = f"the values {quote(labels[0])} in the index"
            raise replace(source, columns=()).fault(
                (), found, "a column for each value", _split_fix(separator)
            )


def _split_fix(separator: str) -> str:
    return (
        f"The columns were not split. Read the file with sep={quote(separator)}, and with "
        "decimal=',' if its numbers have decimal commas."
    )


def empty_rows(array: Any) -> np.ndarray:
    """Return the numbers of the rows that hold nothing but NaN."""
    if (
        not isinstance(array, np.ndarray)
        or array.dtype.kind != "f"
        or array.ndim not in (1, 2)
        or not array.size
    ):
        return np.arange(0)
    table = array.reshape(len(array), -1)
    suspects = np.flatnonzero(np.isnan(table[:, 0]))
    return suspects[np.isnan(table[suspects]).all(axis=1)]


def explained(error: FeedError, table: Any, source: Source) -> FeedError:
    """Return the error with its real cause, if that lies in how the table's file was laid out."""
    if not error.index or not len(source.columns):
        return error
    columns = [
        containers.cells_in(column, replace(source, columns=()))
        for column in containers.columns_of(table)
    ]
    if not columns or any(column.ndim != 1 for column in columns):
        return error
    cause = _cause(columns, source, error.index[0])
    return FeedError(f"{str(error).splitlines()[0]}\n{cause}") if cause else error


def read_by_name(
    table: Any, names: Iterable[str], source: Source, read: Callable[[str, Any], Item]
) -> dict[str, Item]:
    """Return `read(name, column)` for each name. A header may differ in case and outer spaces."""
    source = containers.describe(table, source)
    given = list(table) if isinstance(table, Mapping) else list(source.columns)
    loosely = {str(name).strip().casefold(): name for name in given}
    headers = {name: name if name in given else loosely.get(name.casefold()) for name in names}
    try:
        if missing := [name for name, header in headers.items() if header is None]:
            found, expected = f"the columns {listed(given)}", f"{listed(missing)} among them"
            error = replace(source, columns=()).fault((), found, expected)
            error.index = (0,) if len(table) else ()  # The first row may show why.
            raise error
        return {name: read(name, table[header]) for name, header in headers.items()}
    except FeedError as error:
        raise explained(error, table, source) from None


def _cause(columns: list[np.ndarray], source: Source, row: int) -> str:
    names = [str(name) for name in source.columns]
    found = [column[row] for column in columns]
    # pandas makes an index of the columns that the first line is too short to name.
    has_label = source.row_labels is not None and isinstance(source.row_labels[0], str | tuple)
    is_titled = 2 * sum(map(is_unnamed, names)) >= len(names) or (len(names) == 1 and has_label)
    if names[0].lower().startswith("sep="):
        separator = quote(names[0][4:5] or ",")
        return (
            "The file begins with a sep= line, which was taken for the column names. Read it with "
            f"skiprows=1 and sep={separator}."
        )
    for separator in _SEPARATORS:
        if any(separator in name for name in names) and any(separator in str(x) for x in found):
            return _split_fix(separator)
    if (header := _header_row(columns)) is not None and row <= header:
        if is_titled:
            return (
                f"Row {header} holds the column names, since a title above them was taken for the "
                f"header. Read the file with header={header + 1}, or skip the title with skiprows."
            )
        if list(source.columns) == list(range(len(names))) or names[0] == "column_1":
            return f"Row {header} holds the column names. Read the file with header={header}."
        if len(names) > 1:
            return (
                f"Row {header} is a second header row, of names or units. Read the file with "
                f"skiprows={list(range(1, header + 2))} to keep the first line's names, or with "
                f"header={header + 1} to keep this row's."
            )
    if [str(cell).strip() for cell in found] == names:
        return "This row repeats the header, as where files were joined. Drop the row."
    if len(found) > 1 and all(map(_is_blank, found)):
        return f"The whole row is empty. {EMPTY_ROWS_FIX}"
    for name, column in zip(names, columns, strict=True):
        if is_unnamed(name) and all(map(_is_blank, column)):
            return f"The whole column {quote(name)} is empty. {UNNAMED_FIX}"
    if row == len(columns[0]) - 1 and re.match(r"(grand )?total|sum\b", str(found[0]).lower()):
        return "The last row holds totals, not a sample. Read the file with skipfooter=1."
    return ""


def _header_row(columns: list[np.ndarray]) -> int | None:
    """Return the last row of words above the first that has a number, if numbers follow words."""
    header = None
    for row in range(min(len(columns[0]), _MOST_TITLE_ROWS)):
        found = [column[row] for column in columns]
        if any(map(_is_number, found)):
            is_over_numbers = header is not None and any(
                _is_word(column[header]) and _is_number(column[row]) for column in columns
            )
            return header if is_over_numbers else None
        if any(map(_is_word, found)):
            header = row
    return None


def _is_blank(cell: Any) -> bool:
    return cells.is_missing(cell) or cell != cell or not str(cell).strip()


def _is_number(cell: Any) -> bool:
    return not _is_blank(cell) and bool(re.fullmatch(r"[-+]?[.,]?\d[\d.,e+-]*", str(cell).strip()))


def _is_word(cell: Any) -> bool:
    return isinstance(cell, str) and not _is_number(cell) and not cells.text_fix(cell)


def warn_of_empty_column(array: Any, source: Source) -> None:
    if not source.columns or array.ndim != 2 or array.dtype.kind != "f" or not len(array):
        return
    for position in [] if source.batch else np.flatnonzero(np.isnan(array[0])):  # Once a stream.
        name = source.columns[int(position)]
        if (is_unnamed(name) or len(array) > 1) and np.isnan(array[:, position]).all():
            place = replace(source, columns=[name]).locate(())
            fix = UNNAMED_FIX if is_unnamed(name) else _EMPTY_COLUMN_FIX
            warn(f"In {place}: the whole column is empty (NaN).\n{fix}", FeedWarning)
            break
