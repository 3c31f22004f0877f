"""Attention's output, by an online softmax: the mean so far makes room for each block of keys."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from gingham.compiler.kernels import CompositeKernel
from gingham.gpu.templates.attention.blocks import Blocks
from gingham.gpu.templates.attention.means import (
    base_of,
    higher,
    inverse_of,
    share_of,
    statistics_of,
)
from gingham.gpu.templates.attention.scores import LOG2_E, Scores, keeping, unit_of
from gingham.gpu.templates.attention.stream import Stream
from gingham.gpu.traits import GpuTraits
from gingham.kernel.statements import Array, Routine
from gingham.kernel.values import Value, Variable, call, select

_LARGEST_SHIFT = 2.0**8  # Beyond this, its rounding in an exponent might show in a half float.
_FLOAT16_WHOLE = 2.0**15  # What a row's weights add up to, so that small ones keep their digits.


def _exp(blocks: Blocks, difference: Value) -> Value:
    """Return the exponential of a difference between scores."""
    if blocks.blocking.dtype == "float32":
        return blocks.code.let(call("exp", difference))
    return blocks.code.let(call("fast_exp2", difference * (unit_of(blocks) * LOG2_E)))


def _raised(blocks: Blocks, scores: Sequence[Variable], base: Value) -> list[Value]:
    """Return the exponentials of some scores' distances from `base`."""
    code, rate = blocks.code, unit_of(blocks) * LOG2_E
    if blocks.blocking.dtype == "float32":
        return [_exp(blocks, score - base) for score in scores]
    shift = code.variable("float32", base * -rate, "shift")
    with code.when(call("abs", shift) > _LARGEST_SHIFT):
        for score in scores:
            code.assign(score, score - base)
        code.assign(shift, 0)
    return [code.let(call("fast_exp2", call("fma", score, rate, shift))) for score in scores]


def write_attention(kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits) -> Routine:
    blocks = Blocks(kernel, arrays, traits)
    code, op, blocking = blocks.code, blocks.op, blocks.blocking
    blocks.keep(blocks.matrix(blocks.given.query, blocks.queries))
    stream = Stream(blocks)
    whole = _FLOAT16_WHOLE if blocking.dtype == "float16" else 1
    means = blocks.zeros(blocking.value_depth)
    peaks = [code.variable("float32", -math.inf, "peak") for _ in means]
    totals = [code.variable("float32", 0, "total") for _ in means]

    for turn in stream.turns(means):
        blocks.wait(*turn.products)
        scores, raised, weights = Scores(blocks, turn), [], []
        for row, highest in enumerate(blocks.along_rows(scores.sums, higher)):
            peak = code.let(higher(highest, peaks[row]))
            base = base_of(code, peak)
            code.assign(totals[row], totals[row] * _exp(blocks, peaks[row] - base))
            code.assign(peaks[row], peak)
            raised.append(_raised(blocks, scores.sums[row], base))
        for row, added in enumerate(blocks.along_rows(raised, operator.add)):
            total = code.let(totals[row] + added)
            inverse = inverse_of(code, total)
            share = share_of(code, totals[row], total, inverse)
            if op.dropout:  # Whether a NaN shows is settled last.
                share = code.let(select(share.equals(share), share, 0))
            code.assign(totals[row], total)
            for mean in means[row]:
                code.assign(mean, mean * share)
            factor = code.let(inverse * whole)
            weights.append([x * factor for x in raised[row]])
        kept = scores.within_end(scores.dropout(scales=False)(weights)) if op.dropout else weights
        blocks.add_weighted(means, blocking.value_depth, turn.tile, kept, turn.panels[1])

    to_output, *to_statistics = blocks.results
    factors = [_last_factor(blocks, whole, *pair) for pair in zip(blocks.rows, totals, strict=True)]
    output = [[x * factor for x in row] for row, factor in zip(means, factors, strict=True)]
    blocks.store_rows((blocks.matrix(to_output, blocks.queries), output))
    for query, peak, total in zip(blocks.rows, peaks, totals, strict=True):
        statistics = statistics_of(code, peak * unit_of(blocks), total)
        with code.when((query < blocks.queries) & blocks.leads_row):
            for result, value in zip(to_statistics, statistics, strict=True):
                code.store(result.array, result.at(blocks.batch, blocks.head, query), value)
    return blocks.finish("attention")


def _last_factor(blocks: Blocks, whole: float, query: Value, total: Value) -> Value | float:
    """One NaN score makes every weight NaN, hidden or not, which shows if dropout leaves any."""
    code, op = blocks.code, blocks.op
    if not op.dropout:
        return 1 / whole
    factor = code.variable("float32", 1 / (whole * (1 - op.dropout)), "factor")
    with code.when(~total.equals(total)):
        is_kept = keeping(blocks, blocks.head)
        with code.loop(0, blocks.keys) as key, code.when(is_kept(query, key)):
            code.assign(factor, total)
            code.leave_loop()
    return factor
