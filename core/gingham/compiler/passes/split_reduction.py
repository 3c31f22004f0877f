"""Cut a long reduction with few results in two kernels, so that the first has parallel work."""

from __future__ import annotations

from dataclasses import replace

from gingham.compiler.affine import Affine
from gingham.compiler.kernels import Instruction, Nest
from gingham.compiler.program import Block
from gingham.core.ops import Spec
from gingham.core.ops.views import row_major


def split_reduction(nest: Nest, parts: int) -> list[Nest]:
    """Return a nest that folds each part, and one that folds the parts and does the rest."""
    kept = [axis for axis, gone in enumerate(nest.reduced) if not gone]
    extents = tuple([nest.extents[axis] for axis in kept])
    dense = dict(zip(kept, row_major(extents), strict=True))
    own_part = Affine(0, tuple([dense.get(axis, 0) for axis in range(len(nest.extents))]))
    all_parts = Affine(0, (nest.kept_size, *dense.values()))

    first, second = list(nest.code), []
    numbers: dict[int, int] = {}
    for index, each in enumerate(nest.code):
        if each.function == "fold":
            block = Block(Spec((parts, nest.kept_size), each.dtype).nbytes)
            first.append(Instruction("store", each.dtype, (index,), own_part, block))
            second.append(Instruction("load", each.dtype, (), all_parts, block))
            second.append(each._replace(arguments=(len(second) - 1,)))
        elif not nest.varies[index]:
            at = each.at and Affine(each.at.offset, (0, *[each.at.strides[axis] for axis in kept]))
            second.append(
                each._replace(arguments=tuple(map(numbers.__getitem__, each.arguments)), at=at)
            )
            if each.function == "store":
                first[index] = each._replace(function="unused")
        numbers[index] = len(second) - 1
    return [
        replace(Nest.tidy(nest.extents, nest.reduced, tuple(first)), parts=parts),
        Nest.tidy((parts, *extents), (True, *[False] * len(kept)), tuple(second)),
    ]
