"""What one step does. Users override these; they run in Python only while they are traced."""

import warnings
from collections.abc import Mapping
from typing import Any

from keras.src import tree
from keras.src.trainers.data_adapters.data_adapter_utils import unpack_x_y_sample_weight
from keras.src.trainers.trainer import BaseTrainer

import gingham
from gingham.core.feeds.faults import FeedError, listed
from gingham.transforms.control import traced_once
from keras_gingham.src.internals import inside


class Steps(BaseTrainer):
    def train_step(self, data: Any) -> dict[str, Any]:
        """Update the weights from one batch, and return the logs."""
        x, y, sample_weight = unpack_x_y_sample_weight(data)

        def objective() -> tuple[Any, Any]:
            y_pred = _forward(self, x, training=True)
            loss = self._compute_loss(x, y, y_pred, sample_weight, training=True)
            scaled = loss if self.optimizer is None else self.optimizer.scale_loss(loss)
            return scaled, (y_pred, loss)

        if variables := self.trainable_weights:
            differentiated = gingham.value_and_grad(objective, variables, has_aux=True)
            (_, (y_pred, loss)), gradients = differentiated()
            _update(self.optimizer, gradients, variables)
        else:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
            _, (y_pred, loss) = objective()
        _track_loss(self, x, loss)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def test_step(self, data: Any) -> dict[str, Any]:
        """Update the metrics from one batch, and return the logs."""
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        y_pred = _forward(self, x, training=False)
        _track_loss(self, x, self._compute_loss(x, y, y_pred, sample_weight, training=False))
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def predict_step(self, data: Any) -> Any:
        """Return the outputs for one batch."""
        return _forward(self, unpack_x_y_sample_weight(data)[0], training=False)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        return super().compute_loss(x, y, y_pred, _by_output(self, y_pred, sample_weight), training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return super().compute_metrics(x, y, y_pred, _by_output(self, y_pred, sample_weight))


def _by_output(model: Any, y_pred: Any, weights: Any) -> Any:
    """Nest sample weights as the outputs are nested, which Keras's losses take for granted."""
    if isinstance(weights, Mapping) and y_pred is not None:
        is_named = isinstance(y_pred, Mapping)
        names = list(y_pred) if is_named else getattr(model, "output_names", [])
        if not (weights.keys() <= set(names) or (names and weights.keys() >= set(names))):
            found = f"In sample_weight: found the keys {listed(list(weights))}"
            if names:
                raise FeedError(f"{found}, but expected the names of outputs: {listed(names)}.")
            raise FeedError(
                f"{found}, but the model's outputs have no names.\nPass a list, with the weights "
                "or None for each output, or return a dict from the model's `call`."
            )
        ordered = [weights.get(name) for name in names]
        return (
            dict(zip(names, ordered, strict=True))
            if is_named
            else tree.pack_sequence_as(y_pred, ordered)
        )
    if isinstance(weights, list | tuple) and isinstance(y_pred, Mapping):
        raise FeedError(
            "In sample_weight: found a list, but expected a dict with the keys of the model's "
            f"outputs: {listed(list(y_pred))}."
        )
    return weights


def is_overridden(model: Any, *names: str) -> bool:
    return any(
        getattr(getattr(model, name), "__func__", None) is not getattr(Steps, name)
        for name in names
    )


def _update(optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
    """Tracing the update takes longer than tracing the model, and no batch's shape changes it."""
    if type(optimizer).__module__.startswith("keras.") and optimizer.built:
        key = (id(optimizer), *map(id, variables))
        traced_once(key, lambda *given: optimizer.apply(list(given), variables), *gradients)
    else:
        optimizer.apply(gradients, variables)


def _forward(model: Any, x: Any, training: bool) -> Any:
    return model(x, training=training) if inside(model).call_has_training_arg else model(x)


def _track_loss(model: Any, x: Any, loss: Any) -> None:
    rows = next(leaf for leaf in tree.flatten(x) if leaf is not None).shape[0]
    inside(model).loss_tracker.update_state(loss, sample_weight=rows)
