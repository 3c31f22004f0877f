"""How a contraction is cut into tasks and blocks, and when its weights are packed beforehand."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from gingham import dtypes
from gingham.compiler.lowered import Contract, Dense, strided
from gingham.dtypes import DType
from gingham.ops import Node, views
from gingham_llvm_cpu.ir import ceil_divide
from gingham_llvm_cpu.system import InstructionSet
from gingham_llvm_cpu.tiles import describe_axes, panel_width

MOST_ROWS, MOST_COLUMNS, MOST_DEPTH = 1536, 256, 768
PANELS_BYTES = 256 * 2**10  # Half of the smallest second cache in common use.
_RESULT_BYTES = 512 * 2**10  # Of a block whose sums stay open over several blocks of depth.
_STRIP_ELEMENTS = 1024  # Enough for a call of the epilogue to pay.
_PARALLEL_PRODUCTS = 2**17  # About five microseconds.
_FIRST_CACHE_BYTES = 16 * 2**10


@dataclass(frozen=True)
class PackedContract(Contract):
    """A contraction whose right operand is already `(batch, panel, depth, column)`."""


def in_panels(matrices: Node, instructions: InstructionSet) -> Node:
    """Turn `(batch, depth, column)` into `(batch, panel, depth, column)`."""
    (batch, depth, columns), width = matrices.shape, panel_width(instructions, matrices.dtype)
    panels = ceil_divide(columns, width)
    padded = views.place(matrices, (0, 0, 0), (batch, depth, panels * width))
    return views.transpose(views.reshape(padded, (batch, depth, panels, width)), (0, 2, 1, 3))


def with_packed_right(node: Node, instructions: InstructionSet) -> Node:
    product, (left, right) = node.op, node.inputs
    batch, _, columns, depth = product.sizes
    axes = (*product.batch, *product.depth, *product.columns)
    view = strided(right, [a.extent for a in axes], [a.right for a in axes], product.right_offset)
    packed = Dense()(in_panels(views.reshape(view, (batch, depth, columns)), instructions))
    return PackedContract(**vars(product) | {"right_offset": 0})(left, packed)


class Numbers(NamedTuple):
    """The first numbers of the kernel. The last six say where each group of axes is described."""

    epilogue: Any
    epilogue_numbers: Any
    batches: Any
    rows: Any
    columns: Any
    depth: Any
    parts: Any
    block_rows: Any
    block_columns: Any
    block_depth: Any
    strip_rows: Any
    packs_left: Any
    right_is_packed: Any
    left_batch: Any
    right_batch: Any
    left_rows: Any
    right_columns: Any
    left_depth: Any
    right_depth: Any


def split_k(product: Contract, threads: int) -> int:
    """Split a long sum with a small result, such as a filter's gradient, among the threads."""
    batches, rows, columns, depth = product.sizes
    small = batches * rows * columns <= threads * 2**16 and depth >= 12 * (rows + columns)
    return max(1, min(2 * threads, depth // 1024)) if small and threads > 1 else 1


@functools.lru_cache(1024)
def _blocks(
    sizes: tuple[int, ...],
    gathers: bool,
    packs: bool,
    tile: tuple[int, int],
    itemsize: int,
    threads: int,
) -> tuple[int, int, int]:
    """Return the rows, columns and depth of the blocks for which the slowest thread ends first."""
    (matrices, rows, columns, depth), (height, width) = sizes, tile
    threads = threads if matrices * rows * columns * depth >= _PARALLEL_PRODUCTS else 1
    options = []
    fewest_across = ceil_divide(columns, MOST_COLUMNS)
    panels = ceil_divide(columns, width)
    acrosses = [
        *range(fewest_across, fewest_across + 4 * threads),
        2 * fewest_across,
        4 * fewest_across,
    ]
    for wide in {ceil_divide(panels, across) * width for across in acrosses}:
        room = PANELS_BYTES if packs else PANELS_BYTES // 2  # The next block is on its way.
        deepest = min(MOST_DEPTH, room // (wide * itemsize))
        deep = ceil_divide(depth, ceil_divide(depth, deepest))
        tallest = MOST_ROWS if deep == depth else min(MOST_ROWS, _RESULT_BYTES // (wide * itemsize))
        fewest_down = ceil_divide(rows, tallest - height)
        for down in range(fewest_down, fewest_down + 4 * threads):
            tall = ceil_divide(rows, down)
            tall = ceil_divide(tall, height) * height if tall > 8 * height else tall
            tasks = matrices * ceil_divide(rows, tall) * ceil_divide(columns, wide)
            # In multiply-adds: fetching an element of either operand costs as much as several.
            # Closing and reopening a block's sums costs about sixteen for each.
            fetches = (24 if gathers else 4) * tall + (20 if packs else 4) * wide
            cost = depth * (tall * wide * (1 + 16 / deep) + fetches) + 10_000
            stragglers = 0.1 if threads > 1 else 0  # One thread is always a little behind.
            options.append(((ceil_divide(tasks, threads) + stragglers) * cost, tall, wide, deep))
    return min(options)[1:]


def contraction_numbers(
    product: Contract,
    dtype: DType,
    instructions: InstructionSet,
    threads: int,
    epilogue: tuple[int, int],
) -> tuple[list[int], int]:
    """Return the kernel's numbers, and how many tasks it has."""
    batches, rows, columns, depth = product.sizes
    itemsize, height = dtypes.itemsize(dtype), instructions.tile_rows
    is_packed, matrices = isinstance(product, PackedContract), batches * product.parts
    sizes = (matrices, rows, columns, ceil_divide(depth, product.parts))
    tile = height, panel_width(instructions, dtype)
    # Where each step of depth is in a cache line of its own, a tile's rows are gathered first.
    spans_lines = abs(product.depth[-1].left) * itemsize >= 64
    tall, wide, deep = _blocks(sizes, spans_lines, not is_packed, tile, itemsize, threads)
    packs_left = spans_lines and wide > 2 * tile[1] and deep * 64 > _FIRST_CACHE_BYTES // 2
    strip = height * max(1, _STRIP_ELEMENTS // (height * wide))
    blocks = (tall, wide, deep, strip, packs_left, is_packed)
    numbers = [*epilogue, batches, rows, columns, depth, product.parts, *blocks]
    groups = [
        [(axis.extent, axis.left) for axis in product.batch],
        [(axis.extent, axis.right) for axis in product.batch],
        [(axis.extent, axis.left) for axis in product.rows],
        [(axis.extent, axis.right) for axis in product.columns],
        [(axis.extent, axis.left) for axis in product.depth],
        [(axis.extent, axis.right) for axis in product.depth],
    ]
    described: list[int] = []
    for axes in groups:
        numbers.append(len(Numbers._fields) + len(described))
        described += describe_axes(axes, itemsize)
    return numbers + described, matrices * ceil_divide(rows, tall) * ceil_divide(columns, wide)
