"""The code and the numbers for each of the ops that attention is lowered to."""

from __future__ import annotations

from gingham.plugin.compiler import CompositeKernel
from gingham.plugin.nodes import Operands
from gingham_llvm_cpu.attention.backward import backward_source
from gingham_llvm_cpu.attention.decoding import decoding_source
from gingham_llvm_cpu.attention.forward import forward_source
from gingham_llvm_cpu.attention.lowering import (
    DECODED_KEYS,
    FLOAT,
    Flash,
    FlashDecoding,
    FlashGradient,
    problem_size,
)
from gingham_llvm_cpu.attention.scores import attention_numbers, variant
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.gemm.tiles import Routines, panel_width
from gingham_llvm_cpu.ir import ceil_divide
from gingham_llvm_cpu.tasks import Job


def attention_job(kernel: CompositeKernel, costs: Costs) -> Job:
    flash = kernel.op
    assert isinstance(flash, Flash)
    given = flash.attention.named(kernel.inputs)
    problems, rows = problem_size(given)
    settings = costs.instructions, variant(flash.attention), len(kernel.inputs)
    if isinstance(flash, FlashDecoding):
        numbers = [*Routines(0, 0), *attention_numbers(kernel, rows, DECODED_KEYS)]
        return Job(decoding_source, (*settings, given.key.dtype), numbers, problems * flash.parts)
    block_rows, block_keys = _blocks(flash, given, costs)
    numbers = attention_numbers(kernel, block_rows, block_keys)
    if isinstance(flash, FlashGradient):
        return Job(backward_source, settings, numbers, problems * flash.parts, multiplies=True)
    tasks = problems * ceil_divide(rows, block_rows)
    return Job(forward_source, settings, numbers, tasks, multiplies=True)


def _blocks(flash: Flash, given: Operands, costs: Costs) -> tuple[int, int]:
    """Return a block's rows, in whole panels, and its keys. Their operands fit the second cache."""
    (problems, rows), keys = problem_size(given), given.key.shape[1]
    width, depths = (
        panel_width(costs.instructions, FLOAT),
        given.key.shape[3] + given.value.shape[3],
    )
    fitting = max(width, costs.panels_bytes // (4 * depths))
    is_gradient, panels = isinstance(flash, FlashGradient), ceil_divide(rows, width)
    most_rows = min(fitting, costs.attention_gradient_rows if is_gradient else costs.attention_rows)

    def cycles(size: int) -> float:
        """Each block of rows packs the keys and values anew."""
        each = size * width / costs.multiply_adds(FLOAT) + costs.pack_right_cycles
        block, blocks = each * keys * depths + costs.block_cycles, ceil_divide(panels, size)
        if is_gradient:
            return ceil_divide(blocks, flash.parts) * block
        return costs.finish_cycles(problems * blocks, block)

    size = min(range(1, min(panels, max(1, most_rows // width)) + 1), key=cycles)
    return size * width, ceil_divide(keys, ceil_divide(keys, min(fitting, costs.attention_keys)))
