"""Recognise the sums of products among formulas, and hand them to `Conv` and `Dot`."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gingham.core import dtypes
from gingham.core.ops import Conv, Divide, Dot, Multiply, Negative, Node, Reduce, views
from gingham.core.ops.elementwise import cast
from gingham.core.ops.node import constant
from gingham.core.ops.reductions import accumulator
from gingham.formulas.subscripts import Read, Subscript, masked
from gingham.formulas.terms import Terms

_MOST_WINDOWS = 3  # Convolutions of more dimensions than Keras has are left to `Dot`.
_LEAST_REUSE = 8  # Terms that a stored factor must feed, if it is larger than all the tensors.


def factors_of(value: Node) -> list[Node]:
    """Return the scalars whose product is `value`. A power stays whole."""
    factors, pending, seen = [], [value], set()
    while pending:
        node = pending.pop()
        if node in seen:
            factors.append(node)
        elif isinstance(node.op, Multiply) and node.inputs[0] is not node.inputs[1]:
            pending += node.inputs[::-1]
        elif isinstance(node.op, Negative) and node.dtype not in dtypes.UNSIGNED:
            factors.append(constant(-1, node.dtype))
            pending += node.inputs
        elif isinstance(node.op, Divide) and isinstance(node.inputs[0].op, Multiply):
            factors.append(1 / node.inputs[1])
            pending.append(node.inputs[0])
        else:
            factors.append(node)
        seen.add(node)
    return factors


def _indices(terms: Terms, factor: Node) -> list[str]:
    return list(dict.fromkeys(i for read in terms.reads_of(factor) for i in read.indices))


def _arranged(x: Node, indices: Sequence[str], wanted: Iterable[str]) -> Node:
    return views.transpose(x, [indices.index(index) for index in wanted])


def _is_too_wide(terms: Terms, size: int) -> bool:
    """Whether an operand of this size, which `Dot` would store, is much of the index space."""
    count = terms.size(terms.extents)
    largest = max([read.tensor.size for read in terms.reads.values()], default=0)
    return size == count or (size > largest and size * _LEAST_REUSE > count)


def regroups(terms: Terms) -> bool:
    """Whether contracting would take a tensor out of a sum, or change the order of a product."""
    factors = [_indices(terms, each) for each in factors_of(terms.value) if terms.reads_of(each)]
    return len(factors) > 2 or any(i not in indices for indices in factors for i in terms.reduced)


def as_products(terms: Terms) -> Node | None:
    """Contract the factors two at a time. Bounds on the kept indices alone are left to the caller.

    Return None where one nest of loops does better.
    """
    factors = [(factor, _indices(terms, factor)) for factor in factors_of(terms.value)]
    bounds = terms.inner_bounds()
    reduced = set(terms.reduced)
    pairs = list(itertools.combinations([set(indices) for _, indices in factors], 2))
    is_matrix_product = any(a - b and b - a and a & b & reduced for a, b in pairs)
    is_too_wide = any(
        _is_too_wide(terms, terms.size(indices))
        for factor, indices in factors
        if not ((read := terms.plain_read(factor)) and read.is_view(terms.extents))
    )
    pads = is_matrix_product and terms.may_pad
    if not reduced or not pairs or is_too_wide or (bounds and not pads):
        return None

    operands, applied = [], set()
    for factor, indices in factors:
        own = terms.bounds_of(factor)
        operands.append((terms.evaluate(factor, terms.space(indices), own, 0), indices))
        applied.update(own)
    one = constant(1, terms.value.dtype)
    for bound in bounds:
        if bound not in applied:
            space = terms.space(bound.subscript.indices)
            operands.append((masked(one, [bound], space, 0), list(space)))
    for index, extent in terms.extents.items():
        if not any(index in indices for _, indices in operands):
            operands.append((views.broadcast(one, [extent]), [index]))
    if len(operands) > 2 or regroups(terms):  # A partial sum may be too large for a half float.
        operands = [(cast(x, accumulator(x.dtype)), indices) for x, indices in operands]
    while len(operands) > 1:
        operands = _contract_cheapest_pair(terms, operands)
        if len(operands) > 1 and _is_too_wide(terms, operands[-1][0].size):
            return None
    return cast(_arranged(*operands[0], terms.kept), terms.value.dtype)


def _contract_cheapest_pair(
    terms: Terms, operands: list[tuple[Node, list[str]]]
) -> list[tuple[Node, list[str]]]:
    def others(pair: tuple[int, int]) -> list[tuple[Node, list[str]]]:
        return [operand for at, operand in enumerate(operands) if at not in pair]

    def remaining(pair: tuple[int, int]) -> list[str]:
        needed = dict.fromkeys([*terms.kept, *[i for _, indices in others(pair) for i in indices]])
        return [index for index in needed if any(index in operands[at][1] for at in pair)]

    def growth(pair: tuple[int, int]) -> tuple[bool, int]:
        sizes = [operands[at][0].size for at in pair]
        is_outer_product = min(sizes) > 1 and set(operands[pair[0]][1]).isdisjoint(
            operands[pair[1]][1]
        )
        return is_outer_product, terms.size(remaining(pair)) - sum(sizes)

    pair = min(itertools.combinations(range(len(operands)), 2), key=growth)
    out, letters = remaining(pair), dict(zip(terms.extents, string.ascii_letters, strict=False))
    nodes, labels = [], []
    for at, partner in (pair, pair[::-1]):
        node, indices = operands[at]
        shared = [index for index in indices if index in out or index in operands[partner][1]]
        private = tuple([axis for axis, index in enumerate(indices) if index not in shared])
        nodes.append(Reduce("sum", private)(node) if private else node)
        labels.append("".join(map(letters.__getitem__, shared)))
    product = Dot(labels[0], labels[1], "".join(map(letters.__getitem__, out)))
    return [*others(pair), (product(*nodes), out)]


class _Window(NamedTuple):
    """An axis of the image whose subscript moves with a kept index and with one of the kernel's."""

    axis: int
    place: str
    tap: str


def as_convolution(terms: Terms) -> Node | None:
    """Return `Conv` for an image times a kernel, in any layout, and times any scalars."""
    factors = factors_of(terms.value)
    scalars = [factor for factor in factors if not _indices(terms, factor)]
    reads = [terms.plain_read(factor) for factor in factors if factor not in scalars]
    if len(reads) != 2 or not (reads[0] and reads[1] and terms.may_pad):
        return None
    if not set(terms.active_bounds()) <= {*reads[0].bounds, *reads[1].bounds}:
        return None
    result = _convolved(terms, reads[0], reads[1]) or _convolved(terms, reads[1], reads[0])
    if result is None:
        return None
    for scalar in scalars:
        result = terms.evaluate(scalar, {}, [], 0) * result
    return result


def _whole_axes(terms: Terms, read: Read) -> dict[str, int]:
    """Return the axis of each index that runs through just all of one."""
    return {
        index: axis
        for axis, (subscript, extent) in enumerate(read.bounds)
        if (index := subscript.lone_index) and terms.extents[index] == extent
    }


def _window(terms: Terms, axis: int, subscript: Subscript, kernel: Read) -> _Window | None:
    places = [i for i in subscript.indices if i in terms.kept and i not in kernel.indices]
    taps = [i for i in subscript.indices if i not in terms.kept and i in kernel.indices]
    fits = len(places) == len(taps) == 1 and len(subscript.indices) == 2
    return _Window(axis, places[0], taps[0]) if fits and subscript.step(places[0]) > 0 else None


def _convolved(terms: Terms, image: Read, kernel: Read) -> Node | None:
    in_image, in_kernel = _whole_axes(terms, image), _whole_axes(terms, kernel)
    found = [_window(terms, axis, each, kernel) for axis, each in enumerate(image.subscripts)]
    windows = [window for window in found if window]
    batch = [index for index in terms.kept if index in in_image and index not in in_kernel]
    groups = [index for index in terms.kept if index in in_image and index in in_kernel]
    filters = [index for index in terms.kept if index in in_kernel and index not in in_image]
    channels = [index for index in in_image if index in in_kernel and index not in terms.kept]
    places, taps = [each.place for each in windows], [each.tap for each in windows]
    if not (
        0 < len(windows) <= _MOST_WINDOWS
        and (len(in_image) + len(windows), len(in_kernel))
        == (image.tensor.rank, kernel.tensor.rank)
        and sorted(batch + groups + filters + channels + places + taps) == sorted(terms.extents)
        and terms.size(groups + filters + channels) > 1  # Or there is no product of matrices.
        and image.is_view(terms.extents)
    ):
        return None

    weights, strides, dilations, padding = kernel.tensor, [], [], []
    for axis, place, tap in windows:
        subscript = image.subscripts[axis]
        if subscript.step(tap) < 0:
            weights = views.reverse(weights, [in_kernel[tap]])
        low, high = subscript.limits(terms.extents)
        strides.append(subscript.step(place))
        dilations.append(abs(subscript.step(tap)))
        padding.append((-low, high + 1 - image.tensor.shape[axis]))
    x = _merged(
        image.tensor,
        [in_image[index] for index in batch],
        *[[window.axis] for window in windows],
        [in_image[index] for index in groups + channels],
    )
    weights = _merged(
        weights,
        *[[in_kernel[tap]] for tap in taps],
        [in_kernel[index] for index in channels],
        [in_kernel[index] for index in groups + filters],
    )
    spread, exact = (1,) * len(windows), not kernel.is_weight
    conv = Conv(tuple(strides), tuple(padding), tuple(dilations), spread, terms.size(groups), exact)
    space = terms.space(batch + places + groups + filters)
    return _arranged(views.reshape(conv(x, weights), list(space.values())), list(space), terms.kept)


def _merged(x: Node, *groups: list[int]) -> Node:
    """Return `x` with one axis for each group of its axes."""
    moved = views.transpose(x, [axis for group in groups for axis in group])
    return views.reshape(moved, [math.prod(x.shape[axis] for axis in group) for group in groups])
