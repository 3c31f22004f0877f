"""A Mac's GPU, as gingham sees it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gingham.plugin import Executable, Graph, Roles, Spec, dtypes
from gingham.plugin.gpu import (
    Buffer,
    Dispatch,
    GpuDevice,
    GpuTraits,
    Launcher,
    OnFirstUse,
    Renderer,
)
from gingham_metal import language
from gingham_metal.binding import Gpu
from gingham_metal.launcher import MOST_BUFFERS, Builder, MetalLauncher
from gingham_metal.session import Session

# The binding tells nothing of a GPU but its name and its memory.
TRAITS = GpuTraits(
    kind="gpu",
    dtypes=tuple([dtype for dtype in dtypes.ALL if dtype != "float64"]),
    gflops=0,  # Never measured.
    automatic=False,
    units=10,  # The cores of the commonest chips.
    local_bytes=32768,
    most_buffers=MOST_BUFFERS,
    parameter_bytes=4096,
)


@dataclass(eq=False)
class MetalDevice(GpuDevice):
    """It opens on first use, and its traits are then those that the probes have shown to hold."""

    gpu: Gpu = field(kw_only=True)

    def __post_init__(self) -> None:
        self._opened: Callable[[], tuple[Session, Builder]] = OnFirstUse(self.name, self._open)

    def _open(self) -> tuple[Session, Builder]:
        from gingham_metal import probes  # Deferred: it brings in the conformance kit.

        session = Session(self.name, self.gpu)
        opened = session, Builder(session)
        on_trial = replace(self, kernels={})
        on_trial._opened = lambda: opened
        probes.examine(on_trial, self.gpu)
        self.traits = on_trial.traits
        return opened

    def session(self) -> Session:
        return self._opened()[0]

    def read(self, buffer: Buffer, offset: int, spec: Spec) -> np.ndarray:
        with self.session().settled(buffer, offset, spec) as shared:
            return shared.copy()

    def write(self, buffer: Buffer, offset: int, array: np.ndarray) -> None:
        spec = Spec(array.shape, dtypes.name_of(array.dtype))
        with self.session().settled(buffer, offset, spec) as shared:
            np.copyto(shared, array)

    def move(self, source: tuple[Buffer, int], target: tuple[Buffer, int], size: int) -> None:
        """The binding has no blits, but the host shares the GPU's memory."""
        session, spec = self.session(), Spec((size,), "uint8")
        with session.settled(*source, spec) as old, session.settled(*target, spec) as new:
            np.copyto(new, old)

    def compile(self, graph: Graph, roles: Roles) -> Executable:
        self._opened()
        return super().compile(graph, roles)

    def renderer_for(self, traits: GpuTraits) -> Renderer:
        return language.for_groups_of(traits.group_size)

    def build(self, dispatches: Sequence[Dispatch]) -> Launcher:
        session, builder = self._opened()
        with session.explaining():
            launcher = MetalLauncher(self.session, builder, dispatches)
        if launcher.group_limit == 1:
            logging.getLogger("gingham").warning(
                "%s does not give kernels the groups of threads that they ask for, so gingham "
                "uses kernels without groups, which are much slower.",
                self.name,
            )
            self.traits = replace(self.traits, group_size=1, matrix_units=())
        return launcher
