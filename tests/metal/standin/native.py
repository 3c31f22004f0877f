"""What both bindings stand on: the structures of runtime/launch.h, memory and kernels."""

import ctypes
import functools
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from . import toolchain
from .hardware import BUFFER_SLOTS, MOST_THREADS, THREADGROUP_BYTES, Gpu, machine
from .source import Signature, Source

IN_FLIGHT = 64  # Metal's default number of command buffers for a queue.
GAP_BYTES = 1 << 16  # Unmapped after each buffer, so that an overrun does not land in the next.


class Span(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("size", ctypes.c_uint64))


class Program(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("group_limit", ctypes.CFUNCTYPE(ctypes.c_uint)),
        ("read_only_start", ctypes.c_void_p),
        ("read_only_end", ctypes.c_void_p),
        ("variables", ctypes.POINTER(Span)),
        ("variable_count", ctypes.c_uint),
        ("cooperates", ctypes.c_bool),
        ("reduces", ctypes.c_bool),
        ("uses_matrices", ctypes.c_bool),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("program", ctypes.POINTER(Program)),
        ("buffers", Span * BUFFER_SLOTS),
        ("groups", ctypes.c_uint),
        ("group_size", ctypes.c_uint),
        ("simd_width", ctypes.c_uint),
        ("flushes_denormals", ctypes.c_bool),
        ("detects_races", ctypes.c_bool),
        ("done", ctypes.c_bool),
        ("fault", ctypes.c_char * 256),
    )


class Memory(mmap.mmap):
    _span: Span

    @classmethod
    def of(cls, length: int, data: bytes = b"") -> Self:
        memory = cls(-1, length + GAP_BYTES, flags=mmap.MAP_PRIVATE)
        mmap.mmap.resize(memory, length)
        memoryview(memory)[: len(data)] = data
        memory._span = Span(ctypes.addressof(ctypes.c_char.from_buffer(memory)), length)
        return memory


@functools.cache
def runner() -> Callable[[object], None]:
    # PyDLL keeps the GIL, so that only one launch runs at a time.
    return ctypes.PyDLL(str(toolchain.runtime_library())).standin_run


@dataclass(frozen=True)
class Command:
    kernel_name: str
    launch: Launch
    buffers: Sequence[Memory]
    """Kept alive until the launch has run."""

    def run(self) -> None:
        runner()(ctypes.byref(self.launch))
        if self.launch.fault:
            machine.faults.append(f"In {self.kernel_name}, {self.launch.fault.decode()}.")


class Kernel:
    def __init__(self, library: ctypes.CDLL, source: Source, signature: Signature) -> None:
        self.signature, self._text = signature, signature.name + source.text
        self._program = program = Program.in_dll(library, f"standin_program_{signature.name}")
        self._limit = program.group_limit()
        self._shared = sum(span.size for span in program.variables[: program.variable_count])

    def group_size_on(self, gpu: Gpu) -> int:
        return gpu.group_size(self._text, self._limit, self._shared)

    def runs_on(self, gpu: Gpu) -> bool:
        return (
            self._limit <= MOST_THREADS
            and self._shared <= THREADGROUP_BYTES
            and (gpu.simd_reductions or not self._program.reduces)
            and (gpu.simdgroup_matrices or not self._program.uses_matrices)
        )

    def command(self, gpu: Gpu, groups: int, threads: int, buffers: Sequence[Memory]) -> Command:
        launch = Launch(
            ctypes.pointer(self._program),
            tuple(buffer._span for buffer in buffers),
            groups=groups,
            group_size=threads,
            simd_width=gpu.simd_width,
            flushes_denormals=gpu.flushes_denormals,
            detects_races=gpu.detects_races,
        )
        return Command(self.signature.name, launch, buffers)


def kernels_in(source: Source, path: Path) -> dict[str, Kernel]:
    library = ctypes.CDLL(str(path))
    return {each.name: Kernel(library, source, each) for each in source.signatures()}
