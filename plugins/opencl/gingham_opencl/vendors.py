"""What suits each maker's GPUs, until `gingham setup` has measured the card itself."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import pyopencl as cl

from gingham.plugin import dtypes
from gingham.plugin.gpu import LIGHT_MULTIPLY_ADD, MULTIPLY_ADD, GpuTraits, MicroKernel, power_below
from gingham_opencl import nvidia

_LANES_PER_UNIT = 128
_CPU_LANES = 8


@dataclass(frozen=True)
class Vendor:
    lanes: int  # In what its driver calls a compute unit.
    accumulators: int = 32
    multiply_add: MicroKernel = LIGHT_MULTIPLY_ADD
    seconds_per_tick: float = 1e-9  # Of its events' clock.


_APPLE = Vendor(128)
_BY_ID = {
    0x1002: Vendor(64),  # AMD.
    0x8086: Vendor(8, 16),  # Intel: 128 registers of 32 bytes, shared by 8 or 16 lanes.
    0x106B: _APPLE,
    0x13B5: Vendor(8, 16),  # Arm's Mali, which halves its threads past 32 registers.
}
_UNKNOWN = Vendor(32)
_APPLE_TICK = 125 / 3 * 1e-9  # On Apple silicon, macOS reports ticks of a 24 MHz clock.


def vendor_of(handle: cl.Device) -> Vendor:
    if not handle.type & cl.device_type.GPU:
        return Vendor(_CPU_LANES, 32, MULTIPLY_ADD)
    if nvidia.drives(handle):
        return Vendor(_LANES_PER_UNIT, 128, MULTIPLY_ADD)
    if handle.name.startswith("Apple") and handle.platform.name == "Apple":
        return replace(_APPLE, seconds_per_tick=_APPLE_TICK)
    vendor = _BY_ID.get(handle.vendor_id, _UNKNOWN)
    # From RDNA on, AMD's own driver counts compute units in pairs. Mesa's names cards otherwise.
    return replace(vendor, lanes=128) if re.match(r"gfx1\d{3}", handle.name) else vendor


def traits_of(handle: cl.Device) -> GpuTraits:
    is_gpu, vendor = bool(handle.type & cl.device_type.GPU), vendor_of(handle)
    lanes = handle.max_compute_units * vendor.lanes
    has_double = "cl_khr_fp64" in handle.extensions
    limit = min(handle.max_work_group_size, handle.max_work_item_sizes[0])
    pieces = -(-handle.global_mem_size // handle.max_mem_alloc_size)
    traits = GpuTraits(
        kind="gpu" if is_gpu else "cpu",
        dtypes=tuple([dtype for dtype in dtypes.ALL if has_double or dtype != "float64"]),
        gflops=2 * lanes * handle.max_clock_frequency / 1000,
        automatic=is_gpu,  # On a CPU, code that is generated for it is several times faster.
        units=max(1, lanes // _LANES_PER_UNIT) if is_gpu else handle.max_compute_units,
        group_size=power_below(min(limit, 256 if is_gpu else 64)),
        # Half of the usual 64 KB, so that two groups fit on a unit.
        local_bytes=min(handle.local_mem_size, 32768),
        accumulators=vendor.accumulators,
        multiply_add=vendor.multiply_add,
        most_buffers=handle.max_parameter_size // 8,
        parameter_bytes=min(handle.max_parameter_size, 4096) - 64,  # Some go to loops' turns.
        allocation_bytes=handle.max_mem_alloc_size,
        arenas=2 * pieces,  # All but one of them are over half full.
        barriers_in_branches=is_gpu,  # PoCL 3 optimises them into wrong results.
    )
    return nvidia.traits(handle, traits) if nvidia.drives(handle) else traits
