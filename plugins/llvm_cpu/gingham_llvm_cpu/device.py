"""The CPU device, and the choices that it makes for the compiler."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gingham.plugin import Executable, Graph, Node, Roles, Spec, Traits, dtypes, ops
from gingham.plugin.compiler import CompositeKernel, Contract, Nest, Target, plan
from gingham.plugin.nodes import cast, reshape
from gingham.plugin.support import cached_property, free_memory
from gingham_llvm_cpu import depthwise, nests, scatter, suppression, system, top_k
from gingham_llvm_cpu.attention import lowering as attention
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.executable import CpuExecutable, Processor
from gingham_llvm_cpu.fourier import lowering as fourier
from gingham_llvm_cpu.gemm import blocking
from gingham_llvm_cpu.gemm import lowering as gemm
from gingham_llvm_cpu.kernels import COMPOSITES, KernelMaker
from gingham_llvm_cpu.memory import empty
from gingham_llvm_cpu.pool import Pool
from gingham_llvm_cpu.system import Machine
from gingham_llvm_cpu.units import BYTES, unit_for
from gingham_llvm_cpu.weights import lowering as weights
from gingham_llvm_cpu.winograd import lowering as winograd

_LOWERINGS: dict[type, Callable[[Node, Costs], Node | list[Node] | None]] = {
    ops.Attention: attention.lower,
    ops.AttentionGradient: attention.lower,
    ops.Fourier: fourier.lower,
    ops.QuantizedDot: weights.lower_quantized_dot,
    ops.Scatter: scatter.lower,
    ops.Suppress: suppression.lower,
    ops.TopK: top_k.lower,
}


class CpuDevice(Processor):
    takes_composites = takes_open_extents = True

    def __init__(self, machine: Machine, threads: int) -> None:
        instructions = machine.instructions
        counted = "1 thread" if threads == 1 else f"{threads} threads"
        parts = system.processor_name(), instructions.name, *instructions.units, counted
        description = ", ".join(parts)
        self.machine, self.threads, self.costs = machine, threads, Costs(instructions, threads)
        super().__init__("llvm_cpu", description, Traits(gflops=self.costs.gflops))
        self.maker = KernelMaker(machine, self.costs)

    @classmethod
    def for_host(cls) -> CpuDevice:
        return cls(system.host_machine(), system.thread_count())

    @cached_property
    def pool(self) -> Pool:
        return Pool(self.machine, self.threads)

    def upload(self, array: np.ndarray) -> np.ndarray:
        buffer = empty(Spec(array.shape, dtypes.name_of(array.dtype)))
        buffer[...] = array
        return buffer

    def compile(self, graph: Graph, roles: Roles) -> Executable:
        size = sum(node.spec.nbytes for node in roles.split(graph.inputs)[1])
        has_room = bool(size) and size <= self.costs.packed_share * free_memory()
        # A decoding loop reads the weights as they are stored, and a copy would serve one prompt.
        loops = any(isinstance(node.op, ops.While) for node in graph.nodes)
        planned = plan(graph, roles, CpuTarget(self, not loops, has_room))
        return CpuExecutable(self, planned, roles.is_open)

    def by_library(self, product: Node) -> Node | None:
        """Return a contraction as a call to the system's BLAS, if that is known to be faster."""
        return None


class CpuTarget(Target):
    device: CpuDevice

    def __init__(self, device: CpuDevice, may_pack: bool = True, has_room: bool = True) -> None:
        super().__init__(device)
        self._may_pack, self._has_room = may_pack, has_room
        self.costs = device.costs

    def lower(self, node: Node, is_invariant: Callable[[Node], bool]) -> Node | list[Node] | None:
        costs = self.device.costs
        if isinstance(node.op, ops.Dot):
            return weights.lower_dot(node, costs)
        if isinstance(node.op, ops.Conv | ops.KernelGradient):
            return self._convolution(node, is_invariant)
        if lowering := _LOWERINGS.get(type(node.op)):
            return lowering(node, costs)
        if type(node.op) is not Contract:
            return None
        if call := self.device.by_library(node.op(*[cast(x, node.dtype) for x in node.inputs])):
            return call
        is_weight = self._may_pack and is_invariant(node.inputs[1])
        return gemm.lower(node, costs.instructions, is_weight, self._has_room)

    def _convolution(self, node: Node, is_invariant: Callable[[Node], bool]) -> Node | None:
        conv, costs = node.op, self.device.costs
        stored = [x.inputs[0] if isinstance(x.op, ops.Cast) else x for x in node.inputs]
        are_bytes = node.dtype == "int32" and all(x.dtype in BYTES for x in stored)
        if isinstance(conv, ops.Conv) and are_bytes:  # Pad them before they are widened.
            views = conv.patches(stored[0], stored[1].shape), conv.grouped(stored[1])
            return reshape(conv.product()(*[cast(x, "int32") for x in views]), node.shape)
        if isinstance(conv, ops.Conv) and conv.groups > 1:
            return depthwise.lower(node, costs)
        # Winograd's method is in float32, so it must also make up for the speed of a narrow unit.
        speed = unit_for(costs.instructions, node.dtype).speed
        margin = costs.winograd_margin if speed == 1 else costs.winograd_narrow_margin / speed
        return winograd.lower(node, is_invariant, replace(costs, winograd_margin=margin))

    def claims(self, kernel: CompositeKernel) -> bool:
        return type(kernel.op) in COMPOSITES

    def split_k(self, product: Contract, dtype: dtypes.DType) -> int:
        return blocking.split_k(product, self.device.costs)

    def reduction_parts(self, nest: Nest) -> int:
        return nests.reduction_parts(nest, self.device.costs)
