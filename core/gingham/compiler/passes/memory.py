"""Pack the values of a program into arenas, by lifetime."""

from __future__ import annotations

import bisect
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gingham.compiler.program import Block, Place, Step, bodies_of, relocated
from gingham.core.extents import deferred, example_of, formula_of, is_open, larger
from gingham.core.extents.formulas import least, terms_of

_MOST_COMPARED = 8  # Ends that are not shown to be lower are only compared at each size.
_REST_MOMENTS = 8  # A weight's gradient and its update end within so many launches.
_TINY_BYTES = 2**10  # Such blocks are never reused.
_SPARE_SHARE, _SPARE_BYTES = 16, 2**24  # Resting may add the larger of these to an arena.


def _uses(steps: Sequence[Step]) -> Iterator[tuple[Place, ...]]:
    """Yield the places in use at each moment. A loop holds its own from start to end."""
    for step in steps:
        yield step.places
        if bodies := bodies_of(step):
            for body in bodies:
                yield from _uses(body)
            yield step.places


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # Starts and ends, in order.

    def _best_gap(self, size: int) -> int | None:
        fitting = [
            (end - start, index)
            for index, (start, end) in enumerate(self._gaps)
            if end - start >= size
        ]
        return min(fitting)[1] if fitting else None

    @property
    def _top(self) -> int:
        """Where the last block that is in use ends."""
        return self._gaps[-1][0] if self._gaps and self._gaps[-1][1] == self.size else self.size

    def growth(self, size: int) -> int:
        """Return by how much `take` would make the arena larger."""
        return self._top + size - self.size if self._best_gap(size) is None else 0

    def take(self, size: int) -> int:
        if (index := self._best_gap(size)) is not None:
            start, end = self._gaps[index]
            self._gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
            return start
        start = self._top
        if start < self.size:
            self._gaps.pop()
        self.size = start + size
        return start

    def give_back(self, start: int, end: int) -> None:
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))


def _choose(arenas: list[_Arena], size: int, most_bytes: float) -> int:
    """Return the arena that has to grow least, or a new one. An empty one takes any size."""
    if most_bytes == math.inf:
        return 0
    options = [
        (growth, number)
        for number, arena in enumerate(arenas)
        if not (growth := arena.growth(size)) or not arena.size or arena.size + growth <= most_bytes
    ]
    if options:
        return min(options)[1]
    arenas.append(_Arena())
    return len(arenas) - 1


def _covers(one: int, other: int) -> bool:
    """Whether one end has every term of another. A full proof would take longer than the passes."""
    gap = Counter(terms_of(formula_of(one)))
    gap.subtract(terms_of(formula_of(other)))
    atoms = [atom for each, factor in gap.items() if factor for atom in each]
    return min(gap.values(), default=0) >= 0 and all(
        x.operands[0] is max or least(x, 0) >= 0 for x in atoms
    )


def _highest(ends: Iterable[int], alignment: int) -> int:
    """Its formula shows that it is aligned, so that a kernel may use vectors there."""
    kept: list[int] = []
    for end in sorted(dict.fromkeys(ends), key=example_of, reverse=True):
        if not any(_covers(other, end) for other in kept[:_MOST_COMPARED]):
            kept.append(end)
    return alignment * deferred(max, *[x // alignment for x in kept]) if kept[1:] else sum(kept)


def _stacked(
    moments: list[list[Block]],
    ends: Mapping[int, list[Block]],
    sizes: dict[Block, int],
    homes: dict[Block, tuple[int, int]],
    alignment: int,
) -> tuple[dict[Block, tuple[int, int]], list[int]]:
    """For open sizes, keep the example's order: each block starts where those beneath it end."""
    beneath: dict[Block, list[Block]] = {}
    in_use: list[Block] = []
    for moment, blocks in enumerate(moments):
        for block in dict.fromkeys(each for each in blocks if each not in beneath):
            at = bisect.bisect(in_use, homes[block], key=homes.__getitem__)
            beneath[block] = in_use[max(at - 1, 0) : at]
            for above in in_use[at : at + 1]:
                beneath[above].append(block)
            in_use.insert(at, block)
        in_use = [block for block in in_use if block not in ends[moment]]
    placed: dict[Block, tuple[int, int]] = {}
    tops: defaultdict[int, dict[Block, int]] = defaultdict(dict)
    for block in sorted(homes, key=homes.__getitem__):
        own = tops[number := homes[block][0]]
        placed[block] = number, _highest([own[x] for x in beneath[block] if x in own], alignment)
        own[block] = placed[block][1] + sizes[block]
    return placed, [_highest(own.values(), alignment) for own in tops.values()]


def _rested(
    moments: list[list[Block]], ends: Mapping[int, list[Block]], sizes: dict[Block, int], room: int
) -> tuple[dict[Block, tuple[int, int]], int]:
    """Leave memory alone for a while after its last use, as far as one arena of `room` allows.

    A kernel that writes where another has read must wait for that, and cannot run beside it.
    """
    arena, resting = _Arena(), deque[tuple[int, Block]]()
    starts = {block: arena.take(size) for block, size in sizes.items() if size <= _TINY_BYTES}
    room += arena.size
    for moment, blocks in enumerate(moments):
        for block in (each for each in blocks if each not in starts):
            while resting and (
                resting[0][0] + _REST_MOMENTS < moment
                or arena.size + arena.growth(sizes[block]) > max(room, arena.size)
            ):
                _, rested = resting.popleft()
                arena.give_back(starts[rested], starts[rested] + sizes[rested])
            starts[block] = arena.take(sizes[block])
        resting.extend((moment, block) for block in ends[moment] if sizes[block] > _TINY_BYTES)
    return {block: (0, start) for block, start in starts.items()}, arena.size


def allocate(
    steps: Sequence[Step],
    first_arena: int,
    alignment: int,
    most_bytes: float = math.inf,
    overlaps: bool = False,
) -> tuple[tuple[Step, ...], tuple[int, ...]]:
    """Place each block in a buffer numbered from `first_arena`, and also return their sizes.

    No arena is larger than `most_bytes`, unless one block is, or sizes are open. If the device
    `overlaps` independent kernels, a little more memory is spent on keeping them so.
    """
    moments = [[p.buffer for p in places if isinstance(p.buffer, Block)] for places in _uses(steps)]
    ends: defaultdict[int, list[Block]] = defaultdict(list)
    for block, moment in {b: i for i, blocks in enumerate(moments) for b in blocks}.items():
        ends[moment].append(block)

    sizes = {
        b: larger(1, -(-b.size // alignment)) * alignment for each in ends.values() for b in each
    }

    def padded(block: Block) -> int:
        return example_of(sizes[block])

    arenas = [_Arena()]
    homes: dict[Block, tuple[int, int]] = {}
    for moment, blocks in enumerate(moments):
        for block in blocks:
            if block not in homes:
                number = _choose(arenas, padded(block), most_bytes)
                homes[block] = number, arenas[number].take(padded(block))
        for block in ends[moment]:
            number, offset = homes[block]
            arenas[number].give_back(offset, offset + padded(block))

    totals = [arena.size for arena in arenas]
    if are_open := is_open(sizes.values()):
        homes, totals = _stacked(moments, ends, sizes, homes, alignment)
    elif overlaps and most_bytes == math.inf:
        spread, total = _rested(moments, ends, sizes, totals[0])
        if total <= totals[0] + max(totals[0] // _SPARE_SHARE, _SPARE_BYTES):
            homes, totals = spread, [total]

    def move(place: Place) -> Place:
        if not isinstance(place.buffer, Block):
            return place
        number, offset = homes[place.buffer]
        span = None if are_open else (offset, offset + sizes[place.buffer])
        return Place(first_arena + number, offset + place.offset, place.steps, span)

    return relocated(steps, move), tuple(totals)
