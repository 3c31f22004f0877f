"""Part a nest into its form, which is compiled, and the numbers that it is run with.

Extents, outer strides, offsets and most constants are numbers. So the layers of a network, and the
short last batch of an epoch, share their kernels.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gingham import dtypes
from gingham.compiler.affine import Affine
from gingham.compiler.kernels import Instruction, Nest

UNIFORM, CONTIGUOUS, STRIDED = range(3)
"""How an access moves along the last axis."""

LONGEST_CHAIN = 32
"""Terms that are added one after another in float32. Equal ones then lose at most 5e-7."""

_BAKED = (0, 1, -1)
_FASTER_IF_KNOWN = ("quotient", "remainder", "shift_left", "shift_right")


@dataclass(frozen=True)
class Form:
    """A nest without its numbers.

    In `nest`, an access's offset names its pattern: which row of strides it uses. Its strides tell
    only whether it moves along each axis, and along the last, how. The detail of a load or a store
    is the index of its pointer, and that of a "number" or a position is the index of its scalar.

    The kernel's numbers are the extents, a row of strides for each pattern, then the scalars.
    """

    nest: Nest
    patterns: int
    has_tail: bool  # Whether the last axis may end inside a vector.
    has_long_sums: bool = False  # Whether its float32 sums need totals in float64.


class Stream(NamedTuple):
    """An access that runs along the rows of a nest of two axes, and so is easy to prefetch."""

    pointer: int
    row_bytes: int
    itemsize: int


@dataclass(frozen=True)
class Binding:
    pointers: list[tuple[int, int]]  # An operand's index, and an offset in bytes.
    numbers: list[int]
    streams: list[Stream]


def separate(nest: Nest, lanes: int) -> tuple[Form, Binding]:
    patterns: dict[tuple[int, ...], int] = {}
    pointers: dict[tuple[int, int], int] = {}
    scalars: list[int] = []
    streams: dict[Stream, None] = {}
    known = {each.arguments[1] for each in nest.code if each.function in _FASTER_IF_KNOWN}
    code = []
    for index, (function, dtype, arguments, at, detail) in enumerate(nest.code):
        if function == "literal" and index not in known and detail.value not in _BAKED:
            scalars.append(int.from_bytes(detail.bits, "little", signed=True))
            function, detail = "number", len(scalars) - 1
        elif at is not None:
            if function == "position":
                scalars.append(at.offset)
                detail = len(scalars) - 1
            else:
                itemsize = dtypes.itemsize(dtype)
                detail = pointers.setdefault((detail, at.offset * itemsize), len(pointers))
                if at.strides[1:] == (1,) and at.strides[0]:
                    streams[Stream(detail, at.strides[0] * itemsize, itemsize)] = None
            *outer, last = at.strides
            moves = (*[int(stride != 0) for stride in outer], last if last in (0, 1) else STRIDED)
            at = Affine(patterns.setdefault(at.strides, len(patterns)), moves)
        code.append(Instruction(function, dtype, arguments, at, detail))
    bare = Nest((0,) * len(nest.extents), nest.reduced, tuple(code))
    numbers = [*nest.extents, *[stride for strides in patterns for stride in strides], *scalars]
    form = Form(bare, len(patterns), nest.extents[-1] % lanes > 0, _has_long_sums(nest, lanes))
    return form, Binding(list(pointers), numbers, list(streams))


def is_float32_sum(each: Instruction) -> bool:
    return (each.function, each.dtype, each.detail) == ("fold", "float32", "sum")


def _has_long_sums(nest: Nest, lanes: int) -> bool:
    side_by_side = min(lanes, nest.extents[-1]) if nest.reduced[-1] else 1
    chain = nest.size // (nest.kept_size * nest.parts * side_by_side)
    return chain > LONGEST_CHAIN and any(map(is_float32_sum, nest.code))
