"""Keras's attention function, on the composite op."""

from __future__ import annotations

import math
import numbers
from typing import Any

from gingham.core import ops
from gingham.core.ops import Node
from gingham.core.ops.composites.attention import Operands
from gingham.core.ops.reductions import accumulator
from gingham.errors import ShapeError
from gingham.library.recognisers.attending import attend
from gingham.numerics import arithmetic
from gingham.tensor import Tensor, build
from keras_gingham.src.ops.core import convert_to_tensor


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: None = None,
) -> Tensor:
    """Operands are `(batch, time, heads, depth)`. Several query heads may share a key head.

    `flash_attention` names a kernel of other backends and does not change the result. Keras
    refuses `attn_logits_soft_cap` before this is called.
    """
    query, key, value = arithmetic.unify(query, key, value, floating=True)
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ShapeError(f"`dot_product_attention` only supports 4D inputs, but got {shapes}.")
    (batch, queries, heads, depth), (_, keys, key_heads, _) = query.shape, key.shape
    if not key_heads or heads % key_heads:
        raise ShapeError(f"The key's heads must divide the query's, but got {shapes}.")
    if scale is not None and not isinstance(scale, numbers.Real):  # It may be learned.
        query, scale = (query * convert_to_tensor(scale)).astype(query.dtype), 1
    op = ops.Attention(1 / math.sqrt(depth) if scale is None else float(scale), bool(is_causal))
    operands = {"query": query, "key": key, "value": value}
    for name, given, dtype in (("bias", bias, accumulator(query.dtype)), ("mask", mask, "bool")):
        if given is not None:
            tensor = convert_to_tensor(given).astype(dtype)
            operands[name] = _like_scores(name, tensor, (batch, heads, queries, keys))

    def attended(*nodes: Node) -> Node:
        given = Operands(**dict(zip(operands, nodes, strict=True)))
        # As in JAX, a query that the mask hides from every key attends to all of them alike.
        return attend(op, given, [given.mask] if given.mask else [])

    return build(attended, *operands.values())


def _like_scores(name: str, x: Tensor, full: tuple[int, ...]) -> Tensor:
    """Return a bias or a mask with four axes."""
    shape = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(n not in (1, wanted) for n, wanted in zip(shape, full, strict=True)):
        raise ShapeError(
            f"The {name} of `dot_product_attention` must broadcast to (batch, heads, queries, "
            f"keys), which is {full}, but has the shape {x.shape}."
        )
    return x.reshape(shape)
