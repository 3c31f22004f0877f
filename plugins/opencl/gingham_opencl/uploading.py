"""Send arrays to the device through pinned memory, in a queue that overtakes the kernels'."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

import numpy as np
import pyopencl as cl

from gingham.plugin.gpu import copy_in_threads

_BLOCK_BYTES = 2**24
_MOST_BLOCKS = 3  # One is filled while the device fetches the others.


def pinned_bytes(queue: cl.CommandQueue, size: int) -> np.ndarray:
    """Return host memory that the device can reach directly."""
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
    flags = cl.map_flags.READ | cl.map_flags.WRITE
    return cl.enqueue_map_buffer(queue, buffer, flags, 0, (size,), np.dtype("u1"))[0]


class Uploader:
    def __init__(self, context: cl.Context) -> None:
        self.queue = cl.CommandQueue(context)
        self._blocks: deque[tuple[np.ndarray, cl.Event]] = deque()  # With the last fetch of each.
        self._lock = threading.Lock()

    def send(
        self, handle: cl.Buffer, source: np.ndarray, meanwhile: Callable[[], None]
    ) -> cl.Event:
        """Start to send some bytes, which may change once this returns the event that ends it.

        This thread runs `meanwhile` if others do the copying.
        """
        for start in range(0, source.size, _BLOCK_BYTES):
            block, piece = self._idle_block(), source[start : start + _BLOCK_BYTES]
            block = pinned_bytes(self.queue, _BLOCK_BYTES) if block is None else block
            copy_in_threads(block[: piece.size], piece, meanwhile)
            fetch = cl.enqueue_copy(
                self.queue, handle, block[: piece.size], dst_offset=start, is_blocking=False
            )
            self.queue.flush()
            self._blocks.append((block, fetch))
        return fetch

    def _idle_block(self) -> np.ndarray | None:
        with self._lock:
            if len(self._blocks) >= _MOST_BLOCKS:
                self._blocks[0][1].wait()
            is_idle = self._blocks and self._blocks[0][1].command_execution_status <= 0
            return self._blocks.popleft()[0] if is_idle else None
