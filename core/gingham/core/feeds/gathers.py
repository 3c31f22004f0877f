"""Which of a trace's inputs are used as ids, learned from the gathers that they reach."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from gingham.core import ops
from gingham.core.feeds.values import IdRange, Positions
from gingham.core.ops import Node
from gingham.core.ops.filling import Filler
from gingham.core.ops.graph import ancestors

_VIEWS = (ops.Reshape, ops.Transpose, ops.Broadcast, ops.Slice)
_EQUALITIES = (ops.Equal, ops.NotEqual)


@dataclass(frozen=True)
class Lookup:
    """A node whose values each pick one of `count` things."""

    indices: Node
    count: int
    is_class: bool = False


_noted: ContextVar[list[Lookup] | None] = ContextVar("gingham_lookups", default=None)


def note_lookup(indices: Node, count: int, *, is_class: bool = False) -> None:
    """Declare a lookup whose gather does not show it, because the indices are made flat first."""
    if (noted := _noted.get()) is not None:
        noted.append(Lookup(indices, count, is_class))


@contextmanager
def noting_lookups() -> Iterator[list[Lookup]]:
    """Collect what `note_lookup` is told inside the block."""
    noted: list[Lookup] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


@dataclass(frozen=True)
class _Origin:
    """Says that a node holds values of one input, moved about but not changed."""

    input: int
    views: tuple[ops.Op, ...] = ()
    wraps: bool = False  # Negative values were made to count from the end.


def id_ranges(
    inputs: Sequence[Node], outputs: Sequence[Node], noted: Sequence[Lookup] = ()
) -> list[tuple[int, IdRange]]:
    """Return the position of each input that is used as ids, with the values that it may have.

    An index that is computed, clipped or hashed sets no limit. A value that the graph singles out,
    such as a label to ignore, is allowed, and so is any negative one if the graph tests the sign.
    """
    lookups = list(noted)
    origins = {node: _Origin(position) for position, node in enumerate(inputs)}
    singled_out: dict[int, set[float]] = defaultdict(set)
    sign_tests: dict[Node, int] = {}
    for node in _walk([*outputs, *[lookup.indices for lookup in noted]], origins):
        op, operands = node.op, node.inputs
        if not any(operand in origins for operand in operands):
            continue
        if origin := _passed_on(node, origins):
            origins[node] = origin
            if origin.wraps:
                sign_tests.pop(operands[0], None)
        elif isinstance(op, ops.Gather):
            lookups.append(Lookup(operands[1], operands[0].shape[op.axis]))
        elif (compared := _compared_constant(node)) is not None:
            position = next(origins[operand].input for operand in operands if operand in origins)
            if isinstance(op, _EQUALITIES):
                singled_out[position].add(compared)
            elif compared <= 0:
                sign_tests[node] = position
    ranges = {}
    for lookup in sorted(lookups, key=lambda lookup: not lookup.is_class):
        if (origin := origins.get(lookup.indices)) is None:
            continue
        positions = _positions_used(inputs[origin.input].shape, origin.views)
        used = None if positions is None else Filler(positions).example().flags
        if used is not None and (used != used[:1]).any():
            continue  # It depends on the row's place in its batch.
        lowest = -lookup.count if origin.wraps and not lookup.is_class else 0
        key = (origin.input, lookup.count, None if used is None else used.tobytes())
        if key not in ranges:
            ranges[key] = IdRange(
                lookup.count,
                meaning="a class label" if lookup.is_class else "an id",
                lowest=None if origin.input in sign_tests.values() else lowest,
                ignored=tuple(singled_out[origin.input]),
                positions=positions,
                may_be_bins=not lookup.is_class,
            )
    return [(key[0], ids) for key, ids in ranges.items()]


def _walk(outputs: list[Node], origins: dict[Node, _Origin]) -> Iterator[Node]:
    """Yield the nodes in order, entering the bodies of loops and of rematerialised calls."""
    for node in ancestors(outputs, origins.__contains__):
        if not isinstance(node.op, ops.Scan | ops.Remat):
            yield node
            continue
        pairs = list(zip(node.op.body.inputs, node.inputs, strict=True))
        if isinstance(node.op, ops.Scan):
            _, sequences, pairs = node.op.split(pairs)
            for inside, outside in sequences:  # Slicing one step would hide which columns are ids.
                if outside in origins and ops.Slice not in map(type, origins[outside].views):
                    origins[inside] = replace(origins[outside], views=(node.op,))
        origins.update(
            {inside: origins[outside] for inside, outside in pairs if outside in origins}
        )
        yield from _walk(list(node.op.body.outputs), origins)


def _passed_on(node: Node, origins: dict[Node, _Origin]) -> _Origin | None:
    op, operands = node.op, node.inputs
    if isinstance(op, _VIEWS):
        origin = origins[operands[0]]
        in_loop = any(isinstance(view, ops.Scan) for view in origin.views)
        if in_loop and isinstance(op, ops.Slice):
            return None
        return replace(origin, views=(*origin.views, op))
    if isinstance(op, ops.StopGradient | ops.Cast) and node.dtype != "bool":
        return origins[operands[0]]
    if not isinstance(op, ops.Select):
        return None
    condition, chosen, otherwise = operands
    compared = _compared_constant(condition)
    if compared is not None and isinstance(condition.op, _EQUALITIES):
        kept = otherwise if isinstance(condition.op, ops.Equal) else chosen
        return origins.get(kept) if kept.shape == node.shape else None
    is_wrap = isinstance(chosen.op, ops.Add) and otherwise in chosen.inputs
    if is_wrap and compared == 0 and isinstance(condition.op, ops.Less) and otherwise in origins:
        return replace(origins[otherwise], wraps=True)
    return None


def _compared_constant(node: Node) -> float | None:
    """Return the constant that a comparison is made with."""
    if isinstance(node.op, (*_EQUALITIES, ops.Less, ops.LessEqual)):
        for operand in node.inputs:
            while isinstance(operand.op, (*_VIEWS, ops.Cast)):
                operand = operand.inputs[0]
            if isinstance(operand.op, ops.Constant):
                return operand.op.value
    return None


def _positions_used(shape: tuple[int, ...], views: tuple[ops.Op, ...]) -> Positions | None:
    """Return which elements of an input survive the views, or None if all do."""
    slices = [number for number, view in enumerate(views) if isinstance(view, ops.Slice)]
    return Positions(shape, views[: slices[-1] + 1]) if slices else None
