"""The template for scatters, without atomics: each element of the target has one owner.

A group owns a range of rows and a block of columns. It reads all the indices, a chunk at a time,
lists in order those that fall in its range, and applies them.
"""

from __future__ import annotations

from collections.abc import Sequence

from gingham.compiler.kernels import COMBINERS, Scattering
from gingham.gpu import expressions
from gingham.gpu.dialect import TYPES, Dialect
from gingham.gpu.traits import GpuTraits
from gingham.gpu.writer import SCRATCH_UNIT, Operand, Routine, Writer, ceiling, power_above

_RUN = 16  # The indices that a thread tests in each chunk: few barriers, and an 8 KB list.
_BATCH = 8  # The updates that a thread fetches at once, so that a frequent index is not slow.


def write_scatter(
    scatter: Scattering, operands: Sequence[Operand], traits: GpuTraits, dialect: Dialect
) -> Routine:
    threads, columns = traits.group_size, scatter.outer * scatter.inner
    writer = Writer(dialect, operands, columns * max(scatter.rows, scatter.count))
    across = min(threads, power_above(columns))
    blocks = ceiling(columns, across)
    span = ceiling(scatter.rows, ceiling(traits.busy_threads, threads * blocks))
    ranges = ceiling(scatter.rows, span)

    count, rows = writer.argument(scatter.count, "count"), writer.argument(scatter.rows, "rows")
    own_range, block = writer.split("group", [writer.argument(blocks, "blocks")])
    own_rows, own_column = writer.split("lane", [across])
    length = writer.argument(span, "span")
    low = writer.position(f"{own_range} * {length}", "low")
    high = writer.position(f"min({low} + {length}, {rows})", "high")
    column = writer.position(f"{block} * {across} + {own_column}", "column")
    outer, inner = writer.split(column, [scatter.inner])
    has_column = f"{column} < {writer.argument(columns, 'columns')}"

    def element(operand: int, extent: str, row: str) -> str:
        return f"p{operand}[({outer} * {extent} + {row}) * {scatter.inner} + {inner}]"

    type = TYPES[scatter.dtype]
    held_row, held = writer.position("-1", "held_row"), writer.let(type, "0", "held")
    put_back = f"if ({held_row} >= 0) {element(0, rows, held_row)} = {held};"
    with writer.loop(0, count, threads * _RUN) as chunk:
        listed, found = _list_matches(writer, threads, chunk, count, low, high)
        with writer.only_if(has_column), writer.loop(0, found, _BATCH) as first:
            fetched = []
            for turn in range(_BATCH):
                entry = f"{first} + {turn}"
                at = writer.position(f"{chunk} + {listed}[min({entry}, {found} - 1)]")
                row = writer.position(f"p1[{at}]", "row")
                is_own = f"{entry} < {found} && ({row} & {threads // across - 1}) == {own_rows}"
                fetched.append((is_own, row, writer.let(type, element(2, count, at))))
            for is_own, row, update in fetched:
                with writer.only_if(is_own):
                    with writer.only_if(f"{row} != {held_row}"):
                        writer.line(put_back)
                        writer.line(f"{held_row} = {row};")
                        writer.line(f"{held} = {element(0, rows, row)};")
                    writer.line(f"{held} = {_combined(writer, scatter, held, update)};")
        writer.line(dialect.local_barrier)
    writer.line(put_back)
    return writer.finish("scatter", ranges * blocks, threads)


def _combined(writer: Writer, scatter: Scattering, old: str, update: str) -> str:
    if scatter.kind == "replace":
        return update
    dtype = scatter.dtype
    return expressions.apply(writer, COMBINERS[scatter.kind], dtype, dtype, [old, update])


def _list_matches(
    writer: Writer, threads: int, chunk: str, count: str, low: str, high: str
) -> tuple[str, str]:
    """Return the list of the places in a chunk whose index is in range, and its length."""
    barrier = writer.dialect.local_barrier
    squad = 1 << (threads.bit_length() - 1) // 2  # The prefix sum has two levels.
    stride = ceiling(4 * threads, SCRATCH_UNIT) * SCRATCH_UNIT
    counts, totals = writer.scratch("int32", threads), writer.scratch("int32", threads, stride)
    listed = writer.scratch("uint16", threads * _RUN, 2 * stride)

    matches = writer.let("uint", "0", "matches")
    with writer.loop(0, _RUN, unroll=_RUN) as turn:
        at = writer.position(f"{chunk} + lane * {_RUN} + {turn}")
        row = writer.let("long", f"p1[min({at}, {count} - 1)]", "row")
        writer.line(
            f"{matches} |= (uint)({at} < {count} && {row} >= {low} && {row} < {high}) << {turn};"
        )
    writer.line(f"{counts}[lane] = popcount({matches});")
    writer.line(barrier)
    own_squad, rank = writer.split("lane", [squad])
    before, found = writer.position("0", "before"), writer.position("0", "found")
    with writer.loop(0, rank) as other:
        writer.line(f"{before} += {counts}[{own_squad} * {squad} + {other}];")
    writer.line(f"if ({rank} == {squad - 1}) {totals}[{own_squad}] = {before} + {counts}[lane];")
    writer.line(barrier)
    with writer.loop(0, threads // squad) as other:
        writer.line(f"{found} += {totals}[{other}];")
        writer.line(f"{before} += {other} < {own_squad} ? {totals}[{other}] : 0;")
    with writer.only_if(matches), writer.loop(0, _RUN) as turn:
        writer.line(f"if ({matches} >> {turn} & 1) {listed}[{before}++] = lane * {_RUN} + {turn};")
    writer.line(barrier)
    return listed, found
