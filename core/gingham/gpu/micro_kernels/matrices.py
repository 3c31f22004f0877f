"""The micro-kernel for languages with a type of matrix that a subgroup holds between its lanes."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

from gingham import dtypes
from gingham.dtypes import DType
from gingham.gpu.micro_kernels.base import MicroKernel, Panel, Spacing, Sums, Tile, Worker
from gingham.kernel.builder import Builder
from gingham.kernel.statements import VECTOR_BYTES, Array
from gingham.kernel.values import Value, Variable


@dataclass(frozen=True, eq=False)
class SubgroupMatrices(MicroKernel):
    """Blocks are square. Nothing says which lane holds which element, so each sum is a matrix.

    A panel keeps the orientation of its operand, and `load` transposes where it must.
    """

    @abstractmethod
    def zero(self, code: Builder) -> Variable:
        """Declare a matrix of sums."""

    @abstractmethod
    def load(self, code: Builder, side: int, at: Array, pitch: int, by_rows: bool) -> Variable:
        """Declare a factor, the left if `side` is 0, whose rows or columns lie `pitch` apart."""

    @abstractmethod
    def accumulate(self, code: Builder, total: Variable, left: Variable, right: Variable) -> None:
        """Add a product to a matrix of sums."""

    @abstractmethod
    def store(self, code: Builder, total: Variable, at: Array, pitch: int) -> None:
        """Write a matrix of sums, row by row."""

    def panel(self, extent: int, depth: int, along_depth: bool) -> Panel:
        # It keeps the lines of a matrix on different banks.
        padding = VECTOR_BYTES // dtypes.itemsize(self.staged_dtype(self.takes[0]))
        if along_depth:
            return Panel(Spacing(depth + padding), Spacing(1), extent * (depth + padding))
        return Panel(Spacing(1), Spacing(extent + padding), depth * (extent + padding))

    def zeros(self, code: Builder, tile: Tile, dtype: DType, worker: Worker) -> Sums:
        blocks = range(tile.columns // (tile.across * self.block_columns))
        bands = range(tile.rows // (tile.down * self.block_rows))
        return [[self.zero(code) for _ in blocks] for _ in bands]

    def multiply(
        self, code: Builder, tile: Tile, dtype: DType, worker: Worker, sums: Sums, *panels: Panel
    ) -> None:
        size, span = self.block_rows, tile.depth // tile.slices

        def factor(side: int, block: Value, depth: Value) -> Variable:
            panel = panels[side]
            own, deep = panel.own.stride, panel.depth.stride
            at = panel.array + (block * (size * own) + depth * deep)
            return self.load(code, side, at, max(own, deep), panel.along_depth == (side == 0))

        with code.loop(0, span, size, unroll=span // size) as step:
            depth = worker.slice * span + step
            rights = [
                factor(1, worker.across + block * tile.across, depth)
                for block in range(len(sums[0]))
            ]
            for band, totals in enumerate(sums):
                left = factor(0, worker.down + band * tile.down, depth)
                for total, right in zip(totals, rights, strict=True):
                    self.accumulate(code, total, left, right)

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
            at = (worker.down * pitch + worker.across + block * tile.across) * self.block_rows
            self.store(code, total, to + at, pitch)
