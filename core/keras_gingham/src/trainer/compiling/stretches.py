"""Call a functional model eagerly, with each stretch of Keras's own layers compiled.

Keras's Python for a layer can take longer than the layer's arithmetic. Only a user's Python has
side effects, so it alone runs on every call.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from keras.src import tree
from keras.src.backend.common import global_state
from keras.src.backend.common.autocast_scope import get_autocast_scope
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

import gingham
from gingham.errors import give_up
from gingham.tensor import Tensor
from gingham.tensor.context import context
from gingham.tensor.evaluation import SMALL_OP
from gingham.transforms.jit import Jitted
from keras_gingham.src.internals import inside
from keras_gingham.src.trainer.data import lookups

Values = dict[int, Any]
"""The value of each of a graph's symbolic tensors, by its id."""

_PATIENCE = 8  # Calls of a small model, which NumPy runs in less time than one kernel compiles.
_FEWEST_LAYERS = 4  # A shorter stretch gains more from being fused with its neighbours.
_EAGER_VERSIONS = 4  # Layers that change more often than this wait ever longer to be compiled.


def run_graph(graph: Any, inputs: Sequence[Any]) -> Any | None:
    """Return the outputs of a functional model, or None if Keras must run it layer by layer."""
    outermost = getattr(global_state.get_global_attribute("current_call_ctx"), "entry_layer", graph)
    is_plain = all(type(x) is Tensor for x in inputs) and not getattr(
        outermost, "run_eagerly", False
    )
    if not is_plain or context.scope is not None or in_stateless_scope() or in_symbolic_scope():
        return None
    if graph._gingham.stretches is None:
        graph._gingham.stretches = _stretches(graph)
    if not graph._gingham.stretches:
        return None
    values = dict(zip(map(id, graph.inputs), inputs, strict=True))
    for stretch in graph._gingham.stretches:
        stretch.run(values)
    return tree.pack_sequence_as(
        inside(graph).outputs_struct, [values[id(y)] for y in graph.outputs]
    )


def _stretches(graph: Any) -> list["_Stretch"]:
    """Cut the graph's nodes, in Keras's order, wherever a user's code begins or ends."""
    depths = sorted(inside(graph).nodes_by_depth, reverse=True)
    nodes = [n for depth in depths for n in inside(graph).nodes_by_depth[depth] if not n.is_input]
    made = {id(y) for y in itertools.chain(graph.inputs, *[node.outputs for node in nodes])}
    wanted = {id(y) for y in graph.outputs}
    if not made >= wanted.union(*[map(id, node.input_tensors) for node in nodes]):
        return []  # Keras says what is not connected.
    stretches = []
    for _, group in itertools.groupby(reversed(nodes), _is_stock):
        members = list(group)[::-1]
        is_long = (
            len(members) == len(nodes) or sum(len(_layers_of(n)) for n in members) >= _FEWEST_LAYERS
        )
        stretches.append(_Stretch(members, wanted, is_long))
        wanted = wanted | set(stretches[-1].inputs)
    return stretches[::-1]


def _layers_of(node: Any) -> list[Any]:
    operation = node.operation
    return (
        inside(operation).flatten_layers()
        if hasattr(inside(operation), "flatten_layers")
        else [operation]
    )


def _is_stock(node: Any) -> bool:
    """Return whether a node runs none but Keras's code, and leaves nothing but its outputs."""
    layers = _layers_of(node)
    held = [value for layer in layers for value in (type(layer).call, *vars(layer).values())]
    graphs = [getattr(inside(layer), "functional", layer) for layer in layers]
    depths = [
        nodes for graph in graphs for nodes in getattr(inside(graph), "nodes_by_depth", {}).values()
    ]
    for each in itertools.chain([node], *depths):  # A nested model has ops besides its layers.
        held += [each.operation, *inside(each.arguments).flat_arguments]
    code = filter(callable, [*layers, *held])
    return (
        all(_module_of(each).partition(".")[0] in ("keras", "keras_gingham") for each in code)
        and all(getattr(layer, "activity_regularizer", None) is None for layer in layers)
        and not lookups.lookups_in(node.operation)
    )


def _module_of(code: Any) -> str:
    """A wrapper takes the `__module__` of what it wraps, but not its globals."""
    return getattr(code, "__globals__", {}).get("__name__") or str(getattr(code, "__module__", ""))


class _Calls(Counter[Hashable]):
    """How often a stretch has been given each kind of input, since it last changed."""


class _Stretch:
    """Consecutive nodes of a graph. They are compiled while they are stock."""

    def __init__(self, nodes: list[Any], wanted: set[int], is_long: bool) -> None:
        self._nodes = nodes
        made = {id(y): None for node in nodes for y in node.outputs}
        read = {id(x): None for node in nodes for x in node.input_tensors}
        self.inputs = [each for each in read if each not in made]
        self._outputs = [each for each in made if each in wanted]
        compiles = is_long and all(map(_is_stock, nodes))
        self._compiled = Jitted(self._traced, quiet=True) if compiles else None
        layers = [layer for node in nodes for layer in _layers_of(node)]
        variables = [
            x for layer in layers for x in getattr(inside(layer), "trainable_variables", ())
        ]
        self._weights = sum(math.prod(variable.shape) for variable in variables)

    def run(self, values: Values) -> None:
        """Add the values that later nodes need."""
        inputs = [values[each] for each in self.inputs]
        if self._compiled is None or not self._run_compiled(self._compiled, inputs, values):
            self._run_nodes(values)

    def _is_worth_compiling(self, compiled: Jitted, inputs: list[Tensor]) -> bool:
        is_large = self._weights + sum(x.size for x in inputs) > SMALL_OP
        if is_large and compiled.versions.changes < _EAGER_VERSIONS:
            return True
        calls = compiled.versions.current().notes.of(_Calls)
        # One compile serves all shapes, unless a layer has been found to need one for each.
        is_shared = not compiled.obstacles
        calls[kind := tuple([(x.ndim, x.dtype) if is_shared else x.spec for x in inputs])] += 1
        return calls[kind] > _PATIENCE << max(compiled.versions.changes - _EAGER_VERSIONS, 0)

    def _run_compiled(self, compiled: Jitted, inputs: list[Any], values: Values) -> bool:
        if not all(type(x) is Tensor for x in inputs) or not self._is_worth_compiling(
            compiled, inputs
        ):
            return False
        call = global_state.get_global_attribute("current_call_ctx")
        training, autocast = call and call.get_value("training"), get_autocast_scope()
        try:
            outputs, masks, training = compiled(
                inputs, list(map(get_keras_mask, inputs)), training, autocast and autocast.dtype
            )
        except Exception as error:  # Layer by layer, it works or else fails with values to show.
            give_up(f"compiling the layers from {self._nodes[0].operation.name!r} on", error)
            if isinstance(error, gingham.TracingError):
                self._compiled = None
            return False
        for name, output, mask in zip(self._outputs, outputs, masks, strict=True):
            set_keras_mask(output, mask)
            values[name] = output
        if call is not None:
            call.set_value("training", training)
        return True

    def _traced(self, inputs: list[Tensor], masks: list[Any], *scopes: Any) -> Any:
        """`scopes` are read by the layers themselves, and are here to tell signatures apart."""
        if not all(map(_is_stock, self._nodes)):
            raise gingham.TracingError("A layer has been given code of the user's.")
        for x, mask in zip(inputs, masks, strict=True):
            set_keras_mask(x, mask)
        values = dict(zip(self.inputs, inputs, strict=True))
        self._run_nodes(values)
        outputs = [values[each] for each in self._outputs]
        call = global_state.get_global_attribute("current_call_ctx")
        # A layer that is given `training` sets it for those after it.
        return outputs, list(map(get_keras_mask, outputs)), call and call.get_value("training")

    def _run_nodes(self, values: Values) -> None:
        for node in self._nodes:
            args, kwargs = node.arguments.fill_in(values)
            outputs = tree.flatten(node.operation(*args, **kwargs))
            values.update(zip(map(id, node.outputs), outputs, strict=False))
