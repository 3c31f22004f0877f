"""Attention's output, by an online softmax: the sums so far shrink whenever a row's peak rises."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from gingham.compiler.kernels import CompositeKernel
from gingham.gpu.templates.attention.blocks import Blocks, Matrix
from gingham.gpu.traits import GpuTraits
from gingham.kernel.statements import Array, Routine
from gingham.kernel.values import Value, call, select

_higher = functools.partial(call, "max_or_nan")


def _finite(peak: Value) -> Value:
    """A query that has seen nothing takes 0 for its peak, which keeps its weights at 0."""
    return select(peak.equals(-math.inf), 0, peak)


def write_attention(kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits) -> Routine:
    blocks = Blocks(kernel, arrays, traits)
    code, head, blocking = blocks.code, blocks.head, blocks.blocking
    (queries,) = blocks.keep(Matrix(blocks.given.query, head, blocks.queries))
    headroom = 1 if blocking.dtype == "float16" else blocks.op.HEADROOM  # float16 has room enough.
    output = blocks.zeros(blocking.value_depth)
    peaks = [code.variable("float32", -math.inf, "peak") for _ in output]
    totals = [code.variable("float32", 0, "total") for _ in output]  # Of this thread's columns.

    with blocks.stream(blocks.visible_blocks(), blocks.keys_and_values) as (turn, keys, values):
        first = code.position(turn * blocking.tile.columns)
        (scores,) = blocks.products([queries], [keys])
        blocks.wait(scores)
        blocks.to_scores(scores, head, first)
        weights = []
        for row, highest in enumerate(blocks.along_rows(scores, _higher)):
            peak = code.let(_higher(highest, peaks[row]))
            base = code.let(_finite(peak))
            shrink = blocks.exp(peaks[row] - base)
            weights.append([blocks.exp(score - base, headroom) for score in scores[row]])
            code.assign(peaks[row], peak)
            code.assign(totals[row], sum(weights[row], totals[row] * shrink))
            for total in output[row]:
                code.assign(total, total * shrink)
        dropped = blocks.dropout(head, first)(weights)
        blocks.add_weighted(output, dropped, values, blocking.value_depth)
        blocks.wait(output)

    to_output, to_peak, to_inverse = blocks.results
    sums = blocks.along_rows([[total] for total in totals], operator.add)
    inverses = [code.let(select(total.equals(0), 0, 1 / total)) for total in sums]
    scaled = [[x * inverse for x in row] for row, inverse in zip(output, inverses, strict=True)]
    blocks.store_rows(Matrix(to_output, head, blocks.queries), scaled)
    for query, peak, inverse in zip(blocks.rows, peaks, inverses, strict=True):
        with code.when((query < blocks.queries) & (code.thread % blocking.sharers).equals(0)):
            code.store(to_peak.array, to_peak.at(blocks.batch, head, query), _finite(peak))
            code.store(
                to_inverse.array, to_inverse.at(blocks.batch, head, query), inverse * headroom
            )
    return blocks.finish("attention")
