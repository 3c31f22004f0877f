"""Mutable state: what a variable is to the tracer and to compiled steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from gingham.core.devices import Buffer, Device
from gingham.core.ops import Spec
from gingham.errors import ShapeError
from gingham.support.forking import lock_that_fork_awaits
from gingham.tensor.context import context
from gingham.tensor.storage import Storage
from gingham.tensor.tensor import Tensor, adopt


class Ledger:
    """Lets a compiled step see at a glance that no variable needs a second look."""

    def __init__(self) -> None:
        # Held while variables change, so nobody sees half a step.
        self.lock = lock_that_fork_awaits()
        self.changes = 0
        self.last_writer = 0  # The step that ran last, if nobody has looked at a variable since.


ledger = Ledger()


class State:
    """A cell that holds a tensor of one spec.

    Its value is either a tensor, which others may hold too, or a buffer of its own, which compiled
    steps update in place. Reading it turns the buffer into a tensor, so the next step copies first.
    """

    def __init__(self, value: Tensor) -> None:
        self.spec: Spec = value.spec
        self.version = 0
        self._value: Tensor | tuple[Device, Buffer] = value
        if context.trace is None:
            self.write_now(value)
        else:
            context.trace.note_created(self, value)

    def __gingham_tensor__(self) -> Tensor:
        return self.read()

    def __gingham_state__(self) -> State:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (Tensor(Storage.of_array(self.numpy())),)

    def read(self) -> Tensor:
        return context.scope.read(self) if context.scope else self.read_now()

    def write(self, value: Tensor) -> None:
        if value.spec != self.spec:
            raise ShapeError(f"A variable of {self.spec} cannot be given a value of {value.spec}.")
        if context.scope:
            context.scope.write(self, value)
        else:
            self.write_now(value)

    def read_now(self) -> Tensor:
        """Return the real value, whatever is being traced."""
        with ledger.lock:
            if not isinstance(self._value, Tensor):
                self._value = Tensor(Storage.of_buffer(self.spec, *self._value))
                ledger.last_writer = 0
            self.join_backlog()
            return self._value

    def join_backlog(self) -> None:
        """Have a value that was set aside computed with the next work that is put off."""
        if isinstance(self._value, Tensor) and self._value.storage is None:
            context.pending[id(self._value)] = self._value

    def write_now(self, value: Tensor) -> None:
        if value.traced_by is not None:
            value.computed()  # Raises: a traced tensor has no value to keep.
        # A tensor of its own, so that no attribute of `value`, such as a mask, sticks to it.
        kept = Tensor(value.storage) if value.storage else adopt([value.node], None, None)[0]
        with ledger.lock:
            self._value = kept
            self.version += 1
            ledger.changes += 1
            ledger.last_writer = 0

    def numpy(self) -> np.ndarray:
        """Return a copy of the real value, without costing the next step a copy."""
        with ledger.lock:
            if isinstance(self._value, Tensor):
                return self._value.numpy()
            return self._value[0].download(self._value[1], self.spec)

    def buffer_to_read(self, device: Device) -> Buffer:
        """Return the value on `device`, good until `version` moves. Hold the ledger's lock."""
        if not isinstance(self._value, Tensor) and self._value[0] is device:
            return self._value[1]
        return self.read_now().computed().on(device)

    def buffer_to_update(self, device: Device) -> Buffer:
        """Return the value in a buffer that nothing else holds. Hold the ledger's lock."""
        if isinstance(self._value, Tensor) or self._value[0] is not device:
            storage = self.read_now().computed()
            if storage.resident and storage.resident[0] is device:
                self._value = device, device.copy(storage.resident[1], self.spec)
            else:
                self._value = device, device.upload(storage.array())
        self.version += 1
        return self._value[1]


def state_of(value: Any) -> State | None:
    """Return the state behind a variable, or None for anything else."""
    return value.__gingham_state__() if hasattr(value, "__gingham_state__") else None
