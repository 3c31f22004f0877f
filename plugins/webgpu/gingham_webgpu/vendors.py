"""What suits each maker's GPUs, until `gingham setup` has measured the card itself."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gingham.plugin import dtypes
from gingham.plugin.gpu import (
    LIGHT_MULTIPLY_ADD,
    MULTIPLY_ADD,
    GpuTraits,
    MicroKernel,
    Tile,
    power_below,
)
from gingham_webgpu.adapters import Adapter
from gingham_webgpu.wgsl.renderer import Wgsl


class Vendor(NamedTuple):
    subgroup_size: int = 4  # The least that a kernel may get, which the library does not tell.
    accumulators: int = 32
    multiply_add: MicroKernel = LIGHT_MULTIPLY_ADD
    local_bytes: int = 32768  # Half of the usual 64 KB, so that two groups fit on a unit.


# Timed on an H100. Unlike in OpenCL, a large tile is faster if it stages a depth of 8 than of 16.
_NVIDIA_TILES = (
    Tile(128, 128, 8, 16, 16),
    Tile(128, 64, 8, 16, 8),
    Tile(64, 128, 8, 8, 16),
    *[tile for tile in MULTIPLY_ADD.tiles if tile.rows * tile.columns < 128 * 64],
)
_BY_ID = {
    0x10DE: Vendor(32, 64, replace(MULTIPLY_ADD, tiles=_NVIDIA_TILES), 49152),  # NVIDIA.
    0x1002: Vendor(32),  # AMD.
    0x8086: Vendor(8, 16),  # Intel.
    0x106B: Vendor(32),  # Apple.
    0x13B5: Vendor(4, 16),  # Arm.
}
_SOFTWARE = Vendor(multiply_add=MULTIPLY_ADD)

# Nor does it tell a GPU's size. Guessing high costs a little, and guessing low leaves a card idle.
_UNITS = {"discrete": 128, "integrated": 16, "software": 4}
_GFLOPS_PER_UNIT = 256  # At a gigahertz. It only orders the adapters.
_MOST_BUFFERS = 64  # More would only make bind groups slow.
_MOST_UNROLLED = 4  # With more steps of a product in a row, NVIDIA's compiler makes slower code.
_MOST_BYTES = 2**31 - 256  # Offsets are int32.


def traits_of(adapter: Adapter) -> GpuTraits:
    limits, is_gpu = adapter.limits, adapter.kind != "software"
    vendor = _BY_ID.get(adapter.vendor, Vendor()) if is_gpu else _SOFTWARE
    lacking = {"float64"} if "int64" in adapter.features else {"float64", "int64", "uint64"}
    return GpuTraits(
        kind="gpu" if is_gpu else "cpu",
        dtypes=tuple([dtype for dtype in dtypes.ALL if dtype not in lacking]),
        gflops=_UNITS[adapter.kind] * _GFLOPS_PER_UNIT,
        automatic=is_gpu,
        units=_UNITS[adapter.kind],
        group_size=power_below(min(limits.threads, 256 if is_gpu else 64)),
        subgroup_size=vendor.subgroup_size if "subgroups" in adapter.features else 1,
        local_bytes=min(limits.local_bytes, vendor.local_bytes),
        accumulators=vendor.accumulators,
        multiply_add=vendor.multiply_add,
        most_buffers=min(limits.bindings, _MOST_BUFFERS),
        parameter_bytes=4096,
        allocation_bytes=min(limits.binding_bytes // 256 * 256, _MOST_BYTES),
        arenas=-(-(2**36) // limits.binding_bytes),  # As many as the largest cards could hold.
        offset_dtype="int32",
        has_pointers=False,
    )


def renderer_of(adapter: Adapter) -> Wgsl:
    return Wgsl(
        converts_halves="f16" in adapter.features,
        stores_components=True,
        most_unrolled=1 if adapter.kind == "software" else _MOST_UNROLLED,
    )
