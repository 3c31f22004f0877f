"""Run KerasHub's own code on an object that differs from the real one in a few attributes."""

from typing import Any


class StandIn:
    def __init__(self, real: Any, /, **replaced: Any) -> None:
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
