"""A desktop resets a GPU that stays busy. So cut long GEMMs, and say how long any launch may be."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gingham.compiler.kernels import Anchored, CompositeKernel, Kernel, Nest, Scattering
from gingham.compiler.lowered import Contract
from gingham.compiler.program import Launch, Step, with_bodies
from gingham.core import ops
from gingham.gpu.costs import slowdown
from gingham.gpu.passes.launches import Instalment, Looped, gemv_of, members_of
from gingham.gpu.problems import Problem
from gingham.gpu.sizes import ceiling, hold_below
from gingham.gpu.tiling import choose_tilings
from gingham.gpu.traits import GpuTraits


def in_instalments(steps: Sequence[Step], traits: GpuTraits) -> tuple[Step, ...]:
    """Only short GEMMs share a launch, so this can follow the merging."""
    cut: list[Step] = []
    for step in steps:
        if type(step) is Launch and (count := _count(step, traits)) > 1:
            given = step.kernel, step.places, step.nodes
            cut += [
                Instalment(*given, number, count, refusal=step.refusal) for number in range(count)
            ]
        else:
            cut.append(with_bodies(step, in_instalments, traits))
    return tuple(cut)


def _count(launch: Launch, traits: GpuTraits) -> int:
    if not isinstance(launch.kernel, Anchored) or gemv_of(launch.kernel):
        return 1
    problem = Problem.of(launch.kernel)
    cycles, (tiling,) = choose_tilings((problem,), traits)
    waves = tiling.groups(problem) // traits.units  # Less than a group a unit would be no shorter.
    needed = cycles / max(1, traits.costs.most_cycles)
    count = min(math.ceil(needed), waves)
    product = launch.kernel.op
    assert isinstance(product, Contract)
    # How much the product can grow before its launches would be too long.
    room = max(1, max(count, 1) / needed) if needed else math.inf
    hold_below(math.prod(product.sizes), math.prod(problem.sizes) * room)
    return count


def rough_cycles(launch: Launch, traits: GpuTraits) -> float:
    """Return a high estimate, by which a driver can bound what it submits at once."""
    work = sum(_work(kernel, traits) for kernel, _ in members_of(launch))
    if isinstance(launch, Looped):  # Its kernels are one group's part of one turn.
        work *= launch.count * ceiling(launch.groups, traits.units) * traits.units
    elif isinstance(launch, Instalment):
        work /= launch.count
    return traits.costs.launch_cycles + work / traits.units


def _work(kernel: Kernel, traits: GpuTraits) -> float:
    """Return the cycles that one unit would take, with neither caches nor matrix units."""
    operations, elements = 0, 0
    if isinstance(kernel, Nest):
        operations = kernel.size * len(kernel.code)
        elements = kernel.size * sum(each.at is not None for each in kernel.code)
    elif isinstance(kernel, Scattering):
        elements = 3 * kernel.outer * kernel.count * kernel.inner
    elif isinstance(kernel, CompositeKernel):
        sizes = [math.prod(x.shape) for x in kernel.inputs] + [x.size for x in kernel.results]
        if isinstance(kernel.op, ops.Attention | ops.AttentionGradient):
            operations = 4 * sizes[0] * kernel.inputs[1].shape[1]  # At most four products.
        elements = sum(sizes)
    elif gemv := gemv_of(kernel):
        elements = gemv.weights.depth * gemv.weights.columns
    elif isinstance(kernel.op, Contract):
        operations = math.prod(kernel.op.sizes) * slowdown(kernel.input_dtypes[0])
        elements = kernel.epilogue.size
    arithmetic = operations / traits.multiply_add.pace.products_per_cycle
    return arithmetic + 4 * elements / traits.costs.shared_bytes_per_cycle
