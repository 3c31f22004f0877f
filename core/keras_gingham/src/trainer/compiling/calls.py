"""Checks the data that a model is called on directly, as in `model(x)`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from keras.src import tree
from keras.src.backend.common import KerasTensor

from gingham.core.feeds import TEXT, Source
from keras_gingham.src.trainer.compiling import building
from keras_gingham.src.trainer.compiling.programs import Rehearsals
from keras_gingham.src.trainer.data import gaps, ids, lookups
from keras_gingham.src.trainer.data.examples import Examples, Reader
from keras_gingham.src.widths import declared_in


class DirectCalls:
    """What is known about the inputs of one revision of a model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._graph = building.graph_of(model)
        self._takes_text = bool(lookups.lookups_in(model))
        lookups.let_text_through(model)
        self._reader = Reader(
            self._graph, self._takes_text, model._gingham.columns, wide=declared_in(model)
        )
        self._has_embeddings = bool(ids.embeddings_in(model))
        self._rehearsed = Rehearsals(model)

    def checked(self, x: Any, call: Callable[[Any], Any] | None) -> Any:
        """Return `x` as clean arrays. `call` applies the model, to find out which hold ids."""
        if not _is_users_data(x, lists_too=self._graph is not None):
            return x
        examples = Examples(self._reader.inputs_of(x, Source("x")))
        gaps.refuse_what_is_empty(examples.leaves)
        arrays = examples.take()
        integers = any(leaf.dtype != TEXT and "int" in leaf.dtype for leaf in examples.leaves)
        if call is not None and not self._takes_text and (self._has_embeddings or integers):
            self._rehearsed.limits(call, arrays).check(examples)
        return {**x, **arrays} if isinstance(x, Mapping) else arrays  # Keras warns of unused keys.


def _is_users_data(x: Any, lists_too: bool) -> bool:
    """Return whether `x` holds nothing but arrays and tables: no tensors, and no other objects."""
    if isinstance(x, np.ndarray):
        return True
    if isinstance(x, Mapping | list | tuple):
        leaves = [leaf for leaf in tree.flatten(x) if leaf is not None]
        kinds = {type(leaf): leaf for leaf in leaves}.values()
        return bool(leaves) and all(
            (lists_too and not hasattr(leaf, "shape")) or _is_users_data(leaf, False)
            for leaf in kinds
        )
    if isinstance(x, KerasTensor) or hasattr(x, "__gingham_tensor__"):
        return False
    is_array = hasattr(x, "__array__") or hasattr(x, "__dlpack__")
    return is_array and not type(x).__module__.startswith("tensorflow")
