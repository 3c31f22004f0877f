"""The steps that attention's kernels are made of, for one group."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gingham.compiler.kernels import CompositeKernel, View
from gingham.core import dtypes, ops
from gingham.core.extents import example_of, identical
from gingham.core.ops.views import row_major
from gingham.gpu.micro_kernels.base import Coordinate, Grid, Panel, Sums, Tile, by_runs
from gingham.gpu.sizes import ceiling, highest
from gingham.gpu.templates.attention.blocking import padded
from gingham.gpu.templates.attention.choice import choose, is_large
from gingham.gpu.templates.attention.masks import MaskRows, visible_keys
from gingham.gpu.templates.attention.moving import Matrix, Mover, Operand
from gingham.gpu.templates.numbers import Numbers
from gingham.gpu.traits import GpuTraits
from gingham.kernel import functions
from gingham.kernel.builder import Builder
from gingham.kernel.statements import Array, Routine
from gingham.kernel.values import Value, maximum, minimum

_CROWD = 4  # Of groups on a unit. One more is not worth any registers.
_SECTION = 8  # Groups for each unit. With twice as many, the cache loses what the order gains.


def attention_of(kernel: CompositeKernel) -> ops.Attention:
    op = kernel.op.attention if isinstance(kernel.op, ops.AttentionGradient) else kernel.op
    assert isinstance(op, ops.Attention)
    return op


def reach_of(view: View) -> int:
    return view.offset + sum(
        n * abs(step) for n, step in zip(view.shape, view.strides, strict=True)
    )


class Blocks:
    """Rows are queries and columns are keys, except in the kernels of the keys' gradients."""

    def __init__(self, kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits) -> None:
        self.op, self._traits = attention_of(kernel), traits
        self.blocking = blocking = choose(kernel, traits)
        self.tile, self.micro_kernel = blocking.tile, blocking.micro_kernel
        (batch, queries, self.heads, _), (_, keys, key_heads, _) = (
            view.shape for view in kernel.inputs[:2]
        )
        self._has_cache = example_of(keys) > example_of(queries)
        self.heads_per_key = self.heads // key_heads

        dense = [View(each.shape, each.dtype, 0, row_major(each.shape)) for each in kernel.results]
        views = [*kernel.inputs, *dense]
        self.code = code = Builder(arrays, highest(*map(reach_of, views)))
        self._numbers = Numbers(code, is_large(kernel, traits))
        operands = list(map(self._operand, arrays, views))
        self.inputs, self.results = operands[: -len(dense)], operands[-len(dense) :]
        self.given = self.op.named(self.inputs)
        self.queries, self.keys = self._numbers.row((queries, keys), "length")
        self.offset = code.position(0)
        if self.op.has_offset:
            offset = code.load(self.given.offset.array, self.given.offset.at())
            self.offset = code.position(minimum(maximum(offset, -self.queries), self.keys))

        heads, rows = (key_heads, keys) if blocking.rows_are_keys else (self.heads, queries)
        blocks = ceiling(rows, self.tile.rows)
        self._groups = batch * heads * blocks
        head, block = self._place(batch * heads, blocks)
        self.batch, self.head = code.split(head, [heads])
        self.first_row = code.position(block * self.tile.rows, "first_row")
        self.worker, self.mover = self.micro_kernel.worker(code, self.tile), Mover(code, blocking)

        if blocking.micro_kernel.copier and is_large(kernel, traits):
            self._ask_for_room()
        self._own_rows = [row.value for row in self.micro_kernel.rows(self.tile, self.worker)]
        self.rows = [self.first_row + row for row in self._own_rows]

        self._end = blocking.scratch_bytes
        self.weights = self._placed(blocking.weights_panel)
        self._free_bytes = self._end  # The streamed panels are free before and after the stream.
        self.streamed = [self._placed(each, self.tile.stages) for each in blocking.streamed_panels]
        self.own = list(map(self._placed, blocking.own_panels))
        self._panel_bytes = self._end
        self._exchange = self._floats(blocking.exchange_size(traits))
        self.records = self._floats(blocking.records_size)

    def _ask_for_room(self) -> None:
        """Where few groups share a unit, a compiler's few spare registers may cost one of them."""
        op, groups = self.op, self.blocking.together(self._traits)
        has_full_mask = op.masked and not identical(self.given.mask.view.strides[2:3], [0])
        needs_more = has_full_mask or op.biased or op.dropout or op.soft_cap
        if 1 < groups <= _CROWD and not needs_more:
            self.micro_kernel.leave_room(self.code, groups)

    def _operand(self, array: Array, view: View) -> Operand:
        offset = self._numbers.one(view.offset, "offset", array.name)
        return Operand(array, view, self._numbers.row(view.strides, "stride"), offset)

    def _place(self, heads: int, blocks: int) -> Sequence[Value]:
        """Return the group's head, among those of all samples, and its block of rows.

        Under a causal mask the last queries, and the first keys, have most to do, so go first.
        They do so across a section of heads, which is short enough for its blocks to share a cache.
        """
        code, count = self.code, self._numbers.one(blocks, "blocks")
        if not self.op.causal or count.known == 1:
            return code.split(code.group, [count])
        most = code.position((count + (_SECTION * self._traits.units - 1)) // count)
        # All is counted from the end, so that the last section is whole, and evens out the units.
        total = self._numbers.one(heads, "heads")
        section, within = code.split(total * count - 1 - code.group, [code.position(most * count)])
        block, head = code.split(within, [code.position(minimum(most, total - section * most))])
        block = count - 1 - block if self.blocking.rows_are_keys else block
        return total - 1 - (section * most + head), block

    def _placed(self, panel: Panel, copies: int = 1) -> Panel:
        dtype, size = self.blocking.staged_dtype, copies * panel.size
        array = self.code.local(dtype, size, self._end, panel.alignment)
        self._end += size * dtypes.itemsize(dtype)
        return panel.placed(array)

    def _floats(self, count: int) -> Array:
        self._end += 4 * count
        return self.code.local("float32", count, self._end - 4 * count)

    def finish(self, kind: str) -> Routine:
        return self.code.finish(kind, self._groups, self.blocking.threads)

    def matrix(self, operand: Operand, length: Value, head: Value | None = None) -> Matrix:
        return Matrix(operand, self.batch, self.head if head is None else head, length)

    def columns(self, tile: Tile) -> list[Coordinate]:
        runs = self.micro_kernel.columns(tile, self.worker)
        return [first.moved(step) for first, width in runs for step in range(width)]

    @property
    def leads_row(self) -> Value:
        """Whether this thread is the first of those that share its rows."""
        return (self.code.thread % self.blocking.sharers).equals(0)

    def keep(self, *matrices: Matrix) -> None:
        """Bring the group's rows of some matrices into panels, for a `Stream` to multiply."""
        for matrix, panel in zip(matrices, self.own, strict=True):
            self.mover.fill(panel, matrix, self.first_row, self.tile.rows)

    def zeros(self, columns: int) -> Sums:
        tile = self.tile._replace(columns=columns)
        return self.micro_kernel.zeros(self.code, tile, "float32", self.worker)

    def add_weighted(
        self, sums: Sums, depth: int, block: Tile, weights: Grid, streamed: Panel
    ) -> None:
        """Start to add the rows of a block to each of the group's, with these weights."""
        code, micro_kernel, worker = self.code, self.micro_kernel, self.worker
        tile, right = block._replace(columns=depth, depth=block.columns), streamed.transposed()
        dtype = self.blocking.dtype
        if micro_kernel.multiplies_registers:
            micro_kernel.multiply_registers(code, tile, dtype, worker, sums, weights, right)
            return
        code.barrier()
        micro_kernel.stage(code, block, dtype, worker, weights, self.weights)
        code.barrier()
        micro_kernel.multiply(code, tile, dtype, worker, sums, self.weights, right)

    def wait(self, *sums: Sums, pending: int = 0) -> None:
        """Wait for some sums, after which `pending` other products have been started."""
        self.micro_kernel.wait(self.code, pending, [row for each in sums for row in each])

    def along_rows(self, values: Grid, combine: Callable[[Value, Value], Value]) -> list[Value]:
        """Return, for each of this thread's rows, the combination of the whole block's values."""
        code, sharers = self.code, self.blocking.sharers

        def fold(terms: Sequence[Value]) -> Value:
            half = len(terms) // 2
            return code.let(combine(fold(terms[:half]), fold(terms[half:]))) if half else terms[0]

        own = list(map(fold, values))
        if sharers <= self._traits.subgroup_size:
            return [code.across_lanes(value, sharers, combine) for value in own]
        starts = [row * sharers for row in self._own_rows]
        code.barrier()  # The last exchange may still be being read.
        for start, value in zip(starts, own, strict=True):
            code.store(self._exchange, start + code.thread % sharers, value)
        code.barrier()
        return [fold(code.load_vector(self._exchange, start, sharers)) for start in starts]

    def store_rows(self, *results: tuple[Matrix, Grid]) -> None:
        """Write the group's rows of some results, once the panels are no longer needed.

        A thread's few neighbours are too short for memory, so they meet in the panels' place.
        """
        code, blocking, micro_kernel = self.code, self.blocking, self.micro_kernel
        depths = [padded(matrix.operand.view.shape[3]) for matrix, _ in results]
        tiles = [self.tile._replace(columns=depth) for depth in depths]
        layouts = [micro_kernel.two_way_panel(tile.rows, tile.columns) for tile in tiles]
        fits = self._free_bytes + blocking.bytes_of(layouts) <= self._panel_bytes
        if not (fits and all(self.mover.can_drain(x) for x, _ in results)):
            for tile, (matrix, values) in zip(tiles, results, strict=True):
                self._store_directly(tile, matrix, values)
            return
        self._end = self._free_bytes
        staged = list(zip(tiles, map(self._placed, layouts), results, strict=True))
        code.barrier()
        for tile, panel, (_, values) in staged:
            micro_kernel.stage(code, tile, blocking.dtype, self.worker, values, panel)
        code.barrier()
        for tile, panel, (matrix, _) in staged:
            self.mover.drain(panel, matrix, self.first_row, tile.rows)

    def _store_directly(self, tile: Tile, matrix: Matrix, values: Grid) -> None:
        code, (operand, batch, head, length), dtype = self.code, matrix, self.blocking.dtype
        depth = operand.view.shape[3]
        runs, widest = self.micro_kernel.columns(tile, self.worker), operand.array.widest(depth)
        for row, held in zip(self.rows, values, strict=True):
            with code.when(row < length):
                start = code.position(operand.at(batch, row, head))
                for (column, width), part in by_runs(runs, held):
                    if dtype in dtypes.HALVES:
                        part = [functions.pack(code, dtype, value) for value in part]
                    for step in range(0, width, width := min(width, widest)):
                        with code.when((column.value + step < depth) | (depth == tile.columns)):
                            at = start + column.value + step
                            code.store_vector(operand.array, at, part[step : step + width])

    def visible_keys(self) -> Value:
        """Return a count of keys, beyond which the group's queries see none."""
        end = self.keys
        if self.op.causal:
            end = maximum(minimum(end, self.first_row + self.tile.rows + self.offset), 0)
        if self.op.masked and self._has_cache:
            mask, count = self.given.mask, minimum(self.queries - self.first_row, self.tile.rows)

            def at(row: Value, key: Value) -> Value:
                return mask.at(self.batch, self.head, self.first_row + row, key)

            rows, threads = MaskRows(mask.array, mask.view, count, at), self.blocking.threads
            end = minimum(
                end, visible_keys(self.code, rows, end, threads, self._free_bytes, self._traits)
            )
        return end
