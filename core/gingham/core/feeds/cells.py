"""Arrays of Python objects and of text: their numbers, or the first cell that is not one."""

import datetime
import math
import numbers
import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from gingham.core.feeds.faults import FeedError, Index, Source, index_of, quote

MISSING_FIX = "Fill in the missing values or drop their rows, as with fillna() or dropna()."
TIME_FIX = "Turn it into a number first, such as the days since a start date."

_MISSING_TYPES = {"NoneType", "NAType", "NaTType", "MaskedConstant"}
_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_BOOLS = (bool, np.bool_)
_INTEGERS = (*_BOOLS, numbers.Integral)
_PARSED = (*_INTEGERS, numbers.Real, Decimal, str, bytes)

_TRUTHS = {"true": True, "false": False}
_NUMBER = r"[-+]?\d[\d.,]*"
_TEXT_FIXES = {
    r"[-+]?[1-9]\d{0,2},\d{3}": 'Read the file with thousands="," or decimal=",", whichever it is.',
    r"[-+]?\d{1,3}(,\d{3})+(\.\d*)?": 'Read the file with thousands=",".',
    r"[-+]?\d{1,3}(\.\d{3})+,\d+": 'Read the file with decimal="," and thousands=".".',
    r"[-+]?\d*,\d+(e[-+]?\d+)?": 'Read the file with decimal=",".',
    r"[-+]?\d{1,3}([\s']\d{3})+([.,]\d*)?": "Name the digit separator with thousands= on reading.",
    r".*\d.*;.*": 'The columns were not split. Read the file with sep=";".',
    r".*\d.*\t.*": 'The columns were not split. Read the file with sep="\\t".',
    r"|[-?.]+|n/?a|#.*|null|none|missing": (
        f"If it marks a missing value, read the file with na_values. {MISSING_FIX}"
    ),
    rf"\({_NUMBER}\)|{_NUMBER}-|[\u2212\u2013]{_NUMBER}": "Write negatives with a plain leading -.",
    r"yes|no": "Map the two answers to 1 and 0.",
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}.*|\d\d?:\d\d.*": f"It looks like a date or time. {TIME_FIX}",
    rf"[$€£¥]\s*{_NUMBER}|{_NUMBER}\s*[$€£¥%]": "Remove the unit from the column.",
}
_OTHER_TEXT_FIX = (
    "Correct the cell, or if these are categories, encode them as numbers, "
    "as with pandas.factorize or keras.layers.StringLookup."
)


def is_row(cell: Any) -> bool:
    """Return whether a cell holds further cells."""
    if isinstance(cell, str | bytes):
        return False
    return isinstance(cell, Sequence) or len(getattr(cell, "shape", ())) > 0


def is_missing(cell: Any) -> bool:
    return type(cell).__name__ in _MISSING_TYPES


def text_fix(text: str) -> str:
    """Return the remedy for text that stands for a number or a gap, and nothing for a word."""
    text = text.strip().lower()[:200]
    return next((fix for pattern, fix in _TEXT_FIXES.items() if re.fullmatch(pattern, text)), "")


def numbers_of(cells: np.ndarray, source: Source) -> np.ndarray:
    """Return the cells as bool, int64, uint64 or float64, whichever holds them exactly."""
    flat = cells.astype(object, copy=False).ravel()
    types = set(map(type, flat))
    result = None
    if all(issubclass(kind, _PARSED) and not issubclass(kind, _TIMES) for kind in types):
        result = _convert_at_once(flat, types)
    if result is None:
        exact = np.empty(flat.shape, object)
        for position, cell in enumerate(flat):
            try:
                exact[position] = _number_of(cell)
            except (TypeError, ValueError, OverflowError):
                raise _refusal(cell, index_of(position, cells.shape), source) from None
        return numbers_of(exact.reshape(cells.shape), source)
    return result.reshape(cells.shape)


def require_text(cells: np.ndarray, source: Source) -> np.ndarray:
    """Return `cells` if every one is text."""
    if cells.dtype.kind not in "US":
        for position, cell in enumerate(cells.flat):
            if not isinstance(cell, str | bytes):
                missing = is_missing(cell) or cell != cell
                fix = MISSING_FIX if missing else ""
                raise source.fault(index_of(position, cells.shape), quote(cell), "text", fix)
    return cells


def ragged_fault(rows: Sequence[Any], source: Source) -> FeedError:
    """Return the error for the first row whose length differs from most others at its depth."""
    level: list[tuple[Index, Any]] = [((number,), row) for number, row in enumerate(rows)]
    while level:
        lengths = [len(row) if is_row(row) else None for _, row in level]
        usual = Counter(lengths).most_common(1)[0][0]
        for (index, row), length in zip(level, lengths, strict=True):
            if length != usual:
                found = quote(row) if length is None else f"length {length}"
                expected = "one number" if usual is None else f"length {usual}"
                fix = "Give every row the same length, as with keras.utils.pad_sequences."
                return source.fault(index, found, f"{expected} like the others", fix)
        level = [((*index, at), row[at]) for index, row in level for at in range(usual or 0)]
    return source.fault((), "rows that do not form an array", "rows of one shape")


def _convert_at_once(flat: np.ndarray, types: set[type]) -> np.ndarray | None:
    """Let NumPy convert every cell, or return None if some cell needs a closer look."""
    candidates = ["float64"]
    if types and all(issubclass(kind, _BOOLS) for kind in types):
        candidates = ["bool"]
    elif types and all(issubclass(kind, _INTEGERS) for kind in types):
        candidates = ["int64", "uint64", "float64"]
    for dtype in candidates:
        try:
            result = flat.astype(dtype)
        except (ValueError, OverflowError):
            continue
        overflowed = any(not isinstance(cell, float) for cell in flat[np.isinf(result)])
        return None if overflowed else result
    return None


def _number_of(cell: Any) -> int | float:
    """Return the Python number that a cell means, raising if there is none."""
    if type(cell) is float:
        return cell
    if is_missing(cell) or isinstance(cell, _TIMES) or is_row(cell):
        raise TypeError
    if hasattr(cell, "__array__"):
        cell = np.asarray(cell).item()
    if isinstance(cell, complex) and not cell.imag:
        return cell.real
    if isinstance(cell, str) and (truth := _TRUTHS.get(cell.strip().lower())) is not None:
        return truth
    number = float(cell)
    if math.isinf(number) and "inf" not in str(cell).lower():
        raise OverflowError
    return cell if isinstance(cell, int) else number


def _refusal(cell: Any, index: Index, source: Source) -> FeedError:
    found, fix = f"{quote(cell)} of type {type(cell).__name__}", ""
    if is_missing(cell):
        found, fix = f"a missing value ({quote(cell)})", MISSING_FIX
    elif isinstance(cell, _TIMES):
        found, fix = f"the date or time {quote(cell)}", TIME_FIX
    elif isinstance(cell, str | bytes):
        text = cell if isinstance(cell, str) else cell.decode("latin-1")
        found, fix = f"the text {quote(cell)}", text_fix(text) or _OTHER_TEXT_FIX
    elif isinstance(cell, numbers.Real | Decimal):
        return source.fault(index, quote(cell), "a number that float64 can hold")
    elif isinstance(cell, numbers.Complex):
        return complex_fault(cell, index, source)
    return source.fault(index, found, "a number", fix)


def complex_fault(cell: Any, index: Index, source: Source) -> FeedError:
    fix = "Pass the real and imaginary parts as separate features, or the magnitude."
    return source.fault(index, f"the complex number {quote(cell)}", "a real number", fix)
