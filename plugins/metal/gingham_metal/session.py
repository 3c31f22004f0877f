"""An open GPU. The host works on its buffers in place, and so has to wait its turn."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from gingham.plugin import DeviceError, Shape, Spec, dtypes
from gingham.plugin.gpu import Buffer, GpuSession
from gingham_metal import binding
from gingham_metal.binding import Function, Gpu, Handle, Queue

_WORD = 2**32


class Session(GpuSession):
    """Its marks are counts of launches."""

    def __init__(self, name: str, gpu: Gpu) -> None:
        super().__init__(name, gpu.memory_bytes, gpu.memory_bytes)
        with self.explaining():
            self.queue = Queue(gpu)
            self._status = self.queue.constant(bytes(4))

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except binding.Error as error:
            raise DeviceError(
                f"Metal failed on {self.name}: {error}. Close other programs that use the GPU, "
                "update macOS, or choose another device with `gingham setup`."
            ) from error

    def reserve(self, size: int) -> Handle | None:
        try:
            return self.queue.buffer(size)
        except binding.Error:
            return None

    def start(self, function: Function, threads: int, buffers: Sequence[Handle]) -> None:
        # Metal orders launches that write to one buffer, so the status orders them all.
        self.queue.start(function, threads, [self._status, *buffers])

    def mark(self) -> int:
        return self.queue.started

    def has_passed(self, mark: int) -> bool:
        return mark <= self.queue.ended

    def wait_for(self, mark: int) -> None:
        self.queue.wait(mark)

    def finish(self) -> None:
        """Wait, and raise if any launch did not sign in: the binding would not say so."""
        with self._working:
            self.wait_for(self.mark())
            missing = (self.mark() - word_in(self._status)) % _WORD
        if 0 < missing < _WORD // 2:
            raise self.lost(missing)

    def lost(self, launches: int) -> DeviceError:
        return DeviceError(
            f"{self.name} did not run {launches} of its kernels, so its results cannot be trusted. "
            "macOS stops GPU work that takes too long or too much memory. Start the program again "
            "with a smaller batch_size, or choose another device with `gingham setup`."
        )

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.allocate(array.nbytes, at_rest=True)
        np.copyto(_view(buffer, 0, array.shape, array.dtype), array)
        return buffer

    @contextlib.contextmanager
    def settled(self, buffer: Buffer, offset: int, spec: Spec) -> Iterator[np.ndarray]:
        """Lend the host part of a buffer, as an array, while no launch is under way."""
        with self._working:
            self.finish()
            yield _view(buffer, offset, spec.shape, dtypes.numpy_dtype(spec.dtype))


def word_in(status: Handle) -> int:
    return int(binding.contents(status).view(np.uint32)[0])


def _view(buffer: Buffer, offset: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, binding.contents(buffer.memory.handle), offset)
