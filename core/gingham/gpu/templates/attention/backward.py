"""Attention's gradients. Each kernel computes the weights again, from the saved statistics."""

from __future__ import annotations

from collections.abc import Sequence

from gingham.compiler.kernels import CompositeKernel
from gingham.gpu.micro_kernels.base import Sums
from gingham.gpu.templates.attention.blocking import STATISTICS
from gingham.gpu.templates.attention.blocks import Blocks, Grid, Matrix
from gingham.gpu.traits import GpuTraits
from gingham.kernel.statements import Array, Routine
from gingham.kernel.values import Value, maximum, minimum

_Statistics = Sequence[Value]
"""A query's peak, inverse sum and delta."""


def _statistics(blocks: Blocks, head: Value, query: Value) -> _Statistics:
    query = blocks.code.position(minimum(query, blocks.queries - 1))
    operands = blocks.given[-STATISTICS:]
    return [blocks.code.load(each.array, each.at(blocks.batch, head, query)) for each in operands]


def _weights_and_gradients(
    blocks: Blocks,
    products: Sequence[Sums],
    statistics: Sequence[Sequence[_Statistics]],
    head: Value,
    first: Value,
) -> tuple[Grid, Grid]:
    """Return a block's weights after dropout, and the gradients of its query-key products.

    `products` are those of queries with keys, and of the output's gradient with values.
    """
    code, (scores, to_dropped) = blocks.code, products
    slopes, dropout = blocks.to_scores(scores, head, first), blocks.dropout(head, first)
    weights: list[list[Value]] = []
    gradients: list[list[Value]] = []
    for row in zip(scores, dropout(to_dropped), slopes, statistics, strict=True):
        weights.append([])
        gradients.append([])
        for score, to_weight, slope, (peak, inverse_sum, delta) in zip(*row, strict=True):
            weights[-1].append(weight := code.let(blocks.exp(score - peak) * inverse_sum))
            gradients[-1].append(code.let(weight * (to_weight - delta) * slope))
    return dropout(weights), gradients


def write_query_gradient(
    kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits
) -> Routine:
    blocks = Blocks(kernel, arrays, traits)
    given, head, blocking = blocks.given, blocks.head, blocks.blocking
    own = [Matrix(operand, head, blocks.queries) for operand in (given.query, given.upstream)]
    queries, upstream = blocks.keep(*own)
    statistics = [[_statistics(blocks, head, row)] * len(blocks.columns(0)) for row in blocks.rows]
    to_queries = blocks.zeros(blocking.depth)

    with blocks.stream(blocks.visible_blocks(), blocks.keys_and_values) as (turn, keys, values):
        first = blocks.code.position(turn * blocking.tile.columns)
        products = blocks.products([queries, upstream], [keys, values])
        blocks.wait(*products)
        _, to_products = _weights_and_gradients(blocks, products, statistics, head, first)
        blocks.add_weighted(to_queries, to_products, keys, blocking.depth)
        blocks.wait(to_queries)

    blocks.store_rows(Matrix(blocks.results[0], head, blocks.queries), to_queries)
    return blocks.finish("query_gradient")


def write_key_value_gradient(
    kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits
) -> Routine:
    """The scores are transposed here. A group walks the queries of every head that has its keys."""
    blocks = Blocks(kernel, arrays, traits)
    code, given, blocking = blocks.code, blocks.given, blocks.blocking
    columns, stages = blocking.tile.columns, blocking.tile.stages
    keys, values = blocks.keep(*[Matrix(each, blocks.head, blocks.keys) for each in given[1:3]])
    to_keys, to_values = blocks.zeros(blocking.depth), blocks.zeros(blocking.value_depth)
    start = code.position(0)
    if blocks.op.causal:
        start = code.position(minimum(maximum(blocks.first_row - blocks.offset, 0), blocks.queries))
    per_head = code.position((blocks.queries - start + (columns - 1)) // columns)

    def head_and_first(turn: Value) -> tuple[Value, Value]:
        if blocks.heads_per_key == 1:
            return blocks.head, code.position(start + turn * columns)
        block, within = code.split(turn, [blocks.heads_per_key])
        return blocks.head * blocks.heads_per_key + within, code.position(start + block * columns)

    def source(turn: Value) -> tuple[Value, Matrix, Matrix]:
        head, first = head_and_first(turn)
        queries, upstream = (Matrix(x, head, blocks.queries) for x in (given.query, given.upstream))
        return first, queries, upstream

    # A block's statistics pass through local memory. They are fetched a turn ahead.
    def fetch(turn: Value) -> _Statistics:
        head, first = head_and_first(turn)
        return _statistics(blocks, head, first + code.thread % columns)

    def shared(turn: Value) -> list[Array]:
        stage = blocks.exchange + turn % stages * (STATISTICS * columns)
        return [stage + number * columns for number in range(STATISTICS)]

    def share(turn: Value, fetched: _Statistics) -> None:
        with code.when(code.thread < columns):
            for array, value in zip(shared(turn), fetched, strict=True):
                code.store(array, code.thread, value)

    share(code.position(0), fetch(code.position(0)))
    with blocks.stream(per_head * blocks.heads_per_key, source) as (turn, queries, upstream):
        following = fetch(turn + 1)
        products = blocks.products([keys, values], [queries, upstream])
        statistics = [list(zip(*map(blocks.of_columns, shared(turn)), strict=True))] * len(to_keys)
        blocks.wait(*products)
        weights, to_products = _weights_and_gradients(
            blocks, products, statistics, *head_and_first(turn)
        )
        blocks.add_weighted(to_values, weights, upstream, blocking.value_depth)
        blocks.add_weighted(to_keys, to_products, queries, blocking.depth)
        if stages == 1:
            code.barrier()
        share(turn + 1, following)
        blocks.wait(to_values, to_keys)

    for result, sums in zip(blocks.results, (to_keys, to_values), strict=True):
        blocks.store_rows(Matrix(result, blocks.head, blocks.keys), sums)
    return blocks.finish("key_value_gradient")
