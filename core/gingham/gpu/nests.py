"""The template for maps, reductions and row kernels.

Each kept index belongs to a team of threads, which walk the reduced axes side by side and then
combine their folds in local memory, always in the same order. In a map, a team is one thread.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gingham.compiler.kernels import COMBINERS, Nest, needed_by
from gingham.gpu import expressions
from gingham.gpu.dialect import TYPES, Dialect
from gingham.gpu.evaluation import Evaluation, reach_of
from gingham.gpu.traits import GpuTraits
from gingham.gpu.writer import (
    VECTOR,
    Operand,
    Routine,
    Writer,
    ceiling,
    linear,
    power_above,
    power_below,
)
from gingham.ops.reductions import identity

_NEIGHBOURS = 8  # This many threads that read side by side use whole sectors of memory.
_SHORT_WALK = 16  # One thread folds this many terms sooner than a team could meet.
_LONG_WALK = 48  # Past this many turns for each thread, a second launch costs less than waiting.
_GROUPS_PER_UNIT = 4  # Enough to saturate memory, and few enough for a short second stage.
_UNROLLED_INSTRUCTIONS = 128  # Unrolling keeps several loads in flight, but takes time to compile.


@dataclass(frozen=True)
class _Layout:
    width: int
    extents: tuple[int, ...]  # The last counts vectors.
    kept: int
    length: int  # Of the reduced space.
    largest_team: int

    @classmethod
    def of(cls, nest: Nest, traits: GpuTraits) -> _Layout:
        # In a small nest, more threads beat wider ones.
        is_large = nest.size >= max(traits.busy_threads // 2, VECTOR * traits.group_size)
        is_dense = any(each.at and each.at.strides[-1] == 1 for each in nest.code)
        width = VECTOR if is_large and is_dense else 1
        while nest.extents[-1] % width:
            width //= 2
        kept = nest.kept_size // (1 if nest.reduced[-1] else width)
        length = nest.size // width // kept
        teams = 1 if nest.reduced[-1] else min(_NEIGHBOURS, power_above(kept))
        team = min(max(traits.group_size // teams, 1), power_above(length))
        extents = (*nest.extents[:-1], nest.extents[-1] // width)
        return cls(width, extents, kept, length, team if length * width > _SHORT_WALK else 1)

    def team(self, nest: Nest, traits: GpuTraits) -> int:
        wanted = traits.busy_threads // (self.kept * nest.parts)
        if nest.reduced[-1]:  # Short walks keep a row in the first cache for the next phase.
            wanted = max(wanted, _NEIGHBOURS, self.length // nest.parts // _NEIGHBOURS)
        else:
            wanted = max(wanted, traits.group_size // power_above(self.kept))
        return min(power_below(wanted), self.largest_team)


def reduction_parts(nest: Nest, traits: GpuTraits) -> int:
    layout = _Layout.of(nest, traits)
    turns = layout.length // layout.largest_team
    groups = ceiling(layout.kept * layout.largest_team, traits.group_size)
    if turns <= _LONG_WALK:
        return 1
    return max(1, min(traits.units * _GROUPS_PER_UNIT // groups, turns // _NEIGHBOURS))


def write_nest(
    nest: Nest, operands: Sequence[Operand], traits: GpuTraits, dialect: Dialect
) -> Routine:
    return _NestWriter(nest, Writer(dialect, operands, reach_of(nest)), traits).routine()


class _NestWriter:
    def __init__(self, nest: Nest, writer: Writer, traits: GpuTraits) -> None:
        self._nest, self._writer, self._threads = nest, writer, traits.group_size
        self._layout = _Layout.of(nest, traits)
        self._team = self._layout.team(nest, traits)
        self._teams = self._threads // self._team
        # Neighbouring lanes move along the last axis, whether it is kept or reduced.
        if nest.reduced[-1]:
            self._own_team, self._member = writer.split("lane", [self._team])
        else:
            self._member, self._own_team = writer.split("lane", [self._teams])
        self._member_stride = 1 if nest.reduced[-1] else self._teams

    def routine(self) -> Routine:
        nest, writer, layout = self._nest, self._writer, self._layout
        blocks = ceiling(layout.kept, self._teams)
        part, block, offset = "", "group", ""
        if nest.parts > 1:
            part, block = writer.split("group", [writer.argument(blocks, "blocks")])
            offset = f"{part} * {writer.argument(nest.kept_size, 'results')}"
        count = writer.argument(layout.kept, "count")
        own = writer.position(f"{block} * {self._teams} + {self._own_team}", "own")
        is_active = f"{own} < {count}"
        # Teams past the end must still reach every barrier. They read what their own group owns,
        # since another group may be updating its part in place.
        with writer.only_if(is_active * (self._team == 1)):
            clamped = writer.position(f"{is_active} ? {own} : {count} - 1")
            outside = Evaluation(writer, nest, layout.width, self._coordinates(clamped, False))
            bounds = self._bounds(part) if nest.phases else ("", "")
            for phase in nest.phases:
                self._walk(outside, phase, is_active, *bounds)
            with writer.only_if(is_active, f"{self._member} == 0"):
                outside.run([i for i in nest.indices_of("store") if not nest.varies[i]], offset)
        kind = "row" if len(nest.phases) > 1 else "reduce" if nest.phases else "map"
        return writer.finish(kind, blocks * nest.parts, self._threads)

    def _coordinates(self, flat: str, reduced: bool) -> dict[int, str]:
        axes = [axis for axis, gone in enumerate(self._nest.reduced) if gone == reduced]
        names = self._writer.split(flat, [self._layout.extents[axis] for axis in axes[1:]])
        coordinates = dict(zip(axes, names, strict=False))
        last = len(self._nest.extents) - 1
        if last in coordinates and self._layout.width > 1:
            coordinates[last] = self._writer.position(f"{coordinates[last]} * {self._layout.width}")
        return coordinates

    def _bounds(self, part: str) -> tuple[str, str]:
        """Return where this group's walk starts and stops."""
        writer, length = self._writer, self._layout.length
        # A reduction along the first axis is likely over the batch, whose size varies.
        stop = writer.argument(length, "length") if self._nest.reduced[0] else str(length)
        if not part:
            return "0", stop
        turns = ceiling(length, self._nest.parts * self._team)
        share = writer.argument(turns * self._team, "share")
        start = writer.position(f"{part} * {share}", "start")
        return start, writer.position(f"min({start} + {share}, ({writer.index}){stop})", "stop")

    def _walk(
        self, outside: Evaluation, phase: list[int], is_active: str, start: str, stop: str
    ) -> None:
        nest, writer, code = self._nest, self._writer, self._nest.code
        folds = [index for index in phase if code[index].function == "fold"]
        roots = [code[index].arguments[0] if index in folds else index for index in phase]
        needed = needed_by(code, roots, outside.values)
        outside.run([index for index in needed if not nest.varies[index]])
        totals = {}
        for fold in folds:
            dtype = code[fold].dtype
            first = expressions.literal(writer.dialect, dtype, identity(code[fold].detail, dtype))
            count = 1 if nest.reduced[-1] else outside.width
            totals[fold] = [writer.let(TYPES[dtype], first, "total") for _ in range(count)]

        unroll = min(4, power_below(_UNROLLED_INSTRUCTIONS // (len(needed) * outside.width + 1)))
        first = f"{start} + {self._member if self._team > 1 else 0}"
        with writer.only_if(is_active), writer.loop(first, stop, self._team, unroll) as flat:
            inside = outside.inside(self._coordinates(flat, True))
            inside.run(roots)
            for fold, names in totals.items():
                for lane, term in enumerate(inside.lanes(code[fold].arguments[0])):
                    self._combine(fold, names[lane % len(names)], term)
        for fold, names in totals.items():
            if self._team > 1:
                self._meet(fold, names)
            outside.values[fold] = names

    def _combine(self, fold: int, total: str, term: str) -> None:
        _, dtype, _, _, kind = self._nest.code[fold]
        combined = expressions.apply(self._writer, COMBINERS[kind], dtype, dtype, [total, term])
        self._writer.line(f"{total} = {combined};")

    def _meet(self, fold: int, totals: list[str]) -> None:
        """Give every member of a team the fold of all their totals, in one round or two."""
        writer, dtype, stride = self._writer, self._nest.code[fold].dtype, self._member_stride
        space, barrier, width = writer.dialect.local_space, writer.dialect.full_barrier, len(totals)
        shared = writer.scratch(dtype, self._threads * width)

        def publish() -> None:
            writer.store(space, dtype, shared, f"lane * {width}", totals)

        def gather(first: str, count: int, step: int) -> None:
            with writer.loop(1, count, unroll=_NEIGHBOURS) as turn:
                at = linear([(first, width), (turn, step * width)])
                terms = writer.load(space, dtype, shared, at, width)
                for total, term in zip(totals, terms, strict=True):
                    self._combine(fold, total, term)

        publish()
        writer.line(barrier)
        leaders = self._team
        if leaders > _NEIGHBOURS:
            leaders = 1 << (self._team.bit_length() - 1) // 2
            with writer.only_if(f"{self._member} < {leaders}"):
                gather("lane", self._team // leaders, leaders * stride)
                publish()
            writer.line(barrier)
        leader = writer.position(f"lane - {self._member} * {stride}", "leader")
        values = writer.load(space, dtype, shared, f"{leader} * {width}", width)
        for total, value in zip(totals, values, strict=True):
            writer.line(f"{total} = {value};")
        gather(leader, leaders, stride)
        writer.line(barrier)
