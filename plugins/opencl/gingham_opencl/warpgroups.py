"""Hopper's matrix units, which four warps drive together, and which read local memory directly."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gingham.dtypes import DType
from gingham.gpu.inner import Pace, Panel, Tile, Worker
from gingham.gpu.writer import Writer, linear
from gingham_opencl.warps import PTX_TYPES, MatrixUnits, bound, sums_of


def _instruction(text: str) -> str:
    return f'asm volatile("{text}" ::: "memory");'


@dataclass(frozen=True)
class _Warpgroups(MatrixUnits):
    """One `wgmma` starts the product of 64 rows by up to 256 columns, over 32 bytes of depth.

    It runs while the threads stage the next panels. A panel is a grid of cores, each of which is
    eight lines of 16 bytes.
    """

    lanes, block_rows, block_columns = 128, 64, 8
    is_asynchronous, tf32_rounding = True, "rn"

    def panel(self, extent: int, depth: int, along_depth: bool) -> Panel:
        # An odd number of lines between cores puts the writes of eight neighbours on all banks.
        chunk = self._chunk()
        beside = chunk * (8 if along_depth else 9)
        behind = extent // 8 * beside + chunk * along_depth
        # Only 16-bit elements may lie across the depth.
        own, deep = (1, chunk) if chunk == 8 and not along_depth else (chunk, 1)
        size = depth // chunk * behind
        return Panel(own, deep, size, "", behind - chunk * deep, chunk, beside - 8 * own)

    def declare(self, writer: Writer, tile: Tile, dtype: DType) -> None:
        # The driver has no option for this variant of the architecture, but PTX may ask for it.
        writer.line(_instruction(".target sm_90a\\n"))
        for band in _bands(tile):
            writer.line(f"float {', '.join(f'{name} = 0' for name in _sums(tile, band))};")

    def meet(self, writer: Writer, fetch: Callable[[], None]) -> None:
        writer.line(_instruction("fence.proxy.async.shared::cta;"))
        fetch()
        # After the barrier, the last turn's panels are free to be staged over.
        writer.line(_instruction("wgmma.wait_group.sync.aligned 0;"))
        writer.line(writer.dialect.local_barrier)

    def _descriptor(
        self, writer: Writer, panel: Panel, own: str, depth: str
    ) -> tuple[str, int, int]:
        """Return where a worker's cores start, and the steps between them, all in lines."""
        chunk = panel.chunk
        behind = (chunk * panel.depth_stride + panel.skew) // chunk
        beside = (8 * panel.own_stride + panel.own_skew) // chunk
        address = f"(uint)(size_t)({panel.pointer} + ({panel.at(own, 0, depth, 0)}))"
        return writer.let("uint", f"({address} & 0x3ffff) >> 4 | {behind << 16}"), behind, beside

    def multiply(
        self, writer: Writer, tile: Tile, dtype: DType, worker: Worker, left: Panel, right: Panel
    ) -> None:
        chunk, type = self._chunk(), PTX_TYPES[dtype]
        share, width = tile.depth // tile.slices, tile.columns // tile.across
        depth = f"({worker.slice} * {share})"
        lefts = self._descriptor(writer, left, f"({worker.down} * 64)", depth)
        rights = self._descriptor(writer, right, f"({worker.across} * {width})", depth)
        name = f"wgmma.mma_async.sync.aligned.m64n{width}k{2 * chunk}.f32.{type}.{type}"
        flips = f", {int(left.own_stride == 1)}, {int(right.own_stride == 1)}" * (chunk == 8)
        count = width // 2
        places = ", ".join(f"%{number}" for number in range(count))

        def moved(descriptor: tuple[str, int, int], own: int, depth: int) -> str:
            start, behind, beside = descriptor
            return f"{beside << 32}UL | ({start} + {own // 8 * beside + depth // chunk * behind})"

        writer.line(_instruction("wgmma.fence.sync.aligned;"))
        for step in range(0, share, 2 * chunk):
            for band in _bands(tile):
                factors = [moved(lefts, band * 64 * tile.down, step), moved(rights, 0, step)]
                writer.line(
                    f'asm volatile("{name} {{{places}}}, %{count}, %{count + 1}, 1, 1, 1{flips};" '
                    f": {bound('+f', _sums(tile, band))} : {bound('l', factors)});"
                )
        writer.line(_instruction("wgmma.commit_group.sync.aligned;"))

    def complete(self, writer: Writer, tile: Tile) -> None:
        sums = bound("+f", [name for band in _bands(tile) for name in _sums(tile, band)])
        writer.line(f'asm volatile("wgmma.wait_group.sync.aligned 0;" : {sums} :: "memory");')

    def spill(
        self, writer: Writer, tile: Tile, dtype: DType, worker: Worker, band: int, to: Panel
    ) -> None:
        pitch, width, lane = to.own_stride, tile.columns // tile.across, worker.lane
        terms = [(worker.down, 64 * pitch), (f"({lane} >> 5)", 16 * pitch)]
        terms += [(f"({lane} >> 2 & 7)", pitch), (worker.across, width), (f"({lane} & 3)", 2)]
        for block in range(width // 8):
            for half in range(2):
                at = linear(terms, 8 * half * pitch + 8 * block)
                pair = sums_of(band, block)[2 * half :][:2]
                writer.store(writer.dialect.local_space, "float32", to.pointer, at, pair)


def _bands(tile: Tile) -> range:
    return range(tile.rows // (64 * tile.down))


def _sums(tile: Tile, band: int) -> list[str]:
    blocks = range(tile.columns // (8 * tile.across))
    return [name for block in blocks for name in sums_of(band, block)]


@dataclass(frozen=True)
class Tf32Warpgroups(_Warpgroups):
    pace = Pace(1200, 49, 4.7, start_cycles=320, wait_cycles=150, spare_registers=32)
    tiles = (
        Tile(128, 256, 32, 2, 1),
        Tile(256, 128, 32, 2, 1),
        Tile(128, 128, 32, 2, 1),
        Tile(128, 128, 64, 2, 1),
        Tile(128, 64, 32, 2, 1),
        Tile(128, 64, 32, 1, 1),
        Tile(128, 64, 64, 2, 1),
        Tile(64, 128, 32, 1, 1),
        Tile(64, 128, 64, 1, 1, 2),
        Tile(64, 64, 32, 1, 1),
        Tile(64, 64, 64, 1, 1),
        Tile(64, 64, 128, 1, 1, 2),
        Tile(64, 32, 64, 1, 1),
        Tile(64, 32, 128, 1, 1, 2),
        Tile(64, 16, 128, 1, 1, 2),
    )


@dataclass(frozen=True)
class HalfWarpgroups(_Warpgroups):
    pace = Tf32Warpgroups.pace._replace(products_per_cycle=2400)
    tiles = tuple([tile._replace(depth=2 * tile.depth) for tile in Tf32Warpgroups.tiles])
