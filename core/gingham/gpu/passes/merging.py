"""Let independent kernels share a launch, which costs more than a small kernel does.

Nests go with nests, GEMVs with GEMVs, and GEMMs with GEMMs, whose groups need more of a unit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from gingham.compiler.kernels import Anchored, Nest
from gingham.compiler.program import Branch, Call, Launch, Loop, Step, walk, with_bodies
from gingham.core.extents import example_of
from gingham.gpu.passes.launches import Merged, Parameters, gemv_of, nest_of, written_by
from gingham.gpu.passes.looping import as_one_launch
from gingham.gpu.passes.tails import without_tail
from gingham.gpu.problems import Problem
from gingham.gpu.templates.nest.layout import is_crowding
from gingham.gpu.tiling import choose_tilings
from gingham.gpu.traits import GpuTraits

_FARTHEST = 12  # Moving a launch keeps its memory alive for longer, so it passes only this many.
_MOST_INSTRUCTIONS = 600  # Of distinct code. Larger kernels are slow to compile and seldom reused.
_MOST_PRODUCTS = 4  # Likewise.
_LONG_LAUNCHES = 16  # A GEMM that takes as long as so many launches gains little from company.


@dataclass
class _Slot:
    """Steps that run at once. Two plain stores to one buffer are to different parts of it."""

    steps: list[Step]
    reads: set[Hashable]
    writes: set[Hashable]
    codes: set[tuple[str, ...]] = field(default_factory=set)  # None, unless it holds nests.
    parameters: Parameters = field(default_factory=Parameters)
    problems: tuple[Problem, ...] = ()
    gemvs: int = 0
    is_crowding: bool = False  # Whether it holds a nest that lets few groups share a unit.
    others: int = 0  # The elements of its other nests, which need many groups to be fast.

    @classmethod
    def of(cls, step: Step, traits: GpuTraits) -> _Slot:
        used = [place.buffer for place in step.places]
        if type(step) is not Launch or not isinstance(kernel := step.kernel, Nest | Anchored):
            return cls([step], set(used), set(used))
        code = nest_of(kernel).code
        reads = {
            used[each.detail]
            for each in code
            if each.function == "load" or (each.function == "store" and each.arguments[1:])
        }
        writes = {used[operand] for operand in written_by(kernel)}
        if isinstance(kernel, Anchored):
            reads.update(used[: len(kernel.input_dtypes)])
        if not traits.barriers_in_branches and (isinstance(kernel, Anchored) or kernel.phases):
            return cls([step], reads, writes)
        if gemv_of(kernel):
            return cls(
                [step], reads, writes, set(), Parameters.of(kernel, step.places, traits), (), 1
            )
        if isinstance(kernel, Anchored):
            parameters = Parameters.of(kernel, step.places, traits)
            return cls([step], reads, writes, set(), parameters, (Problem.of(kernel),))
        functions = tuple([each.function for each in code])
        slot = cls([step], reads, writes, {functions}, Parameters.of(kernel, step.places, traits))
        slot.is_crowding = is_crowding(kernel, traits)
        slot.others = 0 if slot.is_crowding else example_of(kernel.size)
        return slot

    def has_room_for(self, other: _Slot, traits: GpuTraits) -> bool:
        if self.codes and other.codes:
            is_worthwhile = sum(map(len, self.codes | other.codes)) <= _MOST_INSTRUCTIONS
            if self.is_crowding or other.is_crowding:
                is_worthwhile &= 2 * (self.others + other.others) < traits.costs.fixed_size
        elif self.gemvs and other.gemvs:
            is_worthwhile = self.gemvs + other.gemvs <= _MOST_PRODUCTS
        else:
            is_worthwhile = _are_faster_together(self.problems, other.problems, traits)
        return is_worthwhile and (self.parameters + other.parameters).fit(traits)

    def absorb(self, other: _Slot) -> None:
        self.steps += other.steps
        self.reads |= other.reads
        self.writes |= other.writes
        self.codes |= other.codes
        self.parameters += other.parameters
        self.problems += other.problems
        self.gemvs += other.gemvs
        self.is_crowding |= other.is_crowding
        self.others += other.others

    def step(self) -> Step:
        if len(self.steps) == 1:
            return self.steps[0]
        return Merged.of([step for step in self.steps if isinstance(step, Launch)])


def _are_faster_together(
    some: tuple[Problem, ...], others: tuple[Problem, ...], traits: GpuTraits
) -> bool:
    both = some + others
    if not (some and others) or some[0].dtype != others[0].dtype or len(both) > _MOST_PRODUCTS:
        return False
    apart = [choose_tilings(each, traits)[0] for each in (some, others)]
    launch = traits.costs.launch_cycles
    is_short = max(apart) < _LONG_LAUNCHES * launch
    return is_short and choose_tilings(both, traits)[0] < sum(apart) + launch


def _pulled_forward(slots: Sequence[_Slot], traits: GpuTraits) -> list[_Slot]:
    """Move each slot into the nearest earlier one that it need not follow."""
    kept: list[_Slot] = []
    last_read: defaultdict[Hashable, int] = defaultdict(lambda: -1)
    last_write = last_read.copy()
    wall = -1  # A call may fail, and then no variable may have changed, so nothing passes one.
    for slot in slots:
        if any(isinstance(step, Call) for step in walk(slot.steps)):
            wall = len(kept)
        after = [*map(last_write.__getitem__, slot.reads), *map(last_read.__getitem__, slot.writes)]
        nearby = range(len(kept) - 1, max(wall, len(kept) - 1 - _FARTHEST, *after), -1)
        home = next((i for i in nearby if kept[i].has_room_for(slot, traits)), len(kept))
        for buffers, last in ((slot.reads, last_read), (slot.writes, last_write)):
            last.update({buffer: max(last[buffer], home) for buffer in buffers})
        if home < len(kept):
            kept[home].absorb(slot)
        else:
            kept.append(slot)
    return kept


def merge(steps: Sequence[Step], traits: GpuTraits, depth: int = 0) -> tuple[Step, ...]:
    """Return the same work, inside `depth` loops, in fewer launches. Memory is not packed yet."""
    inner: list[Step] = []
    for step in steps:
        if isinstance(step, Loop):
            whole = as_one_launch(step, traits, depth)
            inner += whole or [with_bodies(step, merge, traits, depth + 1)]
        elif isinstance(step, Branch):
            inner.append(with_bodies(step, merge, traits, depth))
        else:
            inner += without_tail(step, traits.costs)
    # Hazards are the same in both directions, so the second pass moves work later.
    slots = _pulled_forward([_Slot.of(step, traits) for step in inner], traits)
    return tuple([slot.step() for slot in _pulled_forward(slots[::-1], traits)[::-1]])
