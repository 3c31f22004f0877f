"""Apply `Attention` in its leanest form: no mask that a flag can say, and no repeated keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import reduce

from gingham.core.ops import views
from gingham.core.ops.composites.attention import Attention, Operands
from gingham.core.ops.composites.filled import FilledAttention, per_head, times_zero
from gingham.core.ops.composites.rows import along, widened
from gingham.core.ops.elementwise import Cast, cast, select
from gingham.core.ops.indexing import DynamicUpdate
from gingham.core.ops.node import Node, constant
from gingham.library.recognisers.masks import Placed, causal_offset, conditions, is_mark

_AXES = (0, 1, 2, 3)  # Of the scores: batch, heads, queries and keys.


def attend(
    op: Attention,
    given: Operands,
    masks: Sequence[Node] = (),
    fill: float | None = None,
    zeroes_hidden: bool = False,
) -> Node:
    """Return the output of `op`, whose flags for operands are set here from those `given`.

    A key is seen where all `masks` hold. The rest is as in `FilledAttention`, but that with no
    `fill`, a query that sees no key gives the mean of all the values, as it does with a finite one.
    """
    (key, repeats), (value, value_repeats) = _unrepeated(given.key, 2), _unrepeated(given.value, 2)
    if repeats == value_repeats:
        given = given._replace(key=key, value=value)
    offsets, of_keys, of_queries = [0] if op.causal else [], list[Node](), list[Node]()
    for condition in [each for mask in masks for each in conditions(Placed.among(mask, _AXES))]:
        if (offset := causal_offset(condition, 2, 3)) is not None:
            offsets.append(offset)
        else:
            (of_keys if 3 in condition.axes else of_queries).append(condition.laid_out(4))
    offset = min(offsets, default=0)
    given = given._replace(
        mask=reduce(Node.__and__, of_keys) if of_keys else None,
        offset=constant(offset, "int32") if offset else None,
    )
    op = replace(op, causal=bool(offsets), has_offset=bool(offset), masked=bool(of_keys))
    op = replace(op, biased=given.bias is not None)
    if op.causal or op.masked or fill is not None:
        op = FilledAttention(
            **asdict(op), fill=fill, zeroes_hidden=zeroes_hidden, cached=_is_cache(given.value)
        )
    output = op(*given.present()).results()[0]

    if fill is None and (of_keys or offset < 0):
        if op.causal:
            last = views.reshape(views.Iota(output.shape[1])() + offset, (1, 1, output.shape[1], 1))
            of_keys.append(views.Iota(given.key.shape[1])() <= last)
        of_queries.append(along("max", reduce(Node.__and__, of_keys), (3,)))
    if not of_queries:
        return output
    sees_any = views.transpose(reduce(Node.__and__, of_queries), (0, 2, 1, 3))
    if zeroes_hidden:
        return select(
            sees_any, output, cast(times_zero(given.value, output.shape[2]), output.dtype)
        )
    if fill == -math.inf:
        return select(sees_any, output, constant(math.nan, output.dtype))
    mean = along("sum", widened(given.value) / max(given.key.shape[1], 1), (1,))
    return select(sees_any, output, per_head(cast(mean, output.dtype), output.shape[2]))


def _is_cache(x: Node) -> bool:
    """Whether a few rows have just been written into an array."""
    while isinstance(x.op, views.View | Cast):
        x = x.inputs[0]
    return isinstance(x.op, DynamicUpdate) and x.inputs[1].shape != x.shape


def _unrepeated(x: Node, axis: int) -> tuple[Node, int]:
    """Undo the repeating of each element along an axis, and say how many copies there were."""
    if isinstance(x.op, views.Transpose):
        source, repeats = _unrepeated(x.inputs[0], x.op.axes[axis])
        return (x.op(source), repeats) if repeats > 1 else (x, 1)
    if isinstance(x.op, views.Reshape) and not is_mark(x):
        (copies,) = x.inputs
        if isinstance(copies.op, views.Broadcast) and copies.rank == x.rank + 1:
            distinct, repeats = pair = copies.shape[axis : axis + 2]
            splits = math.prod(pair) and copies.shape == views.replaced(x.shape, axis, *pair)
            if splits and copies.inputs[0].shape == views.replaced(x.shape, axis, distinct, 1):
                shape = views.replaced(x.shape, axis, distinct)
                return views.reshape(copies.inputs[0], shape), repeats
    return x, 1
