"""Moving values between the lanes of several vectors."""

from __future__ import annotations

from collections.abc import Sequence

from gingham.plugin import DType
from gingham_llvm_cpu.ir import Value


def concatenated(vectors: Sequence[Value]) -> Value:
    """Join vectors of one type. Their count is first rounded up to a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    pairs = zip(vectors[::2], [*vectors[1::2], None], strict=False)
    return concatenated([left.shuffled(range(2 * left.lanes), right) for left, right in pairs])


def interleaved(vectors: Sequence[Value]) -> list[Value]:
    """Return the first lane of each vector, then the second of each, and so on."""
    if len(vectors) == 1:
        return [*vectors]
    lanes = vectors[0].lanes
    order = [lane + side for lane in range(lanes) for side in (0, lanes)]
    pairs = zip(interleaved(vectors[::2]), interleaved(vectors[1::2]), strict=True)
    return [
        even.shuffled(half, odd) for even, odd in pairs for half in (order[:lanes], order[lanes:])
    ]


def deinterleaved(vectors: Sequence[Value]) -> list[Value]:
    """Deal the lanes out to as many vectors, in turn."""
    if len(vectors) == 1:
        return [*vectors]
    pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
    even, odd = (
        deinterleaved([a.shuffled(range(first, 2 * a.lanes, 2), b) for a, b in pairs])
        for first in (0, 1)
    )
    return [vector for pair in zip(even, odd, strict=True) for vector in pair]


def as_words(vectors: Sequence[Value], dtype: DType) -> Value:
    """Join the integers in each lane into one word of 32 bits, the first vector's lowest."""
    if len(vectors) == 1:
        return vectors[0]
    bits = 32 // len(vectors)
    first, *others = [vector.bits_as(f"uint{bits}").resized("uint32") for vector in vectors]
    for index, vector in enumerate(others, 1):
        first = first | vector << bits * index
    return first.bits_as(dtype)


def _mixed(left: Value, right: Value, *picks: int) -> Value:
    """Shuffle within each group of four lanes, which is cheap. Picks from 4 on are `right`'s."""
    groups = range(0, left.lanes, 4)
    return left.shuffled([g + n % 4 + n // 4 * left.lanes for g in groups for n in picks], right)


def _transposed_in_fours(vectors: Sequence[Value]) -> list[Value]:
    pairs = [
        (_mixed(vectors[0], vectors[1], *picks), _mixed(vectors[2], vectors[3], *picks))
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [_mixed(*pair, *picks) for pair in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def transposed(blocks: Sequence[Value]) -> list[Value]:
    """Turn a 4-vector for each lane into four whole vectors."""
    return _transposed_in_fours([concatenated(blocks[first::4]) for first in range(4)])


def untransposed(vectors: Sequence[Value]) -> list[Value]:
    """Turn four whole vectors into a 4-vector for each lane."""
    turned = _transposed_in_fours(vectors)
    return [each.shuffled(range(g, g + 4)) for g in range(0, turned[0].lanes, 4) for each in turned]


def sum_of_each(vectors: Sequence[Value]) -> Value:
    """Return a vector whose lanes are the sums of as many vectors.

    Each round adds neighbours and halves the count: first within groups of four lanes, and then
    whole groups.
    """
    lanes = vectors[0].lanes
    evens = [lane for lane in range(2 * lanes) if lane % 8 < 4]
    while len(vectors) > 1:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        if 4 * len(vectors) > lanes:
            vectors = [_mixed(a, b, 0, 2, 4, 6) + _mixed(a, b, 1, 3, 5, 7) for a, b in pairs]
        else:
            odds = [lane + 4 for lane in evens]
            vectors = [a.shuffled(evens, b) + a.shuffled(odds, b) for a, b in pairs]
    return vectors[0]
