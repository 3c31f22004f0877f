"""Shapes and dtypes without values: run a function in a trace, and throw the trace away.

Unknown extents are one open extent, so a result's extent is unknown if it has a formula. A plain
number may still depend on it through a guard, as in `min(n, 50)`. So the function is traced again
where its guards fail, and an extent is known only if those paths give the same.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from keras.src import tree
from keras.src.backend.common import KerasTensor, StatelessScope, SymbolicScope

from gingham.core.extents import Recording, Sizes, example_of, is_open
from gingham.core.ops import Spec
from gingham.tensor import Tensor
from gingham.tensor.context import opening
from gingham.transforms import Trace

# Where other paths are looked for, in order. The first two divide by 32, as code that halves an
# axis five times and scales it back up needs, and fit a usual table of positions.
_EXAMPLE, _SECOND, _LARGE = 64, 96, 2048
_OTHER_SIZES = (_SECOND, 2, _LARGE, *range(3, _EXAMPLE))
_MOST_RESULTS, _MOST_PATHS = 3, 6  # A deep network has a path for each axis that shrinks to one.


class _Path(NamedTuple):
    """What a function does at the sizes that it `covers`. With `is_pinned`, that is one size."""

    result: Any
    error: Exception | None
    covers: Callable[[Sizes], bool]
    is_pinned: bool

    @property
    def ranks(self) -> list[int | None]:
        return [x.ndim if isinstance(x, KerasTensor) else None for x in tree.flatten(self.result)]


def compute_output_spec(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return what `function` returns, with a KerasTensor for each tensor."""
    specs_at = partial(_specs_at, function, args, kwargs)
    leaves = tree.flatten((args, kwargs))
    with StatelessScope(), SymbolicScope():
        if not any(isinstance(leaf, KerasTensor) and None in leaf.shape for leaf in leaves):
            return specs_at(None)
        first, *others = _paths(specs_at)
    alike = [path.result for path in others if not path.error and path.ranks == first.ranks]
    if first.is_pinned and not alike:  # Nothing tells its true extents from the example's.
        raise others[0].error or ValueError("A result's rank depends on an unknown extent.")
    return tree.map_structure(_common_spec, first.result, *alike)


def _paths(specs_at: Callable[[int], Any]) -> list[_Path]:
    paths = [_open_path(specs_at, _EXAMPLE)]
    if paths[0].error:  # Unless it only wants a true int, this raises again.
        return [_Path(specs_at(n), None, (n,).__eq__, True) for n in (_EXAMPLE, _SECOND)]
    for size in _OTHER_SIZES:
        is_costly = size == _LARGE and paths[0].is_pinned  # It may loop over the axis.
        if not is_costly and not any(path.covers((size,)) for path in paths):
            paths.append(_open_path(specs_at, size))
        if len(paths) == _MOST_PATHS or sum(not path.error for path in paths) == _MOST_RESULTS:
            break
    return paths


def _open_path(specs_at: Callable[[int], Any], size: int) -> _Path:
    result, failure = None, None
    with Recording((size,)) as recording, opening():
        recording.joins_cases = True  # So a slice that may be cut short needs no second path.
        try:
            result = specs_at(*recording.axes())
        except Exception as error:  # A function may refuse a size in any way that it likes.
            failure = error
    return _Path(result, failure, recording.test(), bool(recording.pins))


def _specs_at(function: Callable[..., Any], args: Any, kwargs: Any, unknown: Any) -> Any:
    with Trace().running() as trace, StatelessScope():

        def stand_in(leaf: Any) -> Any:
            if not isinstance(leaf, KerasTensor):
                return leaf
            shape = tuple([unknown if extent is None else extent for extent in leaf.shape])
            return trace.placeholder(Spec(shape, leaf.dtype))

        args, kwargs = tree.map_structure(stand_in, (args, kwargs))
        return tree.map_structure(_spec_of, function(*args, **kwargs))


def _spec_of(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return example_of(leaf)
    return KerasTensor([None if is_open([n]) else n for n in leaf.shape], leaf.dtype)


def _common_spec(first: Any, *others: Any) -> Any:
    if not isinstance(first, KerasTensor):
        return first
    extents = zip(first.shape, *[other.shape for other in others], strict=True)
    shape = tuple([each[0] if len(set(each)) == 1 else None for each in extents])
    return first if shape == first.shape else KerasTensor(shape, first.dtype)
