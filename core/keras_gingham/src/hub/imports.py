"""Patch a module the moment that it is imported, before any other can take a name from it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from keras_gingham.src.patches import Patch

_waiting: dict[str, list[Callable[[], None]]] = {}


class _Watcher:
    """An import hook that leaves the finding to the others, and adds a last step to the loading."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (actions := _waiting.pop(name, None)) is None:
            return None
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            _waiting[name] = actions  # For a module that is imported anew.
        if spec is not None:
            spec.loader = _Loader(spec.loader, actions)
        return spec


class _Loader:
    def __init__(self, loader: Any, actions: list[Callable[[], None]]) -> None:
        self._loader, self._actions = loader, actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for action in self._actions:
            action()


sys.meta_path.insert(0, _Watcher())


def after_import(module: str, action: Callable[[], None]) -> None:
    if module in sys.modules:
        action()
    else:
        _waiting.setdefault(module, []).append(action)


def wrap_on_import(patch: Patch, wrapper: Callable[..., Any]) -> None:
    for target in patch.targets:
        alone = replace(patch, targets=(target,))
        after_import(target.partition(":")[0], partial(alone.wrap, wrapper))
