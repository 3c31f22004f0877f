"""Run a plan: launches in straight runs, and on the host the loops, branches and calls between."""

from __future__ import annotations

import copy
import time
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gingham.compiler import Target
from gingham.compiler.planning import allocated
from gingham.compiler.program import Branch, Call, Launch, Loop, Place, Plan, Program, Step
from gingham.compiler.report import profiles
from gingham.core.devices import Buffer, Executable, Run, handwritten
from gingham.core.devices.device import StepProfile
from gingham.core.extents import Sizes
from gingham.core.ops import Spec
from gingham.core.ops.filling import Filler
from gingham.core.ops.graph import run_reference
from gingham.gpu.dispatch import to_dispatch
from gingham.gpu.passes.speculation import Speculative
from gingham.gpu.runtime.bundling import Bundle
from gingham.gpu.runtime.driver import Bound, Driver, Turns
from gingham.gpu.traits import GpuTraits
from gingham.support.collector import collector_paused

_Outline = list[range | tuple[Step, list["_Outline"]]]
"""Runs of launches by their numbers, and other steps with the outlines of their bodies."""


def _outline(steps: Sequence[Step], launches: list[Launch]) -> _Outline:
    outline: _Outline = []
    for step in steps:
        if isinstance(step, Launch):
            launches.append(step)
            if outline and isinstance(before := outline[-1], range):
                outline[-1] = range(before.start, len(launches))
            else:
                outline.append(range(len(launches) - 1, len(launches)))
        else:
            bodies = [step.body] if isinstance(step, Loop) else getattr(step, "branches", ())
            outline.append((step, [_outline(body, launches) for body in bodies]))
    return outline


@dataclass
class _Pass:
    """One run through an outline."""

    device: Driver
    buffers: Mapping[int, Buffer]
    launch: Callable[[range, Turns], None]
    timed: list[tuple[Launch | Call, float]] | None

    def run(self, outline: _Outline, turns: Turns) -> None:
        for item in outline:
            if isinstance(item, range):
                self.launch(item, turns)
                continue
            step, bodies = item
            if isinstance(step, Call):
                start = time.perf_counter()
                self._call(step, turns)
                if self.timed is not None:
                    self.timed.append((step, time.perf_counter() - start))
            elif isinstance(step, Branch):
                self.run(bodies[self._read(step.places[0], Spec((), "int32"), turns)], turns)
            elif isinstance(step, Loop) and step.count is not None:
                for turn in range(step.count):
                    self.run(bodies[0], (*turns, turn))
            elif isinstance(step, Speculative) and self.timed is None:
                self._speculate(step, bodies[0], turns)
            else:
                while self._read(step.places[0], Spec((), "bool"), turns):
                    self.run(bodies[0], (*turns, 0))

    def _speculate(self, loop: Speculative, body: _Outline, turns: Turns) -> None:
        first, *rest = body
        assert isinstance(first, range)
        condition, inner = self._locate(loop.places[0], turns), (*turns, 0)
        while True:
            goes_on = self.device.start_reading(*condition, Spec((), "bool"))
            self.launch(first[: loop.early], inner)
            if not goes_on():
                return
            self.run([first[loop.early :], *rest], inner)

    def _locate(self, place: Place, turns: Turns) -> tuple[Buffer, int]:
        moved = sum(step * turn for step, turn in zip(place.steps, turns, strict=False))
        return self.buffers[place.buffer], place.offset + moved

    def _read(self, place: Place, spec: Spec, turns: Turns) -> np.ndarray:
        return self.device.read(*self._locate(place, turns), spec)

    def _call(self, call: Call, turns: Turns) -> None:
        device, node = self.device, call.node
        inputs = list(zip(call.places, call.input_specs, strict=False))
        if kernel := handwritten(device, node):
            results = kernel(device, node, *[self._alone(*each, turns) for each in inputs])
        else:
            results = run_reference(node, [self._read(*each, turns) for each in inputs])
        results = results if node.has_several_results else [results]
        for result, place, spec in zip(
            results, call.places[len(inputs) :], call.result_specs, strict=True
        ):
            if kernel:
                device.move((result, 0), self._locate(place, turns), spec.nbytes)
            else:
                device.write(*self._locate(place, turns), np.ascontiguousarray(result))

    def _alone(self, place: Place, spec: Spec, turns: Turns) -> Buffer:
        """Return a buffer that starts with the array at a place."""
        buffer, offset = self._locate(place, turns)
        if not offset:
            return buffer
        alone = self.device.allocate(spec.nbytes)
        self.device.move((buffer, offset), (alone, 0), spec.nbytes)
        return alone


class GroupTooLarge(Exception):
    """The driver allows a kernel only `limit` threads, fewer than it was written for."""

    def __init__(self, limit: int) -> None:
        self.limit = limit


class _Replay:
    """One program, built."""

    @collector_paused()
    def __init__(self, device: Driver, traits: GpuTraits, program: Program) -> None:
        self._device, self._inputs = device, len(program.inputs)
        self._sizes = [*[spec.nbytes for spec in program.outputs], *program.arenas]
        self._outputs = len(program.outputs)
        self._launches: list[Launch] = []
        self._outline = _outline(program.steps, self._launches)
        self._only_launches = all(isinstance(item, range) for item in self._outline)
        renderer = device.renderer_for(traits)
        self._launcher = device.build([to_dispatch(x, traits, renderer) for x in self._launches])
        if self._launcher.group_limit is not None:
            raise GroupTooLarge(self._launcher.group_limit)

    def bound(self, last_inputs: Sequence[Buffer]) -> Bound:
        return Bound(dict(enumerate(last_inputs, self._inputs - len(last_inputs))))

    def run(
        self,
        arguments: Sequence[Buffer],
        bound: Bound,
        timed: list[tuple[Launch | Call, float]] | None = None,
    ) -> list[Buffer]:
        """Return the outputs. If given `timed`, append each step's seconds to it."""
        fresh = [self._device.allocate(size) for size in self._sizes]
        buffers = dict(enumerate(arguments))
        buffers.update(enumerate(fresh, self._inputs))

        def launch_timed(numbers: range, turns: Turns) -> None:
            assert timed is not None
            timed.extend((self._launches[n], self._launcher.time(n, turns)) for n in numbers)

        def start() -> None:
            launch = self._launcher.launch if timed is None else launch_timed
            with self._launcher.running(buffers, bound):
                everything = ChainMap(buffers, bound.buffers)  # type: ignore[arg-type]
                _Pass(self._device, everything, launch, timed).run(self._outline, ())

        self._device.session().submit(start, may_wait=self._only_launches and timed is None)
        return fresh[: self._outputs]


class GpuExecutable(Executable):
    """With an `open_target`, the main program is not yet allocated: that is done for each size."""

    def __init__(
        self,
        device: Driver,
        traits: GpuTraits,
        plan: Plan,
        updated: int = 0,
        open_target: Target | None = None,
    ) -> None:
        self._device, self._traits, self._target, self.plan = device, traits, open_target, plan
        end = len(plan.main.inputs) - updated
        fixed = range(end - len(plan.prepare.inputs) - len(plan.prepare.outputs), end)
        self._bundle = Bundle(plan.main, fixed, traits.allocation_bytes)
        self._prepare = _Replay(device, traits, plan.prepare) if plan.prepare.outputs else None
        if open_target is None:
            self._main = _Replay(device, traits, self._bundle.used_by(plan.main))
        else:
            self._filled = Filler(plan.main)

    def at(self, sizes: Sizes) -> Executable:
        if self._target is None:
            return self
        sized, main = copy.copy(self), allocated(self._filled(sizes), self._target)
        sized.plan = Plan(self.plan.prepare, main)
        sized._main = _Replay(self._device, self._traits, self._bundle.used_by(main))
        return sized

    def prepare(self, fixed: Sequence[Buffer]) -> Sequence[Buffer]:
        prepared = self._prepare.run(fixed, Bound({})) if self._prepare else []
        return self._bundle.filled(self._device, [*fixed, *prepared])

    def bind(self, prepared: Sequence[Buffer], updated: Sequence[Buffer]) -> Run:
        bound = self._main.bound([*prepared, *updated])
        return lambda arguments: self._main.run(arguments, bound)

    @property
    def prepared_bytes(self) -> int:
        return self.plan.prepared_bytes + self._bundle.size

    @property
    def memory_bytes(self) -> int:
        return self.plan.memory_bytes + self._bundle.size

    def profile(
        self, arguments: Sequence[Buffer], fixed: Sequence[Buffer], updated: Sequence[Buffer]
    ) -> list[StepProfile]:
        bound = self._main.bound([*self.prepare(fixed), *updated])
        timed: list[tuple[Launch | Call, float]] = []
        self._main.run(arguments, bound)
        self._main.run(arguments, bound, timed)
        return profiles(self._device, timed)
