"""The routines that find an operand's offsets, and copy it as the unit's words.

They take an `Operand` whose depth counts elements, and pad it with zeros to whole steps.
"""

from __future__ import annotations

from collections.abc import Sequence

from gingham.plugin import DType, dtypes
from gingham_llvm_cpu.body import first_lanes, load
from gingham_llvm_cpu.gemm.tiles import OPERAND, Operand, Tiles
from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Value, ceil_divide
from gingham_llvm_cpu.shuffles import as_words, transposed, untransposed
from gingham_llvm_cpu.system import CACHE_LINE
from gingham_llvm_cpu.units import LEFT, RIGHT

_PACKED_TOGETHER = 8  # Steps of depth packed side by side: as many streams as prefetchers follow.
_TURNED = 4  # Words of each line that are transposed at once.
_SCANNED = 16  # Offsets that are compared at once.


def describe_axes(axes: Sequence[tuple[int, int]], itemsize: int) -> list[int]:
    """Return extents and strides as `offsets` reads them: a count, then pairs, innermost first."""
    axes = axes or [(1, 0)]
    return [len(axes), *[n for extent, stride in axes[::-1] for n in (extent, stride * itemsize)]]


def write_offsets(tiles: Tiles) -> Function:
    """`offsets(axes, start, count, table)` writes the offsets of some flat indices."""
    function = tiles.module.function("offsets", POINTER, INDEX, INDEX, POINTER)
    axes, start, count, table = function.arguments
    extent, stride, done = axes[1], axes[2], function.variable(0)
    with function.repeat(lambda: done.get() < count):
        flat = start + done.get()
        inner = flat % extent
        rest, offset = function.variable(flat // extent), function.variable(inner * stride)
        with function.loop(1, axes[0]) as axis:
            offset.set(offset.get() + rest.get() % axes[2 * axis + 1] * axes[2 * axis + 2])
            rest.set(rest.get() // axes[2 * axis + 1])
        run = function.least(count - done.get(), extent - inner)
        # This writes up to three entries too many, which the next run or the slack takes.
        entries = function.variable(
            offset.get() + function.constant([0, 1, 2, 3], INDEX, 4) * stride
        )
        with function.loop(0, run, 4) as index:
            table.at(done.get() + index, INDEX).store(entries.get())
            entries.set(entries.get() + 4 * stride)
        done.set(done.get() + run)
    return function


def write_pack_left(tiles: Tiles) -> Function:
    """Takes an `Operand` of rows, the first one's place, and the bytes between rows.

    Each becomes contiguous. Up to a vector is written past its end, and as many rows past the last.
    """
    return _LeftPacker(tiles, LEFT, "pack_left").write()


def write_pack_right(tiles: Tiles) -> Function:
    """Takes an `Operand` of columns, the first panel's place, and the bytes between panels.

    A panel is a tile's width of columns, word by word. Past the last column, its lanes hold
    harmless values, whose products are never used.
    """
    return _RightPacker(tiles, RIGHT, "pack_right").write()


class _Packer:
    def __init__(self, tiles: Tiles, side: int, name: str) -> None:
        self.tiles, self.unit, self.side = tiles, tiles.unit, side
        self.function = tiles.module.function(name, *OPERAND, POINTER, INDEX)
        self.source = Operand(*self.function.arguments[:5])
        self.packed, self.stride = self.function.arguments[5:]
        self.stored, self.factor = self.unit.carried(side)
        self.itemsize = dtypes.itemsize(self.stored)
        self.words = ceil_divide(self.source.depth, self.unit.depths)

    def read(self, place: Value, lanes: int, mask: Value | None = None) -> Value:
        return self.unit.converted(load(place, self.stored, lanes, mask), self.side)

    def depth(self, word: Value, index: int) -> Value:
        """Return the offset of one of a word's elements. Past the last, that one is repeated."""
        k = word * self.unit.depths + index
        return self.source.depths[self.function.least(k, self.source.depth - 1)]

    def across(self, start: Value, word: Value, lanes: int, mask: Value | None = None) -> Value:
        """Return one word of each of some lines, which are neighbours from `start` on."""
        depths = [self.depth(word, index) for index in range(self.unit.depths)]
        return as_words([self.read(start.at(k), lanes, mask) for k in depths], self.unit.sums)

    def are_apart(self, table: Value, count: int, first: Value | None = None) -> Value:
        """Return for each of some offsets whether it is not where a contiguous run would be."""
        steps = [*range(0, count * self.itemsize, self.itemsize)]
        expected = (first or table[0]) + self.function.constant(steps, INDEX, count)
        return table.load(INDEX, count).differs(expected)

    def neighbours(self, table: Value, most: Value) -> Value:
        """Return how many of the first offsets are contiguous."""
        function, count = self.function, self.function.variable(0)
        goes_on = function.variable(function.constant(1, "bool"))
        with function.repeat(lambda: goes_on.get() & (count.get() < most)):
            first = table[0] + count.get() * self.itemsize
            apart = self.are_apart(table.at(count.get(), INDEX), _SCANNED, first).lane_bits()
            count.set(count.get() + (apart | 1 << _SCANNED).zero_bits("cttz"))
            goes_on.set(apart.equals(0))
        return function.least(count.get(), most)


class _LeftPacker(_Packer):
    def write(self) -> Function:
        function, source = self.function, self.source
        lines, depths = (
            self.neighbours(table, function.least(count, _SCANNED))
            for table, count in ((source.lines, source.extent), (source.depths, source.depth))
        )
        with function.when(lines > depths):
            self._turn()
        with function.when(lines <= depths):
            self._copy()
        end = self.unit.words(source.depth) * self.unit.depths
        zeros = function.constant(0, self.factor, self.tiles.lanes * self.unit.depths)
        with (
            function.loop(source.depth, end, zeros.lanes) as k,
            function.loop(0, source.extent) as row,
        ):
            self.packed.at(row * self.stride).at(k, self.factor).store(zeros)
        return function

    def _copy(self) -> None:
        """Take one contiguous run of depth at a time, from every row."""
        function, source, done = self.function, self.source, self.function.variable(0)
        lanes = self.tiles.lanes * self.unit.depths
        with function.repeat(lambda: done.get() < source.depth):
            first = done.get()
            run = self.neighbours(source.depths.at(first, INDEX), source.depth - first)
            whole, start = run & -lanes, source.start.at(source.depths[first])
            with function.loop(0, source.extent) as row:
                line = start.at(source.lines[row])
                into = self.packed.at(row * self.stride).at(first, self.factor)

                def move(k: Value, count: int, mask: Value | None = None) -> None:
                    values = self.read(line.at(k, self.stored), count, mask)
                    into.at(k, self.factor).store(values)

                with function.loop(0, whole, lanes) as k:
                    move(k, lanes)
                if self._masks(self.stored):
                    with function.when(whole < run):
                        move(whole, lanes, first_lanes(run - whole, lanes))
                else:
                    with function.loop(whole, run) as k:
                        move(k, 1)
            done.set(first + run)

    def _masks(self, dtype: DType) -> bool:
        return 0 < self.tiles.instructions.masked_bytes <= dtypes.itemsize(dtype)

    def _turn(self) -> None:
        """Transpose a vector of neighbouring rows at a time."""
        function, source, lanes = self.function, self.source, max(self.tiles.lanes, _TURNED)
        together = max(_TURNED, 2 * _PACKED_TOGETHER // self.unit.depths)
        with function.loop(0, self.words, together) as first:
            last, done = function.least(first + together, self.words), function.variable(0)
            self._prefetch(last * self.unit.depths, together * self.unit.depths)
            with function.repeat(lambda: done.get() < source.extent):
                top = done.get()
                most = function.least(source.extent - top, lanes)
                used = self.neighbours(source.lines.at(top, INDEX), most)
                start, into = source.start.at(source.lines[top]), self.packed.at(top * self.stride)
                for condition, mask in (
                    (used.equals(lanes), None),
                    (used < lanes, first_lanes(used, lanes)),
                ):
                    with function.when(condition), function.loop(first, last, _TURNED) as word:
                        vectors = [
                            self.across(start, word + n, lanes, mask) for n in range(_TURNED)
                        ]
                        place = into.at(word, self.unit.sums).opaque()
                        for block in untransposed(vectors):
                            place.store(block)
                            place = place.at(self.stride).opaque()
                done.set(top + used)

    def _prefetch(self, first: Value, count: int) -> None:
        """Ask for the steps of depth that will be packed next, whose lines lie side by side."""
        function, source = self.function, self.source
        with function.loop(first, function.least(first + count, source.depth)) as k:
            start = source.start.at(source.depths[k])
            with function.loop(0, source.extent, CACHE_LINE // self.itemsize) as line:
                function.prefetch(start.at(source.lines[line]), 3)
            function.prefetch(start.at(source.lines[source.extent - 1]), 3)


class _RightPacker(_Packer):
    def write(self) -> Function:
        function, source, width, lanes = (
            self.function,
            self.source,
            self.tiles.width,
            self.tiles.lanes,
        )
        dense = self._dense_columns()
        together = max(_PACKED_TOGETHER // self.unit.depths, _TURNED)
        with function.loop(0, self.words, together) as first:
            last = function.least(first + together, self.words)
            with function.loop(0, dense, width) as column:
                start, panel = source.start.at(source.lines[column]), self._place(column)
                with function.loop(first, last) as word:
                    self._row(panel, word).store(self.across(start, word, width))
        with function.loop(dense, source.extent, lanes) as column:
            used = function.least(source.extent - column, lanes)
            self._vector(source.lines.at(column, INDEX), used, self._place(column))
        if self.unit.depths > 1:
            self._clear_padding()
        return function

    def _dense_columns(self) -> Value:
        """Return how many of the first columns are whole panels in memory."""
        source, width, dense = self.source, self.tiles.width, self.function.variable(0)

        def next_is_dense() -> Value:
            apart = self.are_apart(source.lines.at(dense.get(), INDEX), width)
            return (dense.get() + width <= source.extent) & ~apart.any()

        with self.function.repeat(next_is_dense):
            dense.set(dense.get() + width)
        return dense.get()

    def _place(self, column: Value) -> Value:
        width = self.tiles.width
        return self.packed.at(column // width * self.stride).at(column % width, self.unit.sums)

    def _row(self, panel: Value, word: Value) -> Value:
        return panel.at(word * self.tiles.width, self.unit.sums)

    def _vector(self, table: Value, used: Value, panel: Value) -> None:
        """Pack up to a vector of columns: along them, across them, or one element at a time."""
        function, source, lanes, sums = self.function, self.source, self.tiles.lanes, self.unit.sums
        done, mask = function.variable(0), first_lanes(used, lanes)
        with function.when(~(self.are_apart(table, lanes) & mask).any()):
            start = source.start.at(table[0])
            with function.loop(0, self.words) as word:
                self._row(panel, word).store(self.across(start, word, lanes, mask))
            done.set(self.words)
        starts = [source.start.at(table[function.least(used - 1, n)]) for n in range(lanes)]
        with function.repeat(lambda: done.get() < self.words):
            word, count = done.get(), _TURNED * self.unit.depths
            if lanes >= _TURNED:
                depths = source.depths.at(word * self.unit.depths, INDEX)
                is_whole = word * self.unit.depths + count <= source.depth
                with function.when(is_whole & ~self.are_apart(depths, count).any()):
                    depth = depths[0]
                    blocks = [self.read(start.at(depth), count).viewed_as(sums) for start in starts]
                    for index, vector in enumerate(transposed(blocks)):
                        self._row(panel, word + index).store(vector)
                    done.set(word + _TURNED)
            with function.when(done.get().equals(word)), function.loop(0, lanes) as lane:
                start = source.start.at(table[function.least(used - 1, lane)])
                self._row(panel, word).at(lane, sums).store(self.across(start, word, 1))
            done.set(function.greatest(done.get(), word + 1))

    def _clear_padding(self) -> None:
        function, source, depths = self.function, self.source, self.unit.depths
        with function.loop(source.depth // depths, self.unit.words(source.depth)) as word:
            kept = function.greatest(source.depth - word * depths, 0) * (32 // depths)
            mask = ((function.constant(1) << kept) - 1).resized("int32")
            with function.loop(0, source.extent, self.tiles.lanes) as column:
                place = self._row(self._place(column), word)
                place.store(place.load("int32", self.tiles.lanes) & mask)
