"""The routines that find an operand's offsets, and copy it into panels."""

from __future__ import annotations

from collections.abc import Sequence

from gingham_llvm_cpu.body import first_lanes, load
from gingham_llvm_cpu.gemm.tiles import OPERAND, Operand, Tiles
from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Value, ceil_divide
from gingham_llvm_cpu.shuffles import transposed
from gingham_llvm_cpu.system import CACHE_LINE

_PACKED_TOGETHER = 8  # Steps of depth packed side by side: as many streams as prefetchers follow.


def describe_axes(axes: Sequence[tuple[int, int]], itemsize: int) -> list[int]:
    """Return extents and strides as `offsets` reads them: a count, then pairs, innermost first."""
    axes = axes or [(1, 0)]
    return [len(axes), *[n for extent, stride in axes[::-1] for n in (extent, stride * itemsize)]]


def write_offsets(tiles: Tiles) -> Function:
    """`offsets(axes, start, count, table)` writes the offsets of some flat indices."""
    function = tiles.module.function("offsets", POINTER, INDEX, INDEX, POINTER)
    axes, start, count, table = function.arguments
    extent, stride, done = axes[1], axes[2], function.variable(0)
    with function.repeat(lambda: done.get() < count):
        flat = start + done.get()
        inner = flat % extent
        rest, offset = function.variable(flat // extent), function.variable(inner * stride)
        with function.loop(1, axes[0]) as axis:
            offset.set(offset.get() + rest.get() % axes[2 * axis + 1] * axes[2 * axis + 2])
            rest.set(rest.get() // axes[2 * axis + 1])
        run = function.least(count - done.get(), extent - inner)
        # This writes up to three entries too many, which the next run or the slack takes.
        entries = function.variable(
            offset.get() + function.constant([0, 1, 2, 3], INDEX, 4) * stride
        )
        with function.loop(0, run, 4) as index:
            table.at(done.get() + index, INDEX).store(entries.get())
            entries.set(entries.get() + 4 * stride)
        done.set(done.get() + run)
    return function


def _are_neighbours(tiles: Tiles, table: Value, count: int, used: Value | None = None) -> Value:
    function = table.function
    expected = table[0] + function.constant(
        [*range(0, count * tiles.itemsize, tiles.itemsize)], INDEX, count
    )
    differs = table.load(INDEX, count).differs(expected)
    if used is not None:
        differs = differs & first_lanes(used, count)
    return ~differs.any()


def write_pack_left(tiles: Tiles) -> Function:
    """Takes an `Operand` of rows, the first panel's place, and the bytes between panels.

    A panel is a tile's height of rows, depth by depth.
    """
    function = tiles.module.function("pack_left", *OPERAND, POINTER, INDEX)
    source, rows, count, depths, length, packed, panel_stride = function.arguments
    height, dtype = tiles.height, tiles.dtype
    with function.loop(0, length, _PACKED_TOGETHER) as first:
        last = function.least(first + _PACKED_TOGETHER, length)
        _prefetch_across(tiles, Operand(source, rows, count, depths, length), last)
        with function.loop(0, ceil_divide(count, height)) as number:
            top, panel = number * height, packed.at(number * panel_stride)
            is_dense = (top + height <= count) & _are_neighbours(tiles, rows.at(top, INDEX), height)
            with function.when(is_dense):
                start = source.at(rows[top])
                with function.loop(first, last) as k:
                    panel.at(k * height, dtype).store(start.at(depths[k]).load(dtype, height))
            with function.when(~is_dense), function.loop(0, height) as row:
                start = source.at(rows[function.least(top + row, count - 1)])
                with function.loop(first, last) as k:
                    panel.at(k * height + row, dtype).store(start.at(depths[k]).load(dtype))
    return function


def _prefetch_across(tiles: Tiles, operand: Operand, first: Value) -> None:
    """Ask for the steps of depth that will be packed next, whose lines lie side by side."""
    function = first.function
    with function.loop(first, function.least(first + _PACKED_TOGETHER, operand.depth)) as k:
        start = operand.start.at(operand.depths[k])
        with function.loop(0, operand.extent, CACHE_LINE // tiles.itemsize) as line:
            function.prefetch(start.at(operand.lines[line]), 3)
        function.prefetch(start.at(operand.lines[operand.extent - 1]), 3)


def write_pack_right(tiles: Tiles) -> Function:
    """Takes an `Operand` of columns, the first panel's place, and the bytes between panels.

    A panel is a tile's width of columns, depth by depth. Past the last column, its lanes hold
    harmless values, whose products are never used.
    """
    function = tiles.module.function("pack_right", *OPERAND, POINTER, INDEX)
    source, columns, count, depths, length, packed, panel_stride = function.arguments
    width, dtype = tiles.width, tiles.dtype
    dense = function.variable(0)  # How many of the first columns are whole panels in memory.

    def next_is_dense() -> Value:
        table = columns.at(dense.get(), INDEX)
        return (dense.get() + width <= count) & _are_neighbours(tiles, table, width)

    def place(column: Value) -> Value:
        return packed.at(column // width * panel_stride).at(column % width, dtype)

    with function.repeat(next_is_dense):
        dense.set(dense.get() + width)
    with function.loop(0, length, _PACKED_TOGETHER) as first:
        last = function.least(first + _PACKED_TOGETHER, length)
        with function.loop(0, dense.get(), width) as column:
            start, panel = source.at(columns[column]), place(column)
            with function.loop(first, last) as k:
                panel.at(k * width, dtype).store(start.at(depths[k]).load(dtype, width))
    with function.loop(dense.get(), count, tiles.lanes) as column:
        used = function.least(count - column, tiles.lanes)
        vector = Operand(source, columns.at(column, INDEX), used, depths, length)
        _pack_vector(tiles, vector, place(column))
    return function


def _pack_vector(tiles: Tiles, columns: Operand, panel: Value) -> None:
    """Pack up to a vector of columns: along them, across them, or one element at a time."""
    source, table, used, depths, length = columns
    function, lanes, width, dtype = source.function, tiles.lanes, tiles.width, tiles.dtype
    done = function.variable(0)
    with function.when(_are_neighbours(tiles, table, lanes, used)):
        first, mask = source.at(table[0]), first_lanes(used, lanes)
        with function.loop(0, length) as k:
            panel.at(k * width, dtype).store(load(first.at(depths[k]), dtype, lanes, mask))
        done.set(length)
    starts = [source.at(table[function.least(used - 1, lane)]) for lane in range(lanes)]
    with function.repeat(lambda: done.get() < length):
        k = done.get()
        depth, row = depths[k], panel.at(k * width, dtype)
        if lanes >= 4:
            with function.when((k + 4 <= length) & _are_neighbours(tiles, depths.at(k, INDEX), 4)):
                blocks = [start.at(depth).load(dtype, 4) for start in starts]
                for index, vector in enumerate(transposed(blocks)):
                    row.at(index * width, dtype).store(vector)
                done.set(k + 4)
        with function.when(done.get().equals(k)):
            for lane, start in enumerate(starts):
                row.at(lane, dtype).store(start.at(depth).load(dtype))
            done.set(k + 1)
