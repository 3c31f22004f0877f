"""Every call to Metal. PyObjC releases the GIL for each.

Metal hands out some objects autoreleased, and Python's threads drain no pool of their own. So each
function here has one, and what it does not return is freed when it ends.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import Metal
import objc

from gingham_metal.binding import Gpu

Handle = Any
"""An MTLBuffer."""
CommandBuffer = Any

_MOST_INLINE_BYTES = 4096  # Metal's limit for `setBytes`.


class Error(Exception):
    pass


@dataclass(eq=False)
class Pipeline:
    state: Any
    most_threads: int


class Launch(NamedTuple):
    pipeline: Pipeline
    parameters: bytes
    buffers: Sequence[Handle]
    groups: int
    threads: int


class Outcome(NamedTuple):
    seconds: float  # On the GPU. Not above 0 if it has no timers, as some virtual ones.
    failure: str | None


def gpus() -> list[Gpu]:
    with objc.autorelease_pool():
        return [
            Gpu(
                str(device.name()),
                int(device.recommendedMaxWorkingSetSize()),
                int(device.maxBufferLength()),
                bool(device.hasUnifiedMemory()),
                bool(device.supportsFamily_(Metal.MTLGPUFamilyApple7)),
                device,
            )
            for device in Metal.MTLCopyAllDevices() or ()
        ]


def new_queue(gpu: Gpu) -> Any:
    with objc.autorelease_pool():
        return _made(gpu.handle.newCommandQueue(), "command queue")


def new_buffer(gpu: Gpu, size: int, shared: bool) -> Handle | None:
    """Return None if there is no room. Metal has no empty buffers."""
    if size > gpu.buffer_bytes:  # Metal's validation would end the process.
        return None
    mode = Metal.MTLResourceStorageModeShared if shared else Metal.MTLResourceStorageModePrivate
    with objc.autorelease_pool():
        return gpu.handle.newBufferWithLength_options_(max(int(size), 1), mode)


def contents(shared: Handle) -> memoryview:
    """Return a shared buffer's own bytes. They do not keep it alive."""
    with objc.autorelease_pool():
        return shared.contents().as_buffer(shared.length())


def build(gpu: Gpu, text: str, names: Iterable[str]) -> dict[str, Pipeline]:
    with objc.autorelease_pool():
        options = Metal.MTLCompileOptions.new()
        options.setFastMathEnabled_(False)
        # The default depends on the SDK that Python itself was linked with.
        options.setLanguageVersion_(Metal.MTLLanguageVersion2_3)
        library, error = gpu.handle.newLibraryWithSource_options_error_(text, options, None)
        if library is None:  # A warning gives an error too.
            raise Error(_words(error))
        pipelines = {}
        for name in names:
            function = _made(library.newFunctionWithName_(name), f"function {name}")
            state, error = gpu.handle.newComputePipelineStateWithFunction_error_(function, None)
            if state is None:
                raise Error(_words(error))
            pipelines[name] = Pipeline(state, int(state.maxTotalThreadsPerThreadgroup()))
        return pipelines


def commit(gpu: Gpu, queue: Any, launches: Iterable[Launch]) -> CommandBuffer:
    """Start the launches in one command buffer, which keeps their buffers alive.

    Its encoder is serial, and Metal orders command buffers by the buffers that they share.
    """
    with objc.autorelease_pool():
        commands = _made(queue.commandBuffer(), "command buffer")
        encoder = _made(commands.computeCommandEncoder(), "command encoder")
        try:
            for launch in launches:
                _encode(gpu, encoder, launch)
        finally:
            encoder.endEncoding()  # Metal ends the process if an open encoder is dropped.
        commands.commit()
        return commands


def _encode(gpu: Gpu, encoder: Any, launch: Launch) -> None:
    pipeline, parameters, buffers, groups, threads = launch
    size, count = len(parameters), len(buffers)
    encoder.setComputePipelineState_(pipeline.state)
    if size <= _MOST_INLINE_BYTES:
        encoder.setBytes_length_atIndex_(parameters, size, 0)
    else:
        held = _made(new_buffer(gpu, size, shared=True), "buffer")
        contents(held)[:size] = parameters
        encoder.setBuffers_offsets_withRange_([held], [0], (0, 1))
    encoder.setBuffers_offsets_withRange_(buffers, [0] * count, (1, count))
    encoder.dispatchThreadgroups_threadsPerThreadgroup_((groups, 1, 1), (threads, 1, 1))


def wait(commands: CommandBuffer) -> None:
    with objc.autorelease_pool():
        commands.waitUntilCompleted()


def outcome(commands: CommandBuffer) -> Outcome | None:
    """Return None until it has ended."""
    with objc.autorelease_pool():
        status = commands.status()
        if status == Metal.MTLCommandBufferStatusCompleted:
            return Outcome(commands.GPUEndTime() - commands.GPUStartTime(), None)
        if status == Metal.MTLCommandBufferStatusError:
            return Outcome(0.0, _words(commands.error()))
        return None


def _made(thing: Any, kind: str) -> Any:
    if thing is None:
        raise Error(f"it could not make a {kind}")
    return thing


def _words(error: Any) -> str:
    return "it gave no reason" if error is None else str(error.localizedDescription())
