"""Run KerasHub's own code on an object that differs from the real one in a few attributes."""

import contextlib
from collections.abc import Iterator
from typing import Any


class StandIn:
    def __init__(self, real: Any, /, **replaced: Any) -> None:
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@contextlib.contextmanager
def shadowed(layer: Any, name: str, value: Any) -> Iterator[None]:
    """Change an attribute for a while, with no word to Keras or to compiled steps."""
    attributes = vars(layer)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
