"""Turn a block of products into scores, and drop some of their weights."""

from __future__ import annotations

import math
from collections.abc import Callable

from gingham.gpu.micro_kernels.base import Grid
from gingham.gpu.templates.attention.blocks import Blocks
from gingham.gpu.templates.attention.moving import Operand
from gingham.gpu.templates.attention.stream import Turn
from gingham.kernel import functions
from gingham.kernel.values import Value, call, constant, minimum, select

LOG2_E = math.log2(math.e)


def unit_of(blocks: Blocks) -> float:
    """Return the factor that `Scores` leaves out, since an exponent takes it at no cost."""
    op = blocks.op
    keeps_order = 0 < op.scale <= 1 and not (op.biased or op.soft_cap)
    return op.scale if keeps_order and blocks.blocking.dtype != "float32" else 1.0


def keeping(blocks: Blocks, head: Value) -> Callable[[Value, Value], Value]:
    """Return the test of whether dropout keeps the weight of a query and a key."""
    code, given = blocks.code, blocks.given
    seed = [code.load(given.seed.array, given.seed.at(word)) for word in range(2)]
    queries, keys = blocks.queries.cast("uint32"), blocks.keys.cast("uint32")
    start = (blocks.batch * blocks.heads + head).cast("uint32") * queries

    def is_kept(query: Value, key: Value) -> Value:
        counter = (start + query.cast("uint32")) * keys + key.cast("uint32")
        bits = functions.apply(code, "random_bits", "uint32", *seed, counter, constant(0, "uint32"))
        return code.let(bits >= blocks.op.threshold)

    return is_kept


class Scores:
    """Those of one query head in one turn. The turn's first products are changed in place."""

    def __init__(self, blocks: Blocks, turn: Turn) -> None:
        self._blocks, self._turn, self.sums = blocks, turn, turn.products[0]
        self._columns, order = blocks.columns(turn.tile), -1 if blocks.blocking.rows_are_keys else 1
        self._queries_and_keys = [
            [(row, turn.first + column.value)[::order] for column in self._columns]
            for row in blocks.rows
        ]
        self._end = end = blocks.queries if blocks.blocking.rows_are_keys else blocks.keys
        is_whole = end.known is not None and end.known % blocks.tile.columns == 0
        self._is_ragged = turn.may_pass_end and not is_whole
        self._loaded: dict[str, Value] = {}
        self.slopes: list[list[Value]] = [[] for _ in self.sums]
        """Those of the soft cap, if there is one."""
        self._adjust()
        self._hide()

    def _extra(self, operand: Operand, query: Value, key: Value) -> Value:
        blocks = self._blocks
        index = minimum(query, blocks.queries - 1), minimum(key, blocks.keys - 1)
        at = operand.at(blocks.batch, self._turn.head, *index)
        if (name := f"{operand.array.name} {at}") not in self._loaded:  # Most masks broadcast.
            self._loaded[name] = blocks.code.load(operand.array, at)
        return self._loaded[name]

    def _adjust(self) -> None:
        code, op, given = self._blocks.code, self._blocks.op, self._blocks.given
        is_scaled_later = unit_of(self._blocks) == op.scale
        for scores, pairs, slopes in zip(
            self.sums, self._queries_and_keys, self.slopes, strict=True
        ):
            for variable, pair in zip(scores, pairs, strict=True):
                score = variable if is_scaled_later else variable * op.scale
                if op.soft_cap:
                    capped = code.let(call("tanh", score * (1 / op.soft_cap)))
                    score = capped * op.soft_cap
                    slopes.append(1 - capped * capped)
                if op.biased:
                    score += self._extra(given.bias, *pair)
                if op.masked:
                    score = select(self._extra(given.mask, *pair), score, -math.inf)
                if score is not variable:
                    code.assign(variable, score)

    def _hide(self) -> None:
        """Hide columns past the end, and keys in a query's future. Few blocks have any."""
        blocks, first, (rows, columns) = self._blocks, self._turn.first, self._turn.tile[:2]
        code, end, is_ragged = blocks.code, self._end, self._is_ragged
        is_causal, rows_are_keys = blocks.op.causal, blocks.blocking.rows_are_keys
        first_query, last_key = blocks.first_row, first + (columns - 1)
        if rows_are_keys:
            first_query, last_key = first, blocks.first_row + (rows - 1)
        has_future = (last_key > first_query + blocks.offset) & is_causal
        with code.when((first + columns > end) & is_ragged | has_future):
            for scores, row in zip(self.sums, blocks.rows, strict=True):
                diagonal = row - blocks.offset if rows_are_keys else row + blocks.offset
                # Compared with constants, a row's bounds are worked out only once.
                for score, (place, step) in zip(scores, self._columns, strict=True):
                    to_diagonal, to_end = diagonal - first - place, end - first - place
                    is_future = to_diagonal > step if rows_are_keys else to_diagonal < step
                    is_hidden = (to_end <= step) & is_ragged | is_future & is_causal
                    code.assign(score, select(is_hidden, -math.inf, score))

    def within_end(self, values: Grid) -> Grid:
        """Clear the columns past the end, whose weight of 0 is NaN once it meets an infinity."""
        if not self._is_ragged:
            return values
        code, left = self._blocks.code, self._end - self._turn.first
        exist = [code.let(left - place > step) for place, step in self._columns]
        return [[select(*pair, 0) for pair in zip(exist, row, strict=True)] for row in values]

    def dropout(self, scales: bool = True) -> Callable[[Grid], Grid]:
        """Return the function that drops some of the block's weights, and may scale the others."""
        op = self._blocks.op
        if not op.dropout:
            return lambda values: values
        is_kept = keeping(self._blocks, self._turn.head)
        kept = [[is_kept(*pair) for pair in row] for row in self._queries_and_keys]
        factor = 1 / (1 - op.dropout) if scales else 1
        return lambda values: [
            [select(keep, x * factor, 0) for keep, x in zip(*row, strict=True)]
            for row in zip(kept, values, strict=True)
        ]
