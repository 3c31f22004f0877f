"""The least and the greatest value that an integer node can hold, found without computing it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable

from gingham.core import dtypes, ops
from gingham.core.ops import Node
from gingham.core.ops.node import Size
from gingham.core.ops.operators import Modulo
from gingham.tensor.storage import Stored

Interval = tuple[int, int]

_DEEPEST = 16  # Index arithmetic is short, and an unknown answer costs only a check.
_MOVES = (ops.Reshape, ops.Transpose, ops.Broadcast, ops.Slice, ops.StopGradient, ops.Gather)
_CORNERS: dict[type, Callable[[int, int], int]] = {
    ops.Add: operator.add,
    ops.Subtract: operator.sub,
    ops.Multiply: operator.mul,
    ops.Minimum: min,
    ops.Maximum: max,
}


def interval(node: Node) -> Interval:
    @functools.cache
    def of(node: Node, depth: int) -> Interval:
        whole = int(dtypes.lowest(node.dtype)), int(dtypes.highest(node.dtype))
        found = _by_rule(node, lambda source: of(source, depth + 1)) if depth < _DEEPEST else None
        may_wrap = found is None or found[0] < whole[0] or found[1] > whole[1]
        return whole if found is None or may_wrap else found

    return of(node, 0)


def _by_rule(node: Node, of: Callable[[Node], Interval]) -> Interval | None:
    op, inputs = node.op, node.inputs
    if isinstance(op, ops.Constant):
        return int(op.value), int(op.value)
    if isinstance(op, Size) and isinstance(op.value, int):
        return op.value, op.value
    if isinstance(op, Stored) and op.storage.host is not None and node.size:
        return int(op.storage.host.min()), int(op.storage.host.max())
    if isinstance(op, ops.Iota):
        return 0, node.size - 1
    if isinstance(op, ops.ArgExtreme):
        return 0, inputs[0].size // max(node.size, 1) - 1
    if isinstance(op, ops.ArgSort | ops.TopK):
        return 0, inputs[0].shape[-1] - 1
    if isinstance(op, _MOVES) or (isinstance(op, ops.Cast) and dtypes.is_integer(inputs[0].dtype)):
        return of(inputs[0])
    if isinstance(op, ops.Select | ops.Concatenate):
        ends = [*itertools.chain(*map(of, inputs[isinstance(op, ops.Select) :]))]
        return min(ends), max(ends)
    if isinstance(op, Modulo) and (divisor := of(inputs[1]))[0] > 0:
        return 0, divisor[1] - 1
    if type(op) in _CORNERS:
        ends = [*itertools.starmap(_CORNERS[type(op)], itertools.product(*map(of, inputs)))]
        return min(ends), max(ends)
    return None
