"""Encode a program's steps as commands for the native runtime."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gingham.plugin.compiler import Branch, Call, Kernel, Launch, Loop, Place, Step, walk
from gingham.plugin.extents import Filler, Sizes, is_open
from gingham_llvm_cpu.kernels import Invocation, KernelMaker, Recipe
from gingham_llvm_cpu.memory import address_of
from gingham_llvm_cpu.runtime import HEADER, Command

_FOR_EVER = 2**63 - 1


class _Code(NamedTuple):
    """How to launch one kernel."""

    pointers: Sequence[tuple[int, int]]
    invocation: Invocation | None  # None if it changes with the sizes.
    number: int = 0  # Among those that do.


class Commands:
    """With `pauses`, the runtime returns after every launch, so that each can be timed.

    Steps with open extents are encoded once, and `at` fills their numbers in.
    """

    def __init__(
        self, steps: Sequence[Step], maker: KernelMaker, pauses: bool = False, is_open: bool = False
    ) -> None:
        self._maker, self._pauses = maker, pauses
        self._recipes: list[Recipe] = []
        code_of = functools.cache(self._open_code) if is_open else self._code
        self._codes = {id(x): code_of(x.kernel) for x in walk(steps) if isinstance(x, Launch)}
        self._invocations = [x.invocation for x in self._codes.values() if x.invocation]
        maker.load(self._invocations)
        self.is_parallel = any(each.tasks > 1 for each in self._invocations)
        self._words: list[int] = []
        self._open_launches: list[tuple[int, int]] = []  # Positions, and their recipes' numbers.
        self.most_places = self.deepest = 1
        self.stops: dict[int, tuple[Launch | Call | None, int]] = {}
        """For each position at which the runtime returns: why, and where it goes on."""
        self._encode(steps, 0)
        self.end = self._add(Command.RETURN)
        if is_open:
            self._note_open_words()
        self._array = np.array(self._words, "int64")
        self.address = address_of(self._array)
        del self._words, self._codes

    def _code(self, kernel: Kernel) -> _Code:
        invocation = self._maker.invocation(kernel)
        return _Code(invocation.pointers, invocation)

    def _open_code(self, kernel: Kernel) -> _Code:
        if not Filler(kernel).is_open:
            return self._code(kernel)
        self._recipes.append(recipe := self._maker.recipe(kernel))
        return _Code(recipe.pointers, None, len(self._recipes) - 1)

    def _note_open_words(self) -> None:
        positions = [at for at, word in enumerate(self._words) if is_open([word])]
        distinct: dict[int, int] = {}
        sources = [distinct.setdefault(self._words[at], len(distinct)) for at in positions]
        for at in positions:
            self._words[at] = 0
        for at, number in self._open_launches:  # The code, its numbers, and the count of tasks.
            positions += range(at + 1, at + 4)
            sources += range(len(distinct) + 3 * number, len(distinct) + 3 * number + 3)
        self._positions, self._sources = np.array(positions, int), np.array(sources, int)
        arguments = [recipe.arguments for recipe in self._recipes]
        self._filled = Filler(([*distinct], arguments, [*self.stops.items()]))

    def at(self, sizes: Sizes) -> Commands:
        words, arguments, stops = self._filled(sizes)
        made = [x.invoke(*given) for x, given in zip(self._recipes, arguments, strict=True)]
        self._maker.load(made)
        words = [*words, *[n for x in made for n in (x.kernel, address_of(x.array), x.tasks)]]
        sized = copy.copy(self)
        sized._array = self._array.copy()
        sized._array[self._positions] = np.array(words, "int64")[self._sources]
        sized._invocations, sized.address = [*self._invocations, *made], address_of(sized._array)
        sized.is_parallel = self.is_parallel or any(each.tasks > 1 for each in made)
        sized.stops = dict(stops)
        return sized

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
        pointers, invocation, number = self._codes[id(step)]
        starts = [(step.places[operand], offset) for operand, offset in pointers]
        places = [Place(at.buffer, at.offset + offset, at.steps) for at, offset in starts]
        if invocation is None:
            self._open_launches.append((self._add(Command.LAUNCH, places=places), number))
        else:
            for numbers in map(address_of, invocation.array):
                given = int(invocation.kernel), numbers, invocation.tasks
                self._add(Command.LAUNCH, *given, places=places)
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
