"""The template for contractions: matrix products, convolutions and their gradients.

A group walks the depth a tile at a time. While it multiplies the panels in local memory, the next
ones are on their way into registers. The sums then pass through local memory too, so the epilogue
is one short loop with wide stores, whichever inner product made them.
"""

from __future__ import annotations

from collections.abc import Sequence

from gingham.compiler.kernels import Anchored, Nest
from gingham.compiler.lowered import Contract
from gingham.dtypes import DType
from gingham.gpu.dialect import TYPES, Dialect
from gingham.gpu.evaluation import Evaluation, reach_of
from gingham.gpu.inner import Panel, Worker
from gingham.gpu.loading import Loader, operand_axes
from gingham.gpu.tiling import Tiling
from gingham.gpu.writer import VECTOR, Operand, Routine, Writer, ceiling, linear, power_below
from gingham.ops.reductions import accumulator

_UNROLLED_INSTRUCTIONS = 24  # A short epilogue is unrolled, to have several stores in flight.
# Few threads run, so one that reads memory takes several rows at once, or it would mostly wait.
_MOST_BATCHED_ROWS = 8
_BATCHED_INSTRUCTIONS = 96  # More would take long to compile.


def write_contraction(
    kernel: Anchored, operands: Sequence[Operand], tiling: Tiling, dialect: Dialect
) -> Routine:
    product = kernel.op
    assert isinstance(product, Contract)
    reaches = [
        start + sum(axes.span for axes in operand_axes(product, side))
        for side, start in enumerate((product.left_offset, product.right_offset))
    ]
    writer = Writer(dialect, operands, max(reach_of(kernel.epilogue), *reaches, *product.sizes))
    return _ContractionWriter(writer, tiling, product).routine(kernel.epilogue)


class _ContractionWriter:
    def __init__(self, writer: Writer, tiling: Tiling, product: Contract) -> None:
        self._writer, self._tiling, self._product = writer, tiling, product
        tile, (batch, rows, columns, _) = tiling.tile, product.sizes
        grid = (batch, ceiling(rows, tile.rows), ceiling(columns, tile.columns))
        self._groups = product.parts * grid[0] * grid[1] * grid[2]
        self._matrix, down, across = writer.split(
            "group", [writer.argument(grid[1], "tiles"), grid[2]]
        )
        self._first_row = writer.position(f"{down} * {tile.rows}", "first_row")
        self._first_column = writer.position(f"{across} * {tile.columns}", "first_column")
        self._rows = writer.argument(rows, "rows")
        place = writer.split("lane", [tile.down, tile.across, tiling.inner.lanes])
        self._worker = Worker(place[0] if tile.slices > 1 else "0", *place[1:])

    def routine(self, epilogue: Nest) -> Routine:
        self._accumulate()
        self._finish(epilogue)
        return self._writer.finish("contract", self._groups, self._tiling.threads)

    def _accumulate(self) -> None:
        writer, tiling, product = self._writer, self._tiling, self._product
        tile, inner, dtype = tiling.tile, tiling.inner, tiling.dtype
        batches, _, columns, depth = product.sizes
        part, batch = writer.split(self._matrix, [writer.argument(batches, "batches")])
        share = writer.argument(ceiling(depth, product.parts * tile.depth) * tile.depth, "share")
        start = writer.position(f"{part} * {share}", "start")
        stop = writer.position(f"min({start} + {share}, {writer.argument(depth, 'depth')})", "stop")

        loaders = left, right = [Loader(writer, tiling, product, side) for side in range(2)]
        left.aim(batch, self._first_row, self._rows)
        right.aim(batch, self._first_column, str(columns))
        staged, size = inner.staged_dtype(dtype), left.panel.size + right.panel.size
        shared = writer.scratch(staged, tiling.stages * size)
        pointer_type = f"{writer.dialect.local_space} {TYPES[staged]}*"
        stage = writer.let("int", "0", "stage")

        def fetch(first: str) -> None:
            with writer.only_if(f"{first} < {stop}"):
                for loader in loaders:
                    loader.fetch(first, stop)

        inner.declare(writer, tile, dtype)
        fetch(start)
        # An empty share multiplies zeros once. With a path around the loop, NVIDIA's assembler may
        # wait for each of the matrix units' instructions in turn.
        first = writer.position(start, "first")
        writer.line(writer.dialect.unroll.format(count=1))
        with writer.block("do"):
            panels = []
            for loader, offset in zip(loaders, (0, left.panel.size), strict=True):
                pointer = writer.let(pointer_type, f"{shared} + {stage} + {offset}", "panel")
                loader.stage(pointer)
                panels.append(loader.panel._replace(pointer=pointer))
            writer.line(f"{first} += {tile.depth};")
            inner.meet(writer, lambda: fetch(first))
            inner.multiply(writer, tile, dtype, self._worker, *panels)
            swap = f"{stage} = {size} - {stage};"
            writer.line(swap if tiling.stages == 2 else writer.dialect.local_barrier)
        writer.line(f"while ({first} < {stop});")
        inner.complete(writer, tile)

    def _finish(self, epilogue: Nest) -> None:
        """Run the epilogue on as many bands at a time as local memory holds."""
        writer, tiling, tile = self._writer, self._tiling, self._tiling.tile
        all_bands = tile.rows // tiling.band_rows
        most = tiling.local_bytes // tiling.band_bytes
        bands = max(count for count in range(1, most + 1) if all_bands % count == 0)
        results, wide = tiling.results(bands), accumulator(tiling.dtype)
        results = results._replace(pointer=writer.scratch(wide, results.size * tile.slices))
        with writer.loop(0, all_bands, bands) as first_band:
            writer.line(writer.dialect.local_barrier)
            for band in range(all_bands):
                with writer.only_if(f"{first_band} == {band // bands * bands}"):
                    offset = tiling.results(band % bands).size
                    at = linear([(self._worker.slice, results.size)], offset)
                    to = results._replace(pointer=f"({results.pointer} + {at})")
                    tiling.inner.spill(writer, tile, tiling.dtype, self._worker, band, to)
            writer.line(writer.dialect.local_barrier)
            first_row = writer.position(f"{self._first_row} + {first_band} * {tiling.band_rows}")
            self._map(epilogue, results, first_row, bands * tiling.band_rows)

    def _map(self, epilogue: Nest, results: Panel, first_row: str, rows: int) -> None:
        writer, tiling, tile = self._writer, self._tiling, self._tiling.tile
        columns, wide = self._product.sizes[2], accumulator(tiling.dtype)
        width = min(VECTOR, power_below(rows * tile.columns // tiling.threads))
        while columns % width:
            width //= 2
        across = min(tile.columns // width, tiling.threads)
        down = tiling.threads // across
        own_row, vector = writer.split("lane", [across])
        count = writer.position(f"min({self._rows} - {first_row}, ({writer.index}){rows})")
        stop = writer.position(
            f"min({columns} - {self._first_column}, ({writer.index}){tile.columns})"
        )
        turns, length = ceiling(rows, down), len(epilogue.code)
        batch, unroll = 1, min(turns, VECTOR, power_below(_UNROLLED_INSTRUCTIONS // length))
        loads = [each.at for each in epilogue.code if each.function == "load"]
        if any(at and any(at.strides[:-1]) for at in loads):
            batch = min(turns, _MOST_BATCHED_ROWS, power_below(_BATCHED_INSTRUCTIONS // length))
            unroll = 1

        def begin(row: str, column: str) -> Evaluation:
            terms, space = [(row, results.own_stride), (column, 1)], writer.dialect.local_space
            slices = [
                writer.load(space, wide, results.pointer, linear(terms, start), width)
                for start in range(0, tile.slices * results.size, results.size)
            ]
            flat = f"{self._matrix} * {self._rows} + {first_row} + {row}"
            column = f"({self._first_column} + {column})"
            return begin_epilogue(writer, epilogue, wide, slices, flat, column)

        with (
            writer.only_if(f"{own_row} < {down}" * (down * across < tiling.threads)),
            writer.loop(f"{vector} * {width}", stop, across * width) as column,
            writer.loop(own_row, count, batch * down, unroll) as row,
        ):
            # Rows past the end read the thread's first again, and store nothing.
            begun = [("", begin(row, column))]
            for further in range(down, batch * down, down):
                exists = f"{row} + {further} < {count}"
                own = writer.position(f"{exists} ? {row} + {further} : {row}", "row")
                begun.append((exists, begin(own, column)))
            for exists, evaluation in begun:
                with writer.only_if(exists):
                    evaluation.run(epilogue.indices_of("store"))


def begin_epilogue(
    writer: Writer, epilogue: Nest, dtype: DType, slices: list[list[str]], row: str, column: str
) -> Evaluation:
    """Add up each slice's sums for a few neighbouring results, and load what their map needs."""
    sums = [writer.let(TYPES[dtype], " + ".join(each)) for each in zip(*slices, strict=True)]
    outer = writer.split(row, epilogue.extents[1:-1]) if epilogue.extents[1:] else []
    products = dict.fromkeys(epilogue.indices_of("product"), sums)
    evaluation = Evaluation(
        writer, epilogue, len(sums), dict(enumerate([*outer, column])), products
    )
    evaluation.run(epilogue.indices_of("load"))
    return evaluation
