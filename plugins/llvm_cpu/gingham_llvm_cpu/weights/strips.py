"""The inner loop of a product of one row: a strip of columns, whose sums stay in registers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gingham_llvm_cpu.functions import cast
from gingham_llvm_cpu.ir import Value
from gingham_llvm_cpu.system import CACHE_LINE
from gingham_llvm_cpu.weights.formats import Format, Reader

_SUMS = 8  # Half the registers of x86, and enough to hide the latency of a multiply-add.
_TRANSPOSED_SUMS = 4  # All for one vector of columns: x86 has no registers for more pointers.


class _Term(NamedTuple):
    sum: int
    word: int  # Within the step.
    factor: Value


def strip_width(format: Format, lanes: int) -> int:
    if format.is_transposed:
        return lanes
    return _SUMS * lanes if format.packed_axis is not None else min(_SUMS * lanes, 64)


class Strip:
    bias = 0
    """How much too large every code is taken to be."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.format, self.lanes = reader, reader.format, reader.lanes
        self.width = strip_width(self.format, self.lanes)
        self.word_bytes = self.width * self.format.word * self.format.bits // 8

    def sums(self, x: Value, first: Value, last: Value, column: Value, ahead: Value) -> list[Value]:
        """Multiply the words of depth from `first` to `last`, and prefetch as much from `ahead`."""
        function, format = x.function, self.format
        zero = function.constant(0, format.sums, self.lanes)
        count = _TRANSPOSED_SUMS if format.is_transposed else self.width // self.lanes
        totals = [function.variable(zero) for _ in range(count)]
        multiply_add = format.dot.multiply_add if format.dot else function.fma
        with function.loop(first, last, format.step) as word:
            start = self.reader.address(word, column)
            coming = ahead.at((word - first) * self.word_bytes)
            for offset in range(0, format.step * self.word_bytes, CACHE_LINE):
                function.prefetch(coming.at(offset), 2)
            scalars = [
                x.at(word + index, format.sums).load(format.sums).spread(self.lanes)
                for index in range(format.step)
            ]
            for term in self._terms(start, word):
                total = totals[term.sum]
                total.set(multiply_add(scalars[term.word], term.factor, total.get()))
        sums = self._in_order([total.get() for total in totals])
        return [sum(sums[1:], sums[0])] if format.is_transposed else sums

    def _terms(self, start: Value, word: Value) -> Iterator[_Term]:
        if self.format.is_transposed:
            for index, factor in enumerate(self.reader.factors(start, word)):
                yield _Term(index % _TRANSPOSED_SUMS, index, factor)
            return
        for vector in range(self.width // self.lanes):
            place = start.at(vector * self.lanes * self.format.bits // 8)
            yield _Term(vector, 0, *self.reader.factors(place, word))

    def _in_order(self, sums: list[Value]) -> list[Value]:
        return sums


class NibbleStrip(Strip):
    """Masks each code where it lies in 32 bits, which is cheaper than moving it to a lane.

    A code in byte `b` so counts `256**b` times, and has a sum of its own, scaled down at the end.
    """

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self.bias = 8 if self.format.dtype == "int8" else 0

    def _terms(self, start: Value, word: Value) -> Iterator[_Term]:
        format, lanes = self.format, self.lanes
        if format.is_transposed:
            vectors = self.reader.transposed_words(start)
        else:
            vectors = [
                start.at(v * lanes, "int32").load("int32", lanes) for v in range(format.step)
            ]
        for vector, words in enumerate(vectors):
            unsigned = words ^ (self.bias * 0x11111111) if self.bias else words
            for half, shifted in enumerate([unsigned, unsigned >> 4]):
                for byte in range(4):
                    factor = cast(shifted & (0xF << 8 * byte), "float32")
                    if format.is_transposed:
                        yield _Term(byte, 8 * vector + 2 * byte + half, factor)
                    elif format.packed_axis == 0:
                        yield _Term(4 * vector + byte, half, factor)
                    else:
                        yield _Term(2 * byte + half, 0, factor)

    def _in_order(self, sums: list[Value]) -> list[Value]:
        in_byte = 2 if self.format.packed_axis == 1 else 1
        sums = [total * 256.0 ** -(index // in_byte % 4) for index, total in enumerate(sums)]
        if self.format.is_transposed:
            return sums
        return (
            _interleaved(sums) if in_byte == 2 else _interleaved(sums[:4]) + _interleaved(sums[4:])
        )


def _interleaved(vectors: list[Value]) -> list[Value]:
    """Return the first lane of each vector, then the second of each, and so on."""
    if len(vectors) == 1:
        return vectors
    lanes = vectors[0].lanes
    order = [lane + side for lane in range(lanes) for side in (0, lanes)]
    pairs = zip(_interleaved(vectors[::2]), _interleaved(vectors[1::2]), strict=True)
    return [
        even.shuffled(half, odd) for even, odd in pairs for half in (order[:lanes], order[lanes:])
    ]
