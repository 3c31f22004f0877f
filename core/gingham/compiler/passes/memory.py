"""Pack the values of a program into one arena, by lifetime."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gingham.compiler.program import Block, Branch, Loop, Place, Step, relocated


def _uses(steps: Sequence[Step]) -> Iterator[tuple[Place, ...]]:
    """Yield the places in use at each moment. A loop holds its own from start to end."""
    for step in steps:
        yield step.places
        if isinstance(step, Loop | Branch):
            for body in [step.body] if isinstance(step, Loop) else step.branches:
                yield from _uses(body)
            yield step.places


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # Starts and ends, in order.

    def take(self, size: int) -> int:
        fitting = [
            (end - start, index)
            for index, (start, end) in enumerate(self._gaps)
            if end - start >= size
        ]
        if fitting:
            index = min(fitting)[1]
            start, end = self._gaps[index]
            self._gaps[index : index + 1] = [(start + size, end)] * (start + size < end)
            return start
        at_end = self._gaps and self._gaps[-1][1] == self.size
        start = self._gaps.pop()[0] if at_end else self.size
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


def allocate(steps: Sequence[Step], arena: int, alignment: int) -> tuple[tuple[Step, ...], int]:
    """Give each block an offset in the buffer numbered `arena`. Also return the arena's size."""
    moments = [[p.buffer for p in places if isinstance(p.buffer, Block)] for places in _uses(steps)]
    ends: defaultdict[int, list[Block]] = defaultdict(list)
    for block, moment in {b: i for i, blocks in enumerate(moments) for b in blocks}.items():
        ends[moment].append(block)

    def padded(block: Block) -> int:
        return max(1, -(-block.size // alignment)) * alignment

    memory = _Arena()
    offsets: dict[Block, int] = {}
    for moment, blocks in enumerate(moments):
        for block in blocks:
            if block not in offsets:
                offsets[block] = memory.take(padded(block))
        for block in ends[moment]:
            memory.give_back(offsets[block], offsets[block] + padded(block))

    def move(place: Place) -> Place:
        if not isinstance(place.buffer, Block):
            return place
        return Place(arena, offsets[place.buffer] + place.offset, place.steps)

    return relocated(steps, move), memory.size
