"""An open device: its memory, and transfers."""

from __future__ import annotations

import atexit
import contextlib
import os
import weakref

import numpy as np

from gingham.plugin import DeviceError
from gingham.plugin.gpu import Buffer, GpuSession
from gingham_webgpu.gpu import Gpu, Refusal, free
from gingham_webgpu.native import Handle, lib
from gingham_webgpu.queue import ALIGNMENT, Queue, padded

# WebGPU does not tell a GPU's memory. This only decides how much may lie idle: an eighth of it.
_ASSUMED_BYTES = 2**34
_USAGE = lib.WGPUBufferUsage_Storage | lib.WGPUBufferUsage_CopySrc | lib.WGPUBufferUsage_CopyDst


class Allocation:
    """A buffer outside the pool. Once it is dropped, it is freed after the next submission."""

    def __init__(self, handle: Handle, dropped: list[Handle]) -> None:
        self.handle = handle
        weakref.finalize(self, dropped.append, handle).atexit = False


class Session(GpuSession):
    """Its marks are the numbers of submissions. An upload joins the next one."""

    def __init__(self, gpu: Gpu, largest_bytes: int) -> None:
        super().__init__(gpu.name, _ASSUMED_BYTES, largest_bytes)
        self.gpu, self.queue = gpu, Queue(gpu)
        self._dropped: list[Handle] = []
        atexit.register(self._settle, os.getpid())

    def _settle(self, process: int) -> None:
        """A driver may crash if the process ends while it is at work."""
        if os.getpid() == process:
            with contextlib.suppress(DeviceError):
                self.finish()

    def allocation(self, size: int, usage: int) -> Allocation:
        return Allocation(self.gpu.buffer(size, usage), self._dropped)

    def constant(self, data: np.ndarray, usage: int) -> Allocation:
        allocation = self.allocation(max(data.size, ALIGNMENT), usage)
        with self._working:
            self.queue.send(data, allocation.handle, 0)
        return allocation

    def reserve(self, size: int) -> Handle | None:
        if size > self._largest_bytes:
            return None
        if self._dropped:
            self.mark()
        try:
            return self.gpu.buffer(size, _USAGE)
        except Refusal as error:
            if error.is_out_of_memory:
                return None
            raise

    def release(self, handle: Handle) -> None:
        self._dropped.append(handle)

    def mark(self) -> int:
        with self._working:
            count, submission = len(self._dropped), self.queue.submit()
            for _ in range(count):
                free(self._dropped.pop(0))
            return submission

    def has_passed(self, mark: int) -> bool:
        return mark <= self.queue.finished

    def wait_for(self, mark: int) -> None:
        with self._working:
            self.queue.wait(mark)

    def finish(self) -> None:
        self.wait_for(self.mark())

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.allocate(array.nbytes)
        with self._working:
            self.queue.send(_bytes_of(np.ascontiguousarray(array)), handle_of(buffer), 0)
        return buffer

    def read(self, buffer: Buffer, offset: int, array: np.ndarray) -> None:
        with self._working:
            self.queue.receive(handle_of(buffer), offset, _bytes_of(array))

    def write(self, buffer: Buffer, offset: int, array: np.ndarray) -> None:
        """Copies are of whole words, so one that is written in part is read first."""
        data, before = _bytes_of(array), offset % ALIGNMENT
        with self._working:
            if before or data.size % ALIGNMENT:
                words = np.empty(padded(before + data.size), "u1")
                self.read(buffer, offset - before, words)
                words[before:][: data.size] = data
                data = words
            self.queue.send(data, handle_of(buffer), offset - before)

    def move(self, source: tuple[Buffer, int], target: tuple[Buffer, int], size: int) -> None:
        """What WebGPU cannot copy, for want of alignment, goes through the host."""
        (old, start), (new, end) = source, target
        is_direct = old is not new and not (start % ALIGNMENT or end % ALIGNMENT)
        direct = size - size % ALIGNMENT if is_direct else 0
        with self._working:
            if direct:
                self.queue.copy((handle_of(old), start), (handle_of(new), end), direct)
            if size > direct:
                rest = np.empty(size - direct, "u1")
                self.read(old, start + direct, rest)
                self.write(new, end + direct, rest)


def handle_of(buffer: Buffer) -> Handle:
    return buffer.memory.handle


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
