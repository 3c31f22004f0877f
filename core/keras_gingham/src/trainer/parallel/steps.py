"""A step that each rank runs on its share, and that leaves them all with the same variables."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from keras.src import tree

from gingham.core import dtypes
from gingham.tensor import State, Tensor
from gingham.tensor.context import context, entered
from gingham.tensor.state import state_of
from keras_gingham.src.random.keys import separate_stream
from keras_gingham.src.trainer.compiling.programs import Program, Step
from keras_gingham.src.trainer.data.examples import Examples
from keras_gingham.src.trainer.parallel.shares import Share, of_one_batch, sums, weight, world
from keras_gingham.src.trainer.steps import is_overridden


class Reconciler:
    """Stands between a step and the model's variables, metrics included.

    What the step assigns is combined over the ranks before it is read again. So all the metrics of
    a step, and the statistics of batch norm, travel together when the first result is asked for.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._outer = model, context.scope
        self._aggregations: dict[State | None, str | None] = {}
        self._before: dict[State, Tensor] = {}  # Of the variables on which the ranks now differ.
        self.is_in_agreement = False

    def read(self, state: State) -> Tensor:
        if state in self._before:
            self.reconcile()
        return self._read(state)

    def write(self, state: State, value: Tensor) -> None:
        if not self.is_in_agreement and state not in self._before and self._aggregation(state):
            self._before[state] = self._read(state)
        self._write(state, value)

    @contextlib.contextmanager
    def in_agreement(self) -> Iterator[None]:
        """Run a block in which every rank assigns the same values."""
        self.is_in_agreement = True
        try:
            yield
        finally:
            self.is_in_agreement = False

    def reconcile(self) -> None:
        before, self._before = self._before, {}
        terms = [self._term(state, old) for state, old in before.items()]
        totals = sums.of("combining metrics and statistics", terms)
        for (state, old), total in zip(before.items(), totals, strict=True):
            new = old + total if self._aggregation(state) == "sum" else total
            self._write(state, new.astype(old.dtype))

    def _term(self, state: State, old: Tensor) -> Tensor:
        new = self._read(state)
        match self._aggregation(state):
            case "sum":
                return weight.counted(new.astype(dtypes.promote(new.dtype, "uint8")) - old)
            case "only_first_replica":
                return new * world.leads
            case _:
                return weight.weighted(new)

    def _aggregation(self, state: State) -> str | None:
        if state not in self._aggregations:  # The step may have made it.
            for variable in (*self._model.variables, *self._model.metrics_variables):
                # Seeds and counters move alike everywhere, and have no mean.
                is_count = (
                    variable.aggregation in ("none", "mean") and "float" not in variable.dtype
                )
                self._aggregations[state_of(variable)] = None if is_count else variable.aggregation
        return self._aggregations.setdefault(state, None)

    def _read(self, state: State) -> Tensor:
        return self._outer.read(state) if self._outer else state.read_now()

    def _write(self, state: State, value: Tensor) -> None:
        if self._outer:
            self._outer.write(state, value)
        else:
            state.write_now(value)


running: ContextVar[Reconciler | None] = ContextVar("gingham_shared_step", default=None)
"""Set while a step runs on a share."""


def _on_share(model: Any, step: Callable[[Any], Any], has_own_logs: bool, batch: Any) -> Any:
    reconciler = Reconciler(model)
    token = running.set(reconciler)
    try:
        with entered(reconciler, context.trace), separate_stream(world.rank):
            logs = step(batch)
    finally:
        running.reset(token)
    reconciler.reconcile()
    if not has_own_logs:
        return logs
    return tree.pack_sequence_as(logs, weight.mean("combining the logs", tree.flatten(logs)))


class SharedProgram(Program):
    def __init__(self, model: Any, phase: str) -> None:
        super().__init__(model, phase)
        has_own_logs = is_overridden(model, f"{phase}_step", "compute_metrics")
        self._step = partial(_on_share, model, self._step, has_own_logs)
        self._purpose = f"a {phase} step"

    def admit(self, examples: Examples, batch: Share) -> None:
        super().admit(examples, batch.batch)

    def run(self, batch: Share) -> Any:
        batch = of_one_batch(self._purpose, batch)
        weight.agree(self._purpose, batch)
        return super().run(batch.batch)


class SharedStep(Step):
    @staticmethod
    def program(model: Any, phase: str) -> Program:
        return (Program if phase == "predict" else SharedProgram)(model, phase)
