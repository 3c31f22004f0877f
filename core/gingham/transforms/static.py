"""The arguments of a compiled function that are part of its signature, whatever they hold."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gingham.errors import TracingError
from gingham.tensor import trees
from gingham.tensor.tensor import Tensor


@dataclass(frozen=True)
class Static:
    """One leaf, which hides the nests and NumPy numbers in `value` from the tracer."""

    key: Hashable
    value: Any = field(compare=False)

    @classmethod
    def of(cls, value: Any, name: int | str) -> Static:
        leaves, structure = trees.flatten(value)
        for leaf in leaves:
            if isinstance(leaf, Tensor) or not isinstance(leaf, Hashable):
                raise TracingError(
                    f"The static argument {name!r} holds a {type(leaf).__name__}, but must be "
                    "hashable, as numbers, strings and tuples are. An array need not be static."
                )
        # As text, 0.0 differs from -0.0 and NaN equals NaN.
        keys = [(type(x), repr(x) if isinstance(x, float | np.floating) else x) for x in leaves]
        return cls((structure, *keys), value)


class StaticArguments:
    """Those that are picked by position or by name are static however they are passed."""

    def __init__(
        self,
        function: Callable[..., Any],
        positions: int | Sequence[int],
        names: str | Sequence[str],
    ) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        kinds = {each.kind for each in parameters}
        ordered = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._positions = {positions} if isinstance(positions, int) else set(positions)
        self._names = {names} if isinstance(names, str) else set(names)
        unknown: list[int | str] = []
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            unknown += [at for at in self._positions if not -len(ordered) <= at < len(ordered)]
            self._positions = {at + len(ordered) if at < 0 else at for at in self._positions}
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            unknown += self._names - {each.name for each in parameters}
        if unknown:
            raise ValueError(
                f"The static argument {unknown[0]!r} is not among the function's arguments, "
                f"{inspect.signature(function)}."
            )
        for position, name in enumerate(ordered):
            if position in self._positions or name in self._names:
                self._positions.add(position)
                self._names.add(name)

    def marked(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        chosen = {at + len(args) if at < 0 else at for at in self._positions}
        return (
            tuple([Static.of(x, at) if at in chosen else x for at, x in enumerate(args)]),
            {name: Static.of(x, name) if name in self._names else x for name, x in kwargs.items()},
        )

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function on what `marked` gave."""
        named = {name: _unmarked(value) for name, value in kwargs.items()}
        return self._function(*map(_unmarked, args), **named)


def _unmarked(argument: Any) -> Any:
    return argument.value if isinstance(argument, Static) else argument
