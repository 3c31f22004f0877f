"""Complex vectors, and the passes of Stockham's FFT over them."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Module, Value

FLOAT = "float32"


class Complex(NamedTuple):
    real: Value
    imaginary: Value

    @classmethod
    def load(cls, array: Value, index: Value, lanes: int) -> Complex:
        place = array.at(index * (2 * lanes), FLOAT)
        return cls(place.load(FLOAT, lanes), place.at(lanes, FLOAT).load(FLOAT, lanes))

    def store(self, array: Value, index: Value) -> None:
        place = array.at(index * (2 * self.real.lanes), FLOAT)
        place.store(self.real)
        place.at(self.real.lanes, FLOAT).store(self.imaginary)

    def plus(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def minus(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def times(self, other: Complex) -> Complex:
        fma, (a, b), (c, d) = self.real.function.fma, self, other
        return Complex(fma(a, c, -(b * d)), fma(a, d, b * c))

    def scaled(self, factor: float, addend: Complex | None = None) -> Complex:
        if addend is None:
            return Complex(self.real * factor, self.imaginary * factor)
        return Complex(*[x.function.fma(x, factor, y) for x, y in zip(self, addend, strict=True)])

    def turned(self) -> Complex:
        """Times minus i."""
        return Complex(self.imaginary, -self.real)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)


def _butterfly(points: list[Complex]) -> list[Complex]:
    """Return the transform of two, four, or an odd number of points."""
    radix, first = len(points), points[0]
    if radix == 2:
        return [first.plus(points[1]), first.minus(points[1])]
    if radix == 4:
        (a, b), (c, d) = _butterfly(points[::2]), _butterfly(points[1::2])
        return [a.plus(c), b.plus(d.turned()), a.minus(c), b.minus(d.turned())]
    # Opposite points share a cosine, and opposite frequencies both sums.
    halves = range(1, radix // 2 + 1)
    sums, differences = zip(*[_butterfly([points[j], points[-j]]) for j in halves], strict=True)
    results = [functools.reduce(Complex.plus, sums, first)] * radix
    for k in halves:
        even, odd = first, None
        for j, total, difference in zip(halves, sums, differences, strict=True):
            angle = 2 * math.pi * j * k / radix
            even, odd = total.scaled(math.cos(angle), even), difference.scaled(math.sin(angle), odd)
        assert odd is not None
        results[k], results[-k] = _butterfly([even, odd.turned()])
    return results


def write_pass(module: Module, radix: int, lanes: int) -> Function:
    """`(source, target, done, rest, roots, root_step)` takes a factor out of each transform.

    There are `done` of them side by side, each of `radix * rest` points, and its roots of unity are
    `root_step` apart.
    """
    function = module.function(f"radix_{radix}", POINTER, POINTER, INDEX, INDEX, POINTER, INDEX)
    source, target, done, rest, roots, root_step = function.arguments
    with function.loop(0, rest) as point:
        twiddles = [Complex.load(roots, k * point * root_step, 1) for k in range(1, radix)]
        twiddles = [Complex(*[part.spread(lanes) for part in each]) for each in twiddles]
        with function.loop(0, done) as which:
            inputs = [
                Complex.load(source, (j * rest + point) * done + which, lanes) for j in range(radix)
            ]
            first, *others = _butterfly(inputs)
            outputs = [first, *map(Complex.times, others, twiddles)]
            for k, output in enumerate(outputs):
                output.store(target, (radix * point + k) * done + which)
    return function
