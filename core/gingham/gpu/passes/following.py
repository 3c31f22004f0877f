"""Make a map part of the epilogue of the product of one row that it reads.

The compiler's fusion stops at a map that reads the product in two places, as a rotary embedding
does, or that stores into a cache. A GEMV can take those too, since its strip may be two runs of
columns whose numbers differ in one bit.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gingham.compiler.affine import Affine
from gingham.compiler.kernels import Anchored, Instruction, Nest
from gingham.compiler.program import Block, Launch, Place, Step, walk, with_bodies
from gingham.core.extents import is_open
from gingham.gpu.passes.launches import Parameters, gemv_of, writes_of
from gingham.gpu.templates.gemv import BLOCK
from gingham.gpu.traits import GpuTraits


def follow(steps: Sequence[Step], traits: GpuTraits) -> tuple[Step, ...]:
    uses = Counter(place.buffer for step in walk(steps) for place in step.places)
    return _followed(steps, uses, traits)


def _followed(
    steps: Sequence[Step], uses: Counter[Hashable], traits: GpuTraits
) -> tuple[Step, ...]:
    """A product moves to where its reader is, if nothing on the way changes its operands."""
    done: dict[int, Step] = {}
    waiting: dict[Hashable, int] = {}  # Products that may still move, by their results.
    for number, step in enumerate(steps):
        step = with_bodies(step, _followed, uses, traits)
        changed = set(writes_of(step))
        waiting = {
            result: at
            for result, at in waiting.items()
            if type(step) is Launch and changed.isdisjoint(x.buffer for x in done[at].places)
        }
        for place in step.places:
            at = waiting.pop(place.buffer, None)
            if at is not None and (joined := _joined(done[at], step, place, traits)):
                step = joined
                del done[at]
        done[number] = step
        if (result := _only_result(step)) and uses[result] == 2:
            waiting[result] = number
    return tuple(done.values())


def _only_result(step: Step) -> Block | None:
    """Return the block that a product of one row fills in order, if it writes nothing else."""
    if type(step) is not Launch or not (op := gemv_of(step.kernel)) or is_open([op.rows]):
        return None
    assert isinstance(step.kernel, Anchored)
    store, *others = [each for each in step.kernel.epilogue.code if each.function == "store"]
    is_plain = not (others or store.arguments[1:] or op.partner) and store.at == Affine(0, (1,))
    place = step.places[store.detail]
    is_whole = isinstance(place.buffer, Block) and place == Place(place.buffer)
    return place.buffer if is_plain and is_whole and op.rows * op.parts == 1 else None


def _joined(product: Step, reader: Step, result: Place, traits: GpuTraits) -> Launch | None:
    assert isinstance(product, Launch) and isinstance(reader, Launch)
    kernel, nest, op = product.kernel, reader.kernel, gemv_of(product.kernel)
    assert isinstance(kernel, Anchored) and op
    if not isinstance(nest, Nest) or nest.phases or is_open(nest.extents, [result.offset]):
        return None
    if nest.size != op.weights.columns or result != Place(result.buffer):
        return None
    own, (store,) = reader.places.index(result), kernel.epilogue.indices_of("store")
    loads = [index for index in nest.indices_of("load") if nest.code[index].detail == own]
    flips = {index: _flip(nest.code[index], nest) for index in loads}
    partner = max(flip or 0 for flip in flips.values())
    if not {*flips.values()} <= {0, partner} or partner & partner - 1:
        return None
    if partner and not 2 * BLOCK <= op.width <= BLOCK * traits.group_size:
        return None
    if any(nest.code[index].dtype != kernel.epilogue.code[store].dtype for index in loads):
        return None

    code = _Code(product.places[: len(kernel.input_dtypes)])
    numbers: dict[int, int] = {}
    for index, each in enumerate(nest.code):
        if each.at and index in flips:
            numbers[index] = code.add_epilogue(product, each.at, flips[index] or None)
        else:
            numbers[index] = code.add(each, reader, numbers)
    epilogue = replace(nest, code=(*code.instructions,))
    kernel, places = (
        replace(kernel, op=replace(op, partner=partner), epilogue=epilogue),
        code.places,
    )
    if len(places) > traits.most_buffers or not Parameters.of(kernel, places, traits).fit(traits):
        return None
    return replace(product, kernel=kernel, places=(*places,), nodes=product.nodes + reader.nodes)


def _flip(load: Instruction, nest: Nest) -> int | None:
    """Return the bits in which a load's position differs from its index, if always the same."""
    assert load.at
    if load.arguments or is_open([load.at.offset], load.at.strides):
        return None
    positions = load.at.offset + np.tensordot(load.at.strides, np.indices(nest.extents), 1)
    flip, *others = np.unique(positions.ravel() ^ np.arange(nest.size)).tolist()
    return None if others or positions.max() >= nest.size else flip


class _Code:
    """Instructions from several launches, and the places of their operands."""

    def __init__(self, inputs: Sequence[Place]) -> None:
        self.instructions: list[Instruction] = []
        self.places = list(inputs)
        self._operands: dict[tuple[int, int], int] = {}

    def add(self, each: Instruction, launch: Launch, numbers: Mapping[int, int]) -> int:
        """Return an instruction's new index, given those of its arguments."""
        if each.function in ("load", "store"):
            if (key := (id(launch), each.detail)) not in self._operands:
                self._operands[key] = len(self.places)
                self.places.append(launch.places[each.detail])
            each = each._replace(detail=self._operands[key])
        arguments = tuple([numbers[index] for index in each.arguments])
        self.instructions.append(each._replace(arguments=arguments))
        return len(self.instructions) - 1

    def add_epilogue(self, product: Launch, columns: Affine, flip: int | None) -> int:
        """Return the index of what a product would have stored at some columns."""
        assert isinstance(product.kernel, Anchored)
        numbers: dict[int, int] = {}
        for index, each in enumerate(product.kernel.epilogue.code):
            if each.function == "store":
                stored = numbers[each.arguments[0]]
                continue
            if each.at:
                offset, (step,) = each.at
                strides = tuple([step * stride for stride in columns.strides])
                each = each._replace(at=Affine(offset + step * columns.offset, strides))
            if each.function == "product":
                each = each._replace(detail=flip)
            numbers[index] = self.add(each, product, numbers)
        return stored
