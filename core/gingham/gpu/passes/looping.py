"""Run a whole loop in one launch, where its body splits into independent parts.

The rows of a recurrent layer's batch never meet, so each group can take a few of them through
every time step, with only barriers in between. Any small loop can run in a single group.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gingham.compiler.affine import Affine
from gingham.compiler.kernels import Anchored, Nest
from gingham.compiler.lowered import Contract
from gingham.compiler.program import Launch, Loop, Place, Step
from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.core.extents import common_divisor, divides, example_of, is_open
from gingham.core.ops import Dot, Graph, Scan
from gingham.gpu.costs import Costs, slowdown
from gingham.gpu.passes.launches import Looped, Parameters, gemv_of, nest_of, written_by
from gingham.gpu.sizes import ceiling
from gingham.gpu.templates import recurrent
from gingham.gpu.traits import GpuTraits
from gingham.kernel.statements import VECTOR

_MOST_GROUPS = 1024  # Several for each unit of the largest GPU.
_MOST_STEPS = 16  # Longer bodies take too long to compile.


class _Access(NamedTuple):
    """The elements that a kernel touches in one operand, over `extents`."""

    operand: int
    dtype: DType
    extents: tuple[int, ...]
    at: Affine
    is_shifted: bool = False

    def part_bytes(self, groups: int) -> int:
        """Return the bytes from one group's elements to the next one's."""
        return self.extents[0] // groups * self.at.strides[0] * dtypes.itemsize(self.dtype)

    def stays_in_part(self, groups: int) -> bool:
        extents = (self.extents[0] // groups, *self.extents[1:])
        spans = [(n - 1) * stride for n, stride in zip(extents, self.at.strides, strict=True)]
        low = self.at.offset + sum(span for span in spans if span < 0)
        high = self.at.offset + sum(span for span in spans if span > 0)
        return not self.is_shifted and low >= 0 and high < extents[0] * self.at.strides[0]


def _accesses(kernel: Nest | Anchored) -> Iterator[_Access]:
    nest = nest_of(kernel)
    for function, dtype, arguments, at, operand in nest.code:
        if at and function != "position":
            yield _Access(operand, dtype, nest.extents, at, len(arguments) > (function == "store"))
    if isinstance(kernel, Anchored):
        product = _product(kernel)
        axes = product.rows + product.depth
        at = Affine(product.left_offset, tuple([axis.left for axis in axes]))
        yield _Access(0, kernel.input_dtypes[0], tuple([axis.extent for axis in axes]), at)


def _product(kernel: Anchored) -> Contract:
    assert isinstance(kernel.op, Contract)
    return kernel.op


def _cut_extents(kernel: Nest | Anchored) -> list[int]:
    """Return the numbers that a count of parts must divide, to cut a kernel's first axis."""
    nest = nest_of(kernel)
    counts = any(
        each.function == "position" and each.at and each.at.strides[0] for each in nest.code
    )
    if nest.reduced[0] or nest.parts > 1 or counts:
        return [1]
    if isinstance(kernel, Anchored):
        return [nest.extents[0], _product(kernel).rows[0].extent]
    return [nest.extents[0]]


def _group_counts(extents: Sequence[int]) -> Iterator[int]:
    """Yield what divides them all at any size. With an open batch, the count may be open too."""
    for unit in dict.fromkeys([1, *[n // common_divisor(n) for n in extents if is_open([n])]]):
        if all(divides(unit, n) for n in extents):
            most = common_divisor(*[n // unit for n in extents])
            factors = range(1, min(most, _MOST_GROUPS // example_of(unit)) + 1)
            yield from [unit * factor for factor in factors if most % factor == 0]


def _one_part(kernel: Nest | Anchored, groups: int) -> Nest | Anchored:
    if isinstance(kernel, Nest):
        return replace(kernel, extents=(kernel.extents[0] // groups, *kernel.extents[1:]))
    first, *others = _product(kernel).rows
    product = replace(
        _product(kernel), rows=(first._replace(extent=first.extent // groups), *others)
    )
    return replace(kernel, op=product, epilogue=nest_of(_one_part(kernel.epilogue, groups)))


def _work(kernel: Nest | Anchored, costs: Costs) -> float:
    """Return the cycles that one unit would take, if nothing had to be waited for."""
    nest = nest_of(kernel)
    moved = 4 * nest.size * sum(each.at is not None for each in nest.code)
    products = 0
    if isinstance(kernel, Anchored):
        products = math.prod(_product(kernel).sizes) * slowdown(kernel.input_dtypes[0])
    moved, products = example_of(moved), example_of(products)
    return moved / costs.bytes_per_cycle + products / costs.streamed_products_per_cycle


def _cycles_in_groups(kernel: Nest | Anchored, groups: int, traits: GpuTraits) -> float:
    if isinstance(kernel, Anchored):
        _, rows, columns, depth = _product(kernel).sizes
        sizes = rows // groups, columns, depth
        if is_open(sizes) or not recurrent.fits(sizes[0], depth, kernel.input_dtypes[0], traits):
            return math.inf
    costs, groups = traits.costs, example_of(groups)
    waves = ceiling(groups, traits.units)
    passes = ceiling(example_of(nest_of(kernel).size) // groups, traits.group_size * VECTOR)
    cycles = waves * _work(kernel, costs) / groups
    if isinstance(kernel, Anchored):
        pace = max(1 / costs.bytes_per_cycle, groups / traits.units / costs.shared_bytes_per_cycle)
        weights = columns * depth * dtypes.itemsize(kernel.input_dtypes[1])
        cycles = max(cycles, pace * (weights - costs.cached_bytes))
        passes += 1
    return cycles + waves * passes * costs.latency_cycles


def is_recurrent(graph: Graph) -> bool:
    """Whether a graph has a scan with few enough products that it may run in one launch."""
    bodies = [node.op.body for node in graph.nodes if isinstance(node.op, Scan)]
    counts = [sum(isinstance(node.op, Dot) for node in body.nodes) for body in bodies]
    return any(0 < count <= _MOST_STEPS // 2 for count in counts)


def as_one_launch(loop: Loop, traits: GpuTraits, depth: int) -> list[Step] | None:
    """Return the steps that replace a loop inside `depth` others, if that is faster."""
    body = [step for step in loop.body if isinstance(step, Launch)]
    kernels = [each.kernel for each in body if isinstance(each.kernel, Nest | Anchored)]
    if not loop.count or not 0 < len(kernels) == len(loop.body) <= _MOST_STEPS:
        return None
    if any(map(gemv_of, kernels)):
        return None
    written = {each.places[i].buffer for each in body for i in written_by(each.kernel)}
    for launch in body:
        if isinstance(launch.kernel, Anchored):
            product, weights = _product(launch.kernel), launch.places[1]
            changes = weights.buffer in written or any(weights.steps[depth:])
            if changes or product.batch or product.parts > 1 or product.prologue:
                return None

    costs = traits.costs
    launching = costs.launch_cycles + costs.turn_cycles
    apart = sum(max(launching, _work(kernel, costs) / traits.units) for kernel in kernels)
    options = [
        (sum(_cycles_in_groups(kernel, groups, traits) for kernel in kernels), groups)
        for groups in _group_counts([n for kernel in kernels for n in _cut_extents(kernel)])
    ]
    size = sum(nest_of(kernel).size for kernel in kernels)
    for cycles, groups in sorted(options, key=lambda option: option[0]):
        # With open extents, a guard ends the plan where the launch would grow too long.
        if cycles >= apart or loop.count * size >= costs.most_cycles / cycles * example_of(size):
            break
        if parts := _parts(body, written, groups, depth):
            return _looped(parts, (loop.count, groups, depth), traits)
    return None


def _parts(
    body: Sequence[Launch], written: set[Hashable], groups: int, depth: int
) -> list[Launch] | None:
    """Return one group's launches, unless it would touch memory that another group writes."""
    layouts: defaultdict[Hashable, set[Place]] = defaultdict(set)
    parts = []
    for launch in body:
        kernel = launch.kernel
        assert isinstance(kernel, Nest | Anchored)
        moved: dict[int, Place] = {}
        for access in _accesses(kernel) if is_open([groups]) or groups > 1 else ():
            place = launch.places[access.operand]
            steps = (*place.steps, *[0] * (depth + 1 - len(place.steps)), access.part_bytes(groups))
            place = place._replace(steps=steps)
            if moved.setdefault(access.operand, place) != place:
                return None
            if place.buffer in written:
                layouts[place.buffer].add(place)
                if len(layouts[place.buffer]) > 1 or not access.stays_in_part(groups):
                    return None
        places = tuple([moved.get(number, place) for number, place in enumerate(launch.places)])
        parts.append(Launch(_one_part(kernel, groups), places, launch.nodes))
    return parts


def _looped(
    parts: list[Launch], loop: tuple[int, int, int], traits: GpuTraits
) -> list[Step] | None:
    packing: list[Step] = []
    parameters = Parameters()
    for number, launch in enumerate(parts):
        if isinstance(launch.kernel, Anchored):
            before, parts[number] = recurrent.with_packed_right(launch, loop[2])
            packing.append(before)
        assert isinstance(launch.kernel, Nest | Anchored)
        parameters += Parameters.of(launch.kernel, parts[number].places, traits)
    return [*packing, Looped.of(parts, *loop)] if parameters.fit(traits) else None
