"""What WebGPU says of each GPU, before it is opened."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gingham_webgpu.native import Handle, ffi, lib, new, text_of

FEATURES: dict[str, int] = {
    "f16": lib.WGPUFeatureName_ShaderF16,
    "int64": lib.WGPUNativeFeature_ShaderInt64,
    "subgroups": lib.WGPUNativeFeature_Subgroup,
    "timestamps": lib.WGPUFeatureName_TimestampQuery,
}
# Only Vulkan's flag. Direct3D's compiler miscompiles kernels, and Metal's failures go unreported.
_BACKENDS = 0b0001
_KINDS = {lib.WGPUAdapterType_DiscreteGPU: "discrete", lib.WGPUAdapterType_CPU: "software"}


class Limits(NamedTuple):
    """The defaults are WebGPU's, which every adapter is meant to reach."""

    bindings: int = 8
    binding_bytes: int = 2**27
    local_bytes: int = 16384
    threads: int = 256
    groups: int = 65535  # Along each axis.


@dataclass(frozen=True)
class Adapter:
    handle: Handle
    name: str
    driver: str
    kind: str  # "discrete", "integrated" or "software".
    vendor: int
    features: frozenset[str]
    limits: Limits


@contextlib.contextmanager
def _without_display() -> Iterator[None]:
    """On a server, Mesa prints errors while it looks for the screen's GPU, to list that first."""
    if {"XDG_RUNTIME_DIR", "NODEVICE_SELECT"} & os.environ.keys():
        yield
        return
    os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        del os.environ["NODEVICE_SELECT"]


@functools.cache
def adapters() -> list[Adapter]:
    chain = {"sType": lib.WGPUSType_InstanceExtras}
    extras = new("InstanceExtras", chain=chain, backends=_BACKENDS)
    with _without_display():
        described = new("InstanceDescriptor", nextInChain=ffi.addressof(extras.chain))
        instance = lib.wgpuCreateInstance(described)
        count = lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, ffi.NULL)
        handles = ffi.new("WGPUAdapter[]", count)
        lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, handles)
    return [_described(handle) for handle in handles]


def _described(handle: Handle) -> Adapter:
    info, limits = new("AdapterInfo"), new("Limits")
    lib.wgpuAdapterGetInfo(handle, info)
    lib.wgpuAdapterGetLimits(handle, limits)
    return Adapter(
        handle,
        text_of(info.device),
        text_of(info.description),
        _KINDS.get(info.adapterType, "integrated"),
        info.vendorID,
        frozenset(
            name for name, code in FEATURES.items() if lib.wgpuAdapterHasFeature(handle, code)
        ),
        Limits(
            limits.maxStorageBuffersPerShaderStage,
            min(limits.maxStorageBufferBindingSize, limits.maxBufferSize),
            limits.maxComputeWorkgroupStorageSize,
            min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX),
            limits.maxComputeWorkgroupsPerDimension,
        ),
    )
