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
from gingham_llvm_cpu.gemm.tiles import Routines
from gingham_llvm_cpu.ir import ceil_divide
from gingham_llvm_cpu.tasks import Job
from gingham_llvm_cpu.units import Unit, unit_for


def attention_job(kernel: CompositeKernel, costs: Costs) -> Job:
    flash = kernel.op
    assert isinstance(flash, Flash)
    given = flash.attention.named(kernel.inputs)
    problems, rows = problem_size(given)
    code = variant(flash.attention), len(kernel.inputs)
    if isinstance(flash, FlashDecoding):
        numbers = [*Routines(0, 0), *attention_numbers(kernel, rows, DECODED_KEYS)]
        settings = costs.instructions, *code, given.key.dtype
        return Job(decoding_source, settings, numbers, problems * flash.parts)
    unit = unit_for(costs.instructions, given.key.dtype)
    if isinstance(flash, FlashGradient):
        seats = flash.seats
        blocks = _blocks(flash, given, seats, unit, costs)
        first, *later = [attention_numbers(kernel, *blocks, seats, turn) for turn in range(seats)]
        tasks = problems * flash.parts * seats
        return Job(backward_source, (unit, *code), first, tasks, unit, later_rounds=later)
    blocks = _blocks(flash, given, 1, unit, costs)
    tasks = problems * ceil_divide(rows, blocks[0])
    return Job(forward_source, (unit, *code), attention_numbers(kernel, *blocks), tasks, unit)


def _blocks(flash: Flash, given: Operands, seats: int, unit: Unit, costs: Costs) -> tuple[int, int]:
    """Return a block's rows, in whole panels, and its keys. Their operands fit the second cache."""
    (problems, rows), keys = problem_size(given), given.key.shape[1]
    width, depths = unit.width, given.key.shape[3] + given.value.shape[3]
    fitting = max(width, costs.panels_bytes // (4 * depths))
    is_gradient, panels = isinstance(flash, FlashGradient), ceil_divide(rows, width)
    most_rows = min(fitting, costs.attention_gradient_rows if is_gradient else costs.attention_rows)

    def cycles(size: int) -> float:
        """Each block of rows packs the keys and values anew."""
        each = size * width / (costs.multiply_adds(FLOAT) * unit.speed) + costs.pack_right_cycles
        block, blocks = each * keys * depths + costs.block_cycles, ceil_divide(panels, size)
        if is_gradient:
            return ceil_divide(blocks, flash.parts * seats) * block
        return costs.finish_cycles(problems * blocks, block)

    size = min(range(1, min(panels, max(1, most_rows // width)) + 1), key=cycles)
    key_blocks = seats * ceil_divide(keys, seats * min(fitting, costs.attention_keys))
    grain = unit.depths * unit.step
    return size * width, ceil_divide(keys, key_blocks * grain) * grain
