"""Where gingham keeps what it can make again, and how it replaces a file."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import platformdirs


def cache_directory() -> Path:
    chosen = os.environ.get("GINGHAM_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("gingham")


def name_for(key: object) -> str:
    """Return a file name that stands for some plain data."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def replace_text(path: Path, text: str) -> None:
    """Write a file whole or not at all. A link stays a link, and its target is replaced."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
