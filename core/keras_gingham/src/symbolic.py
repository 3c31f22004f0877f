"""Shapes and dtypes without values: run a function in a trace, and throw the trace away."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from keras.src import tree
from keras.src.backend.common import KerasTensor, StatelessScope, SymbolicScope

from gingham.core.ops import Spec
from gingham.tensor import Tensor
from gingham.transforms import Trace

# An unknown extent is tried at two values, and whatever differs between the results is unknown.
# Both divide by 32, as code that pools an axis five times and scales it back up needs, and both are
# below the 100 or more rows of a usual table of positions.
_TRIAL_EXTENTS = (64, 96)


def compute_output_spec(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return what `function` returns, with a KerasTensor for each tensor."""
    leaves = tree.flatten((args, kwargs))
    is_open = any(isinstance(leaf, KerasTensor) and None in leaf.shape for leaf in leaves)
    with StatelessScope(), SymbolicScope():
        trials = [_trial(function, args, kwargs, n) for n in _TRIAL_EXTENTS[: 1 + is_open]]
    return tree.map_structure(_common_spec, *trials)


def _trial(function: Callable[..., Any], args: Any, kwargs: Any, unknown: int) -> Any:
    with Trace().running() as trace, StatelessScope():

        def stand_in(leaf: Any) -> Any:
            if not isinstance(leaf, KerasTensor):
                return leaf
            shape = tuple([unknown if extent is None else extent for extent in leaf.shape])
            return trace.placeholder(Spec(shape, leaf.dtype))

        args, kwargs = tree.map_structure(stand_in, (args, kwargs))
        return function(*args, **kwargs)


def _common_spec(first: Any, *others: Any) -> Any:
    if not isinstance(first, Tensor):
        return first
    extents = zip(first.shape, *[other.shape for other in others], strict=True)
    return KerasTensor([each[0] if len(set(each)) == 1 else None for each in extents], first.dtype)
