"""Encode a program's steps as commands for the native runtime."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gingham.plugin.compiler import Branch, Call, Launch, Loop, Place, Step, walk
from gingham_llvm_cpu.kernels import KernelMaker
from gingham_llvm_cpu.memory import address_of
from gingham_llvm_cpu.runtime import HEADER, Command

_FOR_EVER = 2**63 - 1


class Commands:
    """With `pauses`, the runtime returns after every launch, so that each can be timed."""

    def __init__(self, steps: Sequence[Step], maker: KernelMaker, pauses: bool = False) -> None:
        launches = [step for step in walk(steps) if isinstance(step, Launch)]
        self._invocations = {id(step): maker.invocation(step.kernel) for step in launches}
        maker.load(self._invocations.values())
        self.is_parallel = any(each.tasks > 1 for each in self._invocations.values())
        self._pauses = pauses
        self._words: list[int] = []
        self.most_places = self.deepest = 1
        self.stops: dict[int, tuple[Launch | Call | None, int]] = {}
        """For each position at which the runtime returns: why, and where it goes on."""
        self._encode(steps, 0)
        self.end = self._add(Command.RETURN)
        self._array = np.array(self._words, "int64")
        self.address = address_of(self._array)

    def _add(self, kind: Command, *arguments: int, places: Sequence[Place] = ()) -> int:
        position, depth = len(self._words), max((len(place.steps) for place in places), default=0)
        self._words += [kind, *(*arguments, 0, 0, 0)[:3], len(places), depth]
        for buffer, offset, steps in places:
            self._words += [buffer, offset, *steps, *[0] * (depth - len(steps))]
        self.most_places = max(self.most_places, len(places))
        return position

    def _stop(self, kind: Command, step: Launch | Call | None, *arguments: int) -> None:
        position = self._add(kind, *arguments, places=step.places if isinstance(step, Call) else ())
        self.stops[position] = step, len(self._words)

    def _land(self, jump: int) -> None:
        """Make the jump at a position go to the next command."""
        self._words[jump + HEADER - 3] = len(self._words)

    def _encode(self, steps: Sequence[Step], depth: int) -> None:
        for step in steps:
            if isinstance(step, Launch):
                self._launch(step)
            elif isinstance(step, Loop):
                self._loop(step, depth)
            elif isinstance(step, Branch):
                self._branch(step, depth)
            else:
                self._stop(Command.RETURN, step)

    def _launch(self, step: Launch) -> None:
        invocation = self._invocations[id(step)]
        starts = [(step.places[operand], offset) for operand, offset in invocation.pointers]
        places = [at._replace(offset=at.offset + offset) if offset else at for at, offset in starts]
        for numbers in map(address_of, invocation.array):
            self._add(
                Command.LAUNCH, int(invocation.kernel), numbers, invocation.tasks, places=places
            )
        if self._pauses:
            self._stop(Command.RETURN, step)

    def _loop(self, step: Loop, depth: int) -> None:
        self.deepest = max(self.deepest, depth + 1)
        self._add(Command.ENTER, depth)
        top = len(self._words)
        if step.count is None:
            self._add(Command.JUMP_IF, 0, 1, places=step.places[:1])
        self._stop(Command.BREATHE, None)
        self._encode(step.body, depth + 1)
        self._add(Command.COUNT, depth, step.count or _FOR_EVER, top)
        if step.count is None:
            self._land(top)

    def _branch(self, step: Branch, depth: int) -> None:
        count = len(step.branches)
        tests = [
            self._add(Command.JUMP_IF, index, 4, places=step.places[:1]) for index in range(count)
        ]
        exits = []
        for test, body in zip(tests, step.branches, strict=True):
            self._land(test)
            self._encode(body, depth)
            exits.append(self._add(Command.JUMP))
        for jump in exits:
            self._land(jump)
