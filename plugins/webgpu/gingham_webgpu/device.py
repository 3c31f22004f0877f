"""A WebGPU adapter, as gingham sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gingham.plugin import Spec, dtypes
from gingham.plugin.gpu import Buffer, Dispatch, GpuDevice, Launcher, OnFirstUse
from gingham_webgpu.adapters import Adapter
from gingham_webgpu.building import Builder
from gingham_webgpu.gpu import Gpu
from gingham_webgpu.launcher import TurnTable, WebGpuLauncher
from gingham_webgpu.session import Session


class _Opened(NamedTuple):
    session: Session
    builder: Builder
    turns: TurnTable


@dataclass(eq=False)
class WebGpuDevice(GpuDevice):
    adapter: Adapter = field(kw_only=True)

    def __post_init__(self) -> None:
        self._opened = OnFirstUse(self.name, self._open)

    def _open(self) -> _Opened:
        gpu = Gpu(self.name, self.adapter)
        session, builder = Session(gpu, int(self.traits.allocation_bytes)), Builder(gpu)
        return _Opened(session, builder, TurnTable(session, builder))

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
        built = builder.build(dispatch.kernel for dispatch in dispatches)
        return WebGpuLauncher(self.session, turns, dispatches, built)
