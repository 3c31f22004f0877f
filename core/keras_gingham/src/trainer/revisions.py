"""Keeps what was compiled from a model only for as long as the model stays the same."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from keras.src.constraints import Constraint
from keras.src.layers.layer import Layer
from keras.src.losses import Loss
from keras.src.metrics import Metric
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.optimizers.schedules.learning_rate_schedule import LearningRateSchedule
from keras.src.regularizers import Regularizer

from gingham.tensor import attributes
from keras_gingham.src.layer import PLAIN_TYPES, Edits

Product = TypeVar("Product")
Settings = dict[tuple[Hashable, str], Hashable]
"""For each owner and attribute that a trace may have read, a value that is equal until an edit."""

_KEPT = 2  # Training loops switch `trainable` back and forth.
_REBUILDS_BEFORE_WARNING = 8

# Layers report their own edits, and keep notes that no step should be compiled again for.
attributes.watch(
    BaseOptimizer, LearningRateSchedule, Loss, Metric, Regularizer, Constraint, apart_from=(Layer,)
)


def no_settings(model: Any) -> Settings:
    return {}


class PerRevision(Generic[Product]):
    """Holds `make()`, made again when a layer or one of the `further_settings` changes."""

    def __init__(
        self,
        model: Any,
        make: Callable[[], Product],
        further_settings: Callable[[Any], Settings] = no_settings,
    ) -> None:
        self._model, self._make, self._further_settings = model, make, further_settings
        self._recent: list[tuple[Settings, Product]] = []
        self._edits_seen = -1
        self._further_seen: Settings = {}
        self._rebuilds = 0

    def current(self) -> Product:
        """Return the product at almost no cost, noticing edits to layers only."""
        if self._edits_seen == Edits.so_far:
            return self._recent[0][1]
        return self.refreshed()

    def refreshed(self) -> Product:
        """Return the product after comparing every setting."""
        edits = Edits.so_far
        further = self._further_settings(self._model)
        if edits == self._edits_seen and further == self._further_seen:
            return self._recent[0][1]
        settings = dict(further)
        for layer in self._model._flatten_layers():
            for name, token in Edits.of(layer).changed.items():
                settings[id(layer), name] = token
        recent = self._recent
        entry = next((entry for entry in recent if entry[0] == settings), None)
        if entry is None:
            if recent:
                self._count_rebuild(recent[0][0], settings)
            entry = (settings, self._make())
        self._recent = [entry, *[other for other in recent if other is not entry]][:_KEPT]
        self._edits_seen, self._further_seen = edits, further
        return entry[1]

    def _count_rebuild(self, old: Settings, new: Settings) -> None:
        self._rebuilds += 1
        if self._rebuilds == _REBUILDS_BEFORE_WARNING and not self._model.run_eagerly:
            names = sorted({key[1] for key, _ in old.items() ^ new.items()})
            warnings.warn(
                f"Model {self._model.name!r} is compiled again whenever one of its attributes "
                f"changes, which is slow, and this keeps happening to {', '.join(names)}. Keep a "
                "changing number in a keras.Variable, or outside the model if no step reads it.",
                stacklevel=2,
            )


def loss_settings(model: Any) -> Settings:
    """A compiled step watches what regularizers and constraints hold, but not which are in use."""
    layers = model._flatten_layers()
    variables = [each for layer in layers for each in layer._trainable_variables]
    return {
        (None, "regularizer"): tuple([each._regularizer for each in variables]),
        (None, "constraint"): tuple([each._constraint for each in variables]),
    }


def training_settings(model: Any) -> Settings:
    return {**loss_settings(model), (None, "trainable"): tuple(map(id, _switched_variables(model)))}


def _switched_variables(model: Any) -> list[Any]:
    """Return the variables whose `trainable` is not what it was when they were made."""
    switched = []
    for layer in model._flatten_layers():
        switched += [each for each in layer._trainable_variables if not each.trainable]
        switched += [each for each in layer._non_trainable_variables if each.trainable]
    return switched


def plain_attributes(*owners: Any) -> Settings:
    return {
        (position, name): value
        for position, owner in enumerate(owners)
        for name, value in getattr(owner, "__dict__", {}).items()
        if type(value) in PLAIN_TYPES and name != "built"
    }
