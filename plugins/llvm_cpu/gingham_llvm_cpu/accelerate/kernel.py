"""A kernel whose tasks each have `cblas_sgemm` compute a block, and then run its epilogue."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsIndex

from gingham.plugin.compiler import Axis, Contract
from gingham_llvm_cpu.gemm.blocking import Gemm
from gingham_llvm_cpu.ir import INDEX, Module, ceil_divide
from gingham_llvm_cpu.tasks import Job, Task

_ROW_MAJOR, _AS_STORED, _TRANSPOSED = 101, 111, 112  # From cblas.h.
_MOST_INT = 2**31 - 1
# A library packs both operands in each call, which a larger block repays better. The largest is
# 2 MB, so the epilogue still finds it in the second cache.
_MOST_ROWS, _MOST_COLUMNS, _SHORTEST_SIDE = 512, 1024, 128
_COLUMN_STEP = 64  # An epilogue takes whole vectors, but at the end of a row.
_TASKS_PER_THREAD = 2  # So that fast cores can take work from slow ones.


@dataclass(frozen=True)
class BlasContract(Gemm):
    """If a later pass leaves its operands as no BLAS can read them, our GEMM has it after all."""

    sgemm: int = field(kw_only=True)  # The address of the function.


class _Matrix(NamedTuple):
    transpose: int
    pitch: int


class _Numbers(NamedTuple):
    """The first numbers of the kernel. A `_Block` for each task follows them."""

    epilogue: Any
    epilogue_numbers: Any
    sgemm: Any
    left_transpose: Any
    left_pitch: Any
    right_transpose: Any
    right_pitch: Any


class _Block(NamedTuple):
    left_start: Any  # In elements.
    right_start: Any
    top: Any  # Among the rows of all parts and batches.
    left: Any
    rows: Any
    columns: Any
    depth: Any


def _matrix(height: int, down: int, width: int, across: int) -> _Matrix | None:
    """BLAS takes lines of neighbouring elements, if they go forwards and do not overlap."""
    if across == 1 and width <= down <= _MOST_INT:
        return _Matrix(_AS_STORED, down)
    if down == 1 and height <= across <= _MOST_INT:
        return _Matrix(_TRANSPOSED, across)
    return None


def matrices_of(product: Contract) -> tuple[_Matrix, _Matrix] | None:
    """Return how BLAS is to read the operands, or None if it cannot, as a convolution's windows."""
    if not len(product.rows) == len(product.columns) == len(product.depth) == 1:
        return None
    (rows,), (columns,), (depth,) = product.rows, product.columns, product.depth
    left = _matrix(rows.extent, rows.left, depth.extent, depth.left)
    right = _matrix(depth.extent, depth.right, columns.extent, columns.right)
    return (left, right) if left and right and depth.extent <= _MOST_INT else None


def _ranges(extent: int, count: int, step: int = 1) -> list[range]:
    steps = ceil_divide(extent, step)
    cuts = [min(extent, steps * number // count * step) for number in range(count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(cuts)))


def _cuts(product: Contract, threads: int) -> tuple[int, int]:
    """Return how many blocks lie down and across each matrix of the result."""
    batches, rows, columns, _ = product.sizes
    down, across = ceil_divide(rows, _MOST_ROWS), ceil_divide(columns, _MOST_COLUMNS)
    while threads > 1 and product.parts * batches * down * across < _TASKS_PER_THREAD * threads:
        shorter, narrower = rows // (down + 1), columns // (across + 1)
        if max(shorter, narrower) < _SHORTEST_SIDE:
            break
        down, across = (down + 1, across) if shorter >= narrower else (down, across + 1)
    return down, across


def _starts(batch: Sequence[Axis]) -> list[tuple[int, int]]:
    """Return where each matrix of the batch starts in the two operands."""
    starts = [(0, 0)]
    for axis in batch:
        steps = [(number * axis.left, number * axis.right) for number in range(axis.extent)]
        starts = [(left + dx, right + dy) for left, right in starts for dx, dy in steps]
    return starts


def _blocks(product: Contract, threads: int) -> Iterator[_Block]:
    (rows,), (columns,), (depth,) = product.rows, product.columns, product.depth
    down, across = _cuts(product, threads)
    stripes = _ranges(columns.extent, across, _COLUMN_STEP)
    spans = list(itertools.product(_ranges(rows.extent, down), stripes))
    matrices = itertools.product(_ranges(depth.extent, product.parts), _starts(product.batch))
    for number, (deep, (left, right)) in enumerate(matrices):
        for tall, wide in spans:
            yield _Block(
                left + tall.start * rows.left + deep.start * depth.left,
                right + wide.start * columns.right + deep.start * depth.right,
                number * rows.extent + tall.start,
                wide.start,
                len(tall),
                len(wide),
                len(deep),
            )


def blas_job(product: Contract, threads: int, epilogue: Sequence[SupportsIndex]) -> Job | None:
    """Return None if the product is for our own GEMM."""
    if not isinstance(product, BlasContract) or (matrices := matrices_of(product)) is None:
        return None
    blocks = list(_blocks(product, threads))
    numbers = [*epilogue, product.sgemm, *itertools.chain(*matrices, *blocks)]
    return Job(_source, (), numbers, len(blocks))


def _source() -> str:
    module = Module()
    task = Task(module, _Numbers)
    function, given, size = task.function, task.given, len(_Block._fields)
    own = task.numbers.at(task.task * size + len(_Numbers._fields), INDEX)
    block = _Block(*[own[index] for index in range(size)])
    sums = task.take(0)

    def ints(*numbers: Any) -> list[Any]:
        return [function.value(number).resized("int32") for number in numbers]

    def pointer(field: str) -> Any:
        return task.numbers.pointer(_Numbers._fields.index(field))

    function.call(
        pointer("sgemm"),
        *ints(_ROW_MAJOR, given.left_transpose, given.right_transpose),
        *ints(block.rows, block.columns, block.depth),
        function.constant(1, "float32"),
        task.pointers.pointer(0).at(block.left_start, "float32"),
        *ints(given.left_pitch),
        task.pointers.pointer(1).at(block.right_start, "float32"),
        *ints(given.right_pitch),
        function.constant(0, "float32"),  # So what the scratch memory held is not read.
        sums,
        *ints(block.columns),
    )
    operands = task.pointers.at(2, INDEX), pointer("epilogue_numbers")
    span = block.top, block.top + block.rows, block.left, block.left + block.columns
    function.call(pointer("epilogue"), *operands, *span, sums, block.columns)
    return str(module)
