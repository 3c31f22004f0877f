"""Choose a contraction's tile, and how many groups share its depth, by estimating the cycles."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gingham import dtypes
from gingham.compiler.kernels import Anchored
from gingham.compiler.lowered import Contract
from gingham.dtypes import DType
from gingham.gpu.inner import InnerProduct, MultiplyAdd, Panel, Tile
from gingham.gpu.traits import GpuTraits
from gingham.gpu.writer import VECTOR, ceiling
from gingham.ops.reductions import accumulator

# For groups of fewer than 64 threads, which only a few drivers insist on.
_NARROW_TILES = (Tile(16, 16, 8, 4, 4), Tile(8, 8, 8, 2, 2), Tile(4, 4, 4, 1, 1))

# In cycles of an H100. Other GPUs have similar proportions.
_LAUNCH_CYCLES = 9000  # Of the kernel that adds up the parts,
_SUMS_PER_CYCLE = 2.7  # and the rate of one unit in it.
_REGISTERS = 2**16
_MOST_PARTS = 1024
_SHORT_DEPTH = 1024  # Cutting less gains little, and keeps a loop from running in one launch.


class Problem(NamedTuple):
    """What a contraction's tile depends on."""

    batch: int
    rows: int
    columns: int
    depth: int
    parts: int
    dtype: DType

    @classmethod
    def of(cls, kernel: Anchored) -> Problem:
        assert isinstance(kernel.op, Contract)
        batch, rows, columns, depth = kernel.op.sizes
        return cls(batch, rows, columns, depth, kernel.op.parts, kernel.input_dtypes[0])


@dataclass(frozen=True)
class Tiling:
    inner: InnerProduct
    tile: Tile
    dtype: DType
    stages: int = 2
    """With two copies of the panels, one is filled while the other is read."""

    @property
    def threads(self) -> int:
        return self.tile.workers * self.inner.lanes

    @property
    def sums(self) -> int:
        """The registers that a thread's sums take."""
        words = dtypes.itemsize(accumulator(self.dtype)) // 4
        return words * self.tile.rows * self.tile.columns * self.tile.slices // self.threads

    @property
    def band_rows(self) -> int:
        return self.tile.down * self.inner.block_rows

    def trimmed(self, rows: int, columns: int) -> Tiling:
        """Return the tiling with the smallest tile of which as many cover the results."""

        def least(size: int, extent: int, unit: int) -> int:
            return ceiling(size, ceiling(size, extent) * unit) * unit

        unit = max(VECTOR, self.tile.across * self.inner.block_columns)
        tile = self.tile._replace(
            rows=least(rows, self.tile.rows, self.band_rows),
            columns=least(columns, self.tile.columns, unit),
        )
        return self if tile == self.tile else replace(self, tile=tile)

    def results(self, bands: int) -> Panel:
        """Lay out one slice's sums for some bands. The padding keeps rows on different banks."""
        pitch = self.tile.columns | 2 * VECTOR * (self.inner.lanes > 1)
        return Panel(pitch, 1, bands * self.band_rows * pitch)

    @property
    def band_bytes(self) -> int:
        return self.results(1).size * self.tile.slices * dtypes.itemsize(accumulator(self.dtype))

    @functools.cached_property
    def local_bytes(self) -> int:
        """The most that it needs, whichever way the operands lie."""
        staged = sum(
            max(self.inner.panel(extent, self.tile.depth, way).size for way in (False, True))
            for extent in self.tile[:2]
        )
        itemsize = dtypes.itemsize(self.inner.staged_dtype(self.dtype))
        return max(self.stages * staged * itemsize, self.band_bytes)

    def groups(self, problem: Problem) -> int:
        down, across = map(ceiling, (problem.rows, problem.columns), self.tile[:2])
        return problem.parts * problem.batch * down * across

    @functools.cached_property
    def fetched_bytes(self) -> int:
        return (self.tile.rows + self.tile.columns) * self.tile.depth * dtypes.itemsize(self.dtype)

    @functools.cached_property
    def groups_per_unit(self) -> int:
        own = self.threads * (self.sums + self.inner.pace.spare_registers)
        return max(1, _REGISTERS // (own + self.fetched_bytes // 4))

    def group_cycles(self, problem: Problem, together: int) -> tuple[float, float]:
        """Return how long a group works and waits, on a unit that holds `together` of them."""
        tile, pace = self.tile, self.inner.pace
        turns = ceiling(problem.depth, problem.parts * tile.depth)
        rate = pace.products_per_cycle * min(1, together * self.threads / pace.busy_threads)
        turn = tile.rows * tile.columns * tile.depth / rate
        turn += self.fetched_bytes / pace.fetched_bytes_per_cycle
        work = turns * turn + tile.rows * tile.columns / pace.results_per_cycle
        return work, pace.start_cycles + turns * pace.wait_cycles


def _cycles(jobs: Sequence[tuple[Tiling, Problem]], units: int) -> float:
    """Estimate a launch. Groups on one unit take turns to work, but wait at the same time."""
    counts = [tiling.groups(problem) for tiling, problem in jobs]
    queued = ceiling(sum(counts), units)
    together = min(queued, *[tiling.groups_per_unit for tiling, _ in jobs])
    mean = longest = 0.0
    for count, (tiling, problem) in zip(counts, jobs, strict=True):
        work, wait = tiling.group_cycles(problem, together)
        mean += count / sum(counts) * (queued * work + ceiling(queued, together) * wait)
        longest = max(longest, work + wait)
    return max(mean, longest)


@functools.cache
def candidates(dtype: DType, traits: GpuTraits) -> list[Tiling]:
    """Return the tilings that the device can run: those of its matrix units, if it has any."""
    plain = MultiplyAdd()
    families = [[(inner, tile) for inner in traits.matrix_units for tile in inner.tiles]]
    families += [[(plain, tile) for tile in tiles] for tiles in (plain.tiles, _NARROW_TILES)]
    for family in families:
        fitting = []
        for inner, tile in family:
            tiling = Tiling(inner, tile, dtype)
            if tiling.local_bytes > traits.local_bytes:
                tiling = replace(tiling, stages=1)
            if (
                dtype in inner.takes
                and (tiling.stages == 2 or not inner.is_asynchronous)
                and tiling.local_bytes <= traits.local_bytes
                and tiling.threads <= traits.group_size
                and tiling.sums <= max(traits.accumulators, 2 * VECTOR**2 * (dtype == "float64"))
            ):
                fitting.append(tiling)
        if fitting:
            break
    return fitting


@functools.lru_cache(4096)
def choose_tilings(problems: tuple[Problem, ...], traits: GpuTraits) -> tuple[float, list[Tiling]]:
    """Return the cycles of a launch of some contractions of one dtype, and the tiling of each."""
    options = []
    for whole in candidates(problems[0].dtype, traits):
        tilings = [whole.trimmed(each.rows, each.columns) for each in problems]
        options.append((_cycles([*zip(tilings, problems, strict=True)], traits.units), tilings))
    return min(options, key=lambda option: option[0])


@functools.lru_cache(1024)
def split_k(problem: Problem, traits: GpuTraits) -> int:
    if problem.depth <= _SHORT_DEPTH:
        return 1
    options, results = [], problem.batch * problem.rows * problem.columns
    for whole in candidates(problem.dtype, traits):
        tiling = whole.trimmed(problem.rows, problem.columns)
        groups, turns = tiling.groups(problem), ceiling(problem.depth, tiling.tile.depth)
        # The counts worth trying are those that just fill every unit a whole number of times.
        for waves in (0, 1, 2, 3, 4, 6, 8):
            parts = min(max(waves * traits.units // groups, 1), _MOST_PARTS)
            parts = ceiling(turns, ceiling(turns, parts))
            cycles = _cycles([(tiling, problem._replace(parts=parts))], traits.units)
            if parts > 1:
                cycles += _LAUNCH_CYCLES + parts * results / _SUMS_PER_CYCLE / traits.units
            options.append((cycles, parts))
    return min(options)[1]
