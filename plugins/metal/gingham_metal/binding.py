"""The seam between the device and a binding of Metal."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np

from gingham.plugin import DeviceError, Spec, dtypes
from gingham.plugin.gpu import (
    Bound,
    Buffer,
    CRenderer,
    Dispatch,
    GpuSession,
    GpuTraits,
    Launcher,
    Resize,
    Sizing,
)
from gingham_metal.language import LONG_BYTES, packed_parameters

BUFFER_SLOTS = 31  # Metal's limit for one kernel.


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    buffer_bytes: int  # Of the largest.
    shares_memory: bool
    is_apple_silicon: bool  # M1 or later, whose SIMD groups have 32 lanes and hold matrices.
    handle: Any = field(repr=False)  # The binding's own.


class MetalSession(GpuSession):
    """A GPU that one binding has opened."""

    automatic: ClassVar[bool]
    """Whether its devices may be chosen without being asked for."""
    own_buffers: ClassVar[int]
    """How many of a kernel's slots it keeps for itself."""
    error: ClassVar[type[Exception]]
    """What the binding raises."""

    def __init__(self, name: str, gpu: Gpu) -> None:
        super().__init__(name, gpu.memory_bytes, gpu.buffer_bytes)

    @staticmethod
    @abstractmethod
    def language(group_size: int) -> CRenderer:
        """Return the renderer for kernels whose groups have at most so many threads."""

    @abstractmethod
    def build(self, dispatches: Sequence[Dispatch], opened: Callable[[], MetalSession]) -> Launcher:
        """The launcher calls `opened` before each run, which raises in a forked process."""

    def narrowed(self, traits: GpuTraits, launcher: Launcher) -> GpuTraits:
        """Return the device's traits, given what building a program has shown."""
        return traits

    def start_reading(self, buffer: Buffer, offset: int, spec: Spec) -> Callable[[], np.ndarray]:
        """Return what waits for an array as it is now."""
        array = self.read(buffer, offset, spec)
        return lambda: array

    @abstractmethod
    def read(self, buffer: Buffer, offset: int, spec: Spec) -> np.ndarray: ...

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, array: np.ndarray) -> None: ...

    @abstractmethod
    def move(self, source: tuple[Buffer, int], target: tuple[Buffer, int], size: int) -> None: ...

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except self.error as error:
            raise DeviceError(
                f"Metal failed on {self.name}: {error}. Close other programs that use the GPU, "
                "update macOS, or choose another device with `gingham setup`."
            ) from error

    def stopped(self, what: str) -> DeviceError:
        """Return the error for work that Metal did not finish."""
        return DeviceError(
            f"{self.name} {what}, so its results cannot be trusted. "
            "macOS stops GPU work that takes too long or too much memory. Start the program again "
            "with a smaller batch_size, or choose another device with `gingham setup`."
        )


class MetalLauncher(Launcher):
    def __init__(self, opened: Callable[[], MetalSession], dispatches: Sequence[Dispatch]) -> None:
        self.opened, self.dispatches = opened, dispatches
        self._buffers: Mapping[int, Buffer] = {}
        self.groups = [each.groups for each in dispatches]
        self.cycles = [each.cycles for each in dispatches]
        self.parameters = [packed_parameters(each) for each in dispatches]

    def resizer(self, dispatches: Sequence[Dispatch], changing: Sequence[int]) -> Resize:
        starts = list(accumulate([LONG_BYTES * len(x.arguments) for x in dispatches], initial=0))

        def resize(sizing: Sizing) -> None:
            self.groups, self.cycles = sizing.groups.tolist(), sizing.cycles.tolist()
            groups, arguments = sizing.groups.tobytes(), sizing.arguments.tobytes()
            for n in changing:
                count = groups[LONG_BYTES * n : LONG_BYTES * (n + 1)]
                self.parameters[n] = count + arguments[starts[n] : starts[n + 1]]

        return resize

    @contextlib.contextmanager
    def running(self, buffers: Mapping[int, Buffer], bound: Bound) -> Iterator[None]:
        with self.opened().working():
            self._buffers = {**bound.buffers, **buffers}
            try:
                yield
            finally:
                self._buffers = {}

    def operands(self, dispatch: Dispatch) -> list[Any]:
        """Return the binding's handles for a dispatch's buffers in this run."""
        return [self._buffers[each].memory.handle for each in dispatch.buffers]


def array_in(memory: Any, offset: int, spec: Spec) -> np.ndarray:
    """Return a view of part of a buffer's bytes."""
    return np.ndarray(spec.shape, dtypes.numpy_dtype(spec.dtype), memory, offset)


def spec_of(array: np.ndarray) -> Spec:
    return Spec(array.shape, dtypes.name_of(array.dtype))
