"""Have each group of a GEMV run the small kernels before it, which then need no launch.

A decoder normalises or quantizes one row in front of most products. That takes a group less time
than a launch takes, so every group does all of it, into a copy of the results that is its own.
That copy is in local memory, unless later kernels read it too, and they read the first group's.
A gate's product also runs in the groups of the one that it multiplies, since each needs only its
own columns.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from gingham.compiler.kernels import Anchored, Nest
from gingham.compiler.program import (
    Block,
    Launch,
    Place,
    Step,
    relocated,
    walk,
    with_bodies,
)
from gingham.core import dtypes
from gingham.core.extents import example_of, is_open
from gingham.gpu.passes.launches import Chained, Looped, Parameters, gemv_of, members_of, writes_of
from gingham.gpu.sizes import ceiling, rounded_up
from gingham.gpu.templates.chain import Passed
from gingham.gpu.traits import GpuTraits
from gingham.kernel.statements import VECTOR_BYTES

_ALIGNMENT = 128  # A cache line, so that no two groups share one.
_MOST_PASSED_BYTES = 2**14  # With more in local memory, fewer groups would share a unit.


def chain(steps: Sequence[Step], traits: GpuTraits) -> tuple[Step, ...]:
    if not any(gemv_of(s.kernel) for s in walk(steps) if isinstance(s, Launch)):
        return tuple(steps)
    chainer = _Chainer(steps, traits)
    chained, copies = chainer.chained(steps), chainer.copies
    return relocated(chained, lambda at: at._replace(buffer=copies.get(at.buffer, at.buffer)))


class _Chainer:
    def __init__(self, steps: Sequence[Step], traits: GpuTraits) -> None:
        self._traits = traits
        self._writers = Counter(buffer for step in walk(steps) for buffer in writes_of(step))
        self._uses = Counter(place.buffer for step in walk(steps) for place in step.places)
        self.copies: dict[Hashable, Block] = {}
        """For a block that each group writes, one with room for them all."""

    def chained(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        done: list[Step] = []
        leader: list[Launch] = []
        for step, following in zip(steps, [*steps[1:], None], strict=False):
            step = with_bodies(step, self.chained)
            if isinstance(step, Launch) and gemv_of(step.kernel):
                if not leader and self._leads(step, following):
                    leader = [step]
                    continue
                before, products, leader = leader, [*leader, step], []
                while done and isinstance(last := done[-1], Launch):
                    is_legal = all(self._is_legal(last, product) for product in products)
                    if not (is_legal and self._pays([last, *before], step)):
                        break
                    before.insert(0, last)
                    done.pop()
                step = self._joined(before, step) if before else step
            done.append(step)
        return tuple(done)

    def _leads(self, first: Launch, second: Step | None) -> bool:
        """Whether a group of the next GEMV needs of this one only what the same group wrote."""
        if not (type(first) is type(second) is Launch and isinstance(second, Launch)):
            return False
        ops = [gemv_of(launch.kernel) for launch in (first, second)]
        strips = {
            op and (op.rows, op.weights.columns, op.width, op.parts, op.partner) for op in ops
        }
        written, changed = set(writes_of(first)), set(writes_of(second))
        if len(strips) > 1 or changed.intersection(place.buffer for place in first.places):
            return False
        assert isinstance(second.kernel, Anchored)
        inputs = second.places[: len(second.kernel.input_dtypes)]
        accesses = {
            (launch.places[x.detail], nest.extents, x.at, x.arguments[x.function == "store" :])
            for launch in (first, second)
            if isinstance(launch.kernel, Anchored) and (nest := launch.kernel.epilogue)
            for x in nest.code
            if x.function in ("load", "store") and launch.places[x.detail].buffer in written
        }
        return (
            written.isdisjoint(place.buffer for place in inputs)
            and len(accesses) == len(written)
            and not any(shifts for *_, shifts in accesses)
            and self._fit([first, second])
        )

    def _is_legal(self, first: Launch, product: Launch) -> bool:
        """It must be all that writes its results, and read nothing that the product changes."""
        members = list(members_of(first))
        return (
            not isinstance(first, Looped)
            and all(isinstance(kernel, Nest) for kernel, _ in members)
            and not any(place.steps for place in first.places)
            and all(isinstance(x, Block) and self._writers[x] == 1 for x in writes_of(first))
            and not {place.buffer for place in first.places}.intersection(writes_of(product))
        )

    def _pays(self, before: Sequence[Launch], product: Launch) -> bool:
        """Whether the first of `before` is quicker in every group than in a launch of its own."""
        traits, costs, cycles = self._traits, self._traits.costs, 0.0
        waves = ceiling(_groups(product), traits.units)
        for nest, _ in members_of(before[0]):
            assert isinstance(nest, Nest)
            moved = example_of(nest.size) * sum(
                dtypes.itemsize(x.dtype) for x in nest.code if x.at and any(x.at.strides)
            )
            cycles += costs.latency_cycles + waves * moved / costs.shared_bytes_per_cycle
        return cycles < costs.launch_cycles and self._fit([*before, product])

    def _fit(self, launches: Sequence[Launch]) -> bool:
        """Each kernel of the last launch is given all that runs before it."""
        needed, last = Parameters(), [*members_of(launches[-1])]
        before = [member for launch in launches[:-1] for member in members_of(launch)]
        for kernel, places in before * len(last) + last:
            assert isinstance(kernel, Nest | Anchored)
            needed += Parameters.of(kernel, [_own(at, 0, 1) for at in places], self._traits)
        return needed.fit(self._traits)

    def _joined(self, before: Sequence[Launch], product: Launch) -> Chained:
        depth = max(len(place.steps) for launch in (*before, product) for place in launch.places)
        blocks = [
            buffer for each in before if not gemv_of(each.kernel) for buffer in writes_of(each)
        ]
        steps = {x: rounded_up(x.size, _ALIGNMENT) for x in blocks if isinstance(x, Block)}
        self.copies |= {block: Block(step * _groups(product)) for block, step in steps.items()}
        members = [member for launch in (*before, product) for member in members_of(launch)]
        places = [place for _, own in members for place in own]
        return Chained(
            product.kernel,
            tuple(
                [_own(at, depth, steps[at.buffer]) if at.buffer in steps else at for at in places]
            ),
            tuple([node for launch in (product, *before) for node in launch.nodes]),
            tuple([(kernel, len(own)) for kernel, own in members]),
            depth,
            len(members) - len([*members_of(product)]),
            self._passed(places, [buffer for each in before for buffer in writes_of(each)]),
        )

    def _passed(
        self, places: Sequence[Place], written: Sequence[Hashable]
    ) -> tuple[Passed | None, ...]:
        """Find room in local memory for the results that no other launch needs."""
        uses, starts, end = Counter(place.buffer for place in places), {}, 0
        for block in dict.fromkeys(written):
            if not isinstance(block, Block) or uses[block] < self._uses[block]:
                continue
            own = [(at.offset, *at.steps) for at in places if at.buffer is block]
            if is_open([block.size], *own) or max(map(len, own)) > 1:
                continue
            if end + block.size <= _MOST_PASSED_BYTES:
                starts[block], end = end, rounded_up(end + block.size, VECTOR_BYTES)
        return tuple(
            Passed(starts[at.buffer], at.buffer.size, at.offset) if at.buffer in starts else None
            for at in places
        )


def _groups(product: Launch) -> int:
    return sum(op.groups for kernel, _ in members_of(product) if (op := gemv_of(kernel)))


def _own(place: Place, depth: int, step: int) -> Place:
    return place._replace(steps=(*place.steps, *[0] * (depth - len(place.steps)), step))
