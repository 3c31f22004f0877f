"""What a model declares, and creating its variables while running as little of it as possible."""

from typing import Any

from keras.src import backend, tree
from keras.src.backend.common import KerasTensor, standardize_dtype
from keras.src.trainers.data_adapters.data_adapter_utils import unpack_x_y_sample_weight

from keras_gingham.src.internals import inside
from keras_gingham.src.trainer.steps import Steps


def graph_of(model: Any) -> Any:
    """Return the functional model that calling `model` runs, or None if its `call` is its own."""
    from keras.src.models import Functional, Sequential  # Defined after the Trainer is imported.

    if type(model).call is Sequential.call:
        return inside(model).functional
    return model if type(model).call is Functional.call else None


def returned_outputs(graph: Any) -> Any:
    """Return a functional model's outputs, nested as calling it returns them."""
    outputs = inside(graph).outputs_struct
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def specs_of(batch: Any) -> Any:
    def spec(array: Any) -> Any:
        if not hasattr(array, "shape"):
            return array
        return KerasTensor(array.shape, standardize_dtype(array.dtype))

    return tree.map_structure(spec, batch, none_is_leaf=False)


def build_forward(model: Any, batch: Any, with_results: bool) -> None:
    """Create the layers' variables and, `with_results`, those of the loss and the metrics.

    Tracing the step would create them too, but would then have to be done a second time.
    """
    graph = graph_of(model)
    unbuilt = []
    if with_results:
        if inside(model).compile_metrics is not None and not inside(model).compile_metrics.built:
            unbuilt.append(model.compute_metrics)
        if inside(model).compile_loss is not None and not inside(model).compile_loss.built:
            has_trackers = graph is None or len(graph.outputs) > 1
            unbuilt += [inside(model).compute_loss] if has_trackers else []
    layers_are_built = all(layer.built for layer in inside(model).flatten_layers())
    if layers_are_built and not unbuilt:
        return
    x, y, sample_weight = unpack_x_y_sample_weight(specs_of(batch))
    y_pred = _declared_outputs(graph, x) if graph is not None and layers_are_built else None
    if y_pred is None:
        y_pred = backend.compute_output_spec(Steps.predict_step, model, (x,))
    for method in unbuilt:
        backend.compute_output_spec(method, x, y, y_pred, sample_weight=sample_weight)


def build_optimizer(model: Any) -> None:
    if model.built and model.optimizer is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def _declared_outputs(graph: Any, x: Any) -> Any:
    """Return the outputs' specs for this batch, if only their first axis was left open."""
    if not all(len(out.shape) and None not in out.shape[1:] for out in graph.outputs):
        return None
    rows = next(leaf for leaf in tree.flatten(x) if leaf is not None).shape[0]
    if not all(out.shape[0] in (None, rows) for out in graph.outputs):
        return None
    return tree.map_structure(
        lambda out: KerasTensor((rows, *out.shape[1:]), out.dtype), returned_outputs(graph)
    )
