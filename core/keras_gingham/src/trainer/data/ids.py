"""The ids and labels that a model can take, found by tracing it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from keras.src import backend, layers, tree

from gingham import Tensor
from gingham.core.feeds import IdRange
from gingham.core.feeds.gathers import id_ranges, noting_lookups
from gingham.core.ops import Node
from gingham.errors import give_up
from keras_gingham.src.internals import inside
from keras_gingham.src.trainer.compiling.building import specs_of
from keras_gingham.src.trainer.data.examples import Examples
from keras_gingham.src.trainer.data.lookups import LookedUp


@dataclass(frozen=True)
class Limits:
    """Ranges for the arrays of a batch, which are counted from its end."""

    ranges: tuple[tuple[int, IdRange], ...] = ()

    def check(self, examples: Examples) -> None:
        for position, ids in self.ranges:
            examples.leaves[position].require_ids(ids)


def embeddings_in(model: Any) -> list[Any]:
    return [
        layer for layer in inside(model).flatten_layers() if isinstance(layer, layers.Embedding)
    ]


def traced_with_limits(model: Any, step: Callable[[Any], Any], batch: Any) -> tuple[Any, Limits]:
    """Run a step on traced tensors, and return its result with the limits that it implies."""
    # What the lookups gave is not the caller's data, and is in range.
    looked_up = isinstance(batch, tuple) and isinstance(batch[0], LookedUp)
    inputs = _nodes(batch[1:] if looked_up else batch)
    with noting_lookups() as noted:
        result = step(batch)
    found = id_ranges(inputs, _nodes(result), noted)
    ranges = [(position - len(inputs), _explained(ids, model)) for position, ids in found]
    return result, Limits(tuple(ranges))


def limits_by_rehearsal(model: Any, step: Callable[[Any], Any], batch: Any) -> Limits:
    """Return the limits of a step that will run eagerly, or none if it cannot be traced."""
    found = [Limits()]

    def rehearse(traced: Any) -> None:
        found.append(traced_with_limits(model, step, traced)[1])

    try:
        with warnings.catch_warnings(action="ignore"):
            backend.compute_output_spec(rehearse, specs_of(batch))
    except Exception as error:  # The real run reports a fault better, with values to show.
        give_up("locating bad ids before the model runs", error)
    return found[-1]


def _nodes(nest: Any) -> list[Node]:
    return [leaf.node for leaf in tree.flatten(nest) if isinstance(leaf, Tensor)]


def _explained(ids: IdRange, model: Any) -> IdRange:
    if ids.meaning != IdRange.meaning:
        fix = f"The model has {ids.count} outputs. Number the classes from 0, or add outputs."
        return replace(ids, fix=fix)
    for layer in embeddings_in(model):
        if layer.input_dim == ids.count:
            fix = f"Give the Embedding {layer.name!r} an input_dim above the largest id."
            return replace(ids, fix=fix, lowest=ids.lowest and 0)
    return ids
