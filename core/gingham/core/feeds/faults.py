"""How a fault in the caller's data is located and worded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.errors import GinghamError, OutOfRangeError

Index = tuple[int, ...]

_LONGEST_QUOTE = 60  # Enough to recognise a cell by, and a message stays a few lines.

UNNAMED_FIX = (
    "A separator at the end of each line gives such a column, and so does a saved index. Drop it, "
    "or for an index, read the file with index_col=0."
)


class FeedError(GinghamError, ValueError, TypeError):
    """Data given to gingham has no clear meaning as the numbers that were expected."""

    index: Index = ()


class IdError(FeedError, OutOfRangeError):
    """An id or a class label in the data is out of range."""


class FeedWarning(UserWarning):
    """Data given to gingham can be used, but is probably not what was meant."""


def quote(value: Any) -> str:
    """Return a short spelling of a user's value, with control characters escaped."""
    if isinstance(value, np.str_ | np.bytes_):
        value = value.item()
    text = repr(value) if isinstance(value, str | bytes) else repr(str(value))[1:-1]
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def listed(names: Sequence[Any]) -> str:
    """Return the names, or the first and last few."""
    quoted = [quote(name) for name in names]
    return ", ".join(quoted if len(quoted) <= 8 else [*quoted[:4], "...", *quoted[-3:]])


def is_unnamed(column: Any) -> bool:
    """Return whether pandas, Polars or PyArrow would call a column so for want of a name."""
    return bool(re.fullmatch(r"[Uu]nnamed: \d+|_duplicated_\d+|", str(column).strip()))


@dataclass(frozen=True)
class Source:
    """What the caller knows an array as, so that a position can be given in their terms."""

    name: str = "the data"
    columns: Sequence[Any] = ()
    """The names along the second axis; for a vector, its own name."""
    row_labels: Any = None
    """A table's index, mentioned where it differs from the position."""
    batch: int | None = None
    """Which batch of a stream this is."""
    first_row: int = 0
    """How many rows the stream gave before this batch."""

    def locate(self, index: Index) -> str:
        """Return, for example, "x, row 37, column 'price'"."""
        parts, rest = [self.name], index[1:]
        if self.batch is not None:
            parts.append(f"batch {self.batch}")
        if index:
            parts.append(f"row {index[0]}{self._label(index[0])}")
        if len(self.columns) == 1:
            parts.append(f"column {quote(self.columns[0])}")
            rest = rest if any(rest) else ()
        elif self.columns and rest:
            parts.append(f"column {quote(self.columns[rest[0]])}")
            rest = rest[1:]
        elif len(rest) == 1:
            parts.append(f"column {rest[0]}")
            rest = ()
        if rest:
            parts.append(f"position {list(rest)}")
        return ", ".join(parts)

    def fault(
        self,
        index: Index,
        found: str,
        expected: str,
        fix: str = "",
        kind: type[FeedError] = FeedError,
    ) -> FeedError:
        """Return the error for what was `found` at `index`."""
        message = f"In {self.locate(index)}: found {found}, but expected {expected}."
        error = kind(f"{message}\n{fix}" if fix else message)
        error.index = index
        return error

    def list_columns(self) -> str:
        """Return a sentence that names a table's columns, or the first and last few."""
        if len(self.columns) < 2:
            return ""
        sentence = f"Its columns are {listed(self.columns)}."
        unnamed = [name for name in self.columns if is_unnamed(name)]
        return f"{sentence} {quote(unnamed[0])} had no name. {UNNAMED_FIX}" if unnamed else sentence

    def _label(self, row: int) -> str:
        if self.first_row:
            return f" (row {self.first_row + row} of the stream)"
        if self.row_labels is None:
            return ""
        label = quote(self.row_labels[row])
        return "" if label == str(row) else f" (index {label})"


def index_of(position: int, shape: tuple[int, ...]) -> Index:
    """Return the index of the element at `position` in row-major order."""
    return tuple(int(part) for part in np.unravel_index(position, shape))


def first_index(flags: np.ndarray) -> Index:
    """Return the index of the first true element."""
    return index_of(int(np.argmax(flags)), np.shape(flags))
