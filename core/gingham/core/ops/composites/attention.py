"""Attention and its gradient, as ops that never need all their scores at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gingham.core.dtypes import FLOATS
from gingham.core.ops import views
from gingham.core.ops.composites.base import Composite
from gingham.core.ops.composites.rows import Softmax, along, widened
from gingham.core.ops.contraction import PRODUCTS_PER_UNIT, Dot
from gingham.core.ops.control import scan
from gingham.core.ops.elementwise import Exp, Gradients, StopGradient, Tanh, cast, select
from gingham.core.ops.graph import Graph
from gingham.core.ops.indexing import Gather
from gingham.core.ops.node import Batch, Node, Shape, Spec, constant, parameter, register_op
from gingham.core.ops.random import RandomBits
from gingham.core.ops.reductions import Reduce, accumulator
from gingham.core.ops.views import reshape
from gingham.errors import ShapeError

MOST_SCORES = 2**24  # 64 MB of float32: the size of a block where no device has a better idea.
_FEWEST_ROWS = 32  # A block's gradient passes over all keys' sums, which so many queries repay.


class Operands(NamedTuple):
    """Attention's inputs by name, be they nodes, buffers or layouts. Absent ones are None."""

    query: Any
    key: Any
    value: Any
    bias: Any = None
    mask: Any = None
    offset: Any = None
    seed: Any = None
    upstream: Any = None  # This and the rest are the gradient's.
    peak: Any = None
    inverse_sum: Any = None
    delta: Any = None

    def present(self) -> list[Any]:
        return [each for each in self if each is not None]


@register_op
@dataclass(frozen=True)
class Attention(Composite):
    """`softmax(scale * query . key + bias) . value`, over the keys that each query may see.

    | input  | shape                                   | present      |
    |--------|-----------------------------------------|--------------|
    | query  | (batch, queries, heads, depth)          |              |
    | key    | (batch, keys, key heads, depth)         |              |
    | value  | (batch, keys, key heads, value depth)   |              |
    | bias   | (batch, heads, queries, keys), or ones  | `biased`     |
    | mask   | the same, of bool: True is seen         | `masked`     |
    | offset | an int32 scalar                         | `has_offset` |
    | seed   | (2,), of uint32                         | `dropout`    |

    Head h uses key head `h // (heads // key heads)`. If `causal`, query t sees the keys up to
    `t + offset`. Scores, the bias among them, are float32 at least. A `soft_cap` c turns the scaled
    product x into `c * tanh(x / c)`.

    The results are the output, (batch, queries, heads, value depth), and two statistics of shape
    (batch, heads, queries), such that a weight is `exp(score - peak) * inverse_sum`. As one
    log-sum-exp they would lose the sum under a bias such as -1e9. All three are 0 for a query
    whose every key is hidden or scores minus infinity, and both statistics are NaN if any score
    is NaN or plus infinity. A kernel may skip hidden keys, and with them a NaN among their values:
    `FilledAttention` is the op that keeps it.

    Dropout keeps the weight whose flat position in (batch, heads, queries, keys), modulo 2**32, is
    n if `RandomBits(seed[0], seed[1], n, 0) >= threshold`, and divides it by `1 - dropout`.

    A kernel that streams the keys holds the weighted mean of the values so far. Their sum, to be
    divided last, would overflow on huge values, and if scaled down would lose the smallest weights.
    """

    scale: float
    causal: bool = False
    biased: bool = False
    masked: bool = False
    has_offset: bool = False
    dropout: float = 0.0
    soft_cap: float = 0.0

    @property
    def threshold(self) -> int:
        return int(self.dropout * 2**32)

    def named(self, inputs: Sequence[Any]) -> Operands:
        """Name the inputs of this op or of its gradient."""
        given = iter(inputs)
        present = (True, True, True, self.biased, self.masked, self.has_offset, self.dropout > 0)
        return Operands(*[next(given) if each else None for each in present], *given)

    def infer(self, *inputs: Node) -> list[Spec]:
        query, key, value, bias, mask, offset, seed, *_ = self.named(inputs)
        dtype = self.require_dtype(FLOATS, query, key, value)
        if not (
            query.rank == key.rank == value.rank == 4
            and key.shape[:3] == value.shape[:3]
            and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
            and key.shape[2] > 0
            and query.shape[2] % key.shape[2] == 0
        ):
            raise ShapeError(
                f"The query {query.shape}, key {key.shape} and value {value.shape} do not fit. "
                "Attention takes (batch, time, heads, depth), where the key's heads divide the "
                "query's."
            )
        full, wide = _scores_shape(query, key), accumulator(dtype)
        extras = (bias, wide, full), (mask, "bool", full), (offset, "int32", ())
        for node, kind, shape in (*extras, (seed, "uint32", (2,))):
            if node is not None:
                self.require_dtype((kind,), node)
                pairs = zip(node.shape, shape, strict=False)
                if node.rank != len(shape) or any(n not in (1, most) for n, most in pairs):
                    raise ShapeError(f"Attention got {node.spec}, which does not fit {shape}.")
        return [Spec((*query.shape[:3], value.shape[3]), dtype), *[Spec(full[:3], wide)] * 2]

    def decompose(self, *inputs: Node) -> list[Node]:
        return self.in_blocks(inputs, MOST_SCORES)

    def at_once(self, inputs: Sequence[Node]) -> list[Node]:
        """Decompose into the formula for all queries, whatever the sizes."""
        queries = inputs[0].shape[1]
        return Block(self, self.named(inputs), views.Iota(queries)(), queries).attended()

    def in_blocks(self, inputs: Sequence[Node], most_scores: int) -> list[Node]:
        """Decompose into a loop over blocks of queries, each with about so many scores."""
        given = self.named(inputs)
        return _over_queries(self, given, most_scores, Block.attended, (1, 2, 2))

    def gradient(self, upstream: Any, result: Node, *inputs: Node) -> Gradients:
        to_output, _, to_inverse_sum = upstream
        if to_output is None:
            return super().gradient(upstream, result, *inputs)
        output, peak, inverse_sum = result.results()
        delta = Reduce("sum", (3,))(widened(to_output) * widened(output))
        delta = views.transpose(delta, (0, 2, 1))
        if to_inverse_sum is not None:  # Its slope against a score is `-inverse_sum * weight`.
            delta += to_inverse_sum * inverse_sum
        saved = (to_output, StopGradient()(peak), inverse_sum, delta)
        gradients = AttentionGradient(self)(*inputs, *saved).results()
        if self.biased:
            gradients.append(BiasGradient(self)(*inputs, *saved))
        return *gradients, *[None] * (len(inputs) - len(gradients))

    def work(self, result: Node) -> int:
        query, key, value = result.inputs[:3]
        products = (query.shape[3] + value.shape[3]) // PRODUCTS_PER_UNIT
        return max(super().work(result), math.prod(_scores_shape(query, key)) * (1 + products))

    def vectorize(self, batch: Batch, result: Node, *inputs: Node) -> list[Node] | None:
        return _in_one_batch(self, batch, result)


@register_op
@dataclass(frozen=True)
class AttentionGradient(Composite):
    """The gradients of `attention` for its query, key and value.

    The inputs are those of `attention`, then the output's gradient `upstream`, the statistics
    `peak` and `inverse_sum`, and of their shape `delta`: the sum of `upstream * output` over the
    depth. A score's gradient is `weight * (dropout(upstream . value) - delta)`.
    """

    attention: Attention

    def infer(self, *inputs: Node) -> Spec | list[Spec]:
        output, statistic, _ = self.attention.infer(*inputs)
        if [node.spec for node in inputs[-4:]] != [output, *[statistic] * 3]:
            raise ShapeError(f"{self.name} needs one {output} and then three {statistic}.")
        return [node.spec for node in inputs[:3]]

    def decompose(self, *inputs: Node) -> Node | list[Node]:
        return self.in_blocks(inputs, MOST_SCORES)

    def in_blocks(self, inputs: Sequence[Node], most_scores: int) -> Node | list[Node]:
        given = self.attention.named(inputs)
        found = _over_queries(self.attention, given, most_scores, Block.gradients, (1, None, None))
        return [cast(node, given.query.dtype) for node in found]

    def work(self, result: Node) -> int:
        return 2 * self.attention.work(result)

    def vectorize(self, batch: Batch, result: Node, *inputs: Node) -> list[Node] | None:
        return _in_one_batch(self.attention, batch, result) if result.has_several_results else None


@register_op
class BiasGradient(AttentionGradient):
    """The gradient for the bias, from the same inputs. It is apart since few biases are learned."""

    def infer(self, *inputs: Node) -> Spec:
        super().infer(*inputs)
        return inputs[3].spec

    def in_blocks(self, inputs: Sequence[Node], most_scores: int) -> Node:
        given = self.attention.named(inputs)
        axis = 2 if given.bias.shape[2] == given.query.shape[1] else None
        return _over_queries(self.attention, given, most_scores, Block.bias_gradient, (axis,))[0]


def _in_one_batch(attention: Attention, batch: Batch, result: Node) -> list[Node] | None:
    """Vectorize by a longer batch, unless the rows have offsets or must share dropout's draws."""
    given = attention.named(result.inputs)
    if attention.dropout or (attention.has_offset and batch.varies(given.offset)):
        return None
    own, dense = given.query.shape[0], given._replace(bias=None, mask=None).present()

    def joined(x: Node) -> Node:
        if not batch.varies(x) and (x is given.offset or (x.shape[0] == 1 and x not in dense)):
            return batch[x]
        rows = views.broadcast(batch.stacked(x), (batch.count, own, *x.shape[1:]))
        return reshape(rows, (batch.count * own, *x.shape[1:]))

    pairs = zip(result.op(*map(joined, result.inputs)).results(), result.spec, strict=True)
    return [reshape(node, (batch.count, *spec.shape)) for node, spec in pairs]


def _scores_shape(query: Node, key: Node) -> Shape:
    return query.shape[0], query.shape[2], query.shape[1], key.shape[1]


class Block:
    """The formulas, for the queries whose positions are `rows`.

    Their labels are b: batch, g: key head, r: head within it, t: query, s: key and d: depth.
    """

    def __init__(self, op: Attention, given: Operands, rows: Node, queries: int) -> None:
        self._op, self._given, self._rows, self._queries = op, given, rows, queries
        self._groups = given.key.shape[2]
        self._query = self._by_group(given.query, 2)
        product = Dot("btgrd", "bsgd", "bgrts")(widened(self._query), widened(given.key))
        self._scores = product * op.scale
        if op.soft_cap:
            self._capped = Tanh()(self._scores * (1 / op.soft_cap))
            self._scores = self._capped * op.soft_cap
        if op.biased:
            self._scores += self._by_group(given.bias, 1)
        if op.masked:
            self._scores = select(self._by_group(given.mask, 1), self._scores, -math.inf)
        if op.causal:
            last = reshape(rows + given.offset if op.has_offset else rows, (rows.size, 1))
            self._scores = select(views.Iota(product.shape[4])() <= last, self._scores, -math.inf)

    def _by_group(self, x: Node, axis: int) -> Node:
        groups = 1 if x.shape[axis] == 1 else self._groups
        return reshape(x, views.replaced(x.shape, axis, groups, x.shape[axis] // groups))

    def _per_query(self, statistic: Node) -> Node:
        return reshape(statistic, (*self._scores.shape[:4], 1))

    def _positions(self) -> Node:
        """Return each score's flat position among those of all queries, as uint32."""
        *heads, rows, keys = shape = self._scores.shape

        def unsigned(node: Node, shape: Sequence[int]) -> Node:
            return reshape(cast(node, "uint32"), shape)

        if rows == self._queries:  # With no extent as a constant, other lengths reuse the plan.
            return unsigned(views.Iota(self._scores.size)(), shape)
        head = unsigned(views.Iota(math.prod(heads))(), (*heads, 1, 1))
        row = head * self._queries + unsigned(self._rows, (rows, 1))
        return row * keys + unsigned(views.Iota(keys)(), (keys,))

    def _dropped(self, x: Node) -> Node:
        if not (op := self._op).dropout:
            return x
        words = [views.narrow(self._given.seed, 0, index, 1) for index in range(2)]
        kept = RandomBits()(*words, self._positions(), constant(0, "uint32")) >= op.threshold
        return select(kept, x * (1 / (1 - op.dropout)), 0)

    def _weighted(self, weights: Node) -> Node:
        query, _, value = self._given[:3]
        output = Dot("bgrts", "bsgd", "btgrd")(cast(self._dropped(weights), value.dtype), value)
        return reshape(output, (*query.shape[:3], value.shape[3]))

    def filled(self, hidden: Node, fill: float, zeroes_hidden: bool) -> Node:
        """Return the output of `FilledAttention`."""
        hidden = self._by_group(hidden, 1)
        weights = Softmax((4,))(select(hidden, fill, self._scores))
        return self._weighted(select(hidden, 0, weights) if zeroes_hidden else weights)

    def attended(self) -> list[Node]:
        query, key = self._given[:2]
        highest = along("max", StopGradient()(self._scores), (4,))
        sees_none = highest.equals(-math.inf)
        peak = select(sees_none, 0, highest)
        raised = Exp()(self._scores - peak)
        inverse_sum = select(sees_none, 0, 1 / select(sees_none, 1, along("sum", raised, (4,))))
        peak = select(inverse_sum.equals(inverse_sum), peak, math.nan)
        statistics = [reshape(x, _scores_shape(query, key)[:3]) for x in (peak, inverse_sum)]
        return [self._weighted(raised * inverse_sum), *statistics]

    def _weights_and_gradient(self) -> tuple[Node, Node]:
        """Return the weights, and the gradient of the scores."""
        given = self._given
        peak, inverse_sum, delta = map(self._per_query, given[-3:])
        weights = Exp()(self._scores - peak) * inverse_sum
        upstream = widened(self._by_group(given.upstream, 2))
        to_weights = Dot("btgrd", "bsgd", "bgrts")(upstream, widened(given.value))
        return weights, weights * (self._dropped(to_weights) - delta)

    def gradients(self) -> list[Node]:
        """Return the gradients of these queries, and their part of the keys' and the values'."""
        given, (weights, to_product) = self._given, self._weights_and_gradient()
        if self._op.soft_cap:
            to_product *= 1 - self._capped * self._capped

        def product(labels: Dot, left: Node, right: Node) -> Node:
            return labels(widened(cast(left, right.dtype)), widened(right))

        over_queries, scale = Dot("bgrts", "btgrd", "bsgd"), self._op.scale
        to_query = product(Dot("bgrts", "bsgd", "btgrd"), to_product, given.key) * scale
        return [
            reshape(to_query, given.query.shape),
            product(over_queries, to_product, self._query) * scale,
            product(over_queries, self._dropped(weights), self._by_group(given.upstream, 2)),
        ]

    def bias_gradient(self) -> list[Node]:
        given = self._given
        to_scores = reshape(self._weights_and_gradient()[1], _scores_shape(given.query, given.key))
        return [views.sum_to(to_scores, given.bias.shape)]


# The axis along which each input that has one runs through the queries.
_QUERY_AXES = Operands(1, None, None, 2, 2, None, None, 1, 2, 2, 2)


def _over_queries(
    op: Attention,
    given: Operands,
    most_scores: int,
    formula: Callable[[Block], list[Node]],
    result_axes: Sequence[int | None],
) -> list[Node]:
    """Apply `formula` to blocks of queries. Join each result along its axis, or else add it up."""
    batch, heads, queries, keys = _scores_shape(given.query, given.key)
    steps = -(-queries // max(_FEWEST_ROWS, most_scores // max(1, batch * heads * keys)))
    if steps <= 1:
        return formula(Block(op, given, views.Iota(queries)(), queries))

    rows = parameter(Spec((-(-queries // steps),), "int32"))
    whole = Operands(*[x and parameter(x.spec) for x in given])
    block = Operands(
        *[
            Gather(axis)(x, rows) if x and axis and x.shape[axis] == queries else x
            for x, axis in zip(whole, _QUERY_AXES, strict=True)
        ]
    )
    if block.inverse_sum is not None:  # The last block may run past the end, and must add nothing.
        block = block._replace(inverse_sum=select(rows < queries, block.inverse_sum, 0))
    found = list(zip(formula(Block(op, block, rows, queries)), result_axes, strict=True))
    terms = [node for node, axis in found if axis is None]
    totals = [parameter(node.spec) for node in terms]
    outputs = [*map(Node.__add__, totals, terms), *[node for node, axis in found if axis]]
    body = Graph([*totals, rows, *whole.present()], outputs)
    all_rows = reshape(views.Iota(steps * rows.size)(), (steps, rows.size))
    results = scan(body, [*map(views.zeros_like, terms)], [all_rows], given.present(), steps)
    sums, stacks = iter(results), iter(results[len(terms) :])
    return [_joined(next(stacks), axis, queries) if axis else next(sums) for axis in result_axes]


def _joined(stack: Node, axis: int, length: int) -> Node:
    """Lay the blocks of a stack end to end along one of their axes."""
    steps, *shape = stack.shape
    moved = views.transpose(stack, [*range(1, axis + 1), 0, *range(axis + 1, stack.rank)])
    padded = reshape(moved, views.replaced(shape, axis, steps * shape[axis]))
    return views.narrow(padded, axis, 0, length)
