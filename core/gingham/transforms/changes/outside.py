"""Notice that the user's code reads what no place holds, such as a clock or a file.

Two traces in a row are alike if it uses the hour, or a coin that fell the same way twice.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from gingham.errors import OWN_PACKAGES
from gingham.transforms.changes.libraries import is_users, package_of

_CLOCKS = ("time", "monotonic", "perf_counter", "time_ns", "monotonic_ns", "perf_counter_ns")
_CALENDARS = ("localtime", "gmtime", "strftime", "datetime.now", "datetime.utcnow")
# By the names of native functions. Libraries call these for their own ends, as for logs.
_IF_CALLED_DIRECTLY = {
    **dict.fromkeys((*_CLOCKS, *_CALENDARS, "date.today", "datetime.today"), "reads a clock"),
    **dict.fromkeys(("globals", "eval"), "looks names up with globals() or eval()"),
}
_THROUGH_LIBRARIES = {"open": "opens a file", "urandom": "draws from a new random generator"}
_NAMES = re.compile(r"globals|eval|open|load|loadtxt|genfromtxt|fromfile|imread|read_\w+")


def may_be_read_by(names: Iterable[str]) -> bool:
    """Whether code with these names is worth `noticing`. Clocks are known by their modules."""
    return any(map(_NAMES.fullmatch, names))


@contextlib.contextmanager
def noticing(is_needed: bool) -> Iterator[list[str]]:
    """Give a list of what this thread reads in the block, which runs a few times slower."""
    readings: list[str] = []

    def notice(frame: FrameType, event: str, callee: Any) -> None:
        if event == "c_call" and (reading := _reading(frame, callee.__qualname__)):
            readings.append(reading)

    if not is_needed or sys.getprofile() is not None:  # A native profiler could not be put back.
        yield readings
        return
    sys.setprofile(notice)
    try:
        yield readings
    finally:
        sys.setprofile(None)


def _reading(frame: FrameType, callee: str) -> str | None:
    if callee in _THROUGH_LIBRARIES:
        while frame.f_back and _is_go_between(frame) and not _reseeds(frame, callee):
            frame = frame.f_back
    what = _THROUGH_LIBRARIES.get(callee) or _IF_CALLED_DIRECTLY.get(callee)
    if what is None or not _is_script(frame) or _reseeds(frame, callee):
        return None
    return f"{what} in {frame.f_code.co_name}"


def _is_script(frame: FrameType) -> bool:
    """Not an installed package, such as a notebook's, which reads a clock in order to print."""
    return is_users(frame.f_globals.get("__name__")) and "-packages" not in frame.f_code.co_filename


def _is_go_between(frame: FrameType) -> bool:
    package = package_of(frame.f_globals.get("__name__"))
    return not is_users(package) and package not in OWN_PACKAGES


def _reseeds(frame: FrameType, callee: str) -> bool:
    """`RandomState(0)` takes a seed from the system, and then replaces it."""
    return callee == "urandom" and "RandomState" in frame.f_code.co_names
