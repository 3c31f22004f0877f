"""A Mac's GPU, as gingham sees it through either binding."""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gingham.plugin import DeviceRegistrar, Spec, dtypes
from gingham.plugin.gpu import (
    Buffer,
    Dispatch,
    GpuDevice,
    GpuTraits,
    Launcher,
    OnFirstUse,
    Renderer,
)
from gingham_metal.binding import BUFFER_SLOTS, Gpu, MetalSession
from gingham_metal.words import STANDING, check_command

# Metal does not say how large a GPU is. Until `gingham setup` has measured it, it counts as a small
# one of its kind, by the last of these that its name has. Too few units only cut launches shorter.
_UNITS = {"Apple": 8, "Pro": 14, "Max": 24, "Ultra": 48, "Radeon": 8, "Intel": 2}
_GFLOPS_PER_UNIT = 300  # 128 multiply-adds at about 1.2 GHz.


def offer(
    register: DeviceRegistrar, family: str, gpus: Sequence[Gpu], binding: type[MetalSession]
) -> None:
    if not gpus:
        register.unavailable(family, "macOS shows this process no GPU with Metal")
    system = f"macOS {platform.mac_ver()[0]}".strip()
    for index, gpu in enumerate(gpus):
        name, traits = f"{family}:{index}", _traits(gpu, binding)
        description = f"{gpu.name} ({system}): {STANDING}. Check it with: {check_command(name)}"
        renderer = binding.language(traits.group_size)
        register(
            MetalDevice(name, description, traits, renderer=renderer, gpu=gpu, binding=binding)
        )


def _traits(gpu: Gpu, binding: type[MetalSession]) -> GpuTraits:
    units = [4, *[count for word, count in _UNITS.items() if word in gpu.name]][-1]
    return GpuTraits(
        kind="gpu",
        dtypes=tuple([dtype for dtype in dtypes.ALL if dtype != "float64"]),
        gflops=units * _GFLOPS_PER_UNIT,
        automatic=binding.automatic,
        units=units,
        local_bytes=32768,  # Every Mac's GPU has at least this.
        most_buffers=BUFFER_SLOTS - binding.own_buffers,
        parameter_bytes=4096,
        allocation_bytes=gpu.buffer_bytes,
        arenas=-(-gpu.memory_bytes // gpu.buffer_bytes) + 2,
    )


@dataclass(eq=False)
class MetalDevice(GpuDevice):
    """It opens on first use, and its traits are then those that the probes have shown to hold."""

    gpu: Gpu = field(kw_only=True)
    binding: type[MetalSession] = field(kw_only=True)

    def __post_init__(self) -> None:
        self._opened: Callable[[], MetalSession] = OnFirstUse(self.name, self._open)

    def _open(self) -> MetalSession:
        from gingham_metal import probes  # Deferred: it brings in the conformance kit.

        session, on_trial = self.binding(self.name, self.gpu), replace(self, kernels={})
        on_trial._opened = lambda: session
        probes.examine(on_trial, self.gpu)
        self.traits = on_trial.traits
        return session

    def session(self) -> MetalSession:
        return self._opened()

    def read(self, buffer: Buffer, offset: int, spec: Spec) -> np.ndarray:
        return self.session().read(buffer, offset, spec)

    def start_reading(self, buffer: Buffer, offset: int, spec: Spec) -> Callable[[], np.ndarray]:
        return self.session().start_reading(buffer, offset, spec)

    def write(self, buffer: Buffer, offset: int, array: np.ndarray) -> None:
        self.session().write(buffer, offset, array)

    def move(self, source: tuple[Buffer, int], target: tuple[Buffer, int], size: int) -> None:
        self.session().move(source, target, size)

    def effective_traits(self) -> GpuTraits:
        self.session()
        return super().effective_traits()

    def renderer_for(self, traits: GpuTraits) -> Renderer:
        return self.binding.language(traits.group_size)

    def build(self, dispatches: Sequence[Dispatch]) -> Launcher:
        session = self.session()
        with session.explaining():
            launcher = session.build(dispatches, self.session)
        self.traits = session.narrowed(self.traits, launcher)
        return launcher

    def caveats(self) -> list[str]:
        self.session()
        matrices = "on" if self.traits.matrix_units else "without"
        return [f"It has no float64, and multiplies {matrices} SIMD-group matrices"]
