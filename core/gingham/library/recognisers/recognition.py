"""Know a composite by what it computes, when a front end spells it out in primitives.

This is done as each product is made, and not by the compiler, which would come too late: it is the
composite that must be differentiated. It is the same for every device.
"""

from __future__ import annotations

from gingham.core.ops.contraction import Dot
from gingham.core.ops.node import Node
from gingham.library.recognisers.spelled_attention import spelled_attention
from gingham.library.recognisers.spelled_quantized import spelled_quantized_dot

_RECOGNIZERS = (spelled_attention, spelled_quantized_dot)


def recognized(node: Node) -> Node:
    """Return the same value as `node`, by way of a composite if it completes one."""
    if isinstance(node.op, Dot):
        for recognize in _RECOGNIZERS:
            if (found := recognize(node)) is not None:
                return found
    return node
