"""Loops whose Python runs on every turn. A traced body's runs only once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gingham import transforms
from gingham.core import ops
from gingham.errors import ImpureError, warn
from gingham.numerics import arithmetic
from gingham.tensor import apply, as_tensor, is_tracing, trees
from gingham.transforms.changes import effects_of

Step = Callable[[Any, Any], tuple[Any, Any]]


class _VariesError(Exception):
    """A body does something else on each turn."""


def traced_or_unrolled(
    traced: Callable[[Any], Any], unrolled: Callable[[Any], Any], body: Callable[..., Any]
) -> Any:
    """Return `traced(body)`, unless the body's Python draws numbers or advances what it reads.

    Inside a compiled function, that function finds this out, and then runs eagerly.
    """

    def checked(*arguments: Any) -> Any:
        try:
            result, effects = effects_of(body, *arguments)
        except ImpureError:
            raise _VariesError("reads an iterator or a queue") from None
        if not effects.drawn and not effects.changed:
            return result
        effects.undo()
        effects.rewind()
        changed = [*effects.changed.values()]
        raise _VariesError(f"changes {changed[0].name}" if changed else "draws random numbers")

    try:
        return traced(body if is_tracing() else checked)
    except _VariesError as error:
        warn(
            f"A loop runs turn by turn, which is slow, since its Python {error}. Use keras.random "
            "and keras.Variable there."
        )
    return unrolled(body)


def scan(step: Step, first: Any, sequences: Any, length: int | None, reverse: bool = False) -> Any:
    arguments = first, sequences, length, reverse
    return traced_or_unrolled(
        lambda body: transforms.scan(body, *arguments),
        lambda body: unrolled_scan(body, *arguments),
        step,
    )


def unrolled_scan(
    step: Step, first: Any, sequences: Any, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """As `scan`, but calls `step` for every turn, so that it may have Python side effects."""
    leaves, structure = trees.flatten(sequences)
    stepped = [*map(as_tensor, leaves)]
    turns = range(len(stepped[0]) if length is None else length)
    if not turns:
        return transforms.scan(step, first, sequences, length)
    carries, nesting = trees.flatten(first)
    carry, made = trees.unflatten(nesting, map(as_tensor, carries)), {}
    for turn in reversed(turns) if reverse else turns:
        carry, y = step(carry, trees.unflatten(structure, [x[turn] for x in stepped]))
        made[turn], nesting = trees.flatten(y)
    rows = [[as_tensor(y)[None] for y in made[turn]] for turn in turns]
    columns = zip(*rows, strict=True)
    stacks = [apply(ops.Concatenate(0), *arithmetic.unify(*column)) for column in columns]
    return carry, trees.unflatten(nesting, stacks)
