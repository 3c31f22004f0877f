"""NVIDIA's matrix units from Ampere on, which a warp drives through inline PTX."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from gingham import dtypes
from gingham.dtypes import DType
from gingham.gpu.inner import InnerProduct, Pace, Panel, Tile, Worker
from gingham.gpu.writer import Writer, linear

PTX_TYPES = {"float32": "tf32", "float16": "f16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class MatrixUnits(InnerProduct):
    """What all generations share: factors are staged as bits, and read in chunks of 16 bytes."""

    tf32_rounding: ClassVar[str] = "rna"

    def _chunk(self) -> int:
        return 16 // dtypes.itemsize(self.takes[0])

    def staged_dtype(self, dtype: DType) -> DType:
        return "uint32" if dtype == "float32" else "uint16"

    def staged(self, writer: Writer, dtype: DType, value: str) -> str:
        if dtype != "float32":
            return value
        # The units would cut off the low bits, which shrinks every product a little.
        rounded, name = writer.name("rounded"), f"cvt.{self.tf32_rounding}.tf32.f32"
        writer.line(f'uint {rounded}; asm("{name} %0, %1;" : "=r"({rounded}) : "f"({value}));')
        return rounded


@dataclass(frozen=True)
class _Warps(MatrixUnits):
    """A warp multiplies 16 rows by 8 columns, over 32 bytes of depth, in one `mma.sync`.

    A panel keeps the orientation of its operand, and `ldmatrix` deals it out to the lanes.
    """

    lanes, block_rows, block_columns = 32, 16, 16

    def panel(self, extent: int, depth: int, along_depth: bool) -> Panel:
        # Either padding puts the eight lines of one read on different banks.
        if along_depth:
            return Panel(depth + self._chunk(), 1, extent * (depth + self._chunk()))
        return Panel(1, extent + 8, depth * (extent + 8))

    def declare(self, writer: Writer, tile: Tile, dtype: DType) -> None:
        for band in range(tile.rows // (16 * tile.down)):
            for block in range(tile.columns // (8 * tile.across)):
                writer.line(f"float {', '.join(f'{name} = 0' for name in sums_of(band, block))};")

    def _quarters(self, writer: Writer, panel: Panel, lane: str, start: str) -> list[str]:
        """Read 16 rows or columns: 8 and 8 at one chunk of depth, then the same at the next."""
        own, deep, chunk = panel.own_stride, panel.depth_stride, self._chunk()
        if own == 1 and chunk == 4:  # Only 16-bit elements can be transposed as they are read.
            terms = [(start, 1), (f"({lane} >> 2)", own), (f"({lane} & 3)", deep)]
            offsets = [8 * half + depth * deep for depth in (0, chunk) for half in range(2)]
            return [writer.let("uint", f"{panel.pointer}[{linear(terms, at)}]") for at in offsets]
        terms = [(start, 1), (f"({lane} >> 3 & 1)", 8 * own), (f"({lane} >> 4)", chunk * deep)]
        terms.append((f"({lane} & 7)", max(own, deep)))
        names = [writer.name("quarter") for _ in range(4)]
        writer.line(f"uint {', '.join(names)};")
        writer.line(
            f'asm volatile("ldmatrix.sync.aligned.m8n8.x4{".trans" * (own == 1)}.shared.b16 '
            f'{{%0, %1, %2, %3}}, [%4];" : {bound("=r", names)} '
            f': "r"((uint)(size_t)({panel.pointer} + ({linear(terms)}))) : "memory");'
        )
        return names

    def multiply(
        self, writer: Writer, tile: Tile, dtype: DType, worker: Worker, left: Panel, right: Panel
    ) -> None:
        step, share, width = (
            2 * self._chunk(),
            tile.depth // tile.slices,
            tile.columns // tile.across,
        )
        type = PTX_TYPES[dtype]
        instruction = f"mma.sync.aligned.m16n8k{step}.row.col.f32.{type}.{type}.f32"

        def read(panel: Panel, place: tuple[str, int], own: int, depth: int) -> list[str]:
            terms = [
                (worker.slice, share * panel.depth_stride),
                (place[0], place[1] * panel.own_stride),
            ]
            start = linear(terms, own * panel.own_stride + depth * panel.depth_stride)
            return self._quarters(writer, panel, worker.lane, start)

        for depth in range(0, share, step):
            pairs = [read(right, (worker.across, width), own, depth) for own in range(0, width, 16)]
            blocks = [quarters[half::2] for quarters in pairs for half in range(2)]
            for band, own in enumerate(range(0, tile.rows, 16 * tile.down)):
                rows = read(left, (worker.down, 16), own, depth)
                for block, columns in enumerate(blocks):
                    writer.line(
                        f'asm volatile("{instruction} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, '
                        f'{{%8, %9}}, {{%0, %1, %2, %3}};" : {bound("+f", sums_of(band, block))} '
                        f": {bound('r', rows + columns)});"
                    )

    def spill(
        self, writer: Writer, tile: Tile, dtype: DType, worker: Worker, band: int, to: Panel
    ) -> None:
        pitch, width = to.own_stride, tile.columns // tile.across
        terms = [(worker.down, 16 * pitch), (f"({worker.lane} >> 2)", pitch)]
        terms += [(worker.across, width), (f"({worker.lane} & 3)", 2)]
        for block in range(width // 8):
            for half in range(2):
                at = linear(terms, 8 * half * pitch + 8 * block)
                pair = sums_of(band, block)[2 * half :][:2]
                writer.store(writer.dialect.local_space, "float32", to.pointer, at, pair)


def sums_of(band: int, block: int) -> list[str]:
    return [f"sum_{band}_{block}_{number}" for number in range(4)]


def bound(constraint: str, names: list[str]) -> str:
    return ", ".join(f'"{constraint}"({name})' for name in names)


@dataclass(frozen=True)
class Tf32Units(_Warps):
    pace = Pace(700, 41, results_per_cycle=6.7, start_cycles=290, wait_cycles=360)
    tiles = (
        Tile(128, 128, 16, 2, 2),
        Tile(128, 128, 32, 2, 2),
        Tile(256, 64, 32, 4, 1),
        Tile(128, 128, 32, 2, 4),
        Tile(128, 64, 16, 2, 2),
        Tile(128, 64, 32, 2, 2),
        Tile(64, 128, 16, 2, 2),
        Tile(64, 128, 32, 2, 2),
        Tile(128, 32, 32, 4, 1),
        Tile(128, 16, 32, 4, 1),
        Tile(64, 64, 32, 2, 2),
        Tile(64, 32, 32, 2, 1, 2),
        Tile(32, 64, 32, 1, 2, 2),
        Tile(32, 32, 64, 1, 1, 4),
        Tile(32, 32, 128, 1, 1, 8),
        Tile(32, 16, 64, 1, 1, 4),
        Tile(16, 32, 128, 1, 1, 8),
        Tile(16, 16, 128, 1, 1, 8),
    )


@dataclass(frozen=True)
class HalfUnits(_Warps):
    pace = Tf32Units.pace._replace(products_per_cycle=1200)
    tiles = tuple([tile._replace(depth=2 * tile.depth) for tile in Tf32Units.tiles])
