"""Make pipelines of the GEMMs that gain by it: share out the units, and give each some scratch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gingham.compiler.kernels import Anchored
from gingham.compiler.program import Block, Launch, Place, Step, with_bodies
from gingham.core.extents import common_divisor, is_open
from gingham.core.ops.filling import KEPT
from gingham.gpu.micro_kernels.relay import DESCRIPTION_BYTES
from gingham.gpu.passes.launches import Merged, gemv_of, members_of
from gingham.gpu.problems import Problem
from gingham.gpu.tiling import Tiling, choose_tilings, shares
from gingham.gpu.traits import GpuTraits
from gingham.kernel.statements import VECTOR_BYTES


@dataclass(frozen=True)
class Pipelined(Merged):
    """GEMMs side by side. The last place of each is for the descriptions of its operands."""

    tilings: tuple[Tiling, ...] = field(metadata=KEPT)


def pipelined(steps: Sequence[Step], traits: GpuTraits) -> tuple[Step, ...]:
    if not any(unit.relay for unit in traits.matrix_units):
        return tuple(steps)
    inner = [with_bodies(step, pipelined, traits) for step in steps]
    return tuple([_as_pipelines(step, traits) for step in inner])


def _as_pipelines(launch: Step, traits: GpuTraits) -> Step:
    if not (isinstance(launch, Launch) and type(launch) in (Launch, Merged)):
        return launch
    members = list(members_of(launch))
    kernels = [each for each, _ in members if isinstance(each, Anchored) and not gemv_of(each)]
    starts = [n for _, places in members for at in places[:2] for n in (at.offset, *at.steps)]
    if not kernels or common_divisor(VECTOR_BYTES, *starts) < VECTOR_BYTES:
        return launch
    problems = tuple(map(Problem.of, kernels))
    tilings = choose_tilings(problems, traits)[1]
    if not tilings[0].micro_kernel.relay:
        return launch
    units = shares([*zip(tilings, problems, strict=True)], traits)[1]
    if is_open([each.epilogue.size for each in kernels]):
        units = [traits.units] * len(units)
    return Pipelined(
        launch.kernel,
        tuple([at for _, own in members for at in (*own, Place(Block(2 * DESCRIPTION_BYTES)))]),
        launch.nodes,
        tuple([(kernel, len(places) + 1) for kernel, places in members]),
        tuple([replace(each, units=count) for each, count in zip(tilings, units, strict=True)]),
        refusal=launch.refusal,
    )
