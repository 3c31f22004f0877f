"""Cut a long GEMM into several launches, since a desktop resets a GPU that one keeps busy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from gingham.compiler.kernels import Anchored
from gingham.compiler.program import Branch, Launch, Loop, Step
from gingham.gpu.passes.launches import Instalment, gemv_of
from gingham.gpu.tiling import Problem, choose_tilings
from gingham.gpu.traits import GpuTraits


def in_instalments(steps: Sequence[Step], traits: GpuTraits) -> tuple[Step, ...]:
    """Only short GEMMs share a launch, so this can follow the merging."""
    cut: list[Step] = []
    for step in steps:
        if isinstance(step, Loop):
            step = replace(step, body=in_instalments(step.body, traits))
        elif isinstance(step, Branch):
            step = replace(step, branches=tuple([in_instalments(b, traits) for b in step.branches]))
        elif type(step) is Launch and (count := _count(step, traits)) > 1:
            given = step.kernel, step.places, step.nodes
            cut += [
                Instalment(*given, number, count, refusal=step.refusal) for number in range(count)
            ]
            continue
        cut.append(step)
    return tuple(cut)


def _count(launch: Launch, traits: GpuTraits) -> int:
    if not isinstance(launch.kernel, Anchored) or gemv_of(launch.kernel):
        return 1
    problem = Problem.of(launch.kernel)
    cycles, (tiling,) = choose_tilings((problem,), traits)
    waves = tiling.groups(problem) // traits.units  # Less than a group a unit would be no shorter.
    return min(math.ceil(cycles / max(1, traits.costs.most_cycles)), waves)
