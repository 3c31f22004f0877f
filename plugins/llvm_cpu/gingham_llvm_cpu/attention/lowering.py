"""Which kernel an attention gets, and the ops that stand for the three of them."""

from __future__ import annotations

from dataclasses import dataclass

from gingham.plugin import Node, Spec, nodes, ops
from gingham.plugin.compiler import Dense, source_and_layout
from gingham.plugin.extents import example_of, is_open
from gingham.plugin.nodes import Operands, cast
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.ir import ceil_divide
from gingham_llvm_cpu.units import unit_for

FLOAT = "float32"
DECODED_KEYS = 64  # The parts of a split cache take so many keys by turns, so all have filled ones.
_GROWTH = 4  # Of an open cache, for which its parts are chosen.
_DEEPEST = 2048  # The smallest blocks of deeper heads would not fit a thread's scratch memory.


@dataclass(frozen=True)
class Flash(ops.Composite):
    """The inputs are those of `attention` or its gradient."""

    attention: ops.Attention
    parts: int = 1


class FlashAttention(Flash):
    """`attention` itself."""

    def infer(self, *inputs: Node) -> list[Spec]:
        return self.attention.infer(*inputs)


@dataclass(frozen=True)
class FlashGradient(Flash):
    """Its gradient. Each part takes some blocks of queries, and has its own sums for the keys.

    Those are (part, batch, key head, key, depth), with the depth padded to whole vectors.
    """

    lanes: int = 1
    seats: int = 1  # The tasks of each part, and the rounds in which they pass their keys on.

    def infer(self, query: Node, key: Node, value: Node, *others: Node) -> list[Spec]:
        batch, keys, key_heads, _ = key.shape
        depths = [ceil_divide(x.shape[3], self.lanes) * self.lanes for x in (key, value)]
        sums = [Spec((self.parts, batch, key_heads, keys, n), FLOAT) for n in depths]
        return [Spec(query.shape, FLOAT), *sums]


class FlashDecoding(Flash):
    """A few queries over keys and values as they are stored. Each part takes some of the keys.

    The results are the fields of an `AttentionPart`, stacked.
    """

    def infer(self, query: Node, key: Node, value: Node, *others: Node) -> list[Spec]:
        rows = (self.parts, *query.shape[:3])
        return [Spec((*rows, value.shape[3]), FLOAT), *[Spec((*rows, 1), FLOAT)] * 2]


def lower(node: Node, costs: Costs) -> list[Node] | None:
    """Return the results of an attention or its gradient, unless it is better decomposed."""
    op = node.op if isinstance(node.op, ops.Attention) else node.op.attention
    given = op.named(node.inputs)
    deepest = max(given.key.shape[3], given.value.shape[3])
    if given.query.dtype == "float64" or deepest > _DEEPEST or not all(x.size for x in node.inputs):
        return None
    if node.op is op and _suits_decoding(op, given, costs):
        found = _decoded(op, given, costs)
    elif node.op is op:
        found = FlashAttention(op)(*node.inputs).results()
    else:
        found = _gradients(op, given, costs)
    return [cast(x, spec.dtype) for x, spec in zip(found, node.spec, strict=True)]


def problem_size(given: Operands) -> tuple[int, int]:
    """Return how many separate problems there are, and the rows, (query, head), of each."""
    (batch, queries, heads, _), key_heads = given.query.shape, given.key.shape[2]
    return batch * key_heads, queries * heads // key_heads


def tasks_wanted(given: Operands, costs: Costs) -> int:
    """For each problem. Two for each thread leave something to steal."""
    problems = example_of(problem_size(given)[0])
    return ceil_divide(2 * costs.threads, problems) if costs.threads > 1 else 1


def _at_most(count: int, limit: int) -> int:
    """`min`, as a true int. An open limit is only asked whether it is as large."""
    count = min(count, example_of(limit))
    return count if count == 1 or count <= limit else 1


def _is_contiguous(x: Node) -> bool:
    return source_and_layout(x)[1].strides[-1] == 1


def _suits_decoding(op: ops.Attention, given: Operands, costs: Costs) -> bool:
    """Whether the rows are few, and each key and value is whole vectors."""
    along_keys = [x for x in (given.key, given.value, given.bias, given.mask) if x]
    return (
        not is_open(problem_size(given)[1:])
        and problem_size(given)[1] <= costs.most_decoded_rows
        and not op.dropout
        and not any(x.shape[3] % costs.lanes for x in (given.key, given.value))
        and all(map(_is_contiguous, along_keys))
    )


def _decoded(op: ops.Attention, given: Operands, costs: Costs) -> list[Node]:
    keys = given.key.shape[1]  # If they grow, a part that has none yet costs little.
    most = example_of(keys) * (_GROWTH if is_open([keys]) else 1)
    parts = min(tasks_wanted(given, costs), ceil_divide(most, DECODED_KEYS))
    query = cast(given.query, FLOAT)
    given = given._replace(query=query if _is_contiguous(query) else Dense()(query))
    stacks = FlashDecoding(op, parts)(*given.present()).results()
    return nodes.joined_attention([nodes.AttentionPart(*stacks)])


def _gradients(op: ops.Attention, given: Operands, costs: Costs) -> list[Node]:
    rows, keys, wanted = problem_size(given)[1], given.key.shape[1], tasks_wanted(given, costs)
    affordable = costs.attention_sums_bytes // (4 * example_of(given.key.size + given.value.size))
    panels = ceil_divide(rows, unit_for(costs.instructions, given.key.dtype).width)
    parts = _at_most(min(wanted, max(1, affordable)), panels)
    # Each task is to have a full block in every round. Open extents have one round.
    by_rows, by_keys = rows // (parts * costs.attention_gradient_rows), keys // costs.attention_keys
    is_fixed = not is_open([node.size for node in given.present()])
    seats = max(1, min(ceil_divide(wanted, parts), by_rows, by_keys)) if is_fixed else 1
    flash = FlashGradient(op, parts, costs.lanes, seats)
    to_query, *sums = flash(*given.present()).results()
    totals = [nodes.transpose(ops.Reduce("sum", (0,))(x), (0, 2, 1, 3)) for x in sums]
    depths = given.key.shape[3], given.value.shape[3]
    return [to_query, *[nodes.narrow(x, 3, 0, n) for x, n in zip(totals, depths, strict=True)]]
