"""The template for maps, reductions and row kernels.

Each kept index belongs to a team of threads, which walk the reduced axes side by side and then
combine their folds, always in the same order. In a map, a team is one thread.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gingham.compiler.kernels import COMBINERS, Instruction, Nest, needed_by
from gingham.core import dtypes
from gingham.core.extents import common_divisor, example_of, is_open
from gingham.core.ops.reductions import identity
from gingham.gpu.sizes import ceiling, power_above, power_below
from gingham.gpu.templates.compensation import add_compensated, settle
from gingham.gpu.templates.evaluation import Evaluation, reach_of, widest_vector
from gingham.gpu.templates.numbers import Numbers, bytes_for, has_many_numbers
from gingham.gpu.traits import GpuTraits
from gingham.kernel import functions
from gingham.kernel.builder import Builder
from gingham.kernel.statements import VECTOR, Array, Routine
from gingham.kernel.values import Number, Value, Variable, minimum, select

_NEIGHBOURS = 8  # This many threads that read side by side use whole sectors of memory.
_SHORT_WALK = 16  # One thread folds this many terms sooner than a team could meet.
_LONG_WALK = 48  # Past this many turns for each thread, a second launch costs less than waiting.
_OWN_BYTES = 48  # The template's five arguments, and the end of its groups.
_MOST_HELD = 2  # With more, wider vectors would leave room for too few threads on a unit.
_BYTES_IN_FLIGHT = 64  # For each thread of a large walk, of which a unit holds only a few groups.
_BATCHED_INSTRUCTIONS = 512  # Its loads are batched as long as the code stays within this.
_CHUNK = 32  # A plain sum of so many terms loses a few bits at most.
_GROUPS_PER_UNIT = 4  # Enough to saturate memory, and few enough for a short second stage.
_HELD_TURNS = 4  # Of a row that stays in registers, which then takes up to 32 for each operand.
_UNROLLED_INSTRUCTIONS = 128  # Unrolling keeps several loads in flight, but takes time to compile.

_Totals = dict[int, list[Variable]]  # By the index of their fold.


def _held_for_each_element(nest: Nest) -> int:
    """Return about how many registers a walk keeps for each of a vector's elements."""
    if not nest.phases or nest.reduced[-1]:
        return 0
    steady = [i for i in nest.indices_of("load") if not nest.varies[i]]
    return len(steady) + len(nest.indices_of("fold"))


def _has_few_rows(nest: Nest, traits: GpuTraits) -> bool:
    """Whether it is a row kernel that only waits for one load after another, as in decoding."""
    is_plain = len(nest.phases) > 1 and sum(nest.reduced) == 1
    return is_plain and example_of(nest.kept_size) <= traits.costs.most_gemv_rows


def _may_store_over_a_load(nest: Nest) -> bool:
    """Whether a result may take the place of a value that each thread of a team reads."""
    loads, stores = (
        {(nest.code[i].at, nest.code[i].dtype) for i in nest.indices_of(kind) if not nest.varies[i]}
        for kind in ("load", "store")
    )
    return bool(loads & stores)


@dataclass(frozen=True)
class _Layout:
    """Any team is right at any size, so open extents get their example's. A width must divide."""

    width: int
    extents: tuple[int, ...]  # The last counts vectors.
    kept: int
    length: int  # Of the reduced space.
    largest_team: int

    @classmethod
    def of(cls, nest: Nest, traits: GpuTraits) -> _Layout:
        # In a small nest, more threads beat wider ones.
        size, last = example_of(nest.size), nest.extents[-1]
        is_large = size >= max(traits.busy_threads // 2, VECTOR * traits.group_size)
        is_dense = any(each.at and each.at.strides[-1] == 1 for each in nest.code)
        width = VECTOR if is_large and is_dense else 1
        neighbours = _NEIGHBOURS
        if width > 1 and size >= 2 * VECTOR * traits.busy_threads:
            if _held_for_each_element(nest) <= _MOST_HELD:
                width = widest_vector(nest)
            neighbours *= widest_vector(nest) // width
        if is_dense and _has_few_rows(nest, traits):
            width = min(power_above(ceiling(example_of(last), traits.group_size)), 2 * VECTOR)
        width = common_divisor(width, last)
        extents = (*nest.extents[:-1], last // width)
        axes = list(zip(extents, nest.reduced, strict=True))
        kept, length = (math.prod(n for n, gone in axes if gone == x) for x in (False, True))
        teams = 1 if nest.reduced[-1] else min(neighbours, power_above(example_of(kept)))
        team = min(max(traits.group_size // teams, 1), power_above(example_of(length)))
        is_short = example_of(length) * width <= _SHORT_WALK
        return cls(width, extents, kept, length, 1 if is_short else team)

    def team(self, nest: Nest, traits: GpuTraits) -> int:
        kept, length = example_of(self.kept), example_of(self.length)
        wanted = traits.busy_threads // (kept * nest.parts)
        if nest.reduced[-1]:  # Short walks keep a row in the first cache for the next phase.
            fewest = max(_NEIGHBOURS, min(traits.subgroup_size, length // 2))
            wanted = max(wanted, fewest, length // nest.parts // _NEIGHBOURS)
        else:
            wanted = max(wanted, traits.group_size // power_above(kept))
        return min(power_below(wanted), self.largest_team)


def reduction_parts(nest: Nest, traits: GpuTraits) -> int:
    layout = _Layout.of(nest, traits)
    turns = layout.length // layout.largest_team
    groups = ceiling(layout.kept * layout.largest_team, traits.group_size)
    if turns <= _LONG_WALK:
        return 1
    return max(1, min(traits.units * _GROUPS_PER_UNIT // groups, turns // _NEIGHBOURS))


def fixes_numbers(nest: Nest, traits: GpuTraits) -> bool:
    """Whether a nest is built for its own strides. A walk over several axes divides by them."""
    gains = example_of(nest.size) >= traits.costs.fixed_size or sum(nest.reduced) > 1
    return (gains and not traits.shapes_vary) or has_many_numbers(nest)


def argument_bytes(nest: Nest, traits: GpuTraits) -> int:
    return _OWN_BYTES + bytes_for(nest, fixes_numbers(nest, traits))


def write_nest(nest: Nest, arrays: Sequence[Array], traits: GpuTraits) -> Routine:
    numbers = Numbers(Builder(arrays, reach_of(nest)), fixes_numbers(nest, traits))
    return _NestWriter(nest, numbers, traits).routine()


class _NestWriter:
    def __init__(self, nest: Nest, numbers: Numbers, traits: GpuTraits) -> None:
        self._nest, self._numbers, self._code, self._traits = nest, numbers, numbers.code, traits
        self._layout = _Layout.of(nest, traits)
        self._team = self._layout.team(nest, traits)
        self._teams = traits.group_size // self._team
        # Neighbouring threads move along the last axis, whether it is kept or reduced.
        if nest.reduced[-1]:
            self._own_team, self._member = self._code.split(self._code.thread, [self._team])
        else:
            self._member, self._own_team = self._code.split(self._code.thread, [self._teams])
        self._member *= int(self._team > 1)

    def routine(self) -> Routine:
        nest, code, layout = self._nest, self._code, self._layout
        blocks = ceiling(layout.kept, self._teams)
        part, block, offset = code.position(0), code.group, code.position(0)
        if nest.parts > 1:
            part, block = code.split(code.group, [code.argument(blocks, "blocks")])
            offset = part * code.argument(nest.kept_size, "results")
        count = code.argument(layout.kept, "count")
        own = code.position(block * self._teams + self._own_team, "own")
        is_active = own < count
        # Teams past the end must still reach every barrier. They read what their own group owns,
        # since another group may be updating its part in place.
        with code.when(is_active | (self._team > 1)):
            clamped = select(is_active | (self._team == 1), own, count - 1)
            outside = Evaluation(self._numbers, nest, layout.width, self._coordinates(clamped))
            start, stop = self._bounds(part) if nest.phases else (0, 0)
            turns = power_above(ceiling(example_of(layout.length), self._team))
            fits = turns <= _HELD_TURNS and not is_open([layout.length])
            if fits and _has_few_rows(nest, self._traits):
                self._in_registers(outside, turns, is_active, stop)
            else:
                for phase in nest.phases:
                    self._walk(outside, phase, is_active, start, stop)
            if self._team > 1 and _may_store_over_a_load(nest):
                code.barrier(orders_global=True)  # A team that meets by shuffles has passed none.
            with code.when(is_active & self._member.equals(0)):
                outside.run([i for i in nest.indices_of("store") if not nest.varies[i]], offset)
        kind = "row" if len(nest.phases) > 1 else "reduce" if nest.phases else "map"
        return code.finish(kind, blocks * nest.parts, self._traits.group_size)

    def _coordinates(self, flat: Value, reduced: bool = False) -> dict[int, Value]:
        axes = [axis for axis, gone in enumerate(self._nest.reduced) if gone == reduced]
        extents = self._numbers.row([self._layout.extents[axis] for axis in axes[1:]], "extent")
        coordinates = dict(zip(axes, self._code.split(flat, extents), strict=False))
        last = len(self._nest.extents) - 1
        if last in coordinates:
            coordinates[last] = self._code.position(coordinates[last] * self._layout.width)
        return coordinates

    def _bounds(self, part: Value) -> tuple[Number, Number]:
        """Return where this group's walk starts and stops."""
        code, length = self._code, self._layout.length
        if self._nest.reduced[0]:
            stop = code.argument(length, "length")
        else:
            stop = self._numbers.one(length, "length")
        if self._nest.parts == 1:
            return 0, stop
        turns = ceiling(length, self._nest.parts * self._team)
        span = code.argument(turns * self._team, "span")
        start = code.position(part * span, "start")
        return start, code.position(minimum(start + span, stop), "stop")

    def _begin(self, outside: Evaluation, phase: list[int]) -> tuple[list[int], ...]:
        """Compute what a phase needs only once. Return its folds, its roots and all they need."""
        instructions = self._nest.code
        folds = [index for index in phase if instructions[index].function == "fold"]
        roots = [instructions[index].arguments[0] if index in folds else index for index in phase]
        needed = needed_by(instructions, roots, outside.values)
        outside.run([index for index in needed if not self._nest.varies[index]])
        return folds, roots, needed

    def _take(self, inside: Evaluation, roots: list[int], totals: _Totals) -> None:
        inside.run(roots)
        for fold, held in totals.items():
            self._accumulate(fold, held, inside.vector(self._nest.code[fold].arguments[0]))

    def _end(self, outside: Evaluation, totals: _Totals) -> None:
        for fold, held in totals.items():
            if self._team > 1:
                self._meet(fold, held)
            outside.values[fold] = held

    def _in_registers(
        self, outside: Evaluation, turns: int, is_active: Value, stop: Number
    ) -> None:
        """Load the whole row once, for all phases. Past its end, its last part is read again."""
        code = self._code
        flats = [code.position(self._member + turn * self._team) for turn in range(turns)]
        parts = [outside.inside(self._coordinates(minimum(x, stop - 1), True)) for x in flats]
        for part in parts:
            part.preload()
        for phase in self._nest.phases:
            folds, roots, _ = self._begin(outside, phase)
            totals = {fold: self._identities(fold) for fold in folds}
            for flat, part in zip(flats, parts, strict=True):
                with code.when(is_active & (flat < stop)):
                    self._take(replace(part, values=part.values | outside.values), roots, totals)
            self._end(outside, totals)

    def _walk(
        self, outside: Evaluation, phase: list[int], is_active: Value, start: Number, stop: Number
    ) -> None:
        nest, code, instructions = self._nest, self._code, self._nest.code
        folds, roots, needed = self._begin(outside, phase)
        unroll = min(4, power_below(_UNROLLED_INSTRUCTIONS // (len(needed) * outside.width + 1)))

        batch = self._batch(needed)

        def take(totals: _Totals, flats: list[Value]) -> None:
            """Load for several turns before computing any, so that the loads wait together."""
            insides = [outside.inside(self._coordinates(flat, reduced=True)) for flat in flats]
            for inside in insides:
                inside.run([index for index in needed if instructions[index].function == "load"])
            for inside in insides:
                self._take(inside, roots, totals)

        def walk(totals: _Totals, start: Number, stop: Number) -> None:
            if batch > 1:
                steps, rest = (
                    range(0, batch * self._team, self._team),
                    code.variable(code.index, start),
                )
                with code.loop(start, stop - steps[-1], steps.stop) as flat:
                    take(totals, [flat + step for step in steps])
                    code.assign(rest, flat + steps.stop)
                start = rest
            with code.loop(start, stop, self._team, unroll if batch == 1 else 1) as flat:
                take(totals, [flat])

        totals = {fold: self._identities(fold) for fold in folds}
        length = self._layout.length
        is_long = is_open([length]) or length > 2 * _CHUNK * self._team * nest.parts
        sums = [fold for fold in folds if is_long and _is_float_sum(instructions[fold])]
        with code.when(is_active):
            if sums:
                errors = {fold: self._identities(fold) for fold in sums}
                with code.loop(self._member + start, stop, self._team * _CHUNK) as first:
                    chunks = {fold: self._identities(fold) for fold in sums}
                    walk(totals | chunks, first, minimum(first + self._team * _CHUNK, stop))
                    for fold in sums:
                        add_compensated(code, totals[fold], errors[fold], chunks[fold])
                for fold in sums:
                    settle(code, totals[fold], errors[fold])
            else:
                walk(totals, self._member + start, stop)
        self._end(outside, totals)

    def _batch(self, needed: Sequence[int]) -> int:
        """Return how many turns of a walk a thread takes at once."""
        nest, layout = self._nest, self._layout
        large = max(self._traits.costs.fixed_size, 2 * VECTOR * self._traits.busy_threads)
        if example_of(nest.size) < large and not _has_few_rows(nest, self._traits):
            return 1
        loads = [nest.code[i] for i in needed if nest.code[i].function == "load" and nest.varies[i]]
        size = layout.width * sum(dtypes.itemsize(load.dtype) for load in loads)
        turns = example_of(layout.length) // (self._team * nest.parts)
        most = _BATCHED_INSTRUCTIONS // (len(needed) * layout.width or 1)
        return power_below(min(ceiling(_BYTES_IN_FLIGHT, size or 1), turns, most, _NEIGHBOURS))

    def _identities(self, fold: int) -> list[Variable]:
        _, dtype, _, _, kind = self._nest.code[fold]
        count = 1 if self._nest.reduced[-1] else self._layout.width
        return [self._code.variable(dtype, identity(kind, dtype), "total") for _ in range(count)]

    def _combined(self, fold: int, *terms: Value) -> Value:
        _, dtype, _, _, kind = self._nest.code[fold]
        return functions.apply(self._code, COMBINERS[kind], dtype, *terms)

    def _accumulate(self, fold: int, totals: Sequence[Variable], terms: Sequence[Value]) -> None:
        while len(terms) > len(totals):  # In pairs, which loses fewer bits than in turn.
            terms = [self._combined(fold, *terms[i : i + 2]) for i in range(0, len(terms), 2)]
        for total, term in zip(totals, terms, strict=True):
            self._code.assign(total, self._combined(fold, total, term))

    def _meet(self, fold: int, totals: Sequence[Variable]) -> None:
        """Give every member of a team the fold of all their totals."""
        code, dtype, width = self._code, totals[0].dtype, len(totals)
        members, stride = self._team, 1 if self._nest.reduced[-1] else self._teams
        if self._nest.reduced[-1] and dtypes.itemsize(dtype) == 4:
            lanes = min(self._team, self._traits.subgroup_size)
            met = code.across_lanes(totals[0], lanes, lambda *two: self._combined(fold, *two))
            code.assign(totals[0], met)
            members, stride = members // lanes, lanes
        if members == 1:
            return

        shared = code.local(dtype, self._traits.group_size * width)
        rank = self._member // stride if self._nest.reduced[-1] else self._member

        def gather(first: Value, count: int, step: int) -> None:
            with code.loop(1, count, unroll=_NEIGHBOURS) as turn:
                terms = code.load_vector(shared, (first + turn * step) * width, width)
                self._accumulate(fold, totals, terms)

        code.store_vector(shared, code.thread * width, totals)
        code.barrier(orders_global=True)
        leaders = members
        if members > _NEIGHBOURS:  # In two rounds.
            leaders = 1 << (members.bit_length() - 1) // 2
            with code.when(rank < leaders):
                gather(code.thread, members // leaders, leaders * stride)
                code.store_vector(shared, code.thread * width, totals)
            code.barrier(orders_global=True)
        leader = code.let(code.thread - rank * stride, "leader")
        for total, value in zip(
            totals, code.load_vector(shared, leader * width, width), strict=True
        ):
            code.assign(total, value)
        gather(leader, leaders, stride)
        code.barrier(orders_global=True)


def _is_float_sum(fold: Instruction) -> bool:
    return fold.detail == "sum" and dtypes.is_float(fold.dtype)
