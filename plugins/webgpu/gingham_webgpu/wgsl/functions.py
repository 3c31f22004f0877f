"""The functions in `functions.wgsl`, of which a kernel gets only those that it needs."""

from __future__ import annotations

import functools
import re
from importlib import resources

_CALL = re.compile(r"\b(\w+)\(")


def source() -> str:
    return resources.files(__package__).joinpath("functions.wgsl").read_text(encoding="utf-8")


@functools.cache
def _definitions() -> dict[str, str]:
    bodies = re.sub(r"\s*//.*", "", source()).split("\nfn ")[1:]
    return {body.partition("(")[0]: f"fn {body.strip()}" for body in bodies}


def called_by(text: str) -> list[str]:
    """Return the definitions of the functions that a text calls, directly or not."""
    known, found, unread = _definitions(), dict[str, str](), [text]
    while unread:
        for name in sorted({*_CALL.findall(unread.pop())} & known.keys() - found.keys()):
            found[name] = known[name]
            unread.append(known[name])
    return list(found.values())
