"""An open device: its queues, its memory, and transfers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import pyopencl as cl

from gingham.plugin import DeviceError
from gingham.plugin.gpu import Buffer, GpuSession
from gingham_opencl.loader import CallError
from gingham_opencl.uploading import Uploader, pinned_bytes
from gingham_opencl.vendors import vendor_of

_INBOX_BYTES = 4096  # A page.
_NO_ROOM = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)


class Session(GpuSession):
    """Kernels and downloads keep their order in one queue. Uploads overtake them in another."""

    def __init__(self, name: str, handle: cl.Device) -> None:
        super().__init__(name, handle.global_mem_size, handle.max_mem_alloc_size)
        self.seconds_per_tick = vendor_of(handle).seconds_per_tick
        with self.explaining():
            self.context = cl.Context([handle])
            self.queue, self._uploader = cl.CommandQueue(self.context), Uploader(self.context)

    @functools.cached_property
    def timing_queue(self) -> cl.CommandQueue:
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(self.context, properties=profiling)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (cl.Error, CallError) as error:
            raise DeviceError(
                f"The driver of {self.name} failed: {error}. Close other programs that use the "
                "GPU, update its driver, or choose another device with `gingham setup`."
            ) from error

    def mark(self) -> cl.Event:
        marker = cl.enqueue_marker(self.queue)
        self.queue.flush()
        return marker

    def has_passed(self, mark: cl.Event) -> bool:
        return mark.command_execution_status <= 0

    def wait_for(self, mark: cl.Event) -> None:
        mark.wait()

    def finish(self) -> None:
        self.catch_up()
        with self.explaining():
            self.queue.finish()

    def reserve(self, size: int) -> cl.Buffer | None:
        try:
            handle = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
            # Drivers take memory when it is first used, which must not be half way through a step.
            cl.enqueue_copy(self._uploader.queue, handle, b"\0")
        except cl.Error as error:
            if error.code in _NO_ROOM:
                return None
            raise
        return handle

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.allocate(array.nbytes, at_rest=True)
        if array.nbytes:
            source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            with self.explaining():
                try:
                    sent = self._uploader.send(buffer.memory.handle, source, self.while_copying)
                    cl.enqueue_barrier(self.queue, [sent])
                except KeyboardInterrupt:  # The buffer is about to be lent again.
                    self._uploader.queue.finish()
                    raise
        return buffer

    @functools.cached_property
    def _inbox(self) -> np.ndarray:
        """With pageable memory, NVIDIA's driver would leave the device idle for 0.1 ms."""
        return pinned_bytes(self.queue, _INBOX_BYTES)

    def start_download(self, buffer: Buffer, offset: int, size: int) -> Callable[[], np.ndarray]:
        """Return what waits for a few bytes. Only a run may call this, for one array at a time."""
        host = self._inbox[:size]
        done = cl.enqueue_copy(
            self.queue, host, buffer.memory.handle, src_offset=offset, is_blocking=False
        )

        def wait() -> np.ndarray:
            self.queue.flush()
            done.wait()
            return host.copy()

        return wait

    def transfer(self, buffer: Buffer, offset: int, array: np.ndarray, to_host: bool) -> None:
        """Copy between a buffer and a contiguous array, after the work in the queue, and wait."""
        self.catch_up()
        if array.size:
            handle, host = buffer.memory.handle, array.reshape(-1).view(np.uint8)
            with self.explaining():
                if to_host:
                    cl.enqueue_copy(self.queue, host, handle, src_offset=offset)
                else:
                    cl.enqueue_copy(self.queue, handle, host, dst_offset=offset)
