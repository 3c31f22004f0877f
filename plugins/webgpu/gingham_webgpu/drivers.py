"""Offer a device for each adapter, and say why any is left out."""

from __future__ import annotations

import sys

from gingham.plugin import DeviceRegistrar, dtypes
from gingham.plugin.gpu import GpuTraits, power_below
from gingham_webgpu.adapters import Adapter, adapters
from gingham_webgpu.device import WebGpuDevice
from gingham_webgpu.wgsl.renderer import Wgsl

_INSTALL = (
    "Install your GPU's Vulkan driver: on Debian and Ubuntu, `sudo apt install "
    "mesa-vulkan-drivers` for AMD and Intel, and the proprietary driver for NVIDIA."
    if sys.platform == "linux"
    else "Install the latest graphics driver from your GPU's maker."
)
_AMD, _APPLE, _INTEL, _NVIDIA = 0x1002, 0x106B, 0x8086, 0x10DE
_SUBGROUPS = {_AMD: 32, _APPLE: 32, _INTEL: 8, _NVIDIA: 32}
_UNITS = {"discrete": 132, "integrated": 8, "software": 4}


def offer_devices(register: DeviceRegistrar) -> None:
    if not adapters():
        register.unavailable("webgpu", "no driver for Vulkan, Direct3D 12 or Metal", _INSTALL)
    for number, adapter in enumerate(adapters()):
        register(device_for(f"webgpu:{number}", adapter))


def device_for(name: str, adapter: Adapter) -> WebGpuDevice:
    description = f"{adapter.name} through {adapter.route} (driver {adapter.driver})"
    renderer = Wgsl(stores_components=adapter.route == "Vulkan", unrolls=adapter.kind != "software")
    return WebGpuDevice(name, description, _traits(adapter), renderer=renderer, adapter=adapter)


def _traits(adapter: Adapter) -> GpuTraits:
    limits, is_gpu = adapter.limits, adapter.kind != "software"
    lacking = {"float64"} if "int64" in adapter.features else {"float64", "int64", "uint64"}
    most_buffers = min(limits.bindings, 64)
    return GpuTraits(
        kind="gpu" if is_gpu else "cpu",
        dtypes=tuple([dtype for dtype in dtypes.ALL if dtype not in lacking]),
        gflops=_UNITS[adapter.kind] * 256,
        automatic=is_gpu,
        units=_UNITS[adapter.kind],
        group_size=power_below(min(limits.threads, 256 if is_gpu else 64)),
        subgroup_size=_SUBGROUPS.get(adapter.vendor, 4) if "subgroups" in adapter.features else 1,
        local_bytes=min(limits.local_bytes, 49152),
        accumulators=128 if is_gpu and adapter.vendor != _INTEL else 32,
        most_buffers=most_buffers,
        parameter_bytes=4096,
        allocation_bytes=min(limits.binding_bytes, 2**31 - 1) // 256 * 256,
        arenas=most_buffers,
        offset_dtype="int32",
        has_pointers=False,
    )
