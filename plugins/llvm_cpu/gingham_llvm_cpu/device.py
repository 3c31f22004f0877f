"""The CPU device, and the choices that it makes for the compiler."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gingham.plugin import Executable, Graph, Node, Roles, Spec, Traits, dtypes, ops
from gingham.plugin.compiler import CompositeKernel, Contract, Nest, Target, plan
from gingham.plugin.nodes import cast
from gingham.plugin.support import cached_property
from gingham_llvm_cpu import depthwise, nests, scatter, system, top_k
from gingham_llvm_cpu.attention import lowering as attention
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.executable import CpuExecutable, Processor
from gingham_llvm_cpu.fourier import lowering as fourier
from gingham_llvm_cpu.gemm import blocking
from gingham_llvm_cpu.integer_dots import integer_dot
from gingham_llvm_cpu.kernels import COMPOSITES, KernelMaker
from gingham_llvm_cpu.memory import empty
from gingham_llvm_cpu.pool import Pool
from gingham_llvm_cpu.system import Machine
from gingham_llvm_cpu.weights import lowering as weights
from gingham_llvm_cpu.winograd import lowering as winograd

_LOWERINGS: dict[type, Callable[[Node, Costs], Node | list[Node] | None]] = {
    ops.Attention: attention.lower,
    ops.AttentionGradient: attention.lower,
    ops.Fourier: fourier.lower,
    ops.Scatter: scatter.lower,
    ops.TopK: top_k.lower,
}


class CpuDevice(Processor):
    takes_composites = True

    def __init__(self, machine: Machine, threads: int) -> None:
        instructions = machine.instructions
        counted = "1 thread" if threads == 1 else f"{threads} threads"
        description = f"{system.processor_name()}, {instructions.name}, {counted}"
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
        return CpuExecutable(
            self, plan(graph, roles, CpuTarget(self, self._may_pack(graph, roles)))
        )

    def by_library(self, product: Node) -> Node | None:
        """Return a contraction as a call to the system's BLAS, if that is known to be faster."""
        return None

    def _may_pack(self, graph: Graph, roles: Roles) -> bool:
        """Whether to keep weights a second time, in panels. A decoding loop reads the first."""
        size = sum(node.spec.nbytes for node in roles.split(graph.inputs)[1])
        loops = any(isinstance(node.op, ops.While) for node in graph.nodes)
        return size <= self.costs.most_packed_model_bytes and not loops


class CpuTarget(Target):
    device: CpuDevice

    def __init__(self, device: CpuDevice, may_pack: bool = True) -> None:
        super().__init__(device)
        self._may_pack = may_pack
        self.costs = device.costs

    def lower(self, node: Node, is_invariant: Callable[[Node], bool]) -> Node | list[Node] | None:
        if isinstance(node.op, ops.Dot):
            return weights.lower_dot(node, is_invariant, self.device.costs)
        if isinstance(node.op, ops.QuantizedDot):
            dot = integer_dot(self.device.machine)
            return weights.lower_quantized_dot(node, dot, self.device.costs)
        if isinstance(node.op, ops.Conv) and node.op.groups > 1:
            return depthwise.lower(node, self.device.costs)
        if isinstance(node.op, ops.Conv | ops.KernelGradient):
            return winograd.lower(node, is_invariant, self.device.costs)
        if lowering := _LOWERINGS.get(type(node.op)):
            return lowering(node, self.device.costs)
        if type(node.op) is not Contract:
            return None
        left, right = node.inputs
        if left.dtype != node.dtype:
            return node.op(cast(left, node.dtype), cast(right, node.dtype))
        if call := self.device.by_library(node):
            return call
        batch, _, columns, depth = node.op.sizes
        repeats = batch * columns * depth > right.size
        is_small = right.spec.nbytes <= self.device.costs.most_packed_bytes
        if self._may_pack and is_invariant(right) and is_small and not repeats:
            return blocking.with_packed_right(node, self.device.machine.instructions)
        return None

    def claims(self, kernel: CompositeKernel) -> bool:
        return type(kernel.op) in COMPOSITES

    def split_k(self, product: Contract, dtype: dtypes.DType) -> int:
        return blocking.split_k(product, self.device.costs)

    def reduction_parts(self, nest: Nest) -> int:
        return nests.reduction_parts(nest, self.device.costs)
