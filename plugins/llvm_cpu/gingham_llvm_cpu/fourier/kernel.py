"""A task brings signals into scratch memory, one to a lane, transforms and returns them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gingham.plugin.compiler import CompositeKernel
from gingham.plugin.nodes import prime_factors, roots_of_unity
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.fourier.butterflies import FLOAT, Complex, write_pass
from gingham_llvm_cpu.fourier.lowering import Stockham, complex_length
from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Module, Value, ceil_divide
from gingham_llvm_cpu.shuffles import transposed, untransposed
from gingham_llvm_cpu.tasks import Job, Task


class Numbers(NamedTuple):
    """Three strides follow for the results and for each input, then the radices, then the roots."""

    groups: Any  # Of signals, one for each lane.
    groups_each: Any
    signals: Any
    length: Any
    points: Any  # Of the complex transform.
    frequencies: Any
    passes: Any


def fourier_job(kernel: CompositeKernel, costs: Costs) -> Job:
    op, parts = kernel.op, kernel.inputs
    assert isinstance(op, Stockham)
    outer, length, signals = parts[0].shape
    points = complex_length(length, len(parts))
    factors = prime_factors(points)
    twos = factors.count(2)
    radices = [4] * (twos // 2) + [2] * (twos % 2) + factors[twos:]
    groups = outer * ceil_divide(signals, costs.lanes)
    each = ceil_divide(groups, costs.task_count(groups * points * costs.fourier_cycles))
    numbers = [*Numbers(groups, each, signals, length, points, op.count, len(radices))]
    numbers += [op.count * signals, *((1, op.count) if op.in_rows else (signals, 1))]
    numbers += [stride for part in parts for stride in part.strides] + radices
    numbers += np.ascontiguousarray(roots_of_unity(length).T, FLOAT).view(INDEX).ravel().tolist()
    settings = costs.lanes, len(parts), points < length, tuple(sorted({2, 4, *radices}))
    return Job(fourier_source, settings, numbers, ceil_divide(groups, each))


def fourier_source(lanes: int, parts: int, is_halved: bool, radices: tuple[int, ...]) -> str:
    module = Module()
    _Fourier(module, lanes, parts, is_halved, radices).write()
    return str(module)


def _write_move(module: Module, lanes: int, inward: bool) -> Function:
    """`(array, stride, signal_stride, signals, vectors, step, count)` moves `count` values of each.

    The vectors are `step` apart. Lanes past the last signal repeat it.
    """
    parameters = POINTER, INDEX, INDEX, INDEX, POINTER, INDEX, INDEX
    function = module.function("move_in" if inward else "move_out", *parameters)
    array, stride, signal_stride, signals, vectors, step, count = function.arguments

    def move(outside: Value, inside: Value, size: int) -> None:
        source, target = (outside, inside) if inward else (inside, outside)
        target.store(source.load(FLOAT, size))

    def vector(index: Value) -> Value:
        return vectors.at(index * step, FLOAT)

    with function.when(signal_stride.equals(1) & signals.equals(lanes)):
        with function.loop(0, count) as index:
            move(array.at(index * stride, FLOAT), vector(index), lanes)
        function.return_()
    starts = [array.at(function.least(signals - 1, n) * signal_stride, FLOAT) for n in range(lanes)]
    in_fours = function.select(stride.equals(1), count & -4, 0)
    with function.loop(0, in_fours, 4) as index:
        outside, inside = (
            [x.at(index, FLOAT) for x in starts],
            [vector(index + n) for n in range(4)],
        )
        if inward:
            targets, values = inside, transposed([place.load(FLOAT, 4) for place in outside])
        else:
            targets, values = outside, untransposed([place.load(FLOAT, lanes) for place in inside])
        for target, value in zip(targets, values, strict=True):
            target.store(value)
    with function.loop(in_fours, count) as index:
        for lane, start in enumerate(starts):
            move(start.at(index * stride, FLOAT), vector(index).at(lane, FLOAT), 1)
    return function


class _Fourier(Task):
    def __init__(
        self, module: Module, lanes: int, parts: int, is_halved: bool, radices: tuple[int, ...]
    ) -> None:
        super().__init__(module, Numbers)
        self.lanes, self.parts, self.is_halved = lanes, parts, is_halved
        self.passes = {radix: write_pass(module, radix, lanes) for radix in radices}
        self.move_in, self.move_out = (_write_move(module, lanes, each) for each in (True, False))
        self.strides = self.numbers.at(len(Numbers._fields), INDEX)
        self.radices = self.strides.at(3 * (1 + parts), INDEX)
        self.roots = self.radices.at(self.given.passes, INDEX)
        self.buffers = [self.take(self.given.length * (8 * lanes)) for _ in range(2)]

    def write(self) -> None:
        function, given, lanes = self.function, self.given, self.lanes
        start, across = self.task * given.groups_each, ceil_divide(given.signals, lanes)
        with function.loop(start, function.least(start + given.groups_each, given.groups)) as group:
            outer, first = group // across, group % across * lanes

            def signals(pointer: int, layout: int) -> tuple[Value, ...]:
                outer_stride, stride, signal_stride = (
                    self.strides[3 * layout + n] for n in range(3)
                )
                array = self.pointers.pointer(pointer).at(
                    outer * outer_stride + first * signal_stride, FLOAT
                )
                return array, stride, signal_stride, function.least(given.signals - first, lanes)

            step = lanes if self.is_halved else 2 * lanes
            for part in range(self.parts):
                vectors = self.buffers[0].at(part * lanes, FLOAT)
                function.call(self.move_in, *signals(part, 1 + part), vectors, step, given.length)
            if self.parts == 1 and not self.is_halved:
                with function.loop(0, given.length) as index:
                    zeros = function.constant(0, FLOAT, lanes)
                    self.buffers[0].at(index * step + lanes, FLOAT).store(zeros)
            found = self._transformed()
            for part in range(2):
                results = found.at(part * lanes, FLOAT), 2 * lanes, given.frequencies
                function.call(self.move_out, *signals(self.parts + part, 0), *results)

    def _transformed(self) -> Value:
        function, given = self.function, self.given
        source, target = map(function.variable, self.buffers)
        done, rest = function.variable(1), function.variable(given.points)
        with function.loop(0, given.passes) as number:
            before, after, radix = source.get(), target.get(), self.radices[number]
            rest.set(rest.get() // radix)
            roots = self.roots, done.get() * (2 if self.is_halved else 1)
            for each, routine in self.passes.items():
                with function.when(radix.equals(each)):
                    function.call(routine, before, after, done.get(), rest.get(), *roots)
            done.set(done.get() * radix)
            source.set(after)
            target.set(before)
        if not self.is_halved:
            return source.get()
        self._untangle(source.get(), target.get())
        return target.get()

    def _untangle(self, source: Value, target: Value) -> None:
        """Part the transforms of the even and the odd values, which went in as one."""
        function, points = self.function, self.given.points
        with function.loop(0, self.given.frequencies) as k:
            own = function.select(k < points, k, k - points)
            mirror = function.select(own.equals(0), 0, points - own)
            ahead, behind = (Complex.load(source, n, self.lanes).scaled(0.5) for n in (own, mirror))
            even, odd = ahead.plus(behind.conjugate()), ahead.minus(behind.conjugate()).turned()
            even.plus(odd.times(Complex.load(self.roots, k, 1))).store(target, k)
