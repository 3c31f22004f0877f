"""Give the many small weights that a loop reads one buffer between them.

A decoder's launches take the host longer than the device, and NVIDIA's driver takes 0.4
microseconds more for each buffer. A quantized product would have four, three of them tiny.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gingham.compiler.program import Loop, Place, Program, relocated, walk
from gingham.core.devices import Buffer
from gingham.gpu.passes.target import GpuTarget
from gingham.gpu.runtime.driver import Driver
from gingham.gpu.sizes import rounded_up

_SMALL_BYTES = 2**16  # Scales and biases, whose second copy is nothing beside their matrices.
_FEWEST = 16  # With fewer, a turn gains less than copying one costs.


class Bundle:
    """It stands in place of the first input that it holds."""

    def __init__(self, program: Program, fixed: range, most_bytes: float) -> None:
        loops = [step for step in walk(program.steps) if isinstance(step, Loop)]
        read = {at.buffer for loop in loops for step in walk(loop.body) for at in step.places}
        self._first = fixed.start
        self._spans: dict[int, tuple[int, int]] = {}  # The offset and the size of each input.
        self.size = 0
        small = [n for n in fixed if n in read and program.inputs[n].nbytes <= _SMALL_BYTES]
        for number in small if _FEWEST <= len(small) <= most_bytes / _SMALL_BYTES else ():
            self._spans[number] = self.size, program.inputs[number].nbytes
            self.size += rounded_up(program.inputs[number].nbytes, GpuTarget.alignment)

    def used_by(self, program: Program) -> Program:
        def move(place: Place) -> Place:
            if place.buffer not in self._spans:
                return place
            offset = place.offset + self._spans[place.buffer][0]
            return Place(next(iter(self._spans)), offset, place.steps)

        return replace(program, steps=relocated(program.steps, move)) if self._spans else program

    def filled(self, device: Driver, fixed: Sequence[Buffer]) -> Sequence[Buffer]:
        """Return the fixed inputs' buffers, with the bundle among them."""
        if not self._spans:
            return fixed
        bundle, buffers = device.allocate(self.size), list(fixed)
        for number, (offset, size) in self._spans.items():
            device.move((fixed[number - self._first], 0), (bundle, offset), size)
        buffers[next(iter(self._spans)) - self._first] = bundle
        return buffers
