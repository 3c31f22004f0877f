"""The innermost part of a contraction: multiplying two panels that lie in local memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gingham import dtypes
from gingham.dtypes import HALVES, DType
from gingham.gpu import expressions
from gingham.gpu.dialect import TYPES
from gingham.gpu.writer import VECTOR, Writer, ceiling, linear, power_below
from gingham.ops.reductions import accumulator


class Tile(NamedTuple):
    """A group's results, and the depth that it stages at a time.

    Its workers form a grid of `down` by `across`, and `slices` such grids share the depth. All
    are powers of two but the rows and columns, which give each worker any whole number of blocks.
    """

    rows: int
    columns: int
    depth: int
    down: int
    across: int
    slices: int = 1

    @property
    def workers(self) -> int:
        return self.down * self.across * self.slices


class Panel(NamedTuple):
    """How one operand's part of a tile lies in local memory. `own` runs along rows or columns."""

    own_stride: int
    depth_stride: int
    size: int
    pointer: str = ""
    skew: int = 0  # Added for every `chunk` of depth.
    chunk: int = VECTOR
    own_skew: int = 0  # Added for every eight rows or columns.

    def at(self, own: str, own_step: int, depth: str, depth_step: int) -> str:
        """Return the position of a thread's place plus steps, which share no bits with it."""
        terms = [(own, self.own_stride), (f"({own} >> 3)", self.own_skew)]
        terms += [(depth, self.depth_stride), (f"({depth} / {self.chunk})", self.skew)]
        start = own_step * self.own_stride + own_step // 8 * self.own_skew
        start += depth_step * self.depth_stride + depth_step // self.chunk * self.skew
        return linear(terms, start)


class Pace(NamedTuple):
    """What one unit of a GPU does with an inner product.

    The figures are fitted to the times of common layers on an H100, each with every likely tile.
    Other GPUs have similar proportions.
    """

    products_per_cycle: float
    fetched_bytes_per_cycle: float = 45
    results_per_cycle: float = 5.3
    start_cycles: float = 600
    wait_cycles: float = 440  # In each turn, for memory and at the barrier.
    spare_registers: int = 56  # What a thread needs beside its sums and what it has fetched.
    busy_threads: int = 1  # With fewer on the unit, the products are slower in proportion.


class Worker(NamedTuple):
    """The variables that say where in the grid a thread is, and which lane of its worker."""

    slice: str
    down: str
    across: str
    lane: str


@dataclass(frozen=True)
class InnerProduct(ABC):
    """A worker is `lanes` threads, which multiply a block at a time.

    The grid of workers covers a band of `down * block_rows` rows, and each worker has the same
    place in every band. It may arrange its columns as it likes.
    """

    takes: tuple[DType, ...]

    lanes: ClassVar[int]
    block_rows: ClassVar[int]
    block_columns: ClassVar[int]
    tiles: ClassVar[tuple[Tile, ...]]
    """The candidates, of which a cost model picks one that fits."""
    pace: ClassVar[Pace]
    is_asynchronous: ClassVar[bool] = False
    """Whether `multiply` only starts the products, which then need two copies of the panels."""

    def staged_dtype(self, dtype: DType) -> DType:
        """Return the dtype of the panels, for operands of `dtype`."""
        return accumulator(dtype)

    def staged(self, writer: Writer, dtype: DType, value: str) -> str:
        """Return what goes into a panel for a value from memory."""
        return expressions.unpack(writer.dialect, dtype, value) if dtype in HALVES else value

    @abstractmethod
    def panel(self, extent: int, depth: int, along_depth: bool) -> Panel:
        """Lay out a panel, given whether the operand's neighbours in memory differ in depth.

        One stride must be 1. The other, and the size, must come to multiples of 16 bytes.
        """

    @abstractmethod
    def declare(self, writer: Writer, tile: Tile, dtype: DType) -> None:
        """Declare a thread's sums, as zeros."""

    def meet(self, writer: Writer, fetch: Callable[[], None]) -> None:
        """Wait until the whole group has staged its panels, and `fetch` the next."""
        writer.line(writer.dialect.local_barrier)
        fetch()

    @abstractmethod
    def multiply(
        self, writer: Writer, tile: Tile, dtype: DType, worker: Worker, left: Panel, right: Panel
    ) -> None:
        """Add the products over the worker's slice of the panels' depth."""

    def complete(self, writer: Writer, tile: Tile) -> None:  # noqa: B027
        """Wait for the sums, if `multiply` only starts them."""

    @abstractmethod
    def spill(
        self, writer: Writer, tile: Tile, dtype: DType, worker: Worker, band: int, to: Panel
    ) -> None:
        """Write the worker's sums in one band to local memory, a row every `to.own_stride`."""


@dataclass(frozen=True)
class MultiplyAdd(InnerProduct):
    """Each thread holds sums in blocks of four rows, and reads its factors as vectors."""

    takes: tuple[DType, ...] = dtypes.FLOATS

    lanes, block_rows, block_columns = 1, VECTOR, 1
    pace = Pace(150, busy_threads=288)
    tiles = (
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
    )

    def panel(self, extent: int, depth: int, along_depth: bool) -> Panel:
        if not along_depth:
            return Panel(1, extent, depth * extent)
        # The padding puts the writes of 32 threads, which transpose a vector each, on 32 banks.
        pitch, skew = ceiling(extent, 16) * 16 + VECTOR, {8: 0, 16: 8}.get(depth, 4)
        return Panel(1, pitch, depth * pitch + depth // VECTOR * skew, skew=skew)

    def declare(self, writer: Writer, tile: Tile, dtype: DType) -> None:
        for row in range(tile.rows // tile.down):
            sums = [f"{name} = 0" for name in _row_of_sums(tile, row)]
            writer.line(f"{TYPES[accumulator(dtype)]} {', '.join(sums)};")

    def multiply(
        self, writer: Writer, tile: Tile, dtype: DType, worker: Worker, left: Panel, right: Panel
    ) -> None:
        space, steps = writer.dialect.local_space, tile.depth // tile.slices
        fma = writer.dialect.functions.get("fma", "fma")

        def factors(panel: Panel, extent: int, workers: int, place: str) -> list[str]:
            pitch = panel.depth_stride
            terms = [(worker.slice, steps * pitch + steps // VECTOR * panel.skew)]
            terms += [(step, pitch), (f"({step} >> 2)", panel.skew)]
            values: list[str] = []
            for first, width in _vectors(extent // workers):
                at = linear([*terms, (place, width)], first * workers)
                values += writer.load(space, accumulator(dtype), panel.pointer, at, width)
            return values

        with writer.loop(0, steps, unroll=steps) as step:
            lefts = factors(left, tile.rows, tile.down, worker.down)
            rights = factors(right, tile.columns, tile.across, worker.across)
            for row, factor in enumerate(lefts):
                for name, other in zip(_row_of_sums(tile, row), rights, strict=True):
                    writer.line(f"{name} = {fma}({factor}, {other}, {name});")

    def spill(
        self, writer: Writer, tile: Tile, dtype: DType, worker: Worker, band: int, to: Panel
    ) -> None:
        for row in range(VECTOR):
            sums = _row_of_sums(tile, band * VECTOR + row)
            for first, width in _vectors(len(sums)):
                terms = [(worker.down, VECTOR * to.own_stride), (worker.across, width)]
                at = linear(terms, row * to.own_stride + first * tile.across)
                vector = sums[first : first + width]
                writer.store(writer.dialect.local_space, accumulator(dtype), to.pointer, at, vector)


def _vectors(count: int) -> Iterator[tuple[int, int]]:
    """Cut a thread's rows or columns into vectors, and yield where each starts and its width."""
    first = 0
    while first < count:
        width = min(VECTOR, power_below(count - first))
        yield first, width
        first += width


def _row_of_sums(tile: Tile, row: int) -> list[str]:
    return [f"sum_{row}_{column}" for column in range(tile.columns // tile.across)]
