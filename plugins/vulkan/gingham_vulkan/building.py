"""Make a pipeline of each kernel. Its SPIR-V and the driver's machine code are kept on disk."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from gingham.plugin.gpu import GpuBuilder, KernelSource
from gingham.plugin.support import cached
from gingham_vulkan.gpu import Gpu
from gingham_vulkan.native import NULL, Failure, Handle, ffi, lib, new, vk
from gingham_vulkan.spirv.assembler import assemble
from gingham_vulkan.spirv.expressions import PUSHED_WORDS
from gingham_vulkan.spirv.renderer import ENTRY_POINT, has_matrices, text_of

_ENTRY_POINT = ffi.new("char[]", ENTRY_POINT.encode())
_LENGTH_BYTES = 4  # Before a cached entry's SPIR-V. The rest is the driver's.


@dataclass(eq=False)
class Built:
    pipeline: Handle


class Builder(GpuBuilder[Built]):
    """All pipelines have one layout: a uniform buffer at any offset, and push constants."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu.name)
        self._gpu, stage = gpu, vk.SHADER_STAGE_COMPUTE_BIT
        numbers = new(
            "DescriptorSetLayoutBinding",
            descriptorType=vk.DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC,
            descriptorCount=1,
            stageFlags=stage,
        )
        bindings = gpu.create("DescriptorSetLayout", bindingCount=1, pBindings=numbers)
        self.set_layouts = ffi.new("void **", bindings)
        self.layout = gpu.create(
            "PipelineLayout",
            setLayoutCount=1,
            pSetLayouts=self.set_layouts,
            pushConstantRangeCount=1,
            pPushConstantRanges=new("PushConstantRange", stageFlags=stage, size=4 * PUSHED_WORDS),
        )

    def build_program(self, kernels: list[KernelSource]) -> dict[str, Built]:
        try:
            return {kernel.name: self._kernel(kernel) for kernel in kernels}
        except Failure as error:
            raise self.failure(error.result) from None

    def _kernel(self, kernel: KernelSource) -> Built:
        fresh: list[Built] = []

        def build() -> bytes:
            code = assemble(text_of(kernel))
            built, machine_code = self._pipeline(kernel, code, b"")
            fresh.append(built)
            return len(code).to_bytes(_LENGTH_BYTES) + code + machine_code

        entry = cached(("vulkan", self._gpu.adapter.identity, kernel.name), build)
        end = _LENGTH_BYTES + int.from_bytes(entry[:_LENGTH_BYTES])
        return (
            fresh[0] if fresh else self._pipeline(kernel, entry[_LENGTH_BYTES:end], entry[end:])[0]
        )

    def _pipeline(self, kernel: KernelSource, code: bytes, known: bytes) -> tuple[Built, bytes]:
        """Return a pipeline, and its cache's contents unless they are `known`."""
        gpu, words = self._gpu, ffi.from_buffer("uint32_t[]", code)
        module = gpu.create("ShaderModule", codeSize=len(code), pCode=words)
        data = ffi.from_buffer(known)
        cache = gpu.create("PipelineCache", initialDataSize=len(known), pInitialData=data)
        try:
            stage = self._stage(kernel, module)
            described = new("ComputePipelineCreateInfo", stage=stage[0], layout=self.layout)
            given = gpu.device, cache, 1, described, NULL
            built = Built(gpu.result_of(lib.vkCreateComputePipelines, *given))
            gpu.free_after(built, partial(gpu.destroy, "Pipeline", built.pipeline))
            return built, known or self._contents(cache)
        finally:
            gpu.destroy("PipelineCache", cache)
            gpu.destroy("ShaderModule", module)

    def _stage(self, kernel: KernelSource, module: Handle) -> Handle:
        """Matrices need whole subgroups of their own size. Otherwise the driver may choose."""
        adapter, flags, size = self._gpu.adapter, 0, NULL
        if has_matrices(kernel):
            flags = vk.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            if "subgroup sizes" in adapter.features:
                sized = "PipelineShaderStageRequiredSubgroupSizeCreateInfo"
                size = new(sized, requiredSubgroupSize=adapter.lanes)
        elif "subgroup sizes" in adapter.features:
            flags = vk.PIPELINE_SHADER_STAGE_CREATE_ALLOW_VARYING_SUBGROUP_SIZE_BIT
        return new(
            "PipelineShaderStageCreateInfo",
            pNext=size,
            flags=flags,
            stage=vk.SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=_ENTRY_POINT,
        )

    def _contents(self, cache: Handle) -> bytes:
        gpu, size = self._gpu, ffi.new("size_t *")
        gpu.check(lib.vkGetPipelineCacheData(gpu.device, cache, size, NULL))
        data = ffi.new("char[]", size[0])
        gpu.check(lib.vkGetPipelineCacheData(gpu.device, cache, size, data))
        return ffi.buffer(data, size[0])[:]
