"""The micro-kernel of Apple silicon: 8 by 8 matrices that a SIMD group holds."""

from __future__ import annotations

from dataclasses import dataclass

from gingham.plugin.gpu import (
    Coordinate,
    MicroKernel,
    Pace,
    Panel,
    Run,
    Spacing,
    Sums,
    Tile,
    Worker,
)
from gingham.plugin.kernel import Array, Builder, Value, Variable

_SIDE = 8
_PADDING = 4  # It keeps the lines of a matrix on different banks.
_MATRIX = "simdgroup_float8x8"
_MEET = "simdgroup_barrier(mem_flags::mem_threadgroup);"


@dataclass(frozen=True, eq=False)
class SimdgroupMatrices(MicroKernel):
    """Half floats are staged as float32, since all operands of a product have one type.

    A panel keeps the orientation of its operand, and `simdgroup_load` transposes where it must.
    MSL does not say which lane holds which element, so each of its sums is a whole matrix.
    """

    lanes, block_rows, block_columns = 32, _SIDE, _SIDE

    def panel(self, extent: int, depth: int, along_depth: bool) -> Panel:
        if along_depth:
            return Panel(Spacing(depth + _PADDING), Spacing(1), extent * (depth + _PADDING))
        return Panel(Spacing(1), Spacing(extent + _PADDING), depth * (extent + _PADDING))

    def zeros(self, code: Builder, tile: Tile, dtype: str, worker: Worker) -> Sums:
        def zero() -> Variable:
            total = code.variable(_MATRIX, None, "sum")
            code.intrinsic(f"$0 = {_MATRIX}(0.0f);", total)
            return total

        blocks = range(tile.columns // (tile.across * _SIDE))
        return [[zero() for _ in blocks] for _ in range(tile.rows // (tile.down * _SIDE))]

    def multiply(
        self, code: Builder, tile: Tile, dtype: str, worker: Worker, sums: Sums, *panels: Panel
    ) -> None:
        (left, right), span = panels, tile.depth // tile.slices

        def factor(panel: Panel, block: Value, depth: Value, is_flipped: bool) -> Variable:
            own, deep = panel.own.stride, panel.depth.stride
            matrix, flip = code.variable(_MATRIX, None, "factor"), str(is_flipped).lower()
            text = f"simdgroup_load($0, $1, {max(own, deep)}, ulong2(0, 0), {flip});"
            code.intrinsic(text, matrix, panel.array + (block * (_SIDE * own) + depth * deep))
            return matrix

        with code.loop(0, span, _SIDE, unroll=span // _SIDE) as step:
            depth = worker.slice * span + step
            rights = [
                factor(right, worker.across + block * tile.across, depth, right.along_depth)
                for block in range(len(sums[0]))
            ]
            for band, totals in enumerate(sums):
                rows = factor(left, worker.down + band * tile.down, depth, not left.along_depth)
                for total, columns in zip(totals, rights, strict=True):
                    text = "simdgroup_multiply_accumulate($0, $1, $2, $0);"
                    code.intrinsic(text, total, rows, columns)

    def spill(
        self,
        code: Builder,
        tile: Tile,
        worker: Worker,
        sums: Sums,
        band: int,
        to: Array,
        pitch: int,
    ) -> None:
        for block, total in enumerate(sums[band]):
            at = (worker.down * pitch + worker.across + block * tile.across) * _SIDE
            code.intrinsic(f"simdgroup_store($0, $1, {pitch});", total, to + at)


@dataclass(frozen=True, eq=False)
class DealtMatrices(SimdgroupMatrices):
    """For attention, which works on single scores: each product is dealt out through local memory.

    A lane takes two neighbours in one row of each matrix.
    """

    lanes_across, scratch_bytes = 4, 4 * _SIDE * _SIDE

    def rows(self, tile: Tile, worker: Worker) -> list[Coordinate]:
        place = worker.down * _SIDE + worker.lane // 4
        return [Coordinate(place, band) for band in range(0, tile.rows, tile.down * _SIDE)]

    def columns(self, tile: Tile, worker: Worker) -> list[Run]:
        place = worker.lane % 4 * 2
        return [Run(Coordinate(place, block), 2) for block in range(0, tile.columns, _SIDE)]

    def zeros(self, code: Builder, tile: Tile, dtype: str, worker: Worker) -> Sums:
        return MicroKernel.zeros(self, code, tile, dtype, worker)

    def multiply(
        self, code: Builder, tile: Tile, dtype: str, worker: Worker, sums: Sums, *panels: Panel
    ) -> None:
        matrices = super().zeros(code, tile, dtype, worker)
        super().multiply(code, tile, dtype, worker, matrices, *panels)
        own = code.local("float32", tile.workers * _SIDE**2) + worker.down * _SIDE**2
        for band, totals in zip(matrices, sums, strict=True):
            for block, matrix in enumerate(band):
                code.intrinsic(f"simdgroup_store($0, $1, {_SIDE}); {_MEET}", matrix, own)
                pair = code.load_vector(own, worker.lane * 2, 2)
                code.intrinsic(_MEET)
                for total, term in zip(totals[2 * block :], pair, strict=False):
                    code.assign(total, total + term)


SIMDGROUP_MATRICES = SimdgroupMatrices(
    ("float32", "float16", "bfloat16"),
    # Not measured. These are the figures of plain multiply-adds, whose arithmetic units it shares.
    Pace(128, fetched_bytes_per_cycle=52),
    tiles=(
        Tile(64, 64, 16, 2, 2),
        Tile(64, 32, 16, 2, 2),
        Tile(32, 64, 16, 2, 2),
        Tile(128, 16, 16, 4, 1),
        Tile(16, 128, 16, 1, 4),
        Tile(32, 32, 32, 2, 2),
        Tile(16, 16, 64, 1, 1, 4),
    ),
)
DEALT_MATRICES = DealtMatrices(
    SIMDGROUP_MATRICES.takes,
    SIMDGROUP_MATRICES.pace,
    tiles=(),
    attention_tiles=(Tile(32, 32, 0, 4, 1), Tile(32, 16, 0, 4, 1), Tile(16, 16, 0, 2, 1)),
)
