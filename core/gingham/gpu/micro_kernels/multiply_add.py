"""The micro-kernel that every GPU can run: each thread is a worker, with plain multiply-adds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.gpu.costs import Pace
from gingham.gpu.micro_kernels.base import (
    Coordinate,
    MicroKernel,
    Panel,
    Run,
    Spacing,
    Sums,
    Tile,
    Worker,
)
from gingham.gpu.sizes import power_below, rounded_up
from gingham.kernel.builder import Builder
from gingham.kernel.statements import VECTOR
from gingham.kernel.values import Value, call


@dataclass(frozen=True, eq=False)
class MultiplyAdd(MicroKernel):
    """A thread holds sums in blocks of four rows, and reads its factors as vectors."""

    lanes, block_rows, block_columns = 1, VECTOR, 1

    def panel(self, extent: int, depth: int, along_depth: bool) -> Panel:
        if not along_depth:
            return Panel(Spacing(1), Spacing(extent), depth * extent)
        # The padding puts the writes of 32 threads, which transpose a vector each, on 32 banks.
        pitch, skew = rounded_up(extent, 16) + VECTOR, {8: 0, 16: 8}.get(depth, 4)
        return Panel(Spacing(1), Spacing(pitch, skew), depth * pitch + depth // VECTOR * skew)

    def two_way_panel(self, extent: int, depth: int) -> Panel:
        # Neighbouring threads are four rows apart, and the skew puts them on different banks.
        return Panel(Spacing(depth, VECTOR), Spacing(1), extent * depth + extent)

    def rows(self, tile: Tile, worker: Worker) -> list[Coordinate]:
        runs = _runs(tile.rows, tile.down, worker.down)
        return [run.first.moved(row) for run in runs for row in range(run.width)]

    def columns(self, tile: Tile, worker: Worker) -> list[Run]:
        return list(_runs(tile.columns, tile.across, worker.across))

    def multiply(
        self, code: Builder, tile: Tile, dtype: DType, worker: Worker, sums: Sums, *panels: Panel
    ) -> None:
        (left, right), steps = panels, tile.depth // tile.slices
        together = VECTOR if left.along_depth or right.along_depth else 1
        # Two vectors of depth are enough to keep loads ahead, where a step holds four times more.
        unroll = steps if together == 1 else 2
        rows = list(_runs(tile.rows, tile.down, worker.down))
        with code.loop(0, steps, together, unroll) as step:
            depth = Coordinate(worker.slice * steps + step)
            lefts = _factors(code, left, rows, depth, together)
            rights = _factors(code, right, self.columns(tile, worker), depth, together)
            for column_of_left, row_of_right in zip(lefts, rights, strict=True):
                for factor, totals in zip(column_of_left, sums, strict=True):
                    for other, total in zip(row_of_right, totals, strict=True):
                        code.assign(total, call("fma", factor, other, total))


def _runs(extent: int, workers: int, place: Value) -> Iterator[Run]:
    """Deal rows or columns out to the workers, in vectors that are as wide as can be."""
    first, count = 0, extent // workers
    while first < count:
        width = min(VECTOR, power_below(count - first))
        yield Run(Coordinate(place * width, first * workers), width)
        first += width


def _factors(
    code: Builder, panel: Panel, runs: list[Run], depth: Coordinate, steps: int
) -> list[list[Value]]:
    """Return a thread's factors at each of some steps of depth."""
    if panel.along_depth:
        lines = [
            code.load_vector(panel.array, panel.at(run.first.moved(own), depth), steps)
            for run in runs
            for own in range(run.width)
        ]
        return [list(step) for step in zip(*lines, strict=True)]
    return [
        [
            factor
            for first, width in runs
            for factor in code.load_vector(panel.array, panel.at(first, depth.moved(step)), width)
        ]
        for step in range(steps)
    ]


MULTIPLY_ADD = MultiplyAdd(
    dtypes.FLOATS,
    Pace(150, busy_threads=288),
    tiles=(
        Tile(128, 128, 8, 16, 16),
        Tile(128, 128, 16, 16, 8),
        Tile(128, 64, 16, 16, 8),
        Tile(64, 128, 16, 8, 16),
        Tile(128, 32, 16, 16, 8),
        Tile(32, 128, 16, 8, 16),
        Tile(128, 16, 16, 32, 4),
        Tile(256, 16, 16, 32, 4),
        Tile(64, 64, 16, 8, 8, 2),
        Tile(64, 64, 32, 8, 16, 2),
        Tile(64, 32, 32, 16, 8, 2),
        Tile(32, 64, 32, 8, 16, 2),
        Tile(32, 32, 64, 8, 8, 4),
        Tile(32, 16, 64, 8, 4, 8),
        Tile(16, 32, 64, 4, 8, 8),
        Tile(16, 16, 128, 4, 4, 16),
        Tile(32, 32, 16, 8, 8),
        Tile(16, 16, 32, 4, 4, 4),
    ),
    attention_tiles=(
        Tile(64, 32, 0, 16, 8),
        Tile(32, 32, 0, 8, 8),
        Tile(32, 16, 0, 8, 8),
        Tile(16, 16, 0, 4, 16),
    ),
)

_LIGHT_TILES = (
    Tile(128, 64, 8, 16, 16),
    Tile(64, 128, 8, 16, 16),
    Tile(64, 64, 16, 16, 16),
    Tile(64, 64, 8, 16, 16),
    Tile(128, 32, 16, 32, 8),
    Tile(32, 128, 16, 8, 32),
    Tile(128, 16, 16, 32, 8),
    Tile(64, 32, 16, 16, 16),
    Tile(32, 64, 16, 8, 32),
    Tile(32, 32, 32, 8, 16, 2),
    Tile(16, 16, 64, 4, 8, 8),
)

LIGHT_MULTIPLY_ADD = replace(
    MULTIPLY_ADD,
    tiles=_LIGHT_TILES,
    attention_tiles=(Tile(32, 16, 0, 8, 16),),
)
"""For GPUs with fewer registers than NVIDIA's: many threads, each with little to hold.

Two waves share a SIMD of AMD's GCN only if each has at most 128 registers, and 128 bytes of local
memory for each thread. Its GEMMs keep to both.
"""

EVERY_TILE = MULTIPLY_ADD.tiles + _LIGHT_TILES + (Tile(128, 128, 16, 16, 16),)


def staged_like(own: MicroKernel, tiles: Iterable[Tile]) -> tuple[Tile, ...]:
    """Return some tiles, with as many stages as a device's own have."""
    return tuple([tile._replace(stages=own.tiles[0].stages) for tile in tiles])


NARROW = MultiplyAdd(
    MULTIPLY_ADD.takes,
    MULTIPLY_ADD.pace,
    (Tile(16, 16, 8, 4, 4), Tile(8, 8, 8, 2, 2), Tile(4, 4, 4, 1, 1)),
)
"""For groups of fewer than 64 threads, which only a few drivers insist on."""
