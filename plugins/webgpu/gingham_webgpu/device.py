"""A WebGPU adapter, as gingham sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gingham.plugin import DeviceError, Spec, dtypes
from gingham.plugin.gpu import (
    Buffer,
    Dispatch,
    GpuDevice,
    GpuTraits,
    Launcher,
    OnFirstUse,
    Renderer,
)
from gingham.plugin.support import cached_property
from gingham_webgpu.adapters import Adapter
from gingham_webgpu.building import Builder
from gingham_webgpu.gpu import Gpu
from gingham_webgpu.launcher import TurnTable, WebGpuLauncher
from gingham_webgpu.session import Session
from gingham_webgpu.wgsl import functions
from gingham_webgpu.wgsl.renderer import Wgsl


class _Opened(NamedTuple):
    session: Session
    builder: Builder
    turns: TurnTable


@dataclass(eq=False)
class WebGpuDevice(GpuDevice):
    """Its kernels use the adapter's optional features only where a probe has seen them work."""

    renderer: Wgsl = field(kw_only=True)
    adapter: Adapter = field(kw_only=True)
    is_on_trial: bool = field(default=False, kw_only=True)
    """Whether it is the copy that runs the probes, which takes every feature on trust."""

    def __post_init__(self) -> None:
        self._opened = OnFirstUse(self.name, self._open)

    def _open(self) -> _Opened:
        gpu = Gpu(self.name, self.adapter)
        session, builder = Session(gpu, int(self.traits.allocation_bytes)), Builder(gpu)
        return _Opened(session, builder, TurnTable(session, builder))

    def _holds(self, probe: str) -> bool:
        if self.is_on_trial:
            return True
        from gingham_webgpu import probes  # Deferred: it brings in the conformance kit.

        on_trial = replace(self, is_on_trial=True)
        on_trial._opened = self._opened
        kernels = repr(self.renderer), str(self.traits.subgroup_size), functions.source()
        return probes.holds(on_trial, probe, (self.description, *kernels))

    @cached_property
    def _has_subgroups(self) -> bool:
        return self.traits.subgroup_size > 1 and self._holds("subgroups")

    @cached_property
    def _converts_halves(self) -> bool:
        return self.renderer.converts_halves and self._holds("f16")

    def effective_traits(self) -> GpuTraits:
        traits = super().effective_traits()
        return traits if self._has_subgroups else replace(traits, subgroup_size=1)

    def renderer_for(self, traits: GpuTraits) -> Renderer:
        return replace(self.renderer, converts_halves=self._converts_halves)

    def caveats(self) -> list[str]:
        lacking = [dtype for dtype in dtypes.ALL if dtype not in self.traits.dtypes]
        caveats = [
            f"It has no {' or '.join(lacking)}",
            f"An array may take {self.traits.allocation_bytes / 2**20:,.0f} MB at most",
        ]
        if not self._holds("special values"):
            caveats.append("Its arithmetic can lose NaN and infinity")
        if not self._holds("subnormals"):
            caveats.append("It takes float32 numbers below 1.2e-38 for zero")
        return caveats

    def session(self) -> Session:
        return self._opened().session

    def read(self, buffer: Buffer, offset: int, spec: Spec) -> np.ndarray:
        array = np.empty(spec.shape, dtypes.numpy_dtype(spec.dtype))
        self.session().read(buffer, offset, array)
        return array

    def write(self, buffer: Buffer, offset: int, array: np.ndarray) -> None:
        self.session().write(buffer, offset, array)

    def move(self, source: tuple[Buffer, int], target: tuple[Buffer, int], size: int) -> None:
        self.session().move(source, target, size)

    def build(self, dispatches: Sequence[Dispatch]) -> Launcher:
        _, builder, turns = self._opened()
        needed = max((len(dispatch.buffers) for dispatch in dispatches), default=0)
        if needed > self.traits.most_buffers:
            raise DeviceError(
                f"A kernel needs {needed} buffers, but {self.name} allows "
                f"{self.traits.most_buffers}. Choose another device with `gingham setup`."
            )
        built = builder.build(dispatch.kernel for dispatch in dispatches)
        return WebGpuLauncher(self.session, turns, dispatches, built)
