"""What the CPU adds to the form of a nest: how it sums and loads, and what it may prefetch."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from gingham.plugin import compiler, dtypes
from gingham.plugin.compiler import Instruction, Nest
from gingham.plugin.extents import divides, example_of, is_open
from gingham_llvm_cpu.system import CACHE_LINE

LONGEST_CHAIN = 32
"""Terms that are added one after another in float32. Equal ones then lose at most 5e-7."""

_MOST_INTERLEAVED = 16  # With more, shuffling takes as long as loading each lane.
_MOST_STREAMS = 16  # That two sets of the first cache hold.
_LARGEST_WINDOW = 256  # Rows of which a few vectors each still fit the first cache.


@dataclass(frozen=True)
class Form(compiler.Form):
    has_long_sums: bool = False  # Whether its float32 sums need totals in float64.
    has_windows: bool = False  # Whether it folds few rows, which its neighbours read too.
    interleaved: tuple[tuple[int, ...], ...] = ()
    """Groups of strided loads, or of stores, that between them cover a stretch of memory."""
    vectors: int = 1  # That are worked on at once.


class Stream(NamedTuple):
    """An access that runs along the rows of a nest of two axes, and so is easy to prefetch."""

    pointer: Any
    row_bytes: Any
    itemsize: Any
    is_written: Any


@dataclass(frozen=True)
class Binding:
    pointers: list[tuple[int, int]]  # An operand's index, and an offset in bytes.
    numbers: list[int]
    streams: list[Stream]


def separate(nest: Nest, lanes: int) -> tuple[Form, Binding]:
    form, (pointers, numbers) = compiler.separate(nest, lanes)
    streams: dict[tuple[int, int, int], bool] = {}
    for each, bare in zip(nest.code, form.nest.code, strict=True):
        if (
            each.at
            and each.function != "position"
            and each.at.strides[1:] == (1,)
            and each.at.strides[0]
        ):
            itemsize = dtypes.itemsize(each.dtype)
            streams[bare.detail, each.at.strides[0] * itemsize, itemsize] = each.function == "store"
    traits = (
        _has_long_sums(nest, lanes),
        _has_windows(nest),
        _interleaved(nest),
        _vectors(nest, lanes),
    )
    own = Form(form.nest, form.patterns, form.has_tail, *traits)
    return own, Binding(pointers, numbers, [Stream(*key, streams[key]) for key in streams])


def is_float32_sum(each: Instruction) -> bool:
    return (each.function, each.dtype, each.detail) == ("fold", "float32", "sum")


def _vectors(nest: Nest, lanes: int) -> int:
    """A map of many streams takes two vectors at once, since a line may not last until the next.

    The taps of a depthwise convolution are often a power of two apart, and so in one cache set.
    """
    streams = sum(each.at.strides[-1] == 1 for each in nest.code if each.at)
    is_map = not any(nest.reduced) and not nest.indices_of("product")
    is_even = divides(2 * lanes, nest.extents[-1]) and 4 * lanes < CACHE_LINE
    return 2 if is_map and is_even and streams > _MOST_STREAMS else 1


def _interleaved(nest: Nest) -> tuple[tuple[int, ...], ...]:
    alike: defaultdict[tuple[Any, ...], dict[int, int]] = defaultdict(dict)
    for index, each in enumerate(nest.code):
        is_store = each.function == "store"
        is_plain = each.function != "position" and len(each.arguments) == is_store
        is_known = each.at and not is_open([each.at.offset, each.at.strides[-1]])
        if each.at and is_plain and is_known and 1 < each.at.strides[-1] <= _MOST_INTERLEAVED:
            walk = is_store and (nest.varies[index], nest.folds_before[index])
            alike[each.at.strides[-1], each.at.strides, each.detail, walk][each.at.offset] = index
    groups = []
    for (stride, *_), by_offset in alike.items():
        for first in sorted(by_offset):
            offsets = range(first, first + stride)
            if all(offset in by_offset for offset in offsets):
                groups.append(tuple(map(by_offset.pop, offsets)))
    return tuple(groups)


def _has_windows(nest: Nest) -> bool:
    terms = nest.size // nest.kept_size
    if nest.reduced[-1] or is_open([terms]) or not 1 < terms <= _LARGEST_WINDOW:
        return False
    loads = [each.at for each in nest.code if each.function == "load" and each.at]
    spans = [
        sum(
            abs(example_of(stride)) * (example_of(extent) - 1)
            for stride, extent in zip(at.strides, nest.extents, strict=True)
        )
        for at in loads
    ]
    return 2 * max(spans, default=0) < example_of(nest.size)


def _has_long_sums(nest: Nest, lanes: int) -> bool:
    if is_open([nest.size // nest.kept_size]):
        return any(map(is_float32_sum, nest.code))
    side_by_side = min(lanes, nest.extents[-1]) if nest.reduced[-1] else 1
    chain = nest.size // (nest.kept_size * nest.parts * side_by_side)
    return chain > LONGEST_CHAIN and any(map(is_float32_sum, nest.code))
