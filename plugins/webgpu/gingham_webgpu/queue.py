"""Gather uploads and dispatches into one submission, and read results back.

Data passes through blocks of mapped memory, which are used over and over. The session's lock guards
all of this.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.plugin import OutOfMemoryError
from gingham.plugin.gpu import copy_in_threads
from gingham.plugin.support import Uninterrupted
from gingham_webgpu.gpu import Gpu, Refusal
from gingham_webgpu.native import Handle, ffi, lib, new

ALIGNMENT = 4  # Of the offsets and the size of a copy.

_BLOCK_BYTES = 2**24
_MOST_BLOCKS = 16  # For uploads: two large batches, one filling while the other is fetched.
_LINE_BYTES = 64  # Uploads that start on a cache line are copied fastest.


def padded(size: int, multiple: int = ALIGNMENT) -> int:
    return size + -size % multiple


@dataclass
class _Block:
    handle: Handle
    used: int = 0
    submission: int = 0  # The one that fetches from it.


class Queue:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._encoder: Handle = None
        self._pass: Handle = None
        self.submitted = self.finished = 0  # The library numbers submissions from 1.
        self._filled: list[_Block] = []
        self._fetched: deque[_Block] = deque()
        self._landing: Handle = None  # The block for downloads.
        self._failures: list[int] = []
        self._on_mapped = ffi.callback("WGPUBufferMapCallback", self._note_mapping)
        mode = lib.WGPUCallbackMode_AllowProcessEvents
        self._mapping = new("BufferMapCallbackInfo", callback=self._on_mapped, mode=mode)

    def encoder(self) -> Handle:
        """Return the next submission's encoder, outside any pass."""
        if self._pass:
            ended, self._pass = self._pass, None
            lib.wgpuComputePassEncoderEnd(ended)
            lib.wgpuComputePassEncoderRelease(ended)
        if not self._encoder:
            self._encoder = lib.wgpuDeviceCreateCommandEncoder(self._gpu.device, ffi.NULL)
        return self._encoder

    def compute_pass(self, described: Any = ffi.NULL) -> Handle:
        if described or not self._pass:
            self._pass = lib.wgpuCommandEncoderBeginComputePass(self.encoder(), described)
        return self._pass

    def copy(self, source: tuple[Handle, int], target: tuple[Handle, int], size: int) -> None:
        lib.wgpuCommandEncoderCopyBufferToBuffer(self.encoder(), *source, *target, size)

    def submit(self) -> int:
        """Start all that has been gathered, and return the number of the last submission."""
        if not self._encoder:
            return self.submitted
        with Uninterrupted():
            encoder, self._encoder = self.encoder(), None
            filled, self._filled = self._filled, []
            for block in filled:
                lib.wgpuBufferUnmap(block.handle)
            commands = ffi.new(
                "WGPUCommandBuffer[]", [lib.wgpuCommandEncoderFinish(encoder, ffi.NULL)]
            )
            try:
                self._gpu.check()  # The library ends the process if it is handed faulty commands.
                self.submitted = lib.wgpuQueueSubmitForIndex(self._gpu.queue, 1, commands)
            finally:
                lib.wgpuCommandBufferRelease(commands[0])
                lib.wgpuCommandEncoderRelease(encoder)
                for block in filled:
                    self._map(block.handle, lib.WGPUMapMode_Write, _BLOCK_BYTES)
                    self._fetched.append(_Block(block.handle, 0, self.submitted))
        return self.submitted

    def wait(self, submission: int) -> None:
        if submission > self.finished:
            self._poll(submission)

    def _poll(self, submission: int) -> None:
        """Wait for a submission, and for the blocks that are mapped after it."""
        self._gpu.check()
        with Uninterrupted():  # A callback would swallow Ctrl-C.
            lib.wgpuDevicePoll(self._gpu.device, True, ffi.new("uint64_t *", submission))
            self.finished = max(self.finished, submission)

    def _map(self, block: Handle, mode: int, size: int) -> None:
        lib.wgpuBufferMapAsync(block, mode, 0, size, self._mapping[0])

    def _note_mapping(self, status: int, *_: Any) -> None:
        if status != lib.WGPUMapAsyncStatus_Success:
            self._failures.append(status)

    def _bytes_of(self, block: Handle, start: int, size: int) -> np.ndarray:
        self._gpu.check()
        if self._failures:
            raise Refusal(self._gpu.name, "a buffer could not be mapped", is_out_of_memory=False)
        return np.frombuffer(
            ffi.buffer(lib.wgpuBufferGetMappedRange(block, start, size), size), "u1"
        )

    @contextlib.contextmanager
    def _taking_a_block(self) -> Iterator[None]:
        try:
            yield
        except Refusal as error:
            if error.is_out_of_memory:
                raise OutOfMemoryError.of(_BLOCK_BYTES, self._gpu.name) from None
            raise

    def _block_with_room(self) -> _Block:
        if self._filled and self._filled[-1].used < _BLOCK_BYTES:
            return self._filled[-1]
        if len(self._filled) >= _MOST_BLOCKS // 2:
            self.submit()
        is_scarce = len(self._filled) + len(self._fetched) >= _MOST_BLOCKS
        if self._fetched and (is_scarce or self._fetched[0].submission <= self.finished):
            self._poll(self._fetched[0].submission)
            self._filled.append(self._fetched.popleft())
        else:
            usage = lib.WGPUBufferUsage_MapWrite | lib.WGPUBufferUsage_CopySrc
            with self._taking_a_block():
                self._filled.append(_Block(self._gpu.buffer(_BLOCK_BYTES, usage, is_mapped=True)))
        return self._filled[-1]

    def send(self, source: np.ndarray, target: Handle, offset: int) -> None:
        """Have some bytes written at an aligned offset. The rest of their last word is spoilt."""
        while source.size:
            block = self._block_with_room()
            start, piece = block.used, source[: _BLOCK_BYTES - block.used]
            room = self._bytes_of(block.handle, start, padded(piece.size))
            block.used += padded(piece.size, _LINE_BYTES)
            with Uninterrupted():  # Other threads must not be writing when the block is unmapped.
                copy_in_threads(room[: piece.size], piece, lambda: None)
            self.copy((block.handle, start), (target, offset), room.size)
            source, offset = source[piece.size :], offset + piece.size

    def receive(self, source: Handle, offset: int, target: np.ndarray) -> None:
        """Wait for some bytes from any offset."""
        if not self._landing:
            usage = lib.WGPUBufferUsage_MapRead | lib.WGPUBufferUsage_CopyDst
            with self._taking_a_block():
                self._landing = self._gpu.buffer(_BLOCK_BYTES, usage)
        while target.size:
            skipped = offset % ALIGNMENT
            piece = target[: _BLOCK_BYTES - skipped]
            size = padded(skipped + piece.size)
            self.copy((source, offset - skipped), (self._landing, 0), size)
            with Uninterrupted():
                self.submit()
                self._map(self._landing, lib.WGPUMapMode_Read, size)
                try:
                    self._poll(self.submitted)
                    landed = self._bytes_of(self._landing, 0, size)
                    copy_in_threads(piece, landed[skipped:][: piece.size], lambda: None)
                finally:
                    lib.wgpuBufferUnmap(self._landing)
            target, offset = target[piece.size :], offset + piece.size
