"""Layers that look tokens up on the host, and how a model is cut so that the rest compiles."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from keras.src import layers, tree
from keras.src.trainers.data_adapters.data_adapter_utils import (
    pack_x_y_sample_weight,
    unpack_x_y_sample_weight,
)

from gingham.core import feeds
from gingham.errors import warn
from gingham.tensor import as_tensor, timing
from keras_gingham.src.internals import inside
from keras_gingham.src.trainer.compiling import building

_LOOKUPS = (
    layers.IndexLookup,
    layers.TextVectorization,
    layers.Hashing,
    layers.HashedCrossing,
)
_STOCK_LOOKUPS = {layers.StringLookup, layers.IntegerLookup, *_LOOKUPS}


class LookedUp(NamedTuple):
    """An x that has been through the front of a model, which hands it to the back."""

    tensors: list[Any]
    cut: "Cut"


def lookups_in(operation: Any) -> list[Any]:
    """Return the text, lookup and hashing layers within an operation."""
    members = inside(operation).flatten_layers() if isinstance(operation, layers.Layer) else []
    return [layer for layer in members if isinstance(layer, _LOOKUPS)]


def let_text_through(model: Any) -> None:
    """Stop the layers around the lookups from insisting on tensors, as the lookups do."""
    for layer in inside(model).flatten_layers():
        if lookups_in(layer):
            vars(layer).update(_convert_input_args=False, _allow_non_tensor_positional_args=True)


class Part(layers.Layer):
    """Some nodes of a functional model. A model made of them would renumber the original's."""

    def __init__(self, inputs: list[Any], nodes: list[Any], outputs: Any) -> None:
        super().__init__(name="part", autocast=False)
        self.__dict__.update(built=True, _graph=(inputs, nodes, outputs))  # Not to be tracked.

    def call(self, given: list[Any], training: bool | None = None) -> Any:
        inputs, nodes, outputs = self._graph
        values = dict(zip(map(id, inputs), given, strict=True))
        for node in nodes:
            args, kwargs = node.arguments.fill_in(values)
            operation = node.operation
            if type(operation) in _STOCK_LOOKUPS:  # `__call__` would take longer than they do.
                operation = operation.call
            results = tree.flatten(operation(*args, **kwargs))
            values.update(zip(map(id, node.outputs), results, strict=True))
        return tree.map_structure(lambda tensor: values[id(tensor)], outputs)


@dataclass(frozen=True, eq=False)
class Cut:
    """A functional model in two parts: up to its last lookups, and after them."""

    whole: Any
    front: Part
    back: Part

    @timing.spent(timing.WAITING)
    def look_up(self, batch: Any) -> Any:
        """Return the batch with x replaced by the inputs of `back`."""
        x, y, sample_weight = unpack_x_y_sample_weight(batch)
        tensors = [
            as_tensor(each) for each in self.front.call(inside(self.whole).standardize_inputs(x))
        ]
        return pack_x_y_sample_weight(LookedUp(tensors, self), y, sample_weight)


def prepared(model: Any, graph: Any) -> tuple[Cut | None, bool]:
    """Return the model's cut, if it has one, and whether its steps can be traced."""
    if not (found := lookups_in(model)):
        return None, True
    let_text_through(model)
    parts = None if graph is None else cut(graph)
    reader = next((layer for layer in found if not isinstance(layer, layers.IntegerLookup)), None)
    if parts or reader is None:
        return parts, True
    if not model.run_eagerly and not vars(model).get("_gingham_announced_lookups"):
        vars(model)["_gingham_announced_lookups"] = True
        warn(
            f"The steps of model {model.name!r} are not compiled, which is slow: its layer "
            f"{reader.name!r} may read text, and cannot be run ahead of the rest.\nPut such layers "
            "first in a functional or sequential model, or apply them to the data beforehand."
        )
    return None, False


def cut(functional: Any) -> Cut | None:
    """Cut a model after its lookups, or return None if they cannot all run ahead of the step."""
    by_depth = inside(functional).nodes_by_depth
    nodes = [node for depth in sorted(by_depth) for node in by_depth[depth] if not node.is_input]
    front: list[Any] = []
    back: list[Any] = []
    needed_ahead: set[int] = set()
    for node in nodes:  # From the outputs to the inputs.
        if lookups_in(node.operation) or not needed_ahead.isdisjoint(map(id, node.outputs)):
            front.append(node)
            needed_ahead.update(map(id, node.input_tensors))
        else:
            back.append(node)
    made_later = {id(tensor) for node in back for tensor in node.outputs}
    used_later = [*[tensor for node in back for tensor in node.input_tensors], *functional.outputs]
    crossing = [*{id(each): each for each in used_later if id(each) not in made_later}.values()]
    has_text = any(tensor.dtype == feeds.TEXT for tensor in crossing)
    if has_text or any(_has_state(node.operation) for node in front):
        return None
    return Cut(
        functional,
        Part(functional.inputs, front[::-1], crossing),
        Part(crossing, back[::-1], building.returned_outputs(functional)),
    )


def _has_state(operation: Any) -> bool:
    """Return whether training changes an operation, or what it does."""
    members = inside(operation).flatten_layers() if isinstance(operation, layers.Layer) else []
    return any(
        inside(layer).trainable_variables or inside(layer).seed_generators for layer in members
    )
