"""A queue: the command buffers that wait for its next submission, and how far it has got.

The session's lock guards all of this. Each piece of work ends with a barrier, so all run in order.
"""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gingham.plugin.gpu import copy_in_threads
from gingham.plugin.support import Uninterrupted
from gingham_vulkan.gpu import Gpu
from gingham_vulkan.memory import Block, Heap
from gingham_vulkan.native import NULL, Handle, ffi, lib, new, vk

BLOCK_BYTES = 2**24
"""Data passes through blocks of the host's memory of this size, which are used over and over."""

_SHORT_BYTES = 2**16  # Such pieces have smaller blocks, which a fit soon goes round.
_MOST_BLOCKS = 16  # Two large batches, one filling while the other is fetched.
_LINE_BYTES = 64  # Uploads that start on a cache line are copied fastest.
_SPIN_SECONDS = 3e-3  # A thread that sleeps wakes up 50 microseconds late, which a token notices.
_NAP_NANOSECONDS = 10**8  # Between two naps, Ctrl-C can act.
_EVERY_STAGE = vk.PIPELINE_STAGE_ALL_COMMANDS_BIT
_EVERY_ACCESS = new(
    "MemoryBarrier",
    srcAccessMask=vk.ACCESS_MEMORY_WRITE_BIT,
    dstAccessMask=vk.ACCESS_MEMORY_READ_BIT | vk.ACCESS_MEMORY_WRITE_BIT | vk.ACCESS_HOST_READ_BIT,
)
_ONCE = new("CommandBufferBeginInfo", flags=vk.COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
_OFTEN = new("CommandBufferBeginInfo", flags=vk.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)


def full_barrier(commands: Handle) -> None:
    later = _EVERY_STAGE | vk.PIPELINE_STAGE_HOST_BIT
    lib.vkCmdPipelineBarrier(commands, _EVERY_STAGE, later, 0, 1, _EVERY_ACCESS, 0, NULL, 0, NULL)


@dataclass
class _Staging:
    block: Block
    used: int = 0
    last_use: int = 0


class Queue:
    """Its submissions are numbered from 1, and count up a semaphore as they end."""

    def __init__(self, gpu: Gpu, heap: Heap, family: int) -> None:
        self._gpu, self._heap, self._spins = gpu, heap, gpu.adapter.kind != "software"
        self._handle = gpu.result_of(lib.vkGetDeviceQueue, gpu.device, family, 0)
        resets = vk.COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        self._pool = gpu.create("CommandPool", flags=resets, queueFamilyIndex=family)
        counting = new("SemaphoreTypeCreateInfo", semaphoreType=vk.SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = ffi.new("void **", gpu.create("Semaphore", pNext=counting))
        self.submitted = self._finished = 0
        self.horizon = 0
        """The submission with which all the work that it has been given will have ended."""
        self.cycles = 0.0
        """An estimate of the work that waits, which those who add kernels keep."""
        self._waiting: list[Handle] = []
        self._open: Handle = None
        self._spent: deque[tuple[int, Handle]] = deque()  # Command buffers, and their last uses.
        self._gathered: Callable[[], None] | None = None
        self._staging: defaultdict[int, deque[_Staging]] = defaultdict(deque)  # By their size.
        self._values, self._awaited = (ffi.new("uint64_t *") for _ in range(2))
        self._counts = new(
            "TimelineSemaphoreSubmitInfo",
            pWaitSemaphoreValues=self._awaited,
            signalSemaphoreValueCount=1,
            pSignalSemaphoreValues=self._values,
        )
        self._submission = new(
            "SubmitInfo",
            pNext=self._counts,
            pWaitDstStageMask=ffi.new("uint32_t *", _EVERY_STAGE),
            signalSemaphoreCount=1,
            pSignalSemaphores=self._semaphore,
        )

    def _begun(self, usage: Handle) -> Handle:
        gpu = self._gpu
        if self._spent and self.has_passed(self._spent[0][0]):
            commands = self._spent.popleft()[1]
        else:
            wish = new("CommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
            commands = gpu.result_of(lib.vkAllocateCommandBuffers, gpu.device, wish)
        gpu.check(lib.vkBeginCommandBuffer(commands, usage))
        return commands

    def record(self, write: Callable[[Handle], None]) -> Handle:
        """Return a command buffer for `replay`, which must be given to `discard` in the end."""
        write(commands := self._begun(_OFTEN))
        self._gpu.check(lib.vkEndCommandBuffer(commands))
        return commands

    def discard(self, commands: Handle) -> None:
        lib.vkResetCommandBuffer(commands, vk.COMMAND_BUFFER_RESET_RELEASE_RESOURCES_BIT)
        self._spent.appendleft((0, commands))

    def replay(self, commands: Handle) -> None:
        self._close()
        self._waiting.append(commands)

    def gather(self, add: Callable[[], None] | None) -> None:
        """Keep a place for work that is still growing. `add` is called before any other comes."""
        if add != self._gathered:
            before, self._gathered = self._gathered, None
            if before:
                before()
            self._gathered = add
        if add:
            self.horizon = self.submitted + 1

    def commands(self) -> Handle:
        """Return the command buffer for work that is to run once, after all before it."""
        self.gather(None)
        if not self._open:
            self.horizon, self._open = self.submitted + 1, self._begun(_ONCE)
        return self._open

    def _close(self) -> None:
        if self._open:
            with Uninterrupted():
                commands, self._open = self._open, None
                self._gpu.check(lib.vkEndCommandBuffer(commands))
                self._waiting.append(commands)
                self._spent.append((self.horizon, commands))

    def follow(self, other: Queue) -> None:
        """Have the next submission wait for what another queue has been given."""
        self._awaited[0], self._submission.pWaitSemaphores = other.submit(), other._semaphore
        self._submission.waitSemaphoreCount = self._counts.waitSemaphoreValueCount = 1
        self.horizon = self.submitted + 1

    def submit(self) -> int:
        """Start all the work, and return the number of the last submission."""
        self.gather(None)
        if self.horizon > self.submitted:
            with Uninterrupted():
                self._close()
                submission, self._values[0] = self._submission, self.horizon
                waiting, self._waiting = ffi.new("void *[]", self._waiting), []
                submission.commandBufferCount, submission.pCommandBuffers = len(waiting), waiting
                self._gpu.check(lib.vkQueueSubmit(self._handle, 1, submission, NULL))
                submission.waitSemaphoreCount = self._counts.waitSemaphoreValueCount = 0
                self.submitted, self.cycles = self.horizon, 0
        return self.submitted

    def has_passed(self, number: int) -> bool:
        if self._finished < number <= self.submitted:
            gpu, count = self._gpu, ffi.new("uint64_t *")
            gpu.check(lib.vkGetSemaphoreCounterValue(gpu.device, self._semaphore[0], count))
            # After a reset, some drivers count to the end instead of reporting it.
            gpu.check(vk.ERROR_DEVICE_LOST if count[0] > self.horizon else vk.SUCCESS)
            self._finished = count[0]
        return number <= self._finished

    def wait(self, number: int) -> None:
        gpu, tired = self._gpu, time.perf_counter() + _SPIN_SECONDS * self._spins
        if number > self.submitted:
            self.submit()
        while not self.has_passed(number):
            if time.perf_counter() > tired:
                awaited = new(
                    "SemaphoreWaitInfo",
                    semaphoreCount=1,
                    pSemaphores=self._semaphore,
                    pValues=ffi.new("uint64_t *", number),
                )
                gpu.check(lib.vkWaitSemaphores(gpu.device, awaited, _NAP_NANOSECONDS))

    def copy(self, source: tuple[Block, int], target: tuple[Block, int], size: int) -> None:
        commands, span = self.commands(), ffi.new("VkBufferCopy *", (source[1], target[1], size))
        with Uninterrupted():
            lib.vkCmdCopyBuffer(commands, source[0].buffer, target[0].buffer, 1, span)
            full_barrier(commands)

    def _room(self, size: int) -> _Staging:
        length = min(4 * _SHORT_BYTES, BLOCK_BYTES) if size <= _SHORT_BYTES else BLOCK_BYTES
        staging = self._staging[length]
        if not staging or staging[-1].used + size > length:
            if len(staging) == _MOST_BLOCKS:
                self.wait(staging[0].last_use)
            is_free = staging and self.has_passed(staging[0].last_use)
            block = staging.popleft().block if is_free else self._heap.host_block(length)
            staging.append(_Staging(block))
        return staging[-1]

    def send(self, data: np.ndarray, target: Block, offset: int) -> None:
        """Have some bytes written. If they are many, each piece starts while the next is staged."""
        for first in range(0, data.size, BLOCK_BYTES):
            if first:
                self.submit()
            piece = data[first : first + BLOCK_BYTES]
            room = self._room(piece.size)
            assert room.block.mapped is not None
            start, room.used = room.used, room.used + piece.size + -piece.size % _LINE_BYTES
            with Uninterrupted():  # Other threads must not be writing when the room is used again.
                copy_in_threads(room.block.mapped[start:][: piece.size], piece, lambda: None)
                self.copy((room.block, start), (target, offset + first), piece.size)
                room.last_use = self.horizon
