"""Pad the odd widths of a large product, such as a vocabulary's, so that its rows are aligned.

The producers of its operands then write the padded arrays directly, at little cost, and the GEMM
moves 16 bytes at a time where it would have moved one element.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from gingham.compiler.lowered import source_and_layout
from gingham.core import dtypes
from gingham.core.extents import example_of, is_open
from gingham.core.ops import Node, views
from gingham.gpu.costs import Costs
from gingham.kernel.statements import VECTOR_BYTES

_NARROWEST = 64  # Padding adds up to seven elements, which below this is too much more work.
_LINE_VECTORS = 8  # In 128 bytes.


def padded_product(node: Node, is_invariant: Callable[[Node], bool], costs: Costs) -> Node | None:
    """Return a `Dot` in terms of an aligned one, if it is large and is not aligned itself."""
    dot, unit = node.op, VECTOR_BYTES // dtypes.itemsize(node.inputs[0].dtype)
    extents = dot.extents(*[source.shape for source in node.inputs])
    products = example_of(math.prod(extents.values()))
    if not dtypes.is_float(node.dtype) or products < costs.fixed_products:
        return None
    factors = list(zip(node.inputs, (dot.left, dot.right), strict=True))
    contiguous = {
        label
        for factor, labels in factors
        for label, stride in zip(labels, source_and_layout(factor)[1].strides, strict=True)
        if example_of(stride) == 1 and not is_open([extents[label]])
    }
    odd = {c for c in contiguous if extents[c] >= _NARROWEST and extents[c] % unit}
    # A padded copy of weights that never change would be kept for good.
    if not odd or any(odd & {*labels} and is_invariant(factor) for factor, labels in factors):
        return None
    for label in odd:  # Rows that start on whole cache lines are better still, where that is cheap.
        is_wide = extents[label] >= _NARROWEST * _LINE_VECTORS
        extents[label] += -extents[label] % (unit * _LINE_VECTORS if is_wide else unit)
    padded = [
        views.place(factor, [0] * factor.rank, [extents[label] for label in labels])
        for factor, labels in factors
    ]
    return views.box(dot(*padded), [0] * node.rank, node.shape)
