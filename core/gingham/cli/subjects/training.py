"""One training step of a saved model, for `gingham explain --train`."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gingham
from gingham.cli.subjects import models
from gingham.cli.subjects.models import Computation, ModelError
from gingham.core import dtypes


def step(path: Path, model: Any, x: Any) -> tuple[Any, Computation, str]:
    """Return the model that the step trains, the step, and what it is made of."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as that the optimizer never ran.
            compiled = models.load(path, [], to_train=True)
        if getattr(compiled, "optimizer", None) and getattr(compiled, "loss", None):
            return compiled, *_own_step(compiled, x)
        reason = "No loss and optimizer are saved."
    except ModelError as error:
        reason = str(error)
    computation = models.traced(partial(_gradients, model), x, model)
    return model, computation, f"the gradient of the outputs' squares. {reason}"


def _own_step(model: Any, x: Any) -> tuple[Computation, str]:
    keras = models.import_keras()
    specs = keras.tree.map_structure(lambda array: keras.KerasTensor(array.shape, array.dtype), x)
    outputs = keras.src.backend.compute_output_spec(model.predict_step, (specs,))
    names = [_name_of(loss) for loss in _losses(model, outputs)]
    y = keras.tree.pack_sequence_as(outputs, [*map(_labels, keras.tree.flatten(outputs), names)])
    losses = ", ".join(dict.fromkeys(filter(None, names)))
    return models.traced(model.train_step, (x, y), model), f"{losses} with {model.optimizer.name}"


def _losses(model: Any, outputs: Any) -> list[Any]:
    """Return the loss of each output."""
    tree = models.import_keras().tree
    count, loss = len(tree.flatten(outputs)), model.loss
    if isinstance(loss, dict):
        names = sorted(outputs) if isinstance(outputs, dict) else model.output_names
        loss = [loss.get(name) for name in names]
    losses = tree.flatten(loss)
    return losses if len(losses) == count else losses[:1] * count


def _name_of(loss: Any) -> str:
    if loss is None or isinstance(loss, str):
        return loss or ""
    function = getattr(loss, "fn", loss)  # Keras's classes wrap one, and may have been renamed.
    return getattr(function, "__name__", type(function).__name__)


def _labels(output: Any, loss: str) -> np.ndarray:
    """Zero is a class, a probability and a number."""
    if "sparse" in loss.lower():
        return np.zeros(output.shape[:-1], "int32")
    return np.zeros(output.shape, "float32")


def _gradients(model: Any, x: Any) -> Any:
    keras = models.import_keras()

    def objective() -> Any:
        outputs = keras.tree.flatten(model(x, training=True))
        return sum((y * y).sum() for y in outputs if dtypes.is_float(y.dtype))

    return gingham.value_and_grad(objective, model.trainable_weights)()
