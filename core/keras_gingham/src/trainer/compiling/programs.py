"""A step made ready to run: built, traced and checked against, for a model with certain layers."""

import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from keras.src import tree
from keras.src.trainers.trainer import model_supports_jit

import gingham
from gingham.errors import ImpureError, TracingError, warn
from gingham.support.interrupts import Uninterrupted
from gingham.support.lru import LruCache
from gingham.tensor import as_tensor
from gingham.tensor.foreign import ForeignCallError
from gingham.transforms.changes import Tracked, follow
from keras_gingham.src.internals import inside
from keras_gingham.src.trainer.compiling import building, other_backends
from keras_gingham.src.trainer.data import gaps, ids, lookups
from keras_gingham.src.trainer.data.examples import Examples, Reader
from keras_gingham.src.trainer.data.outputs import concatenated, to_numpy
from keras_gingham.src.trainer.steps import Steps, is_overridden
from keras_gingham.src.widths import declared_in

_MOST_REHEARSALS = 4096  # More than a compiled function has signatures. Each is a few numbers.


class Step:
    """A model's `train_function`, `test_function` or `predict_function`."""

    def __init__(self, model: Any, phase: str) -> None:
        self._phase = phase
        self.programs = Tracked.made_by(partial(self.program, model, phase))

    @staticmethod
    def program(model: Any, phase: str) -> "Program":
        return Program(model, phase)

    def __call__(self, batches: list[Any]) -> Any:
        """Run a step on each batch. Return the last logs, or all the predictions."""
        program = self.programs.current()
        results = [program.run(batch) for batch in batches]
        if self._phase == "predict" and len(results) > 1:
            return concatenated([to_numpy(result) for result in results])
        return results[-1]

    def admit(self, examples: Examples, batch: Any) -> None:
        self.programs.current().admit(examples, batch)


class Program:
    def __init__(self, model: Any, phase: str) -> None:
        self._model, self._phase = model, phase
        self._step = getattr(model, f"{phase}_step")
        self._is_stock = not is_overridden(model, f"{phase}_step")
        if not self._is_stock:
            self._step = other_backends.explaining(self._step, f"{phase}_step")
        # Code of the user's that sees x may want it as it was given, not as the model declares.
        sees_x = phase != "predict" and is_overridden(model, "compute_loss", "compute_metrics")
        graph = building.graph_of(model) if self._is_stock and not sees_x else None
        takes_text = bool(lookups.lookups_in(model))
        self.reader = Reader(
            graph, takes_text, model._gingham.columns, phase == "train", declared_in(model)
        )
        self._cut, self._is_traceable = lookups.prepared(model, graph)
        self._is_eager = model.run_eagerly or not self._is_traceable
        self._compiled = self._jitted()
        self._rehearsed = Rehearsals(model)
        self._built: LruCache[None] = LruCache(1)

    def admit(self, examples: Examples, batch: Any) -> None:
        """Get ready for batches like this one, and check the ids in `examples`."""
        try:
            limits = self._limits(self._cut.look_up(batch) if self._cut else batch)
        except (ValueError, RuntimeError):
            self.reader.require_declared_shapes(examples)
            if self._is_stock:
                examples.require_equal_rows()
            raise
        limits.check(examples)

    def run(self, batch: Any) -> Any:
        if self._cut:
            batch = self._cut.look_up(batch)
        is_guarded = self._phase == "train" and gaps.is_guarding.get()
        if not self._is_eager:
            try:
                return self._compiled(batch, is_guarded)[0]
            except TracingError as error:
                self._turn_eager(error)
        return self._step_for(is_guarded)(_eager_tensors(batch))

    def _step_for(self, is_guarded: bool) -> Callable[[Any], Any]:
        return partial(gaps.guarded, self._model, self._step) if is_guarded else self._step

    def notice_callbacks(self) -> None:
        """Trace again if the step may run eagerly: callbacks can make it want values, to log."""
        if not self._model.jit_compile and model_supports_jit(self._model):
            self._compiled = self._jitted()

    def _jitted(self) -> Any:
        step: Any = partial(self._traced)
        step.__qualname__ = f"The {self._phase} step of model {self._model.name!r}"  # For warnings.
        return gingham.jit(step)

    def _turn_eager(self, error: TracingError) -> None:
        if isinstance(error, ImpureError):
            self._is_eager = True
            name = f"The {self._phase} step of model {self._model.name!r}"
            warn(f"{name} is not compiled, which is slow. {error}")
            return
        if not _may_run_eagerly(self._model, error):
            raise error
        self._is_eager = True
        warnings.warn(
            f"Model {self._model.name!r} has jit_compile=False and needs values while it runs, so "
            f"its {self._phase} steps are not compiled, which is slow. No gradient flows through "
            f"a value that is read.\n{error}",
            stacklevel=2,
        )

    def _limits(self, batch: Any) -> ids.Limits:
        self._built.get((), lambda: self._build(batch))
        if not self._is_eager:
            try:
                return self._compiled.compiled_for(batch, False).results[-1]
            except TracingError as error:
                self._turn_eager(error)
        if not self._is_traceable or not self._is_stock:
            return ids.Limits()
        step = Steps.predict_step if self._phase == "predict" else Steps.test_step
        return self._rehearsed.limits(partial(step, self._model), batch)

    def _build(self, batch: Any) -> None:
        with Uninterrupted():  # Keras would take a half-built optimizer or layer for a whole one.
            if self._is_stock and self._is_traceable:
                building.build_forward(self._model, batch, self._phase != "predict")
            if self._phase == "train":
                building.build_optimizer(self._model)

    def _traced(self, batch: Any, is_guarded: bool) -> tuple[Any, ids.Limits]:
        follow(getattr(self._model, f"{self._phase}_step"))
        try:
            return ids.traced_with_limits(self._model, self._step_for(is_guarded), batch)
        finally:
            inside(self._model).clear_losses()  # They are tensors of this trace.


class Rehearsals:
    """The limits of an eager step, for each kind of batch."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._known = Tracked(lambda readings: (readings, LruCache[ids.Limits](_MOST_REHEARSALS)))

    def limits(self, step: Callable[[Any], Any], batch: Any) -> ids.Limits:
        key: Hashable = tuple(
            (path, leaf.shape[1:], leaf.dtype)
            for path, leaf in tree.flatten_with_path(batch)
            if hasattr(leaf, "shape")
        )
        readings, known = self._known.current()

        def rehearse() -> ids.Limits:
            with readings.recording(is_deep=False) as effects:
                limits = ids.limits_by_rehearsal(self._model, step, batch)
            effects.undo()
            return limits

        return known.get(key, rehearse)


def _may_run_eagerly(model: Any, error: TracingError) -> bool:
    """Other backends run such a model's Python on every step, so programs count on that."""
    # Keras also clears the flag by itself, for layers that XLA cannot compile. That is no reason
    # to let a call of NumPy cut a gradient.
    is_users_choice = model_supports_jit(model)
    return not model.jit_compile and (is_users_choice or not isinstance(error, ForeignCallError))


def _eager_tensors(batch: Any) -> Any:
    """Return the batch as tensors, unless it has text: Keras refuses a nest of both."""

    def tensor(leaf: Any) -> Any:
        return as_tensor(leaf, leaf.dtype.name) if isinstance(leaf, np.ndarray) else leaf

    arrays = [leaf for leaf in tree.flatten(batch) if isinstance(leaf, np.ndarray)]
    has_text = any(array.dtype.kind in "OSTU" for array in arrays)
    return batch if has_text else tree.map_structure(tensor, batch)
