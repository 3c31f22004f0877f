"""Turn a launch into the source of a kernel, and the numbers to call it with."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from gingham.compiler.kernels import Anchored, Kernel, Nest, Scattering, carried_as
from gingham.compiler.program import Launch, Place
from gingham.gpu.contraction import write_contraction
from gingham.gpu.dialect import Dialect
from gingham.gpu.launches import Looped, members_of, nest_of, written_by
from gingham.gpu.nests import write_nest
from gingham.gpu.scatter import write_scatter
from gingham.gpu.streaming import write_streamed
from gingham.gpu.tiling import Problem, Tiling, choose_tilings
from gingham.gpu.traits import GpuTraits
from gingham.gpu.writer import SCRATCH_UNIT, Lines, Operand, Routine, Scalar, ceiling, digest

_WIDEST_BYTES = 32  # Four float64. Every buffer starts at least this well aligned.


class KernelSource(NamedTuple):
    """Equal names mean equal kernels."""

    name: str
    threads: int
    routines: tuple[str, ...]
    text: str


@dataclass(frozen=True)
class Dispatch:
    """Run `groups` groups of `kernel.threads` threads, along one dimension.

    The kernel's scalars start with the finished turns of the `loops` outermost loops around it,
    which are zeros here.
    """

    kernel: KernelSource
    groups: int
    buffers: tuple[int, ...]  # By their numbers in the program.
    scalars: tuple[Scalar, ...]  # Each an int or a long.
    loops: int


def program_text(kernels: Iterable[KernelSource], dialect: Dialect) -> str:
    texts = {text: None for kernel in kernels for text in (*kernel.routines, kernel.text)}
    return "\n".join([dialect.preamble, *texts])


def _operands(
    kernel: Kernel, places: tuple[Place, ...], changing: Collection[Hashable]
) -> tuple[Operand, ...]:
    """Describe a kernel's operands. Other kernels in its launch write the `changing` buffers."""
    if isinstance(kernel, Scattering):
        types = dict(enumerate((kernel.dtype, kernel.index_dtype, kernel.dtype)))
    else:
        inputs = kernel.input_dtypes if isinstance(kernel, Anchored) else ()
        types = dict(enumerate(map(carried_as, inputs)))
        accesses = [each for each in nest_of(kernel).code if each.function in ("load", "store")]
        types |= {each.detail: each.dtype for each in accesses}
    uses, written = Counter(places), written_by(kernel)
    return tuple(
        Operand(
            types[number],
            number in written,
            math.gcd(_WIDEST_BYTES, place.offset, *place.steps),
            uses[place] > 1 or place.buffer in changing,
        )
        for number, place in enumerate(places)
    )


@functools.lru_cache(512)
def _routine(
    kernel: Kernel,
    operands: tuple[Operand, ...],
    tiling: Tiling | None,
    traits: GpuTraits,
    dialect: Dialect,
) -> Routine:
    if isinstance(kernel, Nest):
        return write_nest(kernel, operands, traits, dialect)
    if isinstance(kernel, Scattering):
        return write_scatter(kernel, operands, traits, dialect)
    if tiling is None:
        return write_streamed(kernel, operands, traits, dialect)
    return write_contraction(kernel, operands, tiling, dialect)


def _tilings(launch: Launch, traits: GpuTraits) -> Sequence[Tiling | None]:
    """Contractions that share a launch share a tile too, and so the size of their groups."""
    kernels = [kernel for kernel, _ in members_of(launch)]
    problems = [Problem.of(kernel) for kernel in kernels if isinstance(kernel, Anchored)]
    if isinstance(launch, Looped) or not problems:
        return [None] * len(kernels)
    return choose_tilings(tuple(problems), traits)[1]


_Job = tuple[Routine, tuple[Place, ...]]


def to_dispatch(launch: Launch, traits: GpuTraits, dialect: Dialect) -> Dispatch:
    members, changing = list(members_of(launch)), set()
    if isinstance(launch, Looped):
        traits = replace(traits, units=1)
        changing = {places[i].buffer for kernel, places in members for i in written_by(kernel)}
    jobs = [
        (_routine(kernel, _operands(kernel, places, changing), tiling, traits, dialect), places)
        for (kernel, places), tiling in zip(members, _tilings(launch, traits), strict=True)
    ]
    if isinstance(launch, Looped):
        return _KernelWriter(dialect, launch.depth, jobs).in_turns(launch.count, launch.groups)
    loops = max(len(place.steps) for place in launch.places)
    return _KernelWriter(dialect, loops, jobs).side_by_side()


class _KernelWriter(Lines):
    def __init__(self, dialect: Dialect, loops: int, jobs: list[_Job]) -> None:
        super().__init__()
        self._dialect, self._loops, self._jobs = dialect, loops, jobs
        self._buffers: dict[int, str] = {}
        self._scalars = [Scalar("int", 0)] * loops
        self._counters = [*[f"s{depth}" for depth in range(loops)], "turn", "group"]
        if scratch := ceiling(max(routine.scratch_bytes for routine, _ in jobs), SCRATCH_UNIT):
            self.line(f"{dialect.local_space} float4 scratch[{scratch}];")

    def side_by_side(self) -> Dispatch:
        """Give each job a range of groups. Jobs with one routine share one copy of it."""
        jobs = sorted(self._jobs, key=lambda job: job[0].name)
        ends = list(accumulate(routine.groups for routine, _ in jobs))
        bounds = pairwise(["0", *[self._scalar("int", end) for end in ends]])
        ranged = zip(jobs, bounds, strict=True)
        families = [list(each) for _, each in groupby(ranged, lambda pair: pair[0][0].name)]
        for number, family in enumerate(families, 1):
            (routine, _), (_, end) = family[-1]
            with self.block(_case(number, len(families), end)):
                types = ["int", *routine.pointer_types, *[each.type for each in routine.scalars]]
                names = [f"a{index}" for index in range(len(types))]
                self.line(" ".join(f"{t} {name};" for t, name in zip(types, names, strict=True)))
                for rank, (job, (start, end)) in enumerate(family, 1):
                    with self.block(_case(rank, len(family), end)):
                        values = [f"group - {start}", *self._arguments(job)]
                        for name, value in zip(names, values, strict=True):
                            self.line(f"{name} = {value};")
                self._call(routine, *names)
        kind = jobs[0][0].name.partition("_")[0] if len(families) == 1 else "merged"
        return self._finish(kind, ends[-1])

    def in_turns(self, count: int, groups: int) -> Dispatch:
        """Have every group run all the groups of each job, one after another, `count` times."""
        once = self._dialect.unroll.format(count=1)
        self.line(once)
        with self.block(f"for (int turn = 0; turn < {self._scalar('int', count)}; turn++)"):
            for job in self._jobs:
                self.line(once)
                with self.block(f"for (int part = 0; part < {job[0].groups}; part++)"):
                    self._call(job[0], "part", *self._arguments(job))
                self.line(self._dialect.full_barrier)
        return self._finish("loop", groups)

    def _scalar(self, type: str, value: int) -> str:
        self._scalars.append(Scalar(type, value))
        return f"s{len(self._scalars) - 1}"

    def _arguments(self, job: _Job) -> list[str]:
        routine, places = job
        arguments = []
        for type, place in zip(routine.pointer_types, places, strict=True):
            buffer = self._buffers.setdefault(place.buffer, f"b{len(self._buffers)}")
            terms = [buffer, self._scalar("long", place.offset)]
            for counter, step in zip(self._counters, place.steps, strict=False):
                terms += [f"{counter} * {self._scalar('long', step)}"] if step else []
            arguments.append(f"({type})({' + '.join(terms)})")
        return arguments + [self._scalar(*scalar) for scalar in routine.scalars]

    def _call(self, routine: Routine, group: str, *arguments: str) -> None:
        needs = ["scratch"] * bool(routine.scratch_bytes) + ["turn"] * routine.takes_turn
        self.line(f"{routine.name}({', '.join([group, 'lane', *needs, *arguments])});")

    def _finish(self, kind: str, groups: int) -> Dispatch:
        dialect, threads = self._dialect, self._jobs[0][0].threads
        buffers = [
            dialect.buffer.format(number=number, name=name)
            for number, name in enumerate(self._buffers.values())
        ]
        scalars = [
            dialect.scalar.format(number=number, name=f"s{number}", type=scalar.type)
            for number, scalar in enumerate(self._scalars)
        ]
        head = functools.partial(
            dialect.kernel.format,
            threads=threads,
            buffers=", ".join(buffers),
            scalars="".join(scalars),
        )
        name = f"run_{kind}_{digest(head(name='') + str(self))}"
        routines = tuple(sorted({routine.text for routine, _ in self._jobs}))
        source = KernelSource(name, threads, routines, f"{head(name=name)}\n{self}\n}}\n")
        return Dispatch(source, groups, (*self._buffers,), (*self._scalars,), self._loops)


def _case(number: int, count: int, end: str) -> str:
    return "else " * (number > 1) + f"if (group < {end})" * (number < count)
