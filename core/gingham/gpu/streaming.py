"""The template for a contraction of a few rows by one group, as in a step of a recurrent layer.

Each element of the right operand is used only once for each row, so it goes straight from memory
to the thread that owns its column. The left operand waits in local memory. Every other turn of
the loop walks the depth backwards, and so starts with what the unit's cache still holds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gingham import dtypes
from gingham.compiler.affine import Affine
from gingham.compiler.kernels import Anchored, Instruction, Nest, carried_as
from gingham.compiler.lowered import Contract
from gingham.compiler.program import Block, Launch, Place
from gingham.dtypes import DType
from gingham.gpu.contraction import begin_epilogue
from gingham.gpu.dialect import TYPES, Dialect
from gingham.gpu.evaluation import reach_of
from gingham.gpu.inner import MultiplyAdd
from gingham.gpu.loading import Axes
from gingham.gpu.traits import GpuTraits
from gingham.gpu.writer import VECTOR, Operand, Routine, Writer, ceiling, linear, power_above
from gingham.ops.reductions import accumulator
from gingham.ops.views import row_major

_MOST_ROWS = 8
_MOST_SLICES = 16  # Each one adds a term to every result.


@dataclass(frozen=True)
class Streamed(Contract):
    """Its right operand is a dense matrix, with rows padded to whole vectors."""


def _batch(traits: GpuTraits) -> int:
    """Return how many vectors a thread fetches at once. Few threads run, so it must be many."""
    return min(16, max(VECTOR, traits.accumulators // 8))


def fits(rows: int, depth: int, dtype: DType, traits: GpuTraits) -> bool:
    longest = max(depth + _batch(traits), VECTOR * traits.group_size)
    needed = rows * longest * dtypes.itemsize(accumulator(dtype))
    return rows <= _MOST_ROWS and needed <= traits.local_bytes


def with_packed_right(launch: Launch, depth: int) -> tuple[Launch, Launch]:
    """Return a launch that packs a contraction's right operand, and the one that uses it."""
    kernel = launch.kernel
    assert isinstance(kernel, Anchored) and isinstance(kernel.op, Contract)
    product = kernel.op
    dtype, pitch = kernel.input_dtypes[1], ceiling(product.sizes[2], VECTOR) * VECTOR
    axes = product.depth + product.columns
    strides = [pitch * each for each in row_major([axis.extent for axis in product.depth])]
    strides += row_major([axis.extent for axis in product.columns])
    source = Affine(product.right_offset, tuple([axis.right for axis in axes]))
    code = (
        Instruction("load", carried_as(dtype), (), source, 0),
        Instruction("store", carried_as(dtype), (0,), Affine(0, tuple(strides)), 1),
    )
    copy = Nest.tidy(tuple([axis.extent for axis in axes]), (False,) * len(axes), code)
    left, right, *rest = launch.places
    packed = Place(Block(product.sizes[3] * pitch * dtypes.itemsize(dtype)))
    streamed = Streamed((), product.rows, product.columns, product.depth, product.left_offset)
    return (
        Launch(copy, (right._replace(steps=right.steps[:depth]), packed), launch.nodes[:1]),
        Launch(replace(kernel, op=streamed), (left, packed, *rest), launch.nodes),
    )


def write_streamed(
    kernel: Anchored, operands: Sequence[Operand], traits: GpuTraits, dialect: Dialect
) -> Routine:
    product, threads = kernel.op, traits.group_size
    assert isinstance(product, Streamed)
    _, rows, columns, depth = product.sizes
    vectors = ceiling(columns, VECTOR)
    across = min(threads, max(power_above(vectors), threads // _MOST_SLICES))
    slices = threads // across
    batch = min(_batch(traits), ceiling(depth, slices * VECTOR) * VECTOR)
    padded = ceiling(depth, batch) * batch

    own, deep = Axes.of(product.rows, 0), Axes.of(product.depth, 0)
    reach = max(reach_of(kernel.epilogue), product.left_offset + own.span + deep.span)
    writer = Writer(dialect, operands, max(reach, padded * vectors * VECTOR))
    dtype, plain = kernel.input_dtypes[0], MultiplyAdd()
    wide, local, barrier = accumulator(dtype), dialect.local_space, dialect.local_barrier
    type, fma = TYPES[wide], dialect.functions.get("fma", "fma")
    shared = writer.scratch(wide, rows * max(padded, threads * VECTOR))
    own_slice, own_vector = writer.split("lane", [across])

    def mirrored(count: str) -> str:
        return writer.position(f"{writer.turn()} & 1 ? {padded - batch} - ({count}) : {count}")

    def stage_left() -> None:
        with writer.loop(0, ceiling(rows * padded, threads), unroll=_MOST_SLICES) as turn:
            flat = writer.position(f"{turn} * {threads} + lane")
            row, step = writer.split(flat, [padded])
            with writer.only_if(f"{flat} < {rows * padded}" * bool(rows * padded % threads)):
                along = deep.offset(writer, f"{step} < {depth} ? {step} : 0")
                at = f"{product.left_offset} + {own.offset(writer, row)} + {along}"
                value = plain.staged(writer, dtype, f"p0[{at}]")
                writer.line(f"{shared}[{flat}] = {step} < {depth} ? {value} : 0;")

    def fetch_right(first: str, vector: str) -> list[str]:
        """Load a batch of vectors. Past either end they repeat the first, and are never used."""
        column = writer.position(f"{vector} < {vectors} ? {vector} * {VECTOR} : 0")
        start, values = mirrored(f"({first} < {depth} ? {first} : 0)"), []
        for step in range(batch):
            row = f"{start} + {step}"
            row = f"{row} < {depth} ? {row} : 0" if depth % batch else row
            at = f"({row}) * {vectors * VECTOR} + {column}"
            values += writer.load(dialect.global_space, operands[1].dtype, "p1", at, VECTOR)
        return values

    def add_batch(sums: list[list[str]], first: str, fetched: list[str]) -> None:
        rights = []
        for number, name in enumerate(fetched):
            value = plain.staged(writer, dtype, name)
            masked = f"{first} + {number // VECTOR} < {depth} ? {value} : 0"
            rights.append(writer.let(type, masked if depth % batch else value))
        for start in range(0, batch, VECTOR):
            for row, names in enumerate(sums):
                lefts = writer.load(
                    local, wide, shared, f"{first} + {row * padded + start}", VECTOR
                )
                for step, factor in enumerate(lefts, start):
                    for name, other in zip(names, rights[step * VECTOR :], strict=False):
                        writer.line(f"{name} = {fma}({factor}, {other}, {name});")

    def multiply(vector: str, fetched: list[str]) -> list[list[str]]:
        """Return the sums of this thread's slice.

        Two sets of registers take turns, so one batch is on its way even while another is awaited.
        """
        sums = [[writer.let(type, "0", "sum") for _ in range(VECTOR)] for _ in range(rows)]
        stride = slices * batch
        sets = [fetched, [writer.let(TYPES[operands[1].dtype], "0", "next") for _ in fetched]]
        with (
            writer.only_if(f"{vector} < {vectors}"),
            writer.loop(f"{own_slice} * {batch}", depth, 2 * stride) as start,
        ):
            for number in range(1 + (stride < depth)):
                count = writer.position(f"{start} + {number * stride}")
                if number and depth % (2 * stride):
                    writer.line(f"if ({count} >= {depth}) break;")
                following = writer.position(f"{count} + {stride}")
                with writer.only_if(f"{following} < {depth}"):
                    values = fetch_right(following, vector)
                    for name, value in zip(sets[1 - number], values, strict=True):
                        writer.line(f"{name} = {value};")
                add_batch(sums, mirrored(count), sets[number])
        return sums

    def finish(first_column: str) -> None:
        width = VECTOR if columns % VECTOR == 0 else 1
        line = min(across, vectors) * VECTOR // width
        with writer.loop(0, ceiling(rows * line, threads), unroll=VECTOR) as turn:
            row, place = writer.split(f"{turn} * {threads} + lane", [line])
            column = writer.position(f"{first_column} + {place} * {width}", "column")
            terms = [(row, threads * VECTOR), (place, width)]
            starts = [linear(terms, each * across * VECTOR) for each in range(slices)]
            with writer.only_if(f"{row} < {rows}", f"{column} < {columns}"):
                partials = [writer.load(local, wide, shared, at, width) for at in starts]
                begun = begin_epilogue(writer, kernel.epilogue, wide, partials, row, column)
                begun.run(kernel.epilogue.indices_of("store"))

    with writer.loop(0, vectors, across) as first_vector:
        vector = writer.position(f"{first_vector} + {own_vector}", "vector")
        fetched = fetch_right(f"{own_slice} * {batch}", vector)
        waiting = [writer.let(TYPES[operands[1].dtype], value, "next") for value in fetched]
        stage_left()
        writer.line(barrier)
        sums = multiply(vector, waiting)
        writer.line(barrier)
        for row, names in enumerate(sums):
            writer.store(local, wide, shared, f"({row * threads} + lane) * {VECTOR}", names)
        writer.line(barrier)
        finish(f"{first_vector} * {VECTOR}")
        writer.line(barrier)
    return writer.finish("stream", 1, threads)
