"""Passes over the data in which the ranks start alike, decide alike, and only rank 0 writes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from keras.src import callbacks as keras_callbacks
from keras.src import tree
from keras.src.backend.common import global_state
from keras.src.callbacks import CallbackList
from keras.src.distribution import distribution_lib

from gingham.core.devices import current_device
from gingham.tensor import as_tensor
from keras_gingham.src.internals import inside
from keras_gingham.src.trainer import loops
from keras_gingham.src.trainer.data.examples import Examples
from keras_gingham.src.trainer.data.gaps import variables_of
from keras_gingham.src.trainer.parallel.shares import cut_share, cut_whole, world
from keras_gingham.src.trainer.parallel.steps import SharedStep
from keras_gingham.src.trainer.phases import Logs, Phase

_WRITERS = (
    keras_callbacks.BackupAndRestore,
    keras_callbacks.CSVLogger,
    keras_callbacks.ModelCheckpoint,
    keras_callbacks.OrbaxCheckpoint,
    keras_callbacks.ProgbarLogger,
    keras_callbacks.RemoteMonitor,
    keras_callbacks.TensorBoard,
)


class QuietPhase(Phase):
    """Each rank does all of the work, as in `predict`, but only one reports."""

    def take(self, *args: Any, **kwargs: Any) -> Phase:
        with _distribution_hidden():
            return super().take(*args, **kwargs)

    def callback_list(self, callbacks: Any, verbose: int | str, epochs: int = 1) -> CallbackList:
        if not world.leads and not isinstance(callbacks, CallbackList):
            callbacks = [c for c in tree.flatten(callbacks or []) if not isinstance(c, _WRITERS)]
        return super().callback_list(callbacks, verbose if world.leads else 0, epochs)


class SharedPhase(QuietPhase):
    """Training or testing, with each batch divided among the ranks."""

    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        self._divides = getattr(distribution_lib.distribution(), "auto_shard_dataset", True)
        self.cut = cut_share if self._divides else cut_whole

    def begin_training(self, callbacks: CallbackList) -> None:
        super().begin_training(callbacks)  # In which rank 0 may restore a backup.
        model = self._model
        inside(model).initial_epoch = world.broadcast(
            "the start of fit", inside(model).initial_epoch
        )
        _copy_from_leader(model)

    def is_stopped(self) -> bool:
        return any(world.meet("deciding whether to go on", super().is_stopped()))

    def run_epoch(
        self, callbacks: CallbackList, to_logs: Callable[[Any], Logs] = lambda logs: logs
    ) -> Logs | None:
        self._start_alike()
        if self._divides:
            world.share_random_state()  # So that arrays and datasets are shuffled alike.
        return super().run_epoch(callbacks, to_logs)

    def measure_epoch(self, callbacks: CallbackList) -> Logs:
        logs = super().measure_epoch(callbacks)
        # Different devices round differently, which must neither build up nor split a decision.
        if self._name == "train" and _devices_differ():
            _copy_from_leader(self._model)
        return world.broadcast("the end of an epoch", logs)

    def run_batch(self, examples: Examples) -> Any:
        self._step.admit(examples, self.cut(examples, ...))
        self._start_alike()
        return super().run_batch(examples)

    def _start_alike(self) -> None:
        if self._model._gingham.copied != len(variables_of(self._model)):
            _copy_from_leader(self._model)


class Trainer(loops.Trainer):
    _step_type = SharedStep

    def __init__(self) -> None:
        super().__init__()
        self._gingham.copied = None  # How many variables there were when rank 0's were taken.

    def _gingham_phase(self, name: str) -> Phase:
        return (QuietPhase if name == "predict" else SharedPhase)(self, name)


def _copy_from_leader(model: Any) -> None:
    variables = variables_of(model)
    for index, variable in enumerate(variables):
        described = f"{variable.dtype}{list(variable.shape)}"
        purpose = f"copying variable {index + 1} of {len(variables)}, of {described}"
        value = world.broadcast(purpose, variable.numpy() if world.leads else None)
        if not world.leads:
            variable.assign(as_tensor(value, variable.dtype))
    model._gingham.copied = len(variables)


def _devices_differ() -> bool:
    return len(set(world.gather("comparing devices", current_device().description))) > 1


@contextlib.contextmanager
def _distribution_hidden() -> Iterator[None]:
    """Keras's adapters would deal whole batches out to the ranks, or refuse the data."""
    name, distribution = distribution_lib.GLOBAL_ATTRIBUTE_NAME, distribution_lib.distribution()
    global_state.set_global_attribute(name, None)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, distribution)
