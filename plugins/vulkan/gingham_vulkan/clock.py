"""Time some commands by the GPU's own clock."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gingham_vulkan.gpu import Gpu
from gingham_vulkan.native import Handle, ffi, lib, vk


class Clock:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stamps = gpu.create("QueryPool", queryType=vk.QUERY_TYPE_TIMESTAMP, queryCount=2)

    @contextlib.contextmanager
    def timing(self, commands: Handle) -> Iterator[None]:
        stage = vk.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        lib.vkCmdResetQueryPool(commands, self._stamps, 0, 2)
        lib.vkCmdWriteTimestamp(commands, stage, self._stamps, 0)
        yield
        lib.vkCmdWriteTimestamp(commands, stage, self._stamps, 1)

    def seconds(self) -> float:
        """Return the time of commands that have ended, or 0 if the clock did not move on."""
        gpu, ticks = self._gpu, ffi.new("uint64_t[2]")
        flags = vk.QUERY_RESULT_64_BIT | vk.QUERY_RESULT_WAIT_BIT
        gpu.check(lib.vkGetQueryPoolResults(gpu.device, self._stamps, 0, 2, 16, ticks, 8, flags))
        return (ticks[1] - ticks[0]) * gpu.adapter.tick_seconds if 0 < ticks[0] < ticks[1] else 0
