"""How weights lie in memory, and how to turn them into vectors of neighbouring columns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from gingham.plugin import DType, dtypes
from gingham.plugin.compiler import Instruction
from gingham_llvm_cpu.body import lanes_of
from gingham_llvm_cpu.functions import cast, compute
from gingham_llvm_cpu.ir import Value
from gingham_llvm_cpu.shuffles import as_words, transposed
from gingham_llvm_cpu.system import CACHE_LINE, InstructionSet
from gingham_llvm_cpu.units import RIGHT, Unit

TRANSPOSED_BYTES = 16
"""How much of each column is read at a time, where a column's weights are neighbours."""


@dataclass(frozen=True)
class Format:
    """What a kernel is compiled for. `packed_axis` and the scaling are those of `QuantizedDot`."""

    dtype: DType
    is_transposed: bool
    packed_axis: int | None = None
    scaling: tuple[DType, ...] = ()  # Of the scales and the zeros.
    dot: Unit | None = None  # For a product of bytes. Others are decoded to float32.

    @property
    def bits(self) -> int:
        return 8 * dtypes.itemsize(self.dtype) if self.packed_axis is None else 4

    @property
    def sums(self) -> DType:
        return "int32" if self.dot else "float32"

    @property
    def word(self) -> int:
        """How many depths one multiply-add takes."""
        return self.dot.depths if self.dot else 1

    @property
    def step(self) -> int:
        """How many words of depth are read at a time."""
        if self.is_transposed:
            return 8 * TRANSPOSED_BYTES // self.bits // self.word
        return 2 if self.packed_axis == 0 else 1

    @property
    def operands(self) -> int:
        """The left operand and the weights, then any scales, zeros and groups."""
        return 5 if self.scaling else 2


class Matrix(NamedTuple):
    """The numbers of a `Reader`."""

    depth: Any
    columns: Any
    stride: Any  # In bytes, from one line in memory to the next.


class Reader:
    def __init__(
        self, format: Format, instructions: InstructionSet, pointers: Value, matrix: Matrix
    ) -> None:
        self.format, self.matrix, self._instructions = format, matrix, instructions
        self.function, self.lanes = pointers.function, lanes_of(instructions)
        self._weights, *self._scaling = map(pointers.pointer, range(1, format.operands))

    def address(self, word: Value, column: Value) -> Value:
        """Return where a step of depth begins."""
        format, stride = self.format, self.matrix.stride
        if format.is_transposed:
            return self._weights.at(column * stride + (word * (format.word * format.bits) >> 3))
        line = word >> 1 if format.packed_axis == 0 else word * format.word
        within = column >> 1 if format.packed_axis == 1 else column * dtypes.itemsize(format.dtype)
        return self._weights.at(line * stride + within)

    def prefetch(self, word: Value, column: Value, width: int, ahead: Value) -> None:
        """Ask for as many bytes as a step of `width` columns has, `ahead` bytes further on."""
        function, format = self.function, self.format
        if format.is_transposed:  # Those columns are one stretch of memory, taken in its order.
            done = word * (format.word * format.bits * width) >> 3
            starts = [self.address(function.constant(0), column).at(done)]
        else:
            start = self.address(word, column)
            starts = [start.at(self.matrix.stride * line) for line in range(format.word)]
        size = width * format.bits * format.step * format.word // 8 // len(starts)
        for start in starts:
            for offset in range(0, size, CACHE_LINE):
                function.prefetch(start.at(ahead + offset), 2)

    def transposed_words(self, start: Value) -> list[Value]:
        """Return a step's bits, as vectors that hold 32 from each column."""
        lines = [start.at(self.matrix.stride * lane) for lane in range(self.lanes)]
        return transposed([line.load("int32", TRANSPOSED_BYTES // 4) for line in lines])

    def factors(self, start: Value, word: Value) -> list[Value]:
        """Return a vector of columns for each word of the step at `start`, without scaling."""
        format, lanes = self.format, self.lanes
        if format.is_transposed:
            return [x for words in self.transposed_words(start) for x in self._in_word(words)]
        if format.dot:
            return [self._interleaved(start, word)]
        if format.packed_axis == 0:
            pairs = start.load(format.dtype, lanes).resized("int32")
            return [self._field(pairs, 0), cast(pairs >> 4, "float32")]
        if format.packed_axis == 1:
            return [self._nibbles(start)]
        return [self._floats(start, format.dtype)]

    def groups(self, depth: Value) -> Value:
        return self._scaling[2].at(depth, "int32")

    def scale_and_zero(self, group: Value, column: Value) -> list[Value]:
        index = group.resized("int64") * self.matrix.columns + column
        return [
            self._floats(table.at(index * dtypes.itemsize(dtype)), dtype)
            for table, dtype in zip(self._scaling, self.format.scaling, strict=False)
        ]

    def prefetch_scaling(self, group: Value, column: Value, width: int) -> None:
        index = group.resized("int64") * self.matrix.columns + column
        for table, dtype in zip(self._scaling, self.format.scaling, strict=False):
            size = dtypes.itemsize(dtype)
            for offset in range(0, width * size, CACHE_LINE):
                self.function.prefetch(table.at(index * size + offset), 3)

    def _floats(self, start: Value, dtype: DType) -> Value:
        if dtype in dtypes.HALVES:
            return self._widened(start.load("uint16", self.lanes), dtype)
        values = start.load(dtype, self.lanes)
        return values if dtype == "float32" else cast(values.resized("int32"), "float32")

    def _widened(self, halves: Value, dtype: DType) -> Value:
        return compute(Instruction("unpack", "float32", detail=dtype), [halves], self._instructions)

    def _field(self, words: Value, position: int | Value) -> Value:
        """Return the code that begins `position` bits into each word."""
        spare = 32 - self.format.bits
        top = words << (spare - position)
        signed = top if self.format.dtype == "int8" else top.bits_as("uint32")
        return cast((signed >> spare).bits_as("int32"), "float32")

    def _nibbles(self, start: Value) -> Value:
        lanes = range(self.lanes)
        if self.lanes < 8:
            words = start.load("uint16").resized("int32").spread(self.lanes)
        elif self.lanes == 8:
            words = start.load("int32").spread(self.lanes)
        else:
            words = start.load("int32", self.lanes // 8).shuffled([lane // 8 for lane in lanes])
        positions = self.function.constant([4 * (lane % 8) for lane in lanes], "int32", self.lanes)
        return self._field(words, positions)

    def _in_word(self, words: Value) -> list[Value]:
        """Return the factors in 32 bits of each column."""
        format, dot = self.format, self.format.dot
        if dot and dot.depths == 4:
            return [dot.converted(words.viewed_as(format.dtype), RIGHT).viewed_as("int32")]
        if dot:  # Each byte moves to the top of an int16, to get its sign.
            picks = [4 * lane + byte for lane in range(self.lanes) for byte in (0, 0, 1, 1)]
            halves = [
                words.viewed_as("int8").shuffled([i + skip for i in picks]) for skip in (0, 2)
            ]
            return [(half.viewed_as("int16") >> 8).viewed_as("int32") for half in halves]
        if format.dtype == "float32":
            return [words.bits_as("float32")]
        if format.dtype == "bfloat16":
            return [half.bits_as("float32") for half in (words << 16, words & 0xFFFF0000)]
        if format.dtype == "float16":
            return [self._widened(x.resized("uint16"), "float16") for x in (words, words >> 16)]
        return [self._field(words, position) for position in range(0, 32, format.bits)]

    def _interleaved(self, start: Value, word: Value) -> Value:
        """Make words from neighbouring lines. Past the last, where `x` is zero, it repeats."""
        dot, lanes = self.format.dot, self.lanes
        assert dot is not None
        last = self.matrix.depth - 1 - word * dot.depths
        lines = [start] + [
            start.at(self.function.least(last, line) * self.matrix.stride)
            for line in range(1, dot.depths)
        ]
        return as_words([dot.converted(line.load("int8", lanes), RIGHT) for line in lines], "int32")
