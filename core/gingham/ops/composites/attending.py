"""Apply `Attention` in its leanest form: no mask that a flag can say, and no repeated keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from gingham.ops import views
from gingham.ops.composites.attention import Attention, Operands
from gingham.ops.composites.masks import Placed, causal_offset, conditions, is_mark
from gingham.ops.composites.rows import along, widened
from gingham.ops.elementwise import cast, select
from gingham.ops.node import Node, constant
from gingham.ops.reductions import Reduce

_AXES = (0, 1, 2, 3)  # Of the scores: batch, heads, queries and keys.


def attend(
    op: Attention, given: Operands, masks: Sequence[Node] = (), averages_hidden: bool = False
) -> Node:
    """Return the output of `op`, whose flags for operands are set here from those `given`.

    A key is seen where all `masks` hold. A query that sees none gives zeros or, as it does where
    hidden scores are merely very low, with `averages_hidden` the mean of all the values.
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
    output = replace(op, biased=given.bias is not None)(*given.present()).results()[0]

    if averages_hidden and (of_keys or offset < 0):
        if op.causal:
            last = views.reshape(views.Iota(output.shape[1])() + offset, (1, 1, output.shape[1], 1))
            of_keys.append(views.Iota(given.key.shape[1])() <= last)
        of_queries.append(along("max", reduce(Node.__and__, of_keys), (3,)))
    if not of_queries:
        return output
    sees_any = views.transpose(reduce(Node.__and__, of_queries), (0, 2, 1, 3))
    return select(sees_any, output, _mean(given.value, output.shape[2]) if averages_hidden else 0)


def _mean(value: Node, heads: int) -> Node:
    """Return each head's mean value, ready to broadcast against the output."""
    batch, keys, groups, depth = value.shape
    mean = cast(Reduce("sum", (1,))(widened(value)) / max(keys, 1), value.dtype)
    shared = views.reshape(mean, (batch, groups, 1, depth))
    repeated = views.broadcast(shared, (batch, groups, heads // groups, depth))
    return views.reshape(repeated, (batch, 1, heads, depth))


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
