"""Make a pipeline of each kernel. The drivers keep their own caches of machine code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gingham.plugin.gpu import GpuBuilder, KernelSource
from gingham_webgpu.gpu import Gpu, Refusal
from gingham_webgpu.native import Handle, ffi, lib, new, owned
from gingham_webgpu.wgsl.renderer import ENTRY_POINT, TURNS_BYTES, interface_of

_ENTRY_POINT = ffi.new("char[]", ENTRY_POINT.encode())
_UNIFORM = lib.WGPUBufferBindingType_Uniform
_STORAGE = {
    False: lib.WGPUBufferBindingType_ReadOnlyStorage,
    True: lib.WGPUBufferBindingType_Storage,
}


@dataclass(eq=False)
class Built:
    pipeline: Handle
    layout: Handle  # Of its first bind group.


class Builder(GpuBuilder[Built]):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu.name)
        self._gpu = gpu
        moving = {"type": _UNIFORM, "hasDynamicOffset": True, "minBindingSize": TURNS_BYTES}
        self.turns_layout = self._layout([moving])

    def _layout(self, buffers: Sequence[dict[str, Any]]) -> Handle:
        entries = ffi.new(
            "WGPUBindGroupLayoutEntry[]",
            [
                {"binding": number, "visibility": lib.WGPUShaderStage_Compute, "buffer": buffer}
                for number, buffer in enumerate(buffers)
            ],
        )
        described = new("BindGroupLayoutDescriptor", entryCount=len(entries), entries=entries)
        return owned(
            "BindGroupLayout", lib.wgpuDeviceCreateBindGroupLayout(self._gpu.device, described)
        )

    def build_program(self, kernels: list[KernelSource]) -> dict[str, Built]:
        try:
            return {kernel.name: self._pipeline(kernel.text) for kernel in kernels}
        except Refusal as error:
            raise self.failure(error.log) from None

    def _module(self, text: str) -> Handle:
        """The templates stay within bounds and their loops end, so nothing need check either."""
        code = ffi.new("char[]", text.encode())
        chain = {"sType": lib.WGPUSType_ShaderSourceWGSL}
        source = new("ShaderSourceWGSL", chain=chain, code=(code, len(code) - 1))
        described = new("ShaderModuleDescriptor", nextInChain=ffi.addressof(source.chain))
        checks = lib.WGPUShaderRuntimeChecks_None
        module = lib.wgpuDeviceCreateShaderModuleTrusted(self._gpu.device, described, checks)
        return owned("ShaderModule", module)

    def _pipeline(self, text: str) -> Built:
        device, (written, has_turns) = self._gpu.device, interface_of(text)
        module = self._module(text)
        own = self._layout([{"type": _UNIFORM}, *[{"type": _STORAGE[each]} for each in written]])
        groups = ffi.new("WGPUBindGroupLayout[]", [own, self.turns_layout] if has_turns else [own])
        described = new(
            "PipelineLayoutDescriptor", bindGroupLayoutCount=len(groups), bindGroupLayouts=groups
        )
        layout = owned("PipelineLayout", lib.wgpuDeviceCreatePipelineLayout(device, described))
        self._gpu.check()  # The library ends the process if it is handed a faulty module.
        compute = {"module": module, "entryPoint": (_ENTRY_POINT, len(ENTRY_POINT))}
        described = new("ComputePipelineDescriptor", layout=layout, compute=compute)
        pipeline = owned("ComputePipeline", lib.wgpuDeviceCreateComputePipeline(device, described))
        self._gpu.check()
        return Built(pipeline, own)
