"""The object interface of metalcompute 0.2.9, with its messages and its quirks."""

import collections
import contextlib
import threading
from typing import Any, NamedTuple

from . import native, toolchain
from .hardware import BUFFER_SLOTS, Fault, machine
from .source import CompileError, Source

__all__ = ["Device", "error", "get_devices"]


class error(Exception):
    """Every failure that the real binding reports."""


class DeviceInfo(NamedTuple):
    deviceName: str
    recommendedWorkingSetSize: int
    maxTransferRate: int
    hasUnifiedMemory: bool


def get_devices() -> tuple[DeviceInfo, ...]:
    return tuple(
        DeviceInfo(gpu.name, gpu.working_set_bytes, 0, gpu.unified_memory) for gpu in machine.gpus
    )


class Queue:
    """Commands run in order, and only when something forces them to."""

    def __init__(self) -> None:
        self._pending: collections.deque[native.Command] = collections.deque()
        self._lock = threading.RLock()

    def commit(self, command: native.Command) -> None:
        with self._lock:
            if len(self._pending) >= native.IN_FLIGHT:
                self.wait(self._pending[0])
            self._pending.append(command)

    def wait(self, command: native.Command) -> None:
        # The garbage collector may call this again at any point, so a command leaves only once run.
        with self._lock:
            while not command.launch.done:
                oldest = self._pending[0]
                oldest.run()
                if self._pending and self._pending[0] is oldest:
                    self._pending.popleft()


class Device:
    def __init__(self, index: int = -1, /, **ignored: object) -> None:
        if not machine.gpus or index >= len(machine.gpus):
            raise error("Cannot create device")
        self._gpu = machine.gpus[max(index, 0)]
        self._queue = Queue()

    def __str__(self) -> str:
        return f"metalcompute.Device({self._gpu.name})"

    def kernel(self, source: str, /) -> "Kernel":
        return Kernel(self, source)

    def buffer(self, length_or_data: object, /) -> "Buffer":
        length, data = length_and_data(length_or_data)
        if not 0 < length <= self._gpu.largest_buffer_bytes:
            raise error("Could not make buffer")
        buffer = Buffer.of(length, data)
        buffer._device = self
        return buffer


def length_and_data(argument: Any) -> tuple[int, bytes]:
    """Contiguous memory is data, even a NumPy scalar's. Whatever else ``int`` takes is a length."""
    with contextlib.suppress(TypeError):
        data = b"".join([argument])  # Like the binding, asks for the bytes without their format.
        return len(data), data
    try:
        return int(argument), b""
    except (TypeError, ValueError):
        raise error("Unsupported input format") from None


class Buffer(native.Memory):
    """Memory with the buffer protocol and nothing else, which before Python 3.12 takes a base."""

    _device: Device
    __len__ = __getitem__ = __setitem__ = None  # type: ignore[assignment]

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_"):
            raise AttributeError(f"'metalcompute.Buffer' object has no attribute {name!r}")
        return super().__getattribute__(name)

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        return f"metalcompute.Buffer(length={self._span.size})"


class Kernel:
    def __init__(self, device: Device, text: str) -> None:
        self._device, source = device, Source(text)
        try:
            library = toolchain.kernel_library(source, device._gpu, fast_math=True)
        except CompileError as failure:
            raise error(str(failure)) from None
        self._kernels = native.kernels_in(source, library)

    def function(self, name: str, /) -> "Function":
        if name not in self._kernels:
            raise error("Function not found")
        return Function(self._device, self._kernels[name])


class Function:
    def __init__(self, device: Device, kernel: native.Kernel) -> None:
        self._device, self._kernel, self._signature = device, kernel, kernel.signature
        self._group_size = kernel.group_size_on(device._gpu)

    def __call__(self, *arguments: Any, **ignored: object) -> "Run":
        machine.raise_fault()
        if len(arguments) < 2:
            raise error("Buffer not found")
        if not any(hasattr(arguments[0], name) for name in ("__index__", "__int__", "__float__")):
            raise error("First argument should be an integer kernel count")
        device, gpu, count = self._device, self._device._gpu, int(arguments[0])
        buffers = tuple(
            each if isinstance(each, Buffer) else device.buffer(each) for each in arguments[1:]
        )
        if not self._kernel.runs_on(gpu):
            raise error("Cannot create command encoder")  # The binding misnumbers this failure.
        if any(buffer._device is not device for buffer in buffers):
            raise error("Buffer not found")
        self._check_unchecked(count, len(buffers))
        groups = -(-count // self._group_size)
        command = self._kernel.command(gpu, groups, self._group_size, buffers)
        if machine.launches_to_lose:
            machine.launches_to_lose -= 1
            command.launch.done = True
        else:
            device._queue.commit(command)
        machine.launches += 1
        if not gpu.deferred:
            device._queue.wait(command)
        return Run(device._queue, command)

    def _check_unchecked(self, count: int, bound: int) -> None:
        """Refuse what the real binding passes on to Metal with no defined outcome."""
        name = self._signature.name
        if bound > BUFFER_SLOTS:
            raise Fault(f"{name} was given {bound} buffers, but Metal has {BUFFER_SLOTS} slots.")
        if unbound := [slot for slot in self._signature.slots if slot >= bound]:
            raise Fault(f"{name} was given nothing for buffer {unbound[0]}.")
        if not self._group_size:
            raise Fault(f"{name} limits its groups to less than one SIMD group.")
        if not 0 < count <= 2**32 - self._group_size:
            raise Fault(f"{name} was launched with {count} threads.")


class Run:
    """Has no methods: the only way to wait is to drop the last reference."""

    def __init__(self, queue: Queue, command: native.Command) -> None:
        self._queue, self._command = queue, command

    def __del__(self) -> None:
        self._queue.wait(self._command)
