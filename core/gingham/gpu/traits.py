"""The numbers from which kernels get their shapes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gingham.devices import Traits

if TYPE_CHECKING:
    from gingham.gpu.inner import InnerProduct


@dataclass(frozen=True)
class GpuTraits(Traits):
    units: int = 8
    """How many blocks of about 128 arithmetic lanes there are. A group runs on one."""
    group_size: int = 256
    """The most threads in a group, a power of two. Only contractions may use fewer."""
    local_bytes: int = 16384
    accumulators: int = 64
    """How many float32 sums a thread can hold in registers, beside what it multiplies."""
    most_buffers: int = 30
    parameter_bytes: int = 1024
    """The room for a kernel's buffers and scalars, at up to 8 bytes each."""
    barriers_in_branches: bool = True
    """Whether a barrier may lie in a branch that only some groups take, as in a shared launch."""
    matrix_units: tuple[InnerProduct, ...] = ()
    """Inner products to use in place of multiply-adds, each for the dtypes that it takes."""
    tf32_units: tuple[InnerProduct, ...] = ()
    """More of them, which round float32 factors, and so are used only if the user allows it."""

    @property
    def busy_threads(self) -> int:
        """About how many threads it takes to hide the latency of memory."""
        return self.units * 1024
