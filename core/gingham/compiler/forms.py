"""Part a nest into its form, which is compiled, and the numbers that it is run with.

This is the one rule for what a kernel takes as arguments, on any device. Extents, offsets, strides
and constants are arguments, but for what changes the instructions: whether an access moves along
each axis, whether it is contiguous along the last, whether that axis ends inside a vector, and the
constants that fold away. So the layers of a network, a short last batch and a new sequence length
share their kernels. A GPU's cost model fixes the extents and strides of a kernel that is long
enough to repay a build of its own, or that would divide by them in its inner loop.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gingham.compiler.affine import Affine
from gingham.compiler.kernels import Instruction, Nest
from gingham.core import dtypes
from gingham.core.extents import deferred, divides, is_open

UNIFORM, CONTIGUOUS, STRIDED = range(3)
"""How an access moves along the last axis."""

_FOLDING = (0, 1, -1)
_SCALING = ("multiply", "divide", "fma")
_FASTER_IF_KNOWN = ("quotient", "remainder", "shift_left", "shift_right")


@dataclass(frozen=True)
class Form:
    """A nest without its numbers.

    In `nest`, an access's offset names its pattern: which row of strides it uses. Its strides tell
    only whether it moves along each axis, and along the last, how. The detail of a load or a store
    is the index of its pointer, and that of a "number" or a position is the index of its scalar.
    """

    nest: Nest
    patterns: int
    has_tail: bool  # Whether the last axis may end inside a vector.


class Binding(NamedTuple):
    pointers: list[tuple[int, int]]  # An operand's index, and an offset in bytes.
    numbers: list[int]  # The extents, a row of strides for each pattern, then the scalars' bits.


def literal_arguments(nest: Nest) -> set[int]:
    """Return the indices of the literals that a kernel takes as arguments."""
    known = {each.arguments[1] for each in nest.code if each.function in _FASTER_IF_KNOWN}
    literals = set(nest.indices_of("literal")) - known
    # Some drivers fold a product or a quotient with a zero, which loses NaN.
    scaling = {i for each in nest.code if each.function in _SCALING for i in each.arguments}
    opened = {
        index for index in nest.indices_of("literal") if is_open([nest.code[index].detail.bits])
    }
    values = {index: nest.code[index].detail.value for index in literals - opened}
    return opened | {
        i for i, value in values.items() if value not in _FOLDING or (i in scaling and not value)
    }


def _as_word(bits: bytes) -> int:
    return int.from_bytes(bits, "little", signed=True)


def separate(nest: Nest, lanes: int) -> tuple[Form, Binding]:
    """Part a nest, for code whose vectors have so many `lanes`."""
    patterns: dict[tuple[int, ...], int] = {}
    pointers: dict[tuple[int, int], int] = {}
    scalars: list[int] = []
    code, variable = [], literal_arguments(nest)
    for index, (function, dtype, arguments, at, detail) in enumerate(nest.code):
        if index in variable:
            scalars.append(deferred(_as_word, detail.bits))
            function, detail = "number", len(scalars) - 1
        elif at is not None:
            if function == "position":
                scalars.append(at.offset)
                detail = len(scalars) - 1
            else:
                pointer = detail, at.offset * dtypes.itemsize(dtype)
                detail = pointers.setdefault(pointer, len(pointers))
            *outer, last = at.strides
            moves = (*[int(stride != 0) for stride in outer], last if last in (0, 1) else STRIDED)
            at = Affine(patterns.setdefault(at.strides, len(patterns)), moves)
        code.append(Instruction(function, dtype, arguments, at, detail))
    bare = Nest((0,) * len(nest.extents), nest.reduced, tuple(code))
    numbers = [*nest.extents, *[stride for strides in patterns for stride in strides], *scalars]
    return Form(bare, len(patterns), not divides(lanes, nest.extents[-1])), Binding(
        list(pointers), numbers
    )
