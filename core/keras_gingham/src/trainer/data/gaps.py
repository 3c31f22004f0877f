"""NaN and infinity in training data, which may be masked but must never reach a weight.

Data is searched on the host. Only where it has such gaps is the step guarded, so clean data runs
the plain program, and the host need not wait for each step.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
from keras.src.optimizers import Optimizer

from gingham.core import dtypes
from gingham.core.feeds import Checked, FeedError, FeedWarning, tables
from gingham.errors import warn
from gingham.tensor import Tensor
from gingham.tensor.checks import require
from keras_gingham.src.internals import inside

is_guarding = ContextVar("gingham_is_guarding", default=False)


def refuse_what_is_empty(x: list[Checked], y: Sequence[Checked] = ()) -> None:
    """Refuse inputs with no columns, and a table's row that has neither inputs nor targets."""
    if x and all(leaf.array.ndim == 2 and leaf.array.shape[0] > leaf.array.size for leaf in x):
        fix = "If these come from a file, see that it was read with the right sep, such as ';'."
        if y or x[0].source.row_labels is not None:
            raise x[0].source.fault((), "no columns", "at least one", fix)
    if not any(leaf.source.columns for leaf in (*x, *y)):
        return
    rows = functools.reduce(np.intersect1d, [tables.empty_rows(leaf.array) for leaf in (*x, *y)])
    if not len(rows):
        return
    place = replace(x[0].source, columns=()).locate((int(rows[0]),))
    others = f", as are {len(rows) - 1} more" if len(rows) > 1 else ""
    message = f"In {place}: the whole row is empty (NaN){others}.\n{tables.EMPTY_ROWS_FIX}"
    if y:
        raise FeedError(message)
    if sum(len(leaf.source.columns) for leaf in x) > 1:
        warn(message, FeedWarning)


class _Spoiled(Exception):
    """A step was about to make a variable or the loss NaN or infinite."""


def run_beside(gaps: Sequence[str], function: Callable[[Any], Any], batches: Any) -> Any:
    """Run training steps, with a guard if their data has gaps."""
    if not gaps:
        return function(batches)
    token = is_guarding.set(True)
    try:
        return function(batches)
    except _Spoiled:
        others = "".join(f"\n{gap} too." for gap in gaps[1:])
        raise FeedError(
            f"{gaps[0]}, and a step would have turned the loss or the weights into NaN. It was not "
            f"taken.{others}\nFill in such values or drop their rows. To mask them, replace them "
            "before any arithmetic, as with ops.where(ops.isnan(x), 0, x)."
        ) from None
    finally:
        is_guarding.reset(token)


def variables_of(model: Any) -> list[Any]:
    """Return those of the model and of its optimizers, of which a GAN has several."""
    held = [each for value in vars(model).values() for each in _members(value)]
    optimizers = [each for each in held if isinstance(each, Optimizer)]
    return [variable for owner in (model, *optimizers) for variable in owner.variables]


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]


def guarded(model: Any, step: Callable[[Any], Any], batch: Any) -> Any:
    """Run a step, traced or eager, unless it spoils a variable or the loss."""
    before = {id(each): each.value for each in (*variables_of(model), *model.metrics_variables)}
    logs = step(batch)
    # Another metric may well be NaN while the loss masks the gaps.
    watched = [*variables_of(model), *getattr(inside(model).loss_tracker, "variables", ())]
    verdicts = [
        _stays_finite(before.get(id(each)), each.value)
        for each in watched
        if dtypes.is_float(each.dtype) and before.get(id(each)) is not each.value
    ]
    try:
        if verdicts:
            require(functools.reduce(operator.and_, verdicts), _Spoiled)
    except _Spoiled:  # Only an eager step gets here. A compiled one keeps its variables by itself.
        for each in (*variables_of(model), *model.metrics_variables):
            each.assign(before.get(id(each), each.value))
        raise
    return logs


def _stays_finite(old: Tensor | None, new: Tensor) -> Tensor:
    """A variable may hold infinity on purpose, as the least value seen so far does at first."""
    is_finite = abs(new) < np.inf
    return (is_finite if old is None else is_finite | ~(abs(old) < np.inf)).all()
