"""`class_weight`: a weight for each label, be there one for each sample, time step or pixel."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from keras.src import losses, tree

import gingham
from gingham.core import dtypes, feeds
from gingham.core.feeds import FeedError, FeedWarning
from gingham.errors import give_up, warn
from keras_gingham.src.trainer.compiling import building

_ONE_HOT_SLACK = 1e-2  # Smoothed labels in half floats add up to 1 within this.


class ClassWeights:
    def __init__(self, model: Any, by_class: Mapping[Any, float]) -> None:
        try:
            self._by_class = {int(label): weight for label, weight in by_class.items()}
        except (AttributeError, TypeError, ValueError):
            raise ValueError(
                "`class_weight` must be a dictionary with integer keys, from class indices to "
                f"weights, but is {by_class!r}."
            ) from None
        graph = building.graph_of(model)
        self._output = None if graph is None else graph.outputs[0].shape
        given = next(filter(None, tree.flatten(model.loss)), None)
        self._loss = given and losses.get(given)
        self._is_checked = False

    @classmethod
    def of(cls, model: Any, by_class: Mapping[Any, float] | None) -> "ClassWeights | None":
        return None if by_class is None else cls(model, by_class)

    def apply(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets, in a shape that keeps their losses apart, and their weights."""
        if y.ndim < 2 or y.shape[-1] == 1:
            labels = y[..., 0] if y.ndim > 1 else y
        elif self._holds_labels(y):
            # Keras would otherwise drop the outputs' last axis, and average over the steps.
            labels, y = y, y[..., None] if self._output and self._output[-1] == 1 else y
        else:
            labels = _likeliest(y)
        if labels.ndim > 1 and not self._is_checked:
            self._require_a_loss_for_each(y[:2], labels[:2])
        classes, positions = np.unique(np.round(labels.astype("float64")), return_inverse=True)
        weights = [self._by_class.get(label, 1.0) for label in classes.tolist()]
        table = feeds.to_array(weights, dtypes.default_float(), "class_weight")
        return y, table[positions].reshape(labels.shape)

    def _holds_labels(self, y: np.ndarray) -> bool:
        """Whether the last axis runs over steps, and not over classes."""
        if self._output is not None:
            return y.ndim < len(self._output)
        function = getattr(self._loss, "fn", self._loss)
        return function is losses.sparse_categorical_crossentropy

    def _require_a_loss_for_each(self, y: np.ndarray, labels: np.ndarray) -> None:
        self._is_checked = True
        if not (self._loss and self._output and self._output[-1]):
            return
        outputs = np.zeros((*labels.shape, self._output[-1]), dtypes.default_float())
        loss = gingham.jit(getattr(self._loss, "call", self._loss))
        try:
            (found,) = loss.compiled_for(y.astype(outputs.dtype), outputs).results
        except Exception as error:  # It wants other inputs. The step will say if they are wrong.
            give_up("checking the loss's shape for class_weight", error)
            return
        if found.shape not in (labels.shape, (*labels.shape, 1)):
            raise FeedError(
                f"With `class_weight`, each sample has labels of shape {labels.shape[1:]} to "
                f"weigh, but the loss gives it values of shape {found.shape[1:]}.\nUse a loss that "
                "gives a value for each label, or pass `sample_weight`."
            )


def _likeliest(y: np.ndarray) -> np.ndarray:
    if (abs(y.sum(-1, dtype="float64") - 1) > _ONE_HOT_SLACK).any():
        warn(
            "`class_weight` takes the last axis of `y` for one-hot classes, but its values do not "
            "add up to 1. Each row is weighted by the position of its first largest value.\nFor a "
            "label at each step, pass y[..., None]. For several at once, weigh them in the loss.",
            FeedWarning,
        )
    return y.argmax(axis=-1)
