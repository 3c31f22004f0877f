"""Offer a device for each adapter, and say why any is left out."""

from __future__ import annotations

import sys

from gingham.plugin import DeviceRegistrar
from gingham_webgpu.adapters import Adapter, Limits, adapters
from gingham_webgpu.device import WebGpuDevice
from gingham_webgpu.vendors import renderer_of, traits_of

_INSTALL = (
    "Install your GPU's Vulkan driver: on Debian and Ubuntu, `sudo apt install "
    "mesa-vulkan-drivers` for AMD and Intel, and the proprietary driver for NVIDIA."
    if sys.platform == "linux"
    else "Install the latest graphics driver from your GPU's maker."
)
_RANKS = {"discrete": 0, "integrated": 1, "software": 2}


def offer_devices(register: DeviceRegistrar) -> None:
    if not adapters():
        register.unavailable("webgpu", "no driver for Vulkan", _INSTALL)
    usable = []
    for adapter in sorted(adapters(), key=lambda each: _RANKS[each.kind]):
        if lack := _lack(adapter.limits):
            register.unavailable("webgpu", f"{adapter.name} {lack}", "Update its driver.")
        else:
            usable.append(adapter)
    for number, adapter in enumerate(usable):
        register(device_for(f"webgpu:{number}", adapter))


def _lack(limits: Limits) -> str:
    least = Limits()
    if limits.bindings < least.bindings:
        return f"lets a kernel have {limits.bindings} buffers, not {least.bindings}"
    if limits.local_bytes < least.local_bytes:
        return f"has {limits.local_bytes} bytes of local memory, not {least.local_bytes}"
    return ""


def device_for(name: str, adapter: Adapter) -> WebGpuDevice:
    driver = f" (driver {adapter.driver})" if adapter.driver else ""
    description = f"{adapter.name} through Vulkan{driver}"
    traits, renderer = traits_of(adapter), renderer_of(adapter)
    return WebGpuDevice(name, description, traits, renderer=renderer, adapter=adapter)
