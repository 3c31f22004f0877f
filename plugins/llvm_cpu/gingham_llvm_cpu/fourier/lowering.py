"""Which transforms the kernel takes, and the op that stands for it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gingham.plugin import Node, Spec, nodes, ops
from gingham.plugin.nodes import prime_factors
from gingham_llvm_cpu.costs import Costs

_LARGEST_RADIX = 13  # A butterfly's code grows with its square. Past this, a GEMM is as quick.


@dataclass(frozen=True)
class Stockham(ops.Composite):
    """The first `count` frequencies of float32 parts of the shape (outer, length, signal).

    The results are (outer, frequency, signal), or if `in_rows`, (outer, signal, frequency).
    """

    count: int
    in_rows: bool

    def infer(self, *parts: Node) -> list[Spec]:
        outer, _, signals = parts[0].shape
        shape = (signals, self.count) if self.in_rows else (self.count, signals)
        return [Spec((outer, *shape), "float32")] * 2


def complex_length(length: int, parts: int) -> int:
    return length // 2 if parts == 1 and length % 2 == 0 else length


def lower(node: Node, costs: Costs) -> list[Node] | None:
    op, (roots, *parts) = node.op, node.inputs
    shape, length = parts[0].shape, roots.shape[1]
    if roots.dtype != "float32" or not parts[0].size or length == 1:
        return None
    factors, signals = prime_factors(length), parts[0].size // length
    if factors[-1] > _LARGEST_RADIX:
        return None
    buffers_bytes = 4 * complex_length(length, len(parts)) * costs.instructions.vector_bytes
    is_lonely = 2 * signals < costs.lanes and length >= costs.shortest_split_signal
    if is_lonely or buffers_bytes > costs.second_cache_bytes // 2:
        radix = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
        return op.split(radix, roots, *parts)

    inner = math.prod(shape[op.axis + 1 :])
    if inner >= costs.lanes:
        grids = [nodes.reshape(x, (signals // inner, length, inner)) for x in parts]
        found = Stockham(op.count, in_rows=False)(*grids).results()
        return [nodes.reshape(x, spec.shape) for x, spec in zip(found, node.spec, strict=True)]
    rows = [nodes.move_axis(x, op.axis, len(shape) - 1) for x in parts]
    batch = rows[0].shape[:-1]
    # Two axes of signals let a view such as overlapping frames be read where it is.
    across = batch[-1] if batch and batch[-1] >= costs.lanes**2 else signals
    grids = [nodes.reshape(x, (signals // across, across, length)) for x in rows]
    found = Stockham(op.count, in_rows=True)(*[nodes.move_axis(x, 2, 1) for x in grids]).results()
    return [
        nodes.move_axis(nodes.reshape(x, (*batch, op.count)), len(batch), op.axis) for x in found
    ]
