"""Share a cache's keys among several groups, where a token's heads would leave most units idle."""

from __future__ import annotations

import math
from collections.abc import Callable

from gingham.compiler.kernels import CompositeKernel
from gingham.compiler.lowered import composite_kernel
from gingham.core.extents import example_of
from gingham.core.ops import Node, views
from gingham.core.ops.composites.attention_parts import AttentionPart, joined_attention
from gingham.core.ops.elementwise import cast
from gingham.gpu.sizes import power_below
from gingham.gpu.templates.attention.decoding import AttentionParts
from gingham.gpu.templates.composites import is_decoding
from gingham.gpu.traits import GpuTraits

_MOST_PARTS = 8
_FEWEST_KEYS = 512  # A group takes fewer in a turn or two.


def lower_attention(
    node: Node, traits: GpuTraits, claims: Callable[[CompositeKernel], bool]
) -> list[Node] | None:
    kernel, (query, key, value, *_) = composite_kernel(node), node.inputs
    if not (is_decoding(kernel) and all(x.size for x in node.inputs) and claims(kernel)):
        return None
    rows, keys = example_of(math.prod(query.shape[:3])), example_of(key.shape[1])
    # Each group of the next product reads every part's results, which only many keys repay.
    worthwhile = 2 * keys // (rows * example_of(value.shape[3]))
    parts = power_below(min(traits.units // rows, worthwhile, _MOST_PARTS))
    if parts == 1 or keys < _FEWEST_KEYS:
        return None
    stacks = AttentionParts(**vars(node.op), parts=parts)(*node.inputs).results()
    output, *statistics = joined_attention(
        [
            AttentionPart(*[views.reshape(views.narrow(x, 0, n, 1), x.shape[1:]) for x in stacks])
            for n in range(parts)
        ]
    )
    return [cast(output, query.dtype), *statistics]
