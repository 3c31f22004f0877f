"""Attention's gradients. Each kernel computes the weights again, from the saved statistics."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gingham.compiler.kernels import CompositeKernel
from gingham.gpu.micro_kernels.base import Grid, Sums
from gingham.gpu.templates.attention.blocks import Blocks
from gingham.gpu.templates.attention.gradients import RECORD, KeyGradient, ValueGradient
from gingham.gpu.templates.attention.moving import Operand
from gingham.gpu.templates.attention.scores import LOG2_E, Scores, unit_of
from gingham.gpu.templates.attention.stream import Stream, Turn
from gingham.gpu.traits import GpuTraits
from gingham.kernel.statements import Array, Routine
from gingham.kernel.values import Value, call, constant, minimum, select


class _Record(NamedTuple):
    """The statistics of one query."""

    peak: Value
    share: Value  # The inverse sum, or for half floats its binary logarithm.
    delta: Value
    padding: Value = constant(0, "float32")


def _records(blocks: Blocks) -> list[_Record]:
    """Work out those of the queries that have the numbers of this thread's rows."""
    code, given = blocks.code, blocks.given
    queries = [code.position(minimum(row, blocks.queries - 1)) for row in blocks.rows]

    def loaded(operand: Operand) -> list[Value]:
        return [code.load(operand.array, operand.at(blocks.batch, blocks.head, x)) for x in queries]

    peaks, shares = loaded(given.peak), loaded(given.inverse_sum)
    if len(given.delta.view.shape) == len(given.peak.view.shape):
        deltas = loaded(given.delta)
    else:  # It is the output.
        upstream, output = (blocks.matrix(x, blocks.queries) for x in (given.upstream, given.delta))
        parts = blocks.mover.partial_dots(upstream, output, queries)
        deltas = blocks.along_rows([[part] for part in parts], operator.add)
    if blocks.blocking.dtype != "float32":
        shares = [code.let(call("log", share) * LOG2_E) for share in shares]
    return list(map(_Record, peaks, shares, deltas))


def _weight(blocks: Blocks, score: Value, peak: Value, share: Value) -> Value:
    code, unit = blocks.code, unit_of(blocks)
    if blocks.blocking.dtype == "float32":
        return code.let(call("exp", score - peak) * share)
    # The highest score must round as it did when it became the peak, however large it is.
    is_exact = math.frexp(unit)[0] == 0.5
    below = call("fma", score, unit, -peak) if is_exact else score * unit - peak
    return code.let(call("fast_exp2", call("fma", below, LOG2_E, share)))


def _each(function: Callable[..., Value], *grids: Grid) -> Grid:
    return [list(map(function, *rows)) for rows in zip(*grids, strict=True)]


def _to_products(scores: Scores, weights: Grid, to_weights: Grid, deltas: Grid) -> Grid:
    """Return the gradients of a block's scaled products."""
    to_scores = _each(operator.mul, weights, _each(operator.sub, to_weights, deltas))
    if any(scores.slopes):
        to_scores = _each(operator.mul, to_scores, scores.slopes)
    return scores.within_end(to_scores)


def _scaled(blocks: Blocks, sums: Sums) -> Grid:
    return _each(lambda total: total * blocks.op.scale, sums)


def _store_query_gradient(blocks: Blocks, sums: Sums) -> None:
    blocks.store_rows((blocks.matrix(blocks.results[0], blocks.queries), _scaled(blocks, sums)))


def write_query_gradient(
    kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits
) -> Routine:
    blocks = Blocks(kernel, arrays, traits)
    code, given, depth = blocks.code, blocks.given, blocks.blocking.depth
    blocks.keep(*[blocks.matrix(each, blocks.queries) for each in (given.query, given.upstream)])
    stream, records, kept = Stream(blocks), _records(blocks), blocks.results[1]
    for query, record in zip(blocks.rows, records, strict=True):
        with code.when((query < blocks.queries) & blocks.leads_row):
            code.store_vector(kept.array, kept.at(blocks.batch, blocks.head, query), record)
    to_queries = blocks.zeros(depth)

    for turn in stream.turns(to_queries):
        products, to_dropped = turn.products
        peaks, shares, deltas = ([[x[n]] * len(products[0]) for x in records] for n in range(3))
        blocks.wait(products, pending=1)
        scores = Scores(blocks, turn)
        weights, dropout = (
            _each(partial(_weight, blocks), products, peaks, shares),
            scores.dropout(),
        )
        blocks.wait(to_dropped)
        to_products = _each(code.let, _to_products(scores, weights, dropout(to_dropped), deltas))
        blocks.add_weighted(to_queries, depth, turn.tile, to_products, turn.panels[0])

    _store_query_gradient(blocks, to_queries)
    return blocks.finish("query_gradient")


class _KeyRows:
    """The gradients of a block of keys, of its values, or both. The scores are transposed here."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, blocking = blocks, blocks.blocking
        kept = blocks.given[1 : 1 + len(blocks.own)]
        blocks.keep(*[blocks.matrix(each, blocks.keys) for each in kept])
        self.to_keys = [] if blocking.kind is ValueGradient else blocks.zeros(blocking.depth)
        self.to_values = [] if blocking.kind is KeyGradient else blocks.zeros(blocking.value_depth)

    def add(self, turn: Turn, records: Array) -> Grid:
        """Add a block of queries, and return the gradients of its scaled products.

        Each statistic is loaded only as it is needed, since there are few registers to spare.
        """
        blocks, code, blocking = self._blocks, self._blocks.code, self._blocks.blocking
        (products, *later), (queries, upstream), tile = turn.products, turn.panels, turn.tile
        places = [records + column.value * RECORD for column in blocks.columns(tile)]
        blocks.wait(products, pending=len(later))
        scores, rows = Scores(blocks, turn), len(products)
        peaks, shares = zip(*[code.load_vector(each, 0, 2) for each in places], strict=True)
        weights = _each(partial(_weight, blocks), products, [peaks] * rows, [shares] * rows)
        dropout = scores.dropout()
        if self.to_values:
            dropped = scores.within_end(dropout(weights))
            blocks.add_weighted(self.to_values, blocking.value_depth, tile, dropped, upstream)
        if not self.to_keys:
            return []
        blocks.wait(*later, pending=int(bool(self.to_values)))
        deltas = [[code.load(each, 2) for each in places]] * rows
        to_products = _each(code.let, _to_products(scores, weights, dropout(*later), deltas))
        blocks.add_weighted(self.to_keys, blocking.depth, tile, to_products, queries)
        return to_products

    def store(self, results: Sequence[Operand]) -> None:
        blocks = self._blocks
        found = [each for each in (_scaled(blocks, self.to_keys), self.to_values) if each]
        matrices = [blocks.matrix(each, blocks.keys) for each in results]
        blocks.store_rows(*zip(matrices, found, strict=True))


def write_key_value_gradient(
    kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits
) -> Routine:
    blocks = Blocks(kernel, arrays, traits)
    keys = _KeyRows(blocks)
    for turn in Stream(blocks, records=blocks.inputs[-1]).turns(keys.to_keys, keys.to_values):
        keys.add(turn, turn.records)
    keys.store(blocks.results)
    return blocks.finish("key_value_gradient")


def write_whole_gradient(
    kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits
) -> Routine:
    """One block of rows holds all of a head, so each score is computed only once.

    The gradients of the scores gather in local memory, and give those of the queries last.
    """
    blocks = Blocks(kernel, arrays, traits)
    code, micro_kernel, worker = blocks.code, blocks.micro_kernel, blocks.worker
    dtype, depth, keys = blocks.blocking.dtype, blocks.blocking.depth, _KeyRows(blocks)
    stream, records = Stream(blocks), _records(blocks)
    with code.when(blocks.leads_row):
        for query, record in zip(blocks.rows, records, strict=True):
            code.store_vector(blocks.records, query * RECORD, record)

    is_full = blocks.keys.known == blocks.tile.rows
    for turn in stream.turns(keys.to_keys, keys.to_values):
        to_products = keys.add(turn, blocks.records + turn.first * RECORD)
        real = [  # A key past the end has a weight all the same, which may be infinite.
            [select((key < blocks.keys) | is_full, x, 0) for x in row]
            for key, row in zip(blocks.rows, to_products, strict=True)
        ]
        micro_kernel.stage(code, turn.tile, dtype, worker, real, blocks.weights, turn.first)

    micro_kernel.publish(code)
    code.barrier()
    tile = blocks.tile._replace(columns=depth, depth=blocks.tile.rows)
    factors = blocks.weights.transposed(), blocks.own[0].transposed()
    to_queries = micro_kernel.product(code, tile, dtype, worker, *factors)
    blocks.wait(to_queries)
    keys.store(blocks.results[1:])
    _store_query_gradient(blocks, to_queries)
    return blocks.finish("whole_gradient")
