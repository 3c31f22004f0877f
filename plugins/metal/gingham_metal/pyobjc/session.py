"""An open GPU. If it shares the host's memory, so do its buffers. If not, they are private."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gingham.plugin import OutOfMemoryError, Spec
from gingham.plugin.gpu import Buffer, CRenderer, Dispatch, Launcher
from gingham_metal import language
from gingham_metal.binding import Gpu, MetalSession, array_in, spec_of
from gingham_metal.pyobjc import api
from gingham_metal.pyobjc.api import Handle
from gingham_metal.pyobjc.copies import Copier
from gingham_metal.pyobjc.launcher import Builder, QueueingLauncher
from gingham_metal.pyobjc.queue import Queue


class Session(MetalSession):
    """Its marks are the numbers of command buffers."""

    automatic, own_buffers, error = True, 1, api.Error

    def __init__(self, name: str, gpu: Gpu) -> None:
        super().__init__(name, gpu)
        self._gpu, self._builder = gpu, Builder(name, gpu)
        with self.explaining():
            self._queue, self._copier = Queue(gpu, self.stopped), Copier(gpu)

    @staticmethod
    def language(group_size: int) -> CRenderer:
        return language.MSL

    def build(self, dispatches: Sequence[Dispatch], opened: Callable[[], MetalSession]) -> Launcher:
        return QueueingLauncher(opened, self._queue, self._builder, dispatches)

    def reserve(self, size: int) -> Handle | None:
        return api.new_buffer(self._gpu, size, self._gpu.shares_memory)

    def mark(self) -> int:
        return self._queue.commit()

    def has_passed(self, mark: int) -> bool:
        return self._queue.has_ended(mark)

    def wait_for(self, mark: int) -> None:
        self._queue.wait(mark)

    def finish(self) -> None:
        with self.explaining():
            self.wait_for(self.mark())

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.allocate(array.nbytes, at_rest=self._gpu.shares_memory)
        if self._gpu.shares_memory:
            np.copyto(_view(buffer.memory.handle, 0, spec_of(array)), array)
        else:
            self.write(buffer, 0, array)
        return buffer

    def read(self, buffer: Buffer, offset: int, spec: Spec) -> np.ndarray:
        if not self._gpu.shares_memory:
            return self.start_reading(buffer, offset, spec)()
        with self._working:
            self.finish()
            return _view(buffer.memory.handle, offset, spec).copy()

    def start_reading(self, buffer: Buffer, offset: int, spec: Spec) -> Callable[[], np.ndarray]:
        staging = self._staging(spec.nbytes)
        with self._working, self.explaining():
            self._copy((buffer.memory.handle, offset), (staging, 0), spec.nbytes)
            mark = self.mark()

        def read() -> np.ndarray:
            self.wait_for(mark)
            return _view(staging, 0, spec).copy()

        return read

    def write(self, buffer: Buffer, offset: int, array: np.ndarray) -> None:
        staging = self._staging(array.nbytes)
        np.copyto(_view(staging, 0, spec_of(array)), array)
        self._copy((staging, 0), (buffer.memory.handle, offset), array.nbytes)

    def move(self, source: tuple[Buffer, int], target: tuple[Buffer, int], size: int) -> None:
        old, new = ((buffer.memory.handle, offset) for buffer, offset in (source, target))
        self._copy(old, new, size)

    def _staging(self, size: int) -> Handle:
        """Return shared memory for one copy, whose command buffer keeps it for long enough."""
        if (staging := api.new_buffer(self._gpu, size, shared=True)) is None:
            raise OutOfMemoryError.of(size, self.name)
        return staging

    def _copy(self, source: tuple[Handle, int], target: tuple[Handle, int], size: int) -> None:
        """It starts with the next run or read, so many small copies share a command buffer."""
        with self._working, self.explaining():
            for launch, duration in self._copier.launches(source, target, size):
                self._queue.add(launch, duration)
            self._last_end = self._queue.latest  # Until then, these buffers are not at rest.


def _view(shared: Handle, offset: int, spec: Spec) -> np.ndarray:
    return array_in(api.contents(shared), offset, spec)
