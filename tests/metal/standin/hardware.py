"""The simulated machine: the ways in which Macs differ, or might, and the faults seen so far."""

import zlib
from dataclasses import dataclass, field

BUFFER_SLOTS = 31
MOST_THREADS = 1024
THREADGROUP_BYTES = 32 * 1024
HEAVY_BYTES = 1024  # More threadgroup memory than a probe would use, less than a tiled product.


class Fault(BaseException):
    """What a real GPU would answer with silent garbage or a crash.

    No ``except Exception`` in the code under test can swallow it, as none could the real thing.
    """


@dataclass(frozen=True)
class Gpu:
    """One GPU. The defaults are what is expected of Apple silicon."""

    name: str = "Stand-in GPU"
    unified_memory: bool = True
    working_set_bytes: int = 8 << 30
    largest_buffer_bytes: int = 4 << 30
    simd_width: int = 32
    simd_reductions: bool = True
    simdgroup_matrices: bool = True
    flushes_denormals: bool = True
    honours_safe_math: bool = True
    """Whether ``#pragma METAL fp math_mode(safe)`` has any effect."""
    honours_precise: bool = True
    """Whether the functions in ``precise::`` differ from the fast ones."""
    honours_group_limit: bool = True
    """Whether ``max_total_threads_per_threadgroup`` has any effect."""
    group_sizes: tuple[int, ...] = (1024, 896, 704, 576, 384)
    """What a kernel gets that sets no limit; a hash of its text picks one."""
    heavy_group_size: int = MOST_THREADS
    """A cap, whatever they ask for, on kernels with much threadgroup memory."""
    deferred: bool = True
    """Run each launch as late as possible. Otherwise, run it as early as possible."""
    detects_races: bool = True
    has_timers: bool = True
    watchdog_seconds: float = 2.0
    """A command buffer that would take longer fails. Only PyObjC's binding can see that."""

    def __post_init__(self) -> None:
        if self.simd_width not in (8, 16, 32, 64):
            raise ValueError(f"No GPU has SIMD groups of {self.simd_width}.")
        if self.simdgroup_matrices and self.simd_width != 32:
            raise ValueError("Only GPUs with SIMD groups of 32 have SIMD-group matrices.")

    def group_size(self, text: str, limit: int, threadgroup_bytes: int) -> int:
        """The group size that a pipeline allows a kernel, whose limit is 0 if unset."""
        if not (limit and self.honours_group_limit):
            limit = self.group_sizes[zlib.crc32(text.encode()) % len(self.group_sizes)]
        cap = self.heavy_group_size if threadgroup_bytes > HEAVY_BYTES else MOST_THREADS
        return min(limit, cap) // self.simd_width * self.simd_width


@dataclass
class Machine:
    gpus: tuple[Gpu, ...] = ()
    launches: int = 0
    command_buffers: int = 0
    pipelines: int = 0
    launch_seconds: float = 1e-5
    """What each launch takes, by the GPU's timers and its watchdog."""
    failures: list[str] = field(default_factory=list)
    """The errors with which PyObjC's next command buffers end, without running."""
    never_released: list[object] = field(default_factory=list)
    launches_to_lose: int = 0
    """How many of metalcompute's next launches end without running, and silently."""
    faults: list[str] = field(default_factory=list)

    def raise_fault(self) -> None:
        """Launches run in destructors, which cannot raise, so their faults wait for this call."""
        if self.faults:
            first = self.faults[0]
            self.faults.clear()
            raise Fault(first)


machine = Machine()
