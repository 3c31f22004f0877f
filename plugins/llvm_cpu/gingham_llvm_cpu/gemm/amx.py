"""The micro-kernel for AMX, whose eight registers hold a tile of 32 by 32 sums and its factors.

The registers' shapes are state of the thread. `multiply` sets them where they differ from what it
needs, and each task ends by releasing them, so no other code finds them set or is relied on for it.
"""

from __future__ import annotations

import itertools

from gingham_llvm_cpu.gemm.tiles import UNROLL, Operand, Panels, Prefetches, Sums, Tiles
from gingham_llvm_cpu.ir import INDEX, Function, Value
from gingham_llvm_cpu.system import CACHE_LINE
from gingham_llvm_cpu.units import AMX_STEP

_ROW_BYTES = 64
# The sums are in the first four: those of the upper rows, and then of the lower.
_LEFT_REGISTER, _RIGHT_REGISTER = 4, 6


def multiply(tiles: Tiles, rows: Operand, panels: Panels, sums: Sums, wanted: Prefetches) -> None:
    """The rows are contiguous and evenly spaced."""
    function = rows.start.function
    _configure(function, rows.extent)
    with function.loop(0, panels.columns, tiles.width) as column:
        number = column // tiles.width
        panel, ahead = panels.start.at(number * panels.stride), number * wanted.stride
        place = sums._replace(start=sums.start.at(column, tiles.dtype))
        is_tall, is_wide = rows.extent > AMX_STEP, panels.columns - column > AMX_STEP
        for down, across in itertools.product((1, 2), repeat=2):
            with function.when(is_tall.equals(down - 1) & is_wide.equals(across - 1)):
                fetched = wanted._replace(start=wanted.start.at(ahead))
                _tile(tiles, down, across, rows, panel, place, fetched)


def _configure(function: Function, rows: Value) -> None:
    """Give the registers just so many rows, so that none is read or written past the last."""
    upper = function.least(rows, AMX_STEP)
    lower = function.greatest(rows - AMX_STEP, 1)  # A register without rows may have no width.
    heights: list[Value | int] = [upper, upper, lower, lower, upper, lower, AMX_STEP, AMX_STEP]
    widths = _ROW_BYTES * 0x0001_0001_0001_0001
    packed = sum(function.value(height) << 8 * index for index, height in enumerate(heights))
    fields: list[Value | int] = [1, 0, widths, widths, 0, 0, packed, 0]  # The first is the palette.
    wanted = function.vector([*map(function.value, fields)])
    slot = function.allocate(wanted.type)
    function.call("llvm.x86.sttilecfg", slot)
    with function.when(slot.load(INDEX, 8).differs(wanted).any()):
        slot.store(wanted)
        function.call("llvm.x86.ldtilecfg", slot)


def _tile(
    tiles: Tiles,
    down: int,
    across: int,
    rows: Operand,
    panel: Value,
    sums: Sums,
    wanted: Prefetches,
) -> None:
    """Sum a tile of one or two registers each way."""
    function, row_bytes = panel.function, tiles.width * tiles.itemsize

    def run(name: str, *registers: int, at: tuple[Value | int, ...] = ()) -> None:
        function.call(name, *[function.constant(number, "int8") for number in registers], *at)

    left, stride = rows.start.at(rows.lines[0] + rows.depths[0]), rows.lines[1] - rows.lines[0]
    places = {
        2 * row + column: (
            sums.start.at((sums.stride * row + column) * _ROW_BYTES),
            sums.stride * tiles.itemsize,
        )
        for row, column in itertools.product(range(down), range(across))
    }
    with function.when(sums.adds.equals(0)):
        for register in places:
            run("llvm.x86.tilezero", register)
    with function.when(sums.adds.differs(0)):
        for register, place in places.items():
            run("llvm.x86.tileloadd64", register, at=place)
    with function.loop(0, rows.depth, AMX_STEP) as word:
        table = wanted.table.at(word * (8 // UNROLL))
        for register in places:
            row, column = divmod(register, 2)
            if not column:
                start = left.at(stride * (AMX_STEP * row) + word * tiles.itemsize)
                run("llvm.x86.tileloadd64", _LEFT_REGISTER + row, at=(start, stride))
            if not row:  # With this hint, the panels do not push the rows out of the first cache.
                start = panel.at(word * row_bytes + column * _ROW_BYTES)
                run("llvm.x86.tileloaddt164", _RIGHT_REGISTER + column, at=(start, row_bytes))
            run(tiles.unit.intrinsic, register, _LEFT_REGISTER + row, _RIGHT_REGISTER + column)
            for line in range(0, row_bytes, CACHE_LINE):
                function.prefetch(wanted.start.at(table[register] + line), 2)
    for register, place in places.items():
        run("llvm.x86.tilestored64", register, at=place)
