"""How much arithmetic a graph does."""

from __future__ import annotations

import math
from collections.abc import Iterable

from gingham.core import ops
from gingham.core.ops import Node


def flops(nodes: Iterable[Node]) -> int:
    """Count two operations for each multiplication in a product or a convolution, and no others."""
    total = 0
    for node in nodes:
        if isinstance(node.op, ops.Dot):
            total += 2 * math.prod(node.op.extents(*[x.shape for x in node.inputs]).values())
        elif isinstance(node.op, ops.Conv):
            taps = math.prod(node.inputs[1].shape[:-1])
            total += 2 * node.size * taps // math.prod(node.op.spread)
        elif isinstance(node.op, ops.KernelGradient):
            total += 2 * node.size * math.prod(node.inputs[1].shape[:-1])
        elif isinstance(node.op, ops.Attention) or type(node.op) is ops.AttentionGradient:
            query, key, value = (x.shape for x in node.inputs[:3])
            products = math.prod(query[:3]) * key[1] * (query[3] + value[3])
            total += 2 * products * (1 if isinstance(node.op, ops.Attention) else 2)
        elif isinstance(node.op, ops.Scan):
            total += node.op.length * flops(node.op.body.nodes)
    return total
