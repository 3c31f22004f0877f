"""Find or compile the code for a kernel, and work out the numbers that it runs with."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import SupportsIndex

import numpy as np

from gingham.plugin import dtypes
from gingham.plugin.compiler import (
    Anchored,
    Axis,
    CompositeKernel,
    Contract,
    Kernel,
    Nest,
    Scattering,
)
from gingham.plugin.support import LruCache, cached_property
from gingham_llvm_cpu import native, nests
from gingham_llvm_cpu.accelerate.kernel import blas_job
from gingham_llvm_cpu.attention.kernels import attention_job
from gingham_llvm_cpu.attention.lowering import FlashAttention, FlashDecoding, FlashGradient
from gingham_llvm_cpu.body import lanes_of
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.depthwise import Depthwise, depthwise_job
from gingham_llvm_cpu.forms import Binding, separate
from gingham_llvm_cpu.fourier.kernel import fourier_job
from gingham_llvm_cpu.fourier.lowering import Stockham
from gingham_llvm_cpu.gemm.blocking import Gemm, Prologue, gemm_numbers, has_long_rows
from gingham_llvm_cpu.gemm.kernel import gemm_source
from gingham_llvm_cpu.gemm.microkernels import long_tile_source
from gingham_llvm_cpu.gemm.tiles import Routines
from gingham_llvm_cpu.memory import address_of
from gingham_llvm_cpu.native import Symbol
from gingham_llvm_cpu.scatter import PartialScatter, partial_scatter_job, scatter_job
from gingham_llvm_cpu.suppression import VectorSuppress, suppression_job
from gingham_llvm_cpu.system import Machine
from gingham_llvm_cpu.tasks import Job
from gingham_llvm_cpu.top_k import HeapTopK, top_k_job
from gingham_llvm_cpu.units import Unit, unit_for
from gingham_llvm_cpu.unrolling import with_long_vectors
from gingham_llvm_cpu.weights.gemv import gemv_source, gemv_tasks
from gingham_llvm_cpu.weights.lowering import WeightProduct
from gingham_llvm_cpu.weights.prologue import prologue_source
from gingham_llvm_cpu.winograd.blocking import winograd_numbers
from gingham_llvm_cpu.winograd.kernels import winograd_source
from gingham_llvm_cpu.winograd.lowering import Winograd, WinogradConv, WinogradGradient

COMPOSITES: dict[type, Callable[[CompositeKernel, Costs], Job]] = {
    FlashAttention: attention_job,
    FlashDecoding: attention_job,
    FlashGradient: attention_job,
    HeapTopK: top_k_job,
    PartialScatter: partial_scatter_job,
    Stockham: fourier_job,
    VectorSuppress: suppression_job,
}
"""The composite ops that have a kernel here."""


@dataclass(frozen=True)
class Invocation:
    kernel: Symbol
    rounds: Sequence[Sequence[SupportsIndex]]  # The numbers of each launch.
    tasks: int
    pointers: list[tuple[int, int]]  # An operand's index, and an offset in bytes.

    @cached_property
    def libraries(self) -> list[native.Library]:
        return [n.library for n in (self.kernel, *self.rounds[0]) if isinstance(n, Symbol)]

    @cached_property
    def array(self) -> np.ndarray:
        return np.array(self.rounds, "int64")


class _Table:
    """Stands for the address of some numbers among a kernel's own, and keeps them in memory."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self._array = np.array(numbers, "int64")

    def __index__(self) -> int:
        return address_of(self._array)


_Callback = tuple[SupportsIndex, SupportsIndex]
"""The addresses of a function that a kernel calls, such as its epilogue, and of its numbers."""


class KernelMaker:
    def __init__(self, machine: Machine, costs: Costs) -> None:
        self.machine, self.costs = machine, costs
        self._instructions = machine.instructions
        self._lanes = lanes_of(machine.instructions)
        self._libraries: LruCache[native.Library] = LruCache(1024)
        # Repeated blocks have equal kernels, and so has the optimizer's update for every shape.
        self._invocations: LruCache[Invocation] = LruCache(1024)

    def _symbol(
        self, write: Callable[..., str], *settings: Hashable, name: str = "kernel"
    ) -> Symbol:
        library = self._libraries.get(
            (write, *settings), lambda: native.Library(self.machine, write(*settings))
        )
        return Symbol(library, name)

    def invocation(self, kernel: Kernel) -> Invocation:
        return self._invocations.get(kernel, lambda: self._make(kernel))

    def load(self, invocations: Iterable[Invocation]) -> None:
        """Compile what they lack all at once, which is quicker than as each comes to need it."""
        native.load([code for each in invocations for code in each.libraries], self.costs.threads)

    def _make(self, kernel: Kernel) -> Invocation:
        if isinstance(kernel, Nest):
            return self._nest(kernel)
        if isinstance(kernel, Anchored):
            return self._anchored(kernel)
        if isinstance(kernel, Scattering):
            return self._invoke(scatter_job(kernel, self.costs), [(n, 0) for n in range(3)])
        return self._composite(kernel)

    def _invoke(self, job: Job, pointers: list[tuple[int, int]]) -> Invocation:
        routines = self._routines(job.unit) if job.unit else ()
        rounds = [[*routines, *numbers] for numbers in (job.numbers, *job.later_rounds)]
        return Invocation(self._symbol(job.write, *job.settings), rounds, job.tasks, pointers)

    def _routines(self, unit: Unit) -> Routines:
        return Routines(*[self._symbol(gemm_source, unit, name=name) for name in Routines._fields])

    def _composite(self, kernel: CompositeKernel) -> Invocation:
        offsets = [view.offset * dtypes.itemsize(view.dtype) for view in kernel.inputs]
        pointers = [*enumerate(offsets + [0] * len(kernel.results))]
        return self._invoke(COMPOSITES[type(kernel.op)](kernel, self.costs), pointers)

    def _nest(self, given: Nest) -> Invocation:
        nest = with_long_vectors(given, self.costs)
        form, binding = separate(nest, self._lanes)
        tasks = nests.divide(nest, self.costs)._replace(part_stride=given.kept_size)
        job = Job(
            nests.nest_source, (form, self._instructions), [*tasks, *binding.numbers], tasks.total
        )
        return self._invoke(job, binding.pointers)

    def _anchored(self, kernel: Anchored) -> Invocation:
        op, dtype, instructions = kernel.op, kernel.input_dtypes[0], self._instructions
        form, binding = separate(kernel.epilogue, self._lanes)
        epilogue = self._symbol(nests.epilogue_source, form, instructions), _Table(binding.numbers)
        if isinstance(op, WeightProduct):
            job = self._weight_product(op, epilogue, binding)
            offsets = [op.offset if index == 1 else 0 for index in range(op.format.operands)]
        elif isinstance(op, Contract):
            job = self._product(op, epilogue, binding)
            offsets = [n * dtypes.itemsize(dtype) for n in (op.left_offset, op.right_offset)]
        elif isinstance(op, Depthwise):
            job, offsets = depthwise_job(op, self.costs, epilogue), [0, 0]
        else:
            assert isinstance(op, Winograd)
            routines = self._routines(unit_for(instructions, "float32"))[:2]
            numbers = winograd_numbers(op, self.costs, (*epilogue, *routines))
            job = Job(winograd_source, (instructions, isinstance(op, WinogradGradient)), *numbers)
            offset = op.layout.offset if isinstance(op, WinogradConv) and op.layout else 0
            offsets = [0, offset * dtypes.itemsize(dtype), 0][: len(kernel.input_dtypes)]
        return self._invoke(job, [*enumerate(offsets), *binding.pointers])

    def _product(self, op: Contract, epilogue: _Callback, binding: Binding) -> Job:
        if job := blas_job(op, self.costs.threads, epilogue):
            return job
        assert isinstance(op, Gemm)
        tile = self._symbol(long_tile_source, op.unit) if has_long_rows(op, self.costs) else 0
        numbers = gemm_numbers(op, self.costs, epilogue, binding.streams, long_tile=tile)
        return Job(gemm_source, (op.unit,), *numbers)

    def _weight_product(self, op: WeightProduct, epilogue: _Callback, binding: Binding) -> Job:
        """Return a GEMV, or a GEMM whose prologue decodes its weights."""
        format, matrix, instructions = op.format, op.matrix, self._instructions
        if op.division:
            numbers = [*epilogue, op.rows, op.row_words, *op.division, *matrix]
            tasks = gemv_tasks(op.division, matrix)
            return Job(gemv_source, (format, instructions), numbers, tasks)
        filler = self._symbol(prologue_source, format, op.unit)
        rows, columns = Axis(op.rows, op.row_words, 0), Axis(matrix.columns, 0, 1)
        depth = Axis(op.row_words, 1, matrix.columns)
        product = Gemm((), (rows,), (columns,), (depth,), unit=op.unit)
        prologue = Prologue(filler, _Table(matrix), format.operands)
        numbers, tasks = gemm_numbers(product, self.costs, epilogue, binding.streams, prologue)
        return Job(gemm_source, (op.unit,), numbers, tasks)
