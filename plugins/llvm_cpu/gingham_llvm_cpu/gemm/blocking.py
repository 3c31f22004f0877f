"""How a GEMM is cut into tasks and blocks, and when its weights are packed beforehand."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple, SupportsIndex

from gingham.plugin import DType, Node, dtypes, nodes
from gingham.plugin.compiler import Contract, Dense, strided
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.forms import Stream
from gingham_llvm_cpu.gemm.packing import describe_axes
from gingham_llvm_cpu.gemm.tiles import UNROLL, panel_width
from gingham_llvm_cpu.ir import ceil_divide
from gingham_llvm_cpu.system import CACHE_LINE, InstructionSet

# The largest blocks, for which the kernel sets scratch memory aside. Past these sizes, what a block
# spends on fetching and packing is already under 2% of its work.
MOST_ROWS, MOST_COLUMNS, MOST_DEPTH = 1536, 256, 768
_PAGE = 4096  # Addresses this far apart fall in one set of the first cache.
MOST_STREAMS = 8  # More would not fit among the prefetches of a block of ordinary depth.


@dataclass(frozen=True)
class PackedContract(Contract):
    """A contraction whose right operand is already `(batch, panel, depth, column)`."""


def in_panels(matrices: Node, instructions: InstructionSet) -> Node:
    """Turn `(batch, depth, column)` into `(batch, panel, depth, column)`."""
    (batch, depth, columns), width = matrices.shape, panel_width(instructions, matrices.dtype)
    panels = ceil_divide(columns, width)
    padded = nodes.place(matrices, (0, 0, 0), (batch, depth, panels * width))
    return nodes.transpose(nodes.reshape(padded, (batch, depth, panels, width)), (0, 2, 1, 3))


def with_packed_right(node: Node, instructions: InstructionSet) -> Node:
    product, (left, right) = node.op, node.inputs
    batch, _, columns, depth = product.sizes
    axes = (*product.batch, *product.depth, *product.columns)
    view = strided(right, [a.extent for a in axes], [a.right for a in axes], product.right_offset)
    packed = Dense()(in_panels(nodes.reshape(view, (batch, depth, columns)), instructions))
    return PackedContract(**vars(product) | {"right_offset": 0})(left, packed)


class Numbers(NamedTuple):
    """The first numbers of the kernel. From `streams` on, each says where a list begins."""

    epilogue: Any
    epilogue_numbers: Any
    prologue: Any
    prologue_numbers: Any
    inputs: Any
    batches: Any
    rows: Any
    columns: Any
    depth: Any
    parts: Any
    block_rows: Any
    block_columns: Any
    block_depth: Any
    threads: Any
    pieces: Any  # Of each thread's last block.
    strip_rows: Any  # For each call of the epilogue.
    packed_rows: Any  # Of the left operand, at a time. With 0, it is read where it is.
    right_is_packed: Any
    long_tile: Any  # The address of the micro-kernel for long rows, or 0 if these are not.
    long_row_bytes: Any  # From one long row to the next, or 0 if they are not to be prefetched.
    prefetches_left: Any
    prefetches_right: Any
    streams: Any
    left_batch: Any
    right_batch: Any
    left_rows: Any
    right_columns: Any
    left_depth: Any
    right_depth: Any


class Prologue(NamedTuple):
    """A function that fills the right operand's panels, in place of the plain packing.

    It takes the kernel's pointers, its own numbers, the first step of depth and how many, the first
    column and how many, the first panel's place, and the bytes between panels.
    """

    address: SupportsIndex = 0
    numbers: SupportsIndex = 0
    inputs: int = 2  # How many of the kernel's pointers come before the epilogue's.


_PLAIN_PACKING = Prologue()


class _Problem(NamedTuple):
    """All that the choice of blocks depends on."""

    matrices: int
    rows: int
    columns: int
    depth: int
    dtype: DType
    left_is_transposed: bool  # Each step of depth is in a cache line of its own.
    left_is_contiguous: bool
    right_is_packed: bool


class _Block(NamedTuple):
    rows: int
    columns: int
    depth: int


def split_k(product: Contract, costs: Costs) -> int:
    """Split a long sum with a small result, such as a filter's gradient, among the threads."""
    batches, rows, columns, depth = product.sizes
    is_small = batches * rows * columns <= costs.threads * costs.split_k_results
    if costs.threads == 1 or not is_small or depth < costs.split_k_ratio * (rows + columns):
        return 1
    return max(1, min(2 * costs.threads, depth // costs.split_k_depth))


def _task_count(problem: _Problem, block: _Block) -> int:
    down, across = (
        ceil_divide(problem.rows, block.rows),
        ceil_divide(problem.columns, block.columns),
    )
    return problem.matrices * down * across


def _is_long(problem: _Problem, block: _Block, costs: Costs) -> bool:
    """Long rows are contiguous, and meet packed weights in deep blocks."""
    is_large = block.depth >= costs.long_depth and block.rows >= costs.fewest_long_rows
    return is_large and problem.left_is_contiguous and problem.right_is_packed


def _candidates(problem: _Problem, costs: Costs) -> Iterator[_Block]:
    """Yield blocks that fit the caches, from the largest to some that give each thread several."""
    height, width = costs.instructions.tile_rows, panel_width(costs.instructions, problem.dtype)
    itemsize, panels = dtypes.itemsize(problem.dtype), ceil_divide(problem.columns, width)
    room = costs.prepacked_panels_bytes if problem.right_is_packed else costs.panels_bytes
    for across in range(1, min(panels, MOST_COLUMNS // width) + 1):
        if across != ceil_divide(panels, ceil_divide(panels, across)):
            continue  # A narrower block gives as many tasks, and more even ones.
        wide = across * width
        deepest = min(MOST_DEPTH, room // (wide * itemsize))
        deep = ceil_divide(problem.depth, ceil_divide(problem.depth, deepest))
        open_rows = costs.open_sums_bytes // (wide * itemsize)
        tallest = MOST_ROWS if deep == problem.depth else min(MOST_ROWS, open_rows)
        fewest_down = ceil_divide(problem.rows, tallest - height)
        beside = problem.matrices * ceil_divide(problem.columns, wide)
        more = min(costs.tasks_per_thread * costs.threads // beside, problem.rows // height)
        for down in range(fewest_down, fewest_down + more + 2):
            tall = ceil_divide(problem.rows, down)
            # Rounding up to whole tiles would leave the last of some short blocks far shorter.
            yield _Block(
                ceil_divide(tall, height) * height if tall > 8 * height else tall, wide, deep
            )


@functools.lru_cache(1024)
def _best_block(problem: _Problem, costs: Costs) -> _Block:
    """Return the block with which the slowest thread ends first."""
    per_cycle = costs.multiply_adds(problem.dtype)
    left = costs.pack_left_cycles if problem.left_is_transposed else costs.fetch_left_cycles
    right = costs.fetch_right_cycles if problem.right_is_packed else costs.pack_right_cycles
    row_elements = problem.matrices * problem.rows * (problem.depth + problem.columns)

    def cycles(block: _Block) -> float:
        tall, wide, deep = block
        height = costs.instructions.tile_rows
        products = max(tall, height - 2) * wide * (1 + costs.tile_steps / deep) / per_cycle
        calls = ceil_divide(tall, height) * costs.row_of_tiles_cycles / deep
        rows = tall * (costs.fetch_long_cycles if _is_long(problem, block, costs) else left)
        each = problem.depth * (products + calls + rows + right * wide) + costs.block_cycles
        first = wide * deep * costs.first_block_cycles * problem.right_is_packed
        # The kernels before and after give each thread some rows, which stay in its cache.
        kept = min(1, problem.matrices * ceil_divide(problem.rows, tall) / costs.threads)
        exchange = (1 - kept) * row_elements / costs.threads * costs.exchange_cycles
        return first + exchange + costs.finish_cycles(_task_count(problem, block), each)

    return min(_candidates(problem, costs), key=cycles)


def _pieces(problem: _Problem, block: _Block, costs: Costs) -> int:
    """Return how many tasks share the rows of each thread's last block.

    Unless the weights are packed, each piece would pack them anew, and nothing is gained.
    """
    if not (problem.right_is_packed and 1 < costs.threads <= _task_count(problem, block)):
        return 1
    shortest = (problem.rows - 1) % block.rows + 1
    return max(1, min(costs.most_pieces, shortest // costs.piece_rows))


def _problem(product: Contract, dtype: DType) -> _Problem:
    batches, rows, columns, depth = product.sizes
    sizes = batches * product.parts, rows, columns, ceil_divide(depth, product.parts)
    is_transposed = abs(product.depth[-1].left) * dtypes.itemsize(dtype) >= CACHE_LINE
    is_contiguous = [axis.left for axis in product.depth] == [1]
    return _Problem(
        *sizes, dtype, is_transposed, is_contiguous, isinstance(product, PackedContract)
    )


def has_long_rows(product: Contract, dtype: DType, costs: Costs) -> bool:
    problem = _problem(product, dtype)
    return _is_long(problem, _best_block(problem, costs), costs)


def gemm_numbers(
    product: Contract,
    dtype: DType,
    costs: Costs,
    epilogue: Sequence[SupportsIndex],
    streams: Sequence[Stream],
    prologue: Prologue = _PLAIN_PACKING,
    long_tile: SupportsIndex = 0,
) -> tuple[list[SupportsIndex], int]:
    """Return the kernel's numbers, and how many tasks it has."""
    batches, rows, columns, depth = product.sizes
    itemsize, height = dtypes.itemsize(dtype), costs.instructions.tile_rows
    problem = _problem(product, dtype)
    block, is_transposed = _best_block(problem, costs), problem.left_is_transposed

    def is_far(elements: int) -> bool:
        return batches * elements * itemsize > costs.threads * costs.panels_bytes

    # Packing pays if several panels use the rows, and their lines would crowd the first cache. A
    # stride that is a power of two leaves them few of its sets.
    crowding = max(CACHE_LINE, math.gcd(product.depth[-1].left * itemsize, _PAGE))
    packs_left = (
        is_transposed
        and block.columns > 2 * panel_width(costs.instructions, dtype)
        and block.depth * crowding > costs.first_cache_bytes // 4
    )
    # In a narrow block, listing the next rows takes longer than waiting for them.
    is_wide = block.columns >= 2 * UNROLL * height
    has_turns = block.depth >= 2 * UNROLL * height  # A shallow one has too few to fetch them in.
    row_bytes = product.rows[-1].left * itemsize if product.rows else 0
    pieces = _pieces(problem, block, costs)
    numbers = [
        *(*epilogue, *prologue, batches, rows, columns, depth, product.parts, *block),
        costs.threads,
        pieces,
        height * max(1, costs.strip_elements // (height * block.columns)),
        costs.packed_tiles * height if packs_left else 0,
        problem.right_is_packed,
        long_tile,
        # Rows that are pages apart would evict those above from their one set of the first cache.
        row_bytes if row_bytes % _PAGE else 0,
        not long_tile and is_wide and has_turns and not is_transposed and is_far(rows * depth),
        is_far(columns * depth) and not prologue.address,
    ]
    streams = streams[:MOST_STREAMS] if has_turns and is_far(rows * columns * len(streams)) else []
    groups = [
        [(axis.extent, axis.left) for axis in product.batch],
        [(axis.extent, axis.right) for axis in product.batch],
        [(axis.extent, axis.left) for axis in product.rows],
        [(axis.extent, axis.right) for axis in product.columns],
        [(axis.extent, axis.left) for axis in product.depth],
        [(axis.extent, axis.right) for axis in product.depth],
    ]
    lists = [[len(streams), *chain(*streams)], *[describe_axes(axes, itemsize) for axes in groups]]
    starts = accumulate(map(len, lists[:-1]), initial=len(Numbers._fields))
    tasks = _task_count(problem, block) + costs.threads * (pieces - 1)
    return [*numbers, *starts, *chain(*lists)], tasks
