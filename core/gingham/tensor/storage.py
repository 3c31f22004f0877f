"""The values of a computed tensor, on the host, on a device, or on both."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gingham.core import dtypes
from gingham.core.devices import Buffer, Device
from gingham.core.ops import Op, Spec


class Storage:
    """Values that never change. It owns its memory: nobody else may write to it."""

    __slots__ = ("__weakref__", "host", "resident", "spec")

    def __init__(self, spec: Spec, host: np.ndarray | None = None) -> None:
        self.spec = spec
        self.host = host
        self.resident: tuple[Device, Buffer] | None = None

    @classmethod
    def of_array(cls, array: np.ndarray) -> Storage:
        return cls(Spec(array.shape, dtypes.name_of(array.dtype)), array)

    @classmethod
    def of_buffer(cls, spec: Spec, device: Device, buffer: Buffer) -> Storage:
        storage = cls(spec, buffer if device.shares_host_memory else None)
        storage.resident = device, buffer
        return storage

    def array(self) -> np.ndarray:
        """Return the values, to be read only."""
        if self.host is not None:
            return self.host
        assert self.resident is not None
        array = self.resident[0].download(self.resident[1], self.spec)
        if array.nbytes <= 1024:  # Logs and counters are read many times.
            self.host = array
        return array

    def to_numpy(self) -> np.ndarray:
        """Return the values in a new array."""
        array = self.array()
        return np.array(array, order="C") if array is self.host else array

    def on(self, device: Device) -> Buffer:
        """Return the values in a buffer of `device`, to be read only."""
        resident = self.resident
        if resident is None or resident[0] is not device:
            array = self.array()
            usable = device.shares_host_memory and array.flags.c_contiguous
            resident = device, array if usable else device.upload(array)
            if device.shares_host_memory:
                self.host = resident[1]
            self.resident = resident
        return resident[1]


@dataclass(frozen=True)
class Stored(Op):
    """A computed tensor, as a leaf of nodes that are not yet a graph."""

    storage: Storage

    def infer(self) -> Spec:
        return self.storage.spec
