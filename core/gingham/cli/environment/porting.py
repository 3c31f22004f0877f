"""Under `gingham run`, the error of a script written for Keras 2 gains its Keras 3 spelling."""

from __future__ import annotations

import re
import sys
import tomllib
from importlib import resources
from typing import Any

_MISSING_NAMES = (
    r"No module named '(?P<module>[\w.]+)'",
    r"cannot import name '(?P<name>\w+)' from '(?P<module>[\w.]+)'",
    r"module '(?P<module>[\w.]+)' has no attribute '(?P<name>\w+)'",
)


def _changes() -> list[dict[str, Any]]:
    text = resources.files(__package__).joinpath("porting.toml").read_text("utf-8")
    return tomllib.loads(text)["change"]


def advice_for(error: BaseException) -> str | None:
    """Return one line if the error is one that a PlaidML-era script meets."""
    message = _plain(str(error))
    for change in _changes():
        if found := re.search(change["error"], message, re.DOTALL):
            name = found.groupdict().get("name") or message.rpartition(".")[2]
            if "renamed" in change and name not in change["renamed"] and not _is_an_op(name):
                return None
            old, new = _spellings(change, name)
            return f"gingham: in place of {old}, write {new}. See docs/plaidml.md."
    return None


def _plain(message: str) -> str:
    for pattern in _MISSING_NAMES:
        if found := re.search(pattern, message):
            return "no " + ".".join(filter(None, map(found.groupdict().get, ("module", "name"))))
    return message


def _is_an_op(name: str) -> bool:
    return hasattr(sys.modules.get("keras.ops"), name)


def _spellings(change: dict[str, Any], name: str) -> list[str]:
    renamed = change.get("renamed", {}).get(name, name)
    return [change[side].format(name=name, renamed=renamed) for side in ("old", "new")]


def table() -> str:
    """Return the list as the porting page shows it."""
    rows = [_spellings(change, change.get("example", "")) for change in _changes()]
    return "\n".join(["| Keras 2 | Keras 3 |", "|---|---|", *[f"| {a} | {b} |" for a, b in rows]])


if __name__ == "__main__":
    print(table())
