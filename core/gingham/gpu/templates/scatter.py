"""The template for scatters, without atomics: each element of the target has one owner.

A group owns a range of rows and a block of columns. It reads all the indices, a chunk at a time,
lists in order those that fall in its range, and applies them.
"""

from __future__ import annotations

from collections.abc import Sequence

from gingham.compiler.kernels import COMBINERS, Scattering
from gingham.core import dtypes
from gingham.gpu.sizes import ceiling, highest, power_above, typical
from gingham.gpu.traits import GpuTraits
from gingham.kernel import functions
from gingham.kernel.builder import Builder
from gingham.kernel.statements import Array, Routine
from gingham.kernel.values import Value, call, minimum, select

_RUN = 16  # The indices that a thread tests in each chunk: few barriers, and an 8 KB list.
_BATCH = 8  # The updates that a thread fetches at once, so that a frequent index is not slow.


def write_scatter(scatter: Scattering, arrays: Sequence[Array], traits: GpuTraits) -> Routine:
    threads, columns = traits.group_size, scatter.outer * scatter.inner
    code = Builder(arrays, columns * highest(scatter.rows, scatter.count))
    target, indices, updates = arrays
    across = min(threads, power_above(typical(columns)))
    blocks = ceiling(columns, across)
    span = ceiling(scatter.rows, ceiling(traits.busy_threads, threads * blocks))

    count, rows = code.argument(scatter.count, "count"), code.argument(scatter.rows, "rows")
    own_range, block = code.split(code.group, [code.argument(blocks, "blocks")])
    own_rows, own_column = code.split(code.thread, [across])
    length, inner_extent = code.argument(span, "span"), code.argument(scatter.inner, "inner")
    low = code.position(own_range * length, "low")
    high = code.position(minimum(low + length, rows), "high")
    column = code.position(block * across + own_column, "column")
    outer, inner = code.split(column, [inner_extent])
    has_column = column < code.argument(columns, "columns")

    def element(extent: Value, row: Value) -> Value:
        return (outer * extent + row) * inner_extent + inner

    # The row that was updated last stays in a register.
    held_row, held = code.variable(code.index, -1, "row"), code.variable(target.dtype, 0, "held")

    def put_back() -> None:
        with code.when(held_row >= 0):
            code.store(target, element(rows, held_row), held)

    def apply(row: Value, update: Value) -> None:
        with code.when(row.differs(held_row)):
            put_back()
            code.assign(held_row, row)
            code.assign(held, code.load(target, element(rows, row)))
        if scatter.kind != "replace":
            update = functions.apply(code, COMBINERS[scatter.kind], held.dtype, held, update)
        code.assign(held, update)

    with code.loop(0, count, threads * _RUN) as chunk:
        matches = _matches(code, indices + chunk, count - chunk, low, high)
        listed, found = _list(code, threads, matches)
        with code.when(has_column), code.loop(0, found, _BATCH) as first:
            fetched = []
            for entry in [first + turn for turn in range(_BATCH)]:
                at = code.position(
                    chunk + code.load(listed, minimum(entry, found - 1)).cast("int32")
                )
                row = code.let(code.load(indices, at).cast(code.index), "row")
                is_own = (entry < found) & (row % (threads // across)).equals(own_rows)
                fetched.append((is_own, row, code.let(code.load(updates, element(count, at)))))
            for is_own, row, update in fetched:
                with code.when(is_own):
                    apply(row, update)
        code.barrier()
    put_back()
    return code.finish("scatter", ceiling(scatter.rows, span) * blocks, threads)


def _matches(code: Builder, indices: Array, count: Value, low: Value, high: Value) -> Value:
    """Return a bit for each index in this thread's run: whether it is in the group's range."""
    wide = "int64" if dtypes.itemsize(indices.dtype) == 8 else code.index
    matches = code.variable("uint32", 0, "matches")
    with code.loop(0, _RUN, unroll=_RUN) as turn:
        at = code.position(code.thread * _RUN + turn)
        row = code.let(code.load(indices, minimum(at, count - 1)).cast(wide), "row")
        is_match = (at < count) & (row >= low) & (row < high)
        code.assign(matches, matches | is_match.cast("uint32") << turn)
    return matches


def _list(code: Builder, threads: int, matches: Value) -> tuple[Array, Value]:
    """Return the places in a chunk that match, in order, and how many there are."""
    squad = 1 << (threads.bit_length() - 1) // 2  # The prefix sum has two levels.
    counts, totals = code.local("int32", threads), code.local("int32", threads, after=4 * threads)
    listed = code.local("uint16", threads * _RUN, after=8 * max(threads, 4))
    own_count = code.let(call("popcount", matches).cast("int32"))
    code.store(counts, code.thread, own_count)
    code.barrier()
    own_squad, rank = code.split(code.thread, [squad])
    before, found = code.variable("int32", 0, "before"), code.variable("int32", 0, "found")
    with code.loop(0, rank) as other:
        code.assign(before, before + code.load(counts, own_squad * squad + other))
    with code.when(rank.equals(squad - 1)):
        code.store(totals, own_squad, before + own_count)
    code.barrier()
    with code.loop(0, threads // squad) as other:
        total = code.load(totals, other)
        code.assign(found, found + total)
        code.assign(before, before + select(other < own_squad, total, 0))
    with (
        code.when(own_count > 0),
        code.loop(0, _RUN) as turn,
        code.when((matches >> turn & 1).equals(1)),
    ):
        code.store(listed, before, (code.thread * _RUN + turn).cast("uint16"))
        code.assign(before, before + 1)
    code.barrier()
    return listed, found
