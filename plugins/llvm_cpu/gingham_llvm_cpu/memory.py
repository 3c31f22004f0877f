"""Aligned host memory, and the workspace that a run has to itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from gingham.plugin import OutOfMemoryError, Spec, dtypes

ALIGNMENT = 64
SCRATCH_BYTES = 16 * 2**20
"""For each thread. Pages that no kernel touches cost nothing."""

_SMALL_BYTES = 1024  # Too little for alignment to be worth a microsecond.
# An arena this large is given back once so many runs in a row have needed a quarter of it or less,
# which is more than a step and its validation take by turns.
_OVERSIZED_BYTES, _OVERSIZED_RUNS = 2**28, 64


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def empty(spec: Spec) -> np.ndarray:
    dtype, size = dtypes.numpy_dtype(spec.dtype), spec.nbytes
    if size < _SMALL_BYTES:
        return np.empty(spec.shape, dtype)
    try:
        memory = np.empty(size + ALIGNMENT, "uint8")
    except MemoryError as error:
        raise OutOfMemoryError.of(size, "llvm_cpu") from error
    return np.ndarray(spec.shape, dtype, memory, -address_of(memory) % ALIGNMENT)


class Memory:
    def __init__(self, size: int) -> None:
        self.array = empty(Spec((max(size, _SMALL_BYTES),), "uint8"))
        self.address = address_of(self.array)


class Workspace:
    """An arena, which all programs take turns to use, and the calling thread's scratch memory."""

    def __init__(self) -> None:
        self.scratch, self.arena = Memory(SCRATCH_BYTES), Memory(0)
        self._oversized_runs = 0

    def fit(self, size: int) -> None:
        held = self.arena.array.size
        oversized = held > max(4 * size, _OVERSIZED_BYTES)
        self._oversized_runs = self._oversized_runs + 1 if oversized else 0
        if held < size or self._oversized_runs > _OVERSIZED_RUNS:
            self.arena = Memory(0)
            self.arena = Memory(size + size // 8)  # For a size that creeps up. It costs no pages.

    def fill(self, arena_bytes: int, byte: int) -> None:
        self.arena.array[:arena_bytes] = self.scratch.array[:] = byte


_idle: list[Workspace] = []


@contextlib.contextmanager
def workspace(arena_bytes: int) -> Iterator[Workspace]:
    try:
        taken = _idle.pop()
    except IndexError:
        taken = Workspace()
    try:
        taken.fit(arena_bytes)
        yield taken
    finally:
        if len(_idle) < 2:  # More are needed only while more threads call at once.
            _idle.append(taken)
