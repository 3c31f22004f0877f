"""Compiled kernels on disk. The cache is disposable: any fault in it only costs a compile."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from gingham.support.files import cache_directory, replacing

MOST_BYTES = 512 * 2**20
_DIGEST_BYTES = 32
_SUFFIX = ".kernel"
_TRIM_ODDS = 64  # One write in this many adds up the cache's size.


def _kernel_directory() -> Path:
    return cache_directory() / "kernels"


def _is_private(directory: Path) -> bool:
    """Entries are executable code, so nobody else may be able to write them."""
    if sys.platform == "win32":
        return True
    status = directory.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def cached(key: tuple[str, ...], build: Callable[[], bytes]) -> bytes:
    """Return what `build` gives. `key` holds all it depends on: source, compiler, device."""
    name = hashlib.sha256(repr(key).encode()).digest()
    path = _kernel_directory() / (name.hex() + _SUFFIX)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if _is_private(path.parent) and digest == hashlib.sha256(name + payload).digest():
            with contextlib.suppress(OSError):
                path.touch()
            return payload
    payload = build()
    with contextlib.suppress(OSError):
        _write(path, hashlib.sha256(name + payload).digest() + payload)
        if name[0] % _TRIM_ODDS == 0 or len(payload) > MOST_BYTES // 1024:
            trim(MOST_BYTES)
    return payload


def _write(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if _is_private(path.parent):
        with replacing(path, durable=False) as draft:  # The digest finds a damaged entry.
            draft.write_bytes(entry)
            draft.chmod(0o600)


def entries() -> list[tuple[Path, os.stat_result]]:
    """Return the entries, the most recently used first."""
    found = []
    for path in _kernel_directory().glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime)


def trim(most_bytes: int) -> None:
    total = 0
    for path, status in entries():
        total += max(status.st_size, 1)
        if total > most_bytes:
            path.unlink(missing_ok=True)
