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


class Uploader:
    def __init__(self, context: cl.Context) -> None:
        self._context, self.queue = context, cl.CommandQueue(context)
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
            block = self._new_block() if block is None else block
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

    def _new_block(self) -> np.ndarray:
        """Return host memory from which the device can fetch directly."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        buffer = cl.Buffer(self._context, flags, _BLOCK_BYTES)
        layout = (_BLOCK_BYTES,), np.dtype("u1")
        return cl.enqueue_map_buffer(self.queue, buffer, cl.map_flags.WRITE, 0, *layout)[0]
