"""Compute a contraction's right operand as it is loaded, where that is made from fewer bytes.

Quantized weights are the usual case: unpacked, scaled and cast on their way into a tile.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from gingham.compiler.kernels import Nest
from gingham.compiler.lowered import Contract, unreshaped
from gingham.compiler.passes.materialization import is_inlinable, memory_inputs
from gingham.compiler.passes.statements import StatementWriter
from gingham.compiler.target import Target
from gingham.core.extents import example_of
from gingham.core.ops import Node
from gingham.core.ops.graph import ancestors

_MOST_NODES = 32  # Its code is repeated for each vector that a thread fetches.


def with_prologue(
    product: Contract, right: Node, target: Target
) -> tuple[Contract, list[Node]] | None:
    """Return the contraction with a prologue, and its inputs after the left, if that pays."""
    if not is_inlinable(right) or example_of(product.sizes[1]) > target.costs.prologue_rows:
        return None
    nodes = ancestors([right], lambda node: not is_inlinable(node))
    if len(nodes) > _MOST_NODES:
        return None
    in_memory = {node for node in nodes if not is_inlinable(node)}
    in_memory |= {
        unreshaped(x) for n in nodes if n not in in_memory for x in memory_inputs(n, set())
    }
    users = Counter(source for node in nodes for source in node.inputs)
    (statement,) = StatementWriter({*in_memory, right}, users).statements(right)
    sources = list(dict.fromkeys(load.detail for load in statement.loads))
    if len(sources) + 2 > target.most_operands:  # With the left operand and the result.
        return None
    if not sources or 4 * sum(each.spec.nbytes for each in sources) > 3 * right.spec.nbytes:
        return None
    numbers = {right: 1} | {source: number for number, source in enumerate(sources, 1)}
    code = [
        each._replace(detail=numbers[each.detail]) if each.function in ("load", "store") else each
        for each in statement.code
    ]
    prologue = Nest.tidy(statement.extents, statement.reduced, tuple(code))
    return replace(product, prologue=prologue), sources
