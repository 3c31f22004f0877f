"""What a GPU plugin implements: memory, a compiler and a way to launch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gingham.compiler import plan
from gingham.devices import Buffer, Device, Executable, Roles, precision
from gingham.gpu.dialect import Dialect
from gingham.gpu.dispatch import Dispatch
from gingham.gpu.replay import GpuExecutable, Launcher
from gingham.gpu.session import GpuSession
from gingham.gpu.target import GpuTarget
from gingham.gpu.traits import GpuTraits
from gingham.ops import Graph, Spec


@dataclass(eq=False)
class GpuDevice(Device):
    """Work runs in the order it is started in, so a dropped buffer may be reused at once."""

    traits: GpuTraits
    dialect: Dialect = field(kw_only=True)

    takes_composites = True

    @abstractmethod
    def session(self) -> GpuSession:
        """Return the open device, opening it on first use."""

    @abstractmethod
    def read(self, buffer: Buffer, offset: int, spec: Spec) -> np.ndarray:
        """Wait for the array that starts `offset` bytes into a buffer."""

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, array: np.ndarray) -> None:
        """Write a contiguous array into a buffer, after the work that has been started."""

    @abstractmethod
    def build(self, dispatches: Sequence[Dispatch]) -> Launcher: ...

    def dialect_for(self, traits: GpuTraits) -> Dialect:
        """Return the dialect of a program, whose traits may be narrower than the device's."""
        return self.dialect

    def allocate(self, size: int) -> Buffer:
        """Return a buffer of `size` bytes, which may be none, or raise `OutOfMemoryError`."""
        return self.session().allocate(size)

    def upload(self, array: np.ndarray) -> Buffer:
        return self.session().upload(array)

    def synchronize(self) -> None:
        self.session().finish()

    def download(self, buffer: Buffer, spec: Spec) -> np.ndarray:
        return self.read(buffer, 0, spec)

    def compile(self, graph: Graph, roles: Roles) -> Executable:
        traits = self.traits
        if precision() == "tf32":
            traits = replace(traits, matrix_units=traits.matrix_units + traits.tf32_units)
        return GpuExecutable(self, traits, plan(graph, roles, GpuTarget(self, traits)))
