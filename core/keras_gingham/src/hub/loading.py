"""Spare a model of a thousand layers the slow steps of its loading."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from gingham.support.collector import collector_paused

_PLAIN_PATHS = re.compile(r"[\w/-]*")


@collector_paused()
def without_collections(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def find_policy(original: Callable[..., Any], policies: Any, path: str) -> Any:
    if path not in policies and _are_plain(tuple(policies)):
        return policies.default_policy
    return original(policies, path)


@functools.lru_cache(4)
def _are_plain(patterns: tuple[str, ...]) -> bool:
    """Whether each matches only itself."""
    return _PLAIN_PATHS.fullmatch("".join(patterns)) is not None
