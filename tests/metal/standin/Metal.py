"""The part of PyObjC's `Metal` that the plugin may use, with the rules of Metal's validation layer.

`test_standin_metadata.py` holds its names, signatures and constants to those of the real package.
"""

import collections
import ctypes
import threading

from . import native, toolchain
from .hardware import BUFFER_SLOTS, Fault, machine
from .objc import Object, autoreleased, selector
from .source import CompileError, Source

MTLCommandBufferStatusNotEnqueued = 0
MTLCommandBufferStatusCommitted = 2
MTLCommandBufferStatusCompleted = 4
MTLCommandBufferStatusError = 5
MTLGPUFamilyApple7 = 1007
MTLLanguageVersion2_3 = 131075
MTLResourceStorageModeShared = 0
MTLResourceStorageModePrivate = 32

_SIZE = "{MTLSize=QQQ}"
_TIMEOUT = "Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout)"


def MTLCopyAllDevices():
    return [MTLDevice(gpu) for gpu in machine.gpus]


def _require(condition, complaint):
    if not condition:
        raise Fault(f"Metal would end the process: {complaint}.")


class NSError(Object):
    def __init__(self, text):
        self._text = text

    @selector("@")
    def localizedDescription(self):
        return self._text


class MTLCompileOptions(Object):
    _fast_math, _version = True, None

    @classmethod
    @selector("+@")
    def new(cls):
        return cls()

    @selector("v", "Z")
    def setFastMathEnabled_(self, enabled):
        self._fast_math = enabled

    @selector("v", "Q")
    def setLanguageVersion_(self, version):
        self._version = version


class MTLDevice(Object):
    def __init__(self, gpu):
        self._gpu = gpu

    @selector("@")
    def name(self):
        return self._gpu.name

    @selector("Q")
    def recommendedMaxWorkingSetSize(self):
        return self._gpu.working_set_bytes

    @selector("Q")
    def maxBufferLength(self):
        return self._gpu.largest_buffer_bytes

    @selector("Z")
    def hasUnifiedMemory(self):
        return self._gpu.unified_memory

    @selector("Z", "q")
    def supportsFamily_(self, family):
        return family == MTLGPUFamilyApple7 and self._gpu.name.startswith("Apple M")

    @selector("+@")
    def newCommandQueue(self):
        return MTLCommandQueue(self)

    @selector("+@", "Q", "Q")
    def newBufferWithLength_options_(self, length, options):
        _require(0 < length <= self._gpu.largest_buffer_bytes, f"a buffer of {length} bytes")
        _require(
            options in (MTLResourceStorageModeShared, MTLResourceStorageModePrivate), "options"
        )
        return MTLBuffer(self, length, options)

    @selector("+@", "@", "@", "o^@")
    def newLibraryWithSource_options_error_(self, text, options, error):
        _require(options._version == MTLLanguageVersion2_3, "the stand-in knows only MSL 2.3")
        source = Source(text)
        try:
            path = toolchain.kernel_library(source, self._gpu, options._fast_math)
        except CompileError as failure:
            return None, autoreleased(NSError(str(failure)))
        return MTLLibrary(source, path), autoreleased(NSError("Compilation succeeded with: ..."))

    @selector("+@", "@", "o^@")
    def newComputePipelineStateWithFunction_error_(self, function, error):
        machine.pipelines += 1
        if not function._kernel.runs_on(self._gpu):
            return None, autoreleased(NSError("error: this GPU cannot run the function"))
        return MTLComputePipelineState(self, function._kernel), None


class MTLLibrary(Object):
    def __init__(self, source, path):
        self._kernels = native.kernels_in(source, path)

    @selector("+@", "@")
    def newFunctionWithName_(self, name):
        return MTLFunction(self._kernels[name]) if name in self._kernels else None


class MTLFunction(Object):
    def __init__(self, kernel):
        self._kernel = kernel


class MTLComputePipelineState(Object):
    def __init__(self, device, kernel):
        self._device, self._kernel = device, kernel
        self._most_threads = kernel.group_size_on(device._gpu)

    @selector("Q")
    def maxTotalThreadsPerThreadgroup(self):
        return self._most_threads


class MTLBuffer(Object):
    def __init__(self, device, length, options):
        self._device, self._is_private = device, options == MTLResourceStorageModePrivate
        self._memory = native.Memory.of(length)

    @selector("Q")
    def length(self):
        return self._memory._span.size

    @selector("^v[]")
    def contents(self):
        return None if self._is_private else _VarList(self._memory._span)


class _VarList:
    """As PyObjC's, it is a bare address, which keeps nothing alive."""

    def __init__(self, span):
        self._start, self._size = span.start, span.size

    def as_buffer(self, count):
        _require(count <= self._size, "a view beyond a buffer")
        return memoryview((ctypes.c_char * count).from_address(self._start)).cast("B")


class MTLCommandQueue(Object):
    def __init__(self, device):
        self._device, self._lock = device, threading.RLock()
        self._committed = collections.deque()

    @selector("@")
    def commandBuffer(self):
        _require(len(self._committed) < native.IN_FLIGHT, "(or block) with no command buffer free")
        return autoreleased(MTLCommandBuffer(self))


class MTLCommandBuffer(Object):
    """It runs as late as possible, or on a GPU that does not defer, as early."""

    def __init__(self, queue):
        self._queue, self._gpu = queue, queue._device._gpu
        self._status, self._error, self._is_encoding = (
            MTLCommandBufferStatusNotEnqueued,
            None,
            False,
        )
        self._commands, self._times = [], (0.0, 0.0)

    @selector("@")
    def computeCommandEncoder(self):
        self._require_open()
        self._is_encoding = True
        return autoreleased(MTLComputeCommandEncoder(self))

    def _require_open(self):
        _require(self._status == MTLCommandBufferStatusNotEnqueued, "already committed")
        _require(not self._is_encoding, "an encoder is still open")

    @selector("v")
    def commit(self):
        self._require_open()
        self._status = MTLCommandBufferStatusCommitted
        machine.command_buffers += 1
        machine.launches += len(self._commands)
        self._queue._committed.append(self)
        if not self._gpu.deferred:
            self.waitUntilCompleted()

    @selector("v")
    def waitUntilCompleted(self):
        _require(self._status != MTLCommandBufferStatusNotEnqueued, "(or hang) before a commit")
        with self._queue._lock:
            while self._status == MTLCommandBufferStatusCommitted:
                self._queue._committed.popleft()._run()
        machine.raise_fault()

    def _run(self):
        commands, self._commands = self._commands, []
        seconds = len(commands) * machine.launch_seconds
        failure = machine.failures.pop(0) if machine.failures else None
        if failure := failure or (seconds > self._gpu.watchdog_seconds and _TIMEOUT):
            self._status, self._error = MTLCommandBufferStatusError, NSError(failure)
            return
        for command in commands:
            command.run()
        self._status = MTLCommandBufferStatusCompleted
        self._times = (1000.0, 1000.0 + seconds) if self._gpu.has_timers else (0.0, 0.0)

    @selector("q")
    def status(self):
        return self._status

    @selector("@")
    def error(self):
        return self._error

    @selector("d")
    def GPUStartTime(self):
        return self._times[0]

    @selector("d")
    def GPUEndTime(self):
        return self._times[1]


class MTLComputeCommandEncoder(Object):
    def __init__(self, commands):
        self._owner, self._state, self._slots = commands, None, {}

    def __del__(self):
        if self._owner:
            machine.faults.append("A command encoder was released without endEncoding.")

    @selector("v", "@")
    def setComputePipelineState_(self, state):
        _require(state._device is self._owner._queue._device, "a pipeline of another device")
        # Metal would keep the bindings. No launch means to use the last one's.
        self._state, self._slots = state, {}

    @selector("v", "n^v[3]", "Q", "Q")
    def setBytes_length_atIndex_(self, data, length, index):
        _require(0 < length <= 4096 and index < BUFFER_SLOTS, f"{length} bytes in slot {index}")
        self._slots[index] = native.Memory.of(length, data[:length])

    @selector("v", "n^@[4]", "n^Q[4]", "{_NSRange=QQ}")
    def setBuffers_offsets_withRange_(self, buffers, offsets, span):
        _require(sum(span) <= BUFFER_SLOTS, f"buffers up to slot {sum(span)}")
        _require(not any(offsets), "the stand-in has no offsets")
        for index, buffer in zip(range(span[0], sum(span)), buffers, strict=False):
            _require(buffer._device is self._owner._queue._device, "a buffer of another device")
            self._slots[index] = buffer._memory

    @selector("v", _SIZE, _SIZE)
    def dispatchThreadgroups_threadsPerThreadgroup_(self, grid, group):
        kernel, (groups, *flat), (threads, *level) = self._state._kernel, grid, group
        _require(flat == level == [1, 1], "the stand-in has one dimension")
        _require(groups and 0 < threads <= self._state._most_threads, f"{grid} groups of {group}")
        _require({*kernel.signature.slots} <= {*self._slots}, "a buffer is missing")
        buffers = [self._slots[index] for index in range(len(self._slots))]
        self._owner._commands.append(kernel.command(self._owner._gpu, groups, threads, buffers))

    @selector("v")
    def endEncoding(self):
        self._owner._is_encoding, self._owner = False, None
