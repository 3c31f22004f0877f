"""Run a generator in another process, so that a crash or a hang in it costs only its own result."""

from __future__ import annotations

import contextlib
import importlib
import json
import logging
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from gingham.core.devices.discovery import describe
from gingham.errors import GinghamError

_CHILD = f"from {__name__} import serve; serve()"
_LOOK_SECONDS = 0.05  # Between looks at the child's record: a spinner's pace.
_WINDOWS_FAULTS = {
    0xC0000005: "Access violation",
    0xC000001D: "Illegal instruction",
    0xC0000094: "Integer division by zero",
    0xC00000FD: "Stack overflow",
    0xC0000409: "Aborted",
}


@dataclass(frozen=True)
class Account:
    """What a generator yielded, and if it did not finish, why not."""

    items: list[Any]
    failure: str | None
    died: bool = False  # It crashed or hung, and did not just raise.


def isolated(
    generator: Callable[..., Iterator[Any]],
    *arguments: Any,
    seconds: float | None = None,
    environment: Mapping[str, str] | None = None,
    watch: Callable[[Any], object] | None = None,
) -> Account:
    """Run a module's generator function. Its arguments and what it yields travel as JSON.

    It has `seconds` for each item. If `watch` is given, that is called with each item as it comes,
    and gingham's warnings are passed on.
    """
    with tempfile.TemporaryDirectory(prefix="gingham-", ignore_cleanup_errors=True) as folder:
        # Files, since drivers print on standard output, and what they start can hold a pipe open.
        call, record, log = (Path(folder, name) for name in ("call", "record", "log"))
        call.write_text(json.dumps([generator.__module__, generator.__name__, arguments]))
        search_path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        items: list[Any] = []
        with log.open("wb") as output, record.open("w+b") as lines:
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD, call, record],
                env={**os.environ, **search_path, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            try:
                for kind, content in _entries(child, lines, seconds or math.inf):
                    if kind == "end":
                        return Account(items, content)
                    if kind == "item":
                        items.append(content)
                    if watch:
                        (watch if kind == "item" else logging.getLogger("gingham").warning)(content)
                if child.returncode is None:
                    return Account(items, f"no answer in {seconds:g} seconds", died=True)
            finally:
                child.kill()
                child.wait()
        printed = log.read_text(encoding="utf-8", errors="replace")
        return Account(items, _ending(child.returncode, printed), died=True)


def _entries(child: subprocess.Popen[bytes], record: IO[bytes], seconds: float) -> Iterator[Any]:
    """Yield what a child records, until it ends or has been silent for `seconds`."""
    unread, silence = b"", 0.0
    while child.returncode is None and silence < seconds:
        start = time.monotonic()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_LOOK_SECONDS)
        *lines, unread = (unread + record.read()).split(b"\n")
        # Time for which the whole job stood still, as after Ctrl-Z, is not the child's silence.
        silence = 0.0 if lines else silence + min(time.monotonic() - start, 1.0)
        yield from map(json.loads, lines)


def _ending(status: int, log: str) -> str:
    """Say how a process ended that left no word of its own."""
    cause = signal.strsignal(-status) if status < 0 else _WINDOWS_FAULTS.get(status)
    last_line = log.strip().rpartition("\n")[2][:200]
    printed = f" after printing: {last_line}" if last_line else ""
    return f"it crashed ({cause or f'exit status {status}'}){printed}"


class _Record(logging.Handler):
    def __init__(self, file: IO[str]) -> None:
        super().__init__(logging.WARNING)
        self._file = file

    def add(self, kind: str, content: Any) -> None:
        self._file.write(json.dumps([kind, content]) + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.add("warning", record.getMessage())


def serve() -> None:
    call, path = sys.argv[1:]
    module, name, arguments = json.loads(Path(call).read_text())
    with open(path, "a", buffering=1) as file:
        record, failure = _Record(file), None
        logging.getLogger("gingham").addHandler(record)
        try:
            for item in getattr(importlib.import_module(module), name)(*arguments):
                record.add("item", item)
        except Exception as error:
            failure = str(error) if isinstance(error, GinghamError) else describe(error)
        record.add("end", failure)
    os._exit(0)  # The answer is in, and drivers have been known to hang while they unload.
