"""The micro-kernels of any matrix unit that a renderer can drive with the IR's matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar, cast

from gingham.compiler.kernels import carried_as
from gingham.core import dtypes
from gingham.core.dtypes import HALVES, DType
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
from gingham.kernel.builder import Builder
from gingham.kernel.functions import pack
from gingham.kernel.matrices import Fragment, Matrix, MatrixRole, MatrixUnit
from gingham.kernel.statements import VECTOR_BYTES, Array
from gingham.kernel.values import Value

_Held = TypeVar("_Held", bound=Value)
_Matrices = list[list[Matrix]]
_Lefts = Callable[[int, int], Matrix]
"""Gives the left factor of a band, at a step of depth."""

_ACROSS, _PAIR = 4, 2  # So many lanes are dealt a row, a pair of neighbours at a time.


@dataclass(frozen=True, eq=False)
class Fragments(MicroKernel):
    """For a GEMM. Each of its sums is a whole matrix, since nothing says which lane has what.

    A panel keeps the orientation of its operand, and is transposed as it is read.
    """

    unit: MatrixUnit = field(kw_only=True)
    widens: bool = field(default=False, kw_only=True)
    """Whether the factors are float32, whatever the operands are. If not, it takes only halves."""

    @property
    def lanes(self) -> int:
        return self.unit.lanes

    @property
    def block_rows(self) -> int:
        return self.unit.rows

    @property
    def block_columns(self) -> int:
        return self.unit.columns

    def _fragment(self, role: MatrixRole, dtype: DType) -> Fragment:
        return self.unit.fragment(role, "float32" if self.widens or role == "sum" else dtype)

    def staged_dtype(self, dtype: DType) -> DType:
        return "float32" if self.widens else "uint16"

    def staged(self, code: Builder, dtype: DType, value: Value) -> Value:
        return super().staged(code, dtype, value) if self.widens else value

    def panel(self, extent: int, depth: int, along_depth: bool) -> Panel:
        # The padding keeps the lines of a matrix on different banks.
        padding = VECTOR_BYTES // dtypes.itemsize(self.staged_dtype(self.takes[0]))
        if along_depth:
            return Panel(Spacing(depth + padding), Spacing(1), extent * (depth + padding))
        return Panel(Spacing(1), Spacing(extent + padding), depth * (extent + padding))

    def zeros(self, code: Builder, tile: Tile, dtype: DType, worker: Worker) -> Sums:
        total = self._fragment("sum", dtype)
        return [
            [code.matrix(total, 0) for _ in range(0, tile.columns, tile.across * total.columns)]
            for _ in range(0, tile.rows, tile.down * total.rows)
        ]

    def multiply(
        self, code: Builder, tile: Tile, dtype: DType, worker: Worker, sums: Sums, *panels: Panel
    ) -> None:
        (left, right), fragment = panels, self._fragment("left", dtype)
        start = worker.slice * (tile.depth // tile.slices)

        def lefts(band: int, step: int) -> Matrix:
            return _factor(code, fragment, left, (worker.down, band * tile.down), (start, step))

        self._add(code, tile, dtype, worker, sums, lefts, right)

    def _add(
        self,
        code: Builder,
        tile: Tile,
        dtype: DType,
        worker: Worker,
        sums: Sums,
        lefts: _Lefts,
        right: Panel,
    ) -> None:
        span, fragment = tile.depth // tile.slices, self._fragment("right", dtype)
        for step in range(0, span, self.unit.depth):
            depth = worker.slice * span, step
            rights = [
                _factor(code, fragment, right, (worker.across, block * tile.across), depth)
                for block in range(len(sums[0]))
            ]
            for band, totals in enumerate(cast(_Matrices, sums)):
                rows = lefts(band, step)
                for total, columns in zip(totals, rights, strict=True):
                    code.multiply_matrices(total, rows, columns)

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
        own = worker.down * (self.unit.rows * pitch) + worker.across * self.unit.columns
        for block, total in enumerate(cast(_Matrices, sums)[band]):
            code.store_matrix(to, own + block * tile.across * self.unit.columns, total, pitch)


def _factor(
    code: Builder,
    fragment: Fragment,
    panel: Panel,
    block: tuple[Value, int],
    depth: tuple[Value, int],
) -> Matrix:
    """Load a matrix from a panel. Each coordinate is the worker's own place and a known step."""
    is_left, own, deep = fragment.role == "left", panel.own.stride, panel.depth.stride
    pitch = own * (fragment.rows if is_left else fragment.columns)
    at = block[0] * pitch + depth[0] * deep + (block[1] * pitch + depth[1] * deep)
    return code.load_matrix(fragment, panel.array, at, max(own, deep), is_left != panel.along_depth)


@dataclass(frozen=True, eq=False)
class DealtFragments(Fragments):
    """For attention, which works on single scores. Its tiles are one worker across.

    A matrix is dealt out in blocks of eight columns. Four lanes share a row, with a pair each, and
    the next four have the next row. A lane holds its share row by row.
    """

    lies_dealt: bool = field(default=False, kw_only=True)
    """Whether the unit's sums and left factors lie just so. If not, they pass through memory."""

    lanes_across = _ACROSS

    @property
    def scratch_bytes(self) -> int:
        unit = self.unit
        return 0 if self.lies_dealt else 4 * unit.rows * max(unit.columns, unit.depth)

    @property
    def multiplies_registers(self) -> bool:
        return True

    @property
    def _row_steps(self) -> range:
        return range(0, self.unit.rows, self.lanes // _ACROSS)

    def rows(self, tile: Tile, worker: Worker) -> list[Coordinate]:
        place = worker.down * self.unit.rows + worker.lane // _ACROSS
        bands = range(0, tile.rows, tile.down * self.unit.rows)
        return [Coordinate(place, band + step) for band in bands for step in self._row_steps]

    def columns(self, tile: Tile, worker: Worker) -> list[Run]:
        blocks = range(0, tile.columns, _ACROSS * _PAIR)
        return [Run(Coordinate(worker.lane % _ACROSS * _PAIR, block), _PAIR) for block in blocks]

    def zeros(self, code: Builder, tile: Tile, dtype: DType, worker: Worker) -> Sums:
        return MicroKernel.zeros(self, code, tile, dtype, worker)

    def _share(
        self, grid: Sequence[Sequence[_Held]], band: int, first: int, width: int
    ) -> list[_Held]:
        """Return a lane's elements of one matrix, out of values that lie as sums do."""
        count = len(self._row_steps)
        return [
            value
            for row in grid[band * count : (band + 1) * count]
            for value in row[first // _ACROSS : (first + width) // _ACROSS]
        ]

    def _scratch(
        self, code: Builder, tile: Tile, worker: Worker, fragment: Fragment
    ) -> tuple[Array, list[Value]]:
        """Return the worker's room for a matrix, and where this lane's pairs lie in it."""
        size, width = self.scratch_bytes // dtypes.itemsize(fragment.dtype), fragment.columns
        own = code.local(carried_as(fragment.dtype), tile.workers * size) + worker.down * size
        place = worker.lane // _ACROSS * width + worker.lane % _ACROSS * _PAIR
        blocks = range(0, width, _ACROSS * _PAIR)
        return own, [place + (row * width + block) for row in self._row_steps for block in blocks]

    def _add(
        self,
        code: Builder,
        tile: Tile,
        dtype: DType,
        worker: Worker,
        sums: Sums,
        lefts: _Lefts,
        right: Panel,
    ) -> None:
        fragment = self._fragment("sum", dtype)
        width, bands = fragment.columns, range(len(sums) // len(self._row_steps))
        shares = [
            [self._share(sums, band, first, width) for first in range(0, tile.columns, width)]
            for band in bands
        ]
        matrices = [
            [code.matrix(fragment, *(share if self.lies_dealt else [0])) for share in row]
            for row in shares
        ]
        super()._add(code, tile, dtype, worker, cast(Sums, matrices), lefts, right)
        for share, matrix in zip(chain(*shares), chain(*matrices), strict=True):
            if self.lies_dealt:
                totals = code.elements(matrix)
            else:
                own, places = self._scratch(code, tile, worker, fragment)
                code.store_matrix(own, 0, matrix, width)
                code.meet()
                terms = [term for at in places for term in code.load_vector(own, at, _PAIR)]
                code.meet()
                totals = [total + term for total, term in zip(share, terms, strict=True)]
            for variable, total in zip(share, totals, strict=True):
                code.assign(variable, total)

    def multiply_registers(
        self,
        code: Builder,
        tile: Tile,
        dtype: DType,
        worker: Worker,
        sums: Sums,
        left: Sequence[Sequence[Value]],
        right: Panel,
    ) -> None:
        fragment = self._fragment("left", dtype)

        def lefts(band: int, step: int) -> Matrix:
            share = self._share(left, band, step, fragment.columns)
            if self.lies_dealt:
                return code.matrix(fragment, *share)
            if fragment.dtype in HALVES:
                share = [pack(code, fragment.dtype, value) for value in share]
            own, places = self._scratch(code, tile, worker, fragment)
            for number, at in enumerate(places):
                code.store_vector(own, at, share[number * _PAIR :][:_PAIR])
            code.meet()
            matrix = code.load_matrix(fragment, own, 0, fragment.columns)
            code.meet()
            return matrix

        self._add(code, tile, dtype, worker, sums, lefts, right)
