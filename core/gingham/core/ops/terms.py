"""A gradient as the terms of a sum, some of which are zero at times, or in most places."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from gingham.core.extents import REACH, example_of
from gingham.core.ops import views
from gingham.core.ops.elementwise import Select, StopGradient
from gingham.core.ops.indexing import DynamicSlice, DynamicUpdate, Scatter
from gingham.core.ops.node import REGISTRY, Constant, Node, Shape, constant

SPARSE = 16
"""A part of an array is handled on its own if the array is at least this many times as large."""


def is_sparse(part: int, whole: int) -> bool:
    """Either answer is right, so a guard only keeps a dense sum from growing very wasteful."""
    return example_of(part) * SPARSE <= example_of(whole) or part * SPARSE * REACH <= whole


class Term(NamedTuple):
    """Where `when` is false, there is no path to the loss, and `value` is zero.

    That zero must stay zero: an infinite slope further back would otherwise make it NaN. `when`
    broadcasts to the value, and None stands for always.
    """

    value: Node
    when: Node | None = None


Terms = list[Term]


def anywhere(when: Node | None) -> Node | None:
    """Return a condition as one bool."""
    if when is None or not when.rank:
        return when
    return REGISTRY["reduce"]("max", tuple(range(when.rank)))(when)  # type: ignore[call-arg]


def either(terms: Terms) -> Node | None:
    """Return when at least one of the terms counts."""
    conditions = list(dict.fromkeys(term.when for term in terms if term.when is not None))
    if any(term.when is None for term in terms):
        return None
    return functools.reduce(operator.or_, conditions) if conditions else constant(False, "bool")


def guarded(value: Node, when: Node) -> Node:
    """Return `value` where `when` holds and zero elsewhere, with no path through the rest."""
    return Select()(when, value, StopGradient()(constant(0, value.dtype)))


def is_guard(node: Node) -> bool:
    """Whether a choice is between a value and one that can have no gradient, as in `guarded`."""
    return isinstance(node.op, Select) and isinstance(node.inputs[2].op, StopGradient)


def joined(terms: Terms) -> Term | None:
    value = total([term.value for term in terms])
    return None if value is None else Term(value, either(terms))


class Patch(NamedTuple):
    """The gradient of a read: `values` at a place in an array of zeros, seen with this `shape`."""

    shape: Shape
    axis: int | None  # Along which `where` holds indices, or None if it holds a window's starts.
    values: Node
    where: tuple[Node, ...]

    @staticmethod
    def of(node: Node) -> Patch | None:
        while isinstance(node.op, views.Reshape):
            node = node.inputs[0]
        op, inputs = node.op, node.inputs
        if isinstance(op, Scatter) and op.kind == "sum" and _is_zero(inputs[0]):
            patch = Patch(node.shape, op.axis, inputs[2], inputs[1:2])
        elif isinstance(op, DynamicUpdate) and _is_zero(inputs[0]):
            patch = Patch(node.shape, None, inputs[1], inputs[2:])
        elif isinstance(op, views.Pad) and _is_zero(inputs[1]):
            starts = tuple([constant(start, "int32") for start in op.starts])
            patch = Patch(node.shape, None, inputs[0], starts)
        else:
            return None
        return patch if patch.values.size and is_sparse(patch.values.size, node.size) else None

    def added_to(self, base: Node) -> Node:
        """Return the sum, in a form that a device computes in place."""
        array, values = views.reshape(base, self.shape), self.values
        if self.axis is not None:
            return views.reshape(Scatter("sum", self.axis)(array, *self.where, values), base.shape)
        if not _is_zero(base):
            values = DynamicSlice(values.shape)(array, *self.where) + values
        return views.reshape(DynamicUpdate()(array, values, *self.where), base.shape)


def _is_zero(node: Node) -> bool:
    while isinstance(node.op, views.Broadcast | views.Reshape):
        node = node.inputs[0]
    return isinstance(node.op, Constant) and node.op.value == 0


def dense_and_patches(values: Sequence[Node]) -> tuple[list[Node], list[Patch]]:
    patches = list(map(Patch.of, values))
    dense = [value for value, patch in zip(values, patches, strict=True) if patch is None]
    return dense, [patch for patch in patches if patch is not None]


def total(values: Sequence[Node]) -> Node | None:
    """Add gradients, touching no more of the sum than each of them covers."""
    if len(values) > 1:
        values = _with_tiles_joined(values)
    if len(values) < 2:
        return values[0] if values else None
    dense, patches = dense_and_patches(values)
    result = sum(dense[1:], dense[0]) if dense else views.zeros_like(values[0])
    for patch in patches:
        result = patch.added_to(result)
    return result


def _with_tiles_joined(values: Sequence[Node]) -> list[Node]:
    """Concatenate the gradients of slices that tile an axis, instead of padding each."""
    tiles: dict[int, dict[int, Node]] = {}
    rest = []
    for value in values:
        axis = _zero_padded_axis(value)
        if axis is None or value.op.starts[axis] in tiles.setdefault(axis, {}):
            rest.append(value)
        else:
            tiles[axis][value.op.starts[axis]] = value
    for axis, by_start in tiles.items():
        like = next(iter(by_start.values()))
        if is_sparse(sum(value.inputs[0].size for value in by_start.values()), like.size):
            rest += by_start.values()
            continue
        parts, end = [], 0
        for start, value in sorted(by_start.items()):
            if start < end:
                rest.append(value)
                continue
            part = value.inputs[0]
            if start > end:
                gap = views.replaced(part.shape, axis, start - end)
                parts.append(views.full(gap, 0, part.dtype))
            parts.append(part)
            end = start + part.shape[axis]
        rest.append(views.place(views.concatenate(parts, axis), [0] * like.rank, like.shape))
    return rest


def _zero_padded_axis(value: Node) -> int | None:
    if not isinstance(value.op, views.Pad) or not _is_zero(value.inputs[1]):
        return None
    widths = value.op.widths
    padded = [axis for axis, pair in enumerate(widths) if any(map(example_of, pair))]
    is_alone = len(padded) == 1 and not any(any(x) for n, x in enumerate(widths) if n != padded[0])
    return padded[0] if is_alone else None
