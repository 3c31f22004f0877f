"""The inner product of contractions on Apple silicon: 8 by 8 matrices that a SIMD group holds."""

from __future__ import annotations

from dataclasses import dataclass

from gingham.dtypes import HALVES, DType
from gingham.gpu.inner import InnerProduct, Pace, Panel, Tile, Worker
from gingham.gpu.writer import VECTOR, Writer, linear

_SIDE = 8


@dataclass(frozen=True)
class SimdgroupMatrices(InnerProduct):
    """Half floats are staged as float32, since all operands of a product have one type.

    A panel keeps the orientation of its operand, and `simdgroup_load` transposes where it must.
    """

    takes: tuple[DType, ...] = ("float32", *HALVES)

    lanes, block_rows, block_columns = 32, _SIDE, _SIDE
    # Not measured. These are the figures of plain multiply-adds, whose arithmetic units it shares.
    pace = Pace(128, fetched_bytes_per_cycle=52)
    tiles = (
        Tile(64, 64, 16, 2, 2),
        Tile(64, 32, 16, 2, 2),
        Tile(32, 64, 16, 2, 2),
        Tile(128, 16, 16, 4, 1),
        Tile(16, 128, 16, 1, 4),
        Tile(32, 32, 32, 2, 2),
        Tile(16, 16, 64, 1, 1, 4),
    )

    def panel(self, extent: int, depth: int, along_depth: bool) -> Panel:
        # The padding keeps the lines of a matrix on different banks.
        if along_depth:
            return Panel(depth + VECTOR, 1, extent * (depth + VECTOR))
        return Panel(1, extent + VECTOR, depth * (extent + VECTOR))

    def declare(self, writer: Writer, tile: Tile, dtype: DType) -> None:
        for band in _bands(tile):
            zeros = [f"{name} = simdgroup_float8x8(0.0f)" for name in _sums(tile, band)]
            writer.line(f"simdgroup_float8x8 {', '.join(zeros)};")

    def multiply(
        self, writer: Writer, tile: Tile, dtype: DType, worker: Worker, left: Panel, right: Panel
    ) -> None:
        share = tile.depth // tile.slices

        def factors(panel: Panel, extent: int, workers: int, place: str, flip: bool) -> list[str]:
            own, deep = panel.own_stride, panel.depth_stride
            terms = [(worker.slice, share * deep), (step, deep), (place, _SIDE * own)]
            layout = f"{max(own, deep)}, ulong2(0, 0), {'true' if flip else 'false'}"
            names = []
            for start in range(0, extent, workers * _SIDE):
                name, at = writer.name("factor"), linear(terms, start * own)
                writer.line(f"simdgroup_float8x8 {name};")
                writer.line(f"simdgroup_load({name}, {panel.pointer} + ({at}), {layout});")
                names.append(name)
            return names

        with writer.loop(0, share, _SIDE, unroll=share // _SIDE) as step:
            lefts = factors(left, tile.rows, tile.down, worker.down, left.own_stride == 1)
            rights = factors(right, tile.columns, tile.across, worker.across, right.own_stride != 1)
            for band, factor in enumerate(lefts):
                for total, other in zip(_sums(tile, band), rights, strict=True):
                    writer.line(
                        f"simdgroup_multiply_accumulate({total}, {factor}, {other}, {total});"
                    )

    def spill(
        self, writer: Writer, tile: Tile, dtype: DType, worker: Worker, band: int, to: Panel
    ) -> None:
        terms = [(worker.down, _SIDE * to.own_stride), (worker.across, _SIDE)]
        for block, total in enumerate(_sums(tile, band)):
            at = linear(terms, block * tile.across * _SIDE)
            writer.line(f"simdgroup_store({total}, {to.pointer} + ({at}), {to.own_stride});")


def _bands(tile: Tile) -> range:
    return range(tile.rows // (tile.down * _SIDE))


def _sums(tile: Tile, band: int) -> list[str]:
    return [f"sum_{band}_{block}" for block in range(tile.columns // (tile.across * _SIDE))]
