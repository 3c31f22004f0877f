"""The template for contractions: matrix products, convolutions and their gradients, as a GEMM.

A group walks the depth a tile at a time. While it multiplies the panels in local memory, the next
ones are on their way. The sums then pass through local memory too, so the epilogue is one short
loop with wide stores, whichever micro-kernel made them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from gingham.compiler.kernels import Anchored, Nest
from gingham.compiler.lowered import Contract
from gingham.core import dtypes
from gingham.core.extents import common_divisor, example_of, is_open
from gingham.core.ops.reductions import accumulator
from gingham.gpu.micro_kernels.base import Copier, Sums
from gingham.gpu.sizes import ceiling, highest, power_below
from gingham.gpu.templates.evaluation import Evaluation, reach_of, widest_vector
from gingham.gpu.templates.loading import LINE_BYTES, Loader
from gingham.gpu.templates.numbers import Numbers, bytes_for, count_of_arguments, has_many_numbers
from gingham.gpu.tiling import Factor, Tiling
from gingham.gpu.traits import GpuTraits
from gingham.kernel.builder import Builder
from gingham.kernel.statements import VECTOR, Array, Routine
from gingham.kernel.values import Number, Value, maximum, minimum, select

_UNROLLED_INSTRUCTIONS = 24  # A short epilogue is unrolled, to have several stores in flight.
# Few threads run, so one that reads memory takes several rows at once, or it would mostly wait.
_MOST_BATCHED_ROWS = 8
_BATCHED_INSTRUCTIONS = 96  # For each four results. More would take long to compile.
# Tiles that run at once should form a square, whose operands stay in the last cache. So wide
# results are covered in stripes of this many tiles down, a column at a time.
_STRIPE = 16
_PREFETCH_DEPTH = 512  # Long enough before the end for a tile's epilogue operands to arrive.
_OWN_BYTES = 48  # The template's own arguments, and the end of its groups.


def fixes_numbers(kernel: Anchored, traits: GpuTraits) -> bool:
    """Whether a GEMM is built for its own strides. Convolutions and prologues divide by them."""
    product = kernel.op
    assert isinstance(product, Contract)
    is_large = example_of(math.prod(product.sizes)) >= traits.costs.fixed_products
    gains = (is_large or len(product.depth) > 1) and not traits.shapes_vary
    return gains or product.prologue is not None or has_many_numbers(kernel.epilogue)


def argument_bytes(kernel: Anchored, traits: GpuTraits) -> int:
    product, are_fixed = kernel.op, fixes_numbers(kernel, traits)
    assert isinstance(product, Contract)
    axes = product.batch + product.rows + product.columns + product.depth
    numbers = [*[n for axis in axes for n in axis], product.left_offset, product.right_offset]
    factors = 4 * count_of_arguments(numbers, are_fixed)
    nests = [each for each in (product.prologue, kernel.epilogue) if isinstance(each, Nest)]
    return _OWN_BYTES + factors + sum(bytes_for(nest, are_fixed) for nest in nests)


def _span(product: Contract, tiling: Tiling) -> int:
    """Return the depth of each part of a split-K. The last ones may have less, or none."""
    return ceiling(product.sizes[3], product.parts * tiling.tile.depth) * tiling.tile.depth


def _may_copy_nothing(product: Contract, tiling: Tiling) -> bool:
    """Whether a part may be empty, and have no registers from which to stage its zeros."""
    if product.parts == 1 or not tiling.micro_kernel.copier:
        return False
    depth = product.sizes[3]
    return is_open([depth]) or (product.parts - 1) * _span(product, tiling) >= depth


def write_gemm(
    kernel: Anchored, arrays: Sequence[Array], tiling: Tiling, traits: GpuTraits
) -> Routine:
    product = kernel.op
    assert isinstance(product, Contract)
    factors = [Factor.of(product, side) for side in range(2)]
    reach = highest(reach_of(kernel.epilogue), *[each.reach for each in factors], *product.sizes)
    numbers = Numbers(Builder(arrays, reach), fixes_numbers(kernel, traits))
    may_be_empty = _may_copy_nothing(product, tiling)
    loaders = [
        Loader(numbers, tiling, factors[0], 0, None, may_be_empty),
        Loader(numbers, tiling, factors[1], 1, product.prologue, may_be_empty),
    ]
    return _GemmWriter(numbers, tiling, product, loaders).routine(kernel.epilogue)


class _GemmWriter:
    def __init__(
        self, numbers: Numbers, tiling: Tiling, product: Contract, loaders: Sequence[Loader]
    ) -> None:
        self._numbers, self._tiling, self._product, self._loaders = (
            numbers,
            tiling,
            product,
            loaders,
        )
        self._code, self._tile, self._micro_kernel = numbers.code, tiling.tile, tiling.micro_kernel
        code, tile, (batches, rows, columns, depth) = self._code, tiling.tile, product.sizes
        self._grid = ceiling(rows, tile.rows), ceiling(columns, tile.columns)
        self._matrix, down, across = self._own_tile()
        self._first_row = code.position(down * tile.rows, "first_row")
        self._first_column = code.position(across * tile.columns, "first_column")
        self._rows, self._columns = code.argument(rows, "rows"), numbers.one(columns, "columns")
        self._worker = self._micro_kernel.worker(code, tile)

        part, batch = code.split(self._matrix, [code.argument(batches, "batches")])
        span = code.argument(_span(product, tiling), "span")
        self._start = code.position(part * span, "start")
        self._stop = code.position(
            minimum(self._start + span, code.argument(depth, "depth")), "stop"
        )
        loaders[0].aim(batch, self._first_row, self._rows)
        loaders[1].aim(batch, self._first_column, self._columns)
        self._stage_size = sum(loader.panel.size for loader in loaders)
        staged, alignment = (
            self._micro_kernel.staged_dtype(tiling.dtype),
            loaders[0].panel.alignment,
        )
        self._panels = code.local(staged, tile.stages * self._stage_size, alignment=alignment)

    def _own_tile(self) -> list[Value]:
        """Return which matrix this group works on, and how many tiles down and across."""
        code, (downs, acrosses) = self._code, self._grid
        tall = code.argument(downs, "tiles")
        wide = self._numbers.one(acrosses, "tiles")
        if example_of(acrosses) <= _STRIPE or not self._numbers.are_fixed:
            return code.split(code.group, [tall, wide])
        matrix, tile = code.split(code.group, [tall * wide])
        stripe, within = code.split(tile, [wide * _STRIPE])
        across, down = code.split(within, [minimum(tall - stripe * _STRIPE, _STRIPE)])
        return [matrix, stripe * _STRIPE + down, across]

    def routine(self, epilogue: Nest) -> Routine:
        code, copier = self._code, self._micro_kernel.copier
        sums = self._micro_kernel.zeros(code, self._tile, self._tiling.dtype, self._worker)
        # An empty part multiplies zeros once. With a path around the loop, NVIDIA's assembler may
        # wait for each of the tensor cores' instructions in turn.
        if copier and all(loader.can_copy for loader in self._loaders):
            self._accumulate_copies(sums, copier, epilogue)
        else:
            self._accumulate_through_registers(sums)
        self._micro_kernel.wait(code, 0, sums)
        self._finish(sums, epilogue)
        groups = self._product.parts * self._product.sizes[0] * math.prod(self._grid)
        return code.finish("gemm", groups, self._tiling.threads)

    def _arrays_at(self, stage: Number) -> list[Array]:
        left = self._panels + stage
        return [left, left + self._loaders[0].panel.size]

    def _multiply(self, sums: Sums, stage: Value) -> None:
        pairs = zip(self._loaders, self._arrays_at(stage), strict=True)
        panels, dtype = [loader.panel.placed(array) for loader, array in pairs], self._tiling.dtype
        self._micro_kernel.multiply(self._code, self._tile, dtype, self._worker, sums, *panels)

    def _accumulate_through_registers(self, sums: Sums) -> None:
        code, tile, micro_kernel = self._code, self._tile, self._micro_kernel
        first, stage = code.variable(code.index, self._start, "first"), code.variable("int32", 0)

        def fetch() -> None:
            with code.when(first < self._stop):
                for loader in self._loaders:
                    loader.fetch(first, self._stop)

        for loader in self._loaders:
            loader.declare_registers()
        fetch()
        with code.repeat(first < self._stop):
            for loader, array in zip(self._loaders, self._arrays_at(stage), strict=True):
                loader.stage(array)
            code.assign(first, first + tile.depth)
            micro_kernel.publish(code)
            if micro_kernel.is_asynchronous:
                fetch()
                micro_kernel.wait(code, 0, [])  # After the barrier, its panels may be staged over.
                code.barrier()
            else:
                code.barrier()
                fetch()
            self._multiply(sums, stage)
            if tile.stages > 1:
                code.assign(stage, self._stage_size - stage)
            else:
                code.barrier()

    def _accumulate_copies(self, sums: Sums, copier: Copier, epilogue: Nest) -> None:
        """Keep several stages of copies in flight, and with enough stages, a product as well."""
        code, tile, micro_kernel = self._code, self._tile, self._micro_kernel
        running = int(micro_kernel.is_asynchronous and tile.stages > 3)
        ahead, ring = tile.stages - 1 - running, tile.stages * self._stage_size
        may_be_empty = _may_copy_nothing(self._product, self._tiling)

        def copy(first: Value, stage: Number) -> None:
            with code.when((first < self._stop) | first.equals(self._start) & may_be_empty):
                for loader, array in zip(self._loaders, self._arrays_at(stage), strict=True):
                    loader.copy(copier, code.position(first), self._stop, array)
            copier.commit(code)

        with code.loop(0, ahead) as turn:
            copy(self._start + turn * tile.depth, turn * self._stage_size)
        first = code.variable(code.index, self._start, "first")
        early = maximum(self._stop - self._start - _PREFETCH_DEPTH, 0) // tile.depth * tile.depth
        near_end = code.position(self._start + early, "near_end")
        reading = code.variable("int32", 0, "stage")
        filling = code.variable("int32", ahead * self._stage_size, "stage")
        with code.repeat(first < self._stop):
            copier.wait(code, ahead - 1)
            micro_kernel.publish(code)
            micro_kernel.wait(code, running, [])
            code.barrier()
            if micro_kernel.is_asynchronous:
                self._multiply(sums, reading)
            copy(first + ahead * tile.depth, filling)
            if not micro_kernel.is_asynchronous:
                self._multiply(sums, reading)
            with code.when(first.equals(near_end)):
                self._prefetch(copier, epilogue)
            code.assign(first, first + tile.depth)
            for stage in (reading, filling):
                following = stage + self._stage_size
                code.assign(stage, select(following < ring, following, 0))

    def _prefetch(self, copier: Copier, epilogue: Nest) -> None:
        """Ask for what the epilogue reads. Every unit gets there at once, and all would wait."""
        code, tile = self._code, self._tile
        for load in map(epilogue.code.__getitem__, epilogue.indices_of("load")):
            if (
                load.arguments
                or not load.at
                or not all(load.at.strides)
                or load.at.strides[-1] != 1
            ):
                continue
            length = LINE_BYTES // dtypes.itemsize(load.dtype)
            lines = ceiling(tile.columns, length)
            with code.loop(code.thread, tile.rows * lines, self._tiling.threads) as flat:
                down, line = code.split(flat, [lines])
                row, column = self._first_row + down, self._first_column + line * length
                with code.when((row < self._rows) & (column < self._columns)):
                    at = _epilogue_at(
                        self._numbers, epilogue, 1, self._matrix * self._rows + row, column
                    )
                    copier.prefetch(code, at.located(load))

    def _finish(self, sums: Sums, epilogue: Nest) -> None:
        """Run the epilogue on as many bands at a time as local memory holds."""
        code, tiling, tile = self._code, self._tiling, self._tile
        all_bands, band_size = tile.rows // tiling.band_rows, tiling.band_rows * tiling.pitch
        most = tiling.local_bytes // tiling.band_bytes
        bands = max(count for count in range(1, most + 1) if all_bands % count == 0)
        results = code.local(accumulator(tiling.dtype), bands * band_size * tile.slices)
        own = results + self._worker.slice * (bands * band_size)
        with code.loop(0, all_bands, bands) as first_band:
            code.barrier()
            for band in range(all_bands):
                with code.when(first_band.equals(band // bands * bands)):
                    to = own + band % bands * band_size
                    self._micro_kernel.spill(code, tile, self._worker, sums, band, to, tiling.pitch)
            code.barrier()
            first_row = code.position(self._first_row + first_band * tiling.band_rows)
            self._map(epilogue, results, first_row, bands * tiling.band_rows)

    def _map(self, epilogue: Nest, results: Array, first_row: Value, rows: int) -> None:
        code, tiling, tile = self._code, self._tiling, self._tile
        width = min(widest_vector(epilogue), power_below(rows * tile.columns // tiling.threads))
        width = common_divisor(width, self._product.sizes[2], tile.columns)
        across = min(tile.columns // width, tiling.threads)
        down = tiling.threads // across
        own_row, vector = code.split(code.thread, [across])
        count = code.position(minimum(self._rows - first_row, rows))
        stop = code.position(minimum(self._columns - self._first_column, tile.columns))
        turns, length = ceiling(rows, down), len(epilogue.code) * ceiling(width, VECTOR)
        batch, unroll = 1, min(turns, VECTOR, power_below(_UNROLLED_INSTRUCTIONS // length))
        loads = [each.at for each in epilogue.code if each.function == "load"]
        if any(at and any(at.strides[:-1]) for at in loads):
            batch = min(
                turns, _MOST_BATCHED_ROWS, power_below(_BATCHED_INSTRUCTIONS // len(epilogue.code))
            )
            unroll = 1

        def begin(row: Value, column: Value) -> Evaluation:
            slices = [
                code.load_vector(results, (row + start) * tiling.pitch + column, width)
                for start in range(0, tile.slices * rows, rows)
            ]
            flat = self._matrix * self._rows + first_row + row
            return begin_epilogue(
                self._numbers, epilogue, slices, flat, self._first_column + column
            )

        with (
            code.when((own_row < down) | (down * across == tiling.threads)),
            code.loop(vector * width, stop, across * width) as column,
            code.loop(own_row, count, batch * down, unroll) as row,
        ):
            # Rows past the end read the thread's first again, and store nothing.
            begun: list[tuple[Value | bool, Evaluation]] = [(True, begin(row, column))]
            for further in range(down, batch * down, down):
                exists = row + further < count
                begun.append((exists, begin(code.let(select(exists, row + further, row)), column)))
            for is_stored, evaluation in begun:
                with code.when(is_stored):
                    evaluation.run(epilogue.indices_of("store"))


def begin_epilogue(
    numbers: Numbers, epilogue: Nest, slices: list[list[Value]], row: Value, column: Value
) -> Evaluation:
    """Add up each slice's sums for a few neighbouring results, and load what their map needs."""
    sums = [numbers.code.let(sum(rest, first)) for first, *rest in zip(*slices, strict=True)]
    evaluation = _epilogue_at(numbers, epilogue, len(sums), row, column)
    evaluation.values |= dict.fromkeys(epilogue.indices_of("product"), sums)
    evaluation.run(epilogue.indices_of("load"))
    return evaluation


def _epilogue_at(
    numbers: Numbers, epilogue: Nest, width: int, row: Value, column: Value
) -> Evaluation:
    code, outer = numbers.code, []
    if epilogue.extents[1:]:
        outer = code.split(row, numbers.row(epilogue.extents[1:-1], "extent"))
    return Evaluation(numbers, epilogue, width, dict(enumerate([*outer, code.position(column)])))
