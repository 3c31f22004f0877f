"""`vmap`: trace a function for one row, then give each of its ops an axis of rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gingham.core.extents import as_index
from gingham.core.ops import Node, Spec
from gingham.core.ops.batching import Batcher
from gingham.core.ops.views import broadcast, move_axis
from gingham.errors import ShapeError
from gingham.tensor import trees
from gingham.tensor.checks import armed
from gingham.tensor.context import context
from gingham.tensor.tensor import Tensor, adopt, as_tensor, build
from gingham.transforms.control import scan
from gingham.transforms.tracing import Trace


def vmap(
    function: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_size: int | None = None,
) -> Callable[..., Any]:
    """Return `function` mapped over an axis of its arguments, with its results stacked.

    `in_axes` is the axis for all positional arguments, or a tuple with one for each, and None
    passes an argument whole. Keyword arguments are mapped over axis 0. `out_axes` places the new
    axis in the results. Either may be nested as the values are, to any depth.
    """

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = trees.flatten((args, kwargs))
        axes = _axis_of_each(in_axes, args, "in_axes") + _axis_of_each(0, kwargs, "in_axes")
        stacks = {at: _rows_first(leaves[at], a) for at, a in enumerate(axes) if a is not None}
        count = _count(list(stacks.values()), axis_size)
        whole = [as_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]

        def of_row(row: dict[int, Tensor]) -> Any:
            given = [row.get(at, leaf) for at, leaf in enumerate(whole)]
            row_args, row_kwargs = trees.unflatten(structure, given)
            return function(*row_args, **row_kwargs)

        nesting, nodes, ranks = _for_all_rows(of_row, stacks, count)
        places = _axis_of_each(out_axes, trees.unflatten(nesting, nodes), "out_axes")
        nodes = [_placed(*each, count) for each in zip(nodes, ranks, places, strict=True)]
        return trees.unflatten(nesting, adopt(nodes, context.trace, context.tape))

    return mapped


def _for_all_rows(
    of_row: Callable[[dict[int, Tensor]], Any], stacks: dict[int, Tensor], count: int
) -> tuple[trees.Structure, list[Node], list[int]]:
    """Return how the results are nested, their values for all rows, and their ranks for one."""
    with armed() as alarm, Trace().running() as trace:
        row = {at: trace.placeholder(Spec(x.shape[1:], x.dtype)) for at, x in stacks.items()}
        values = {row[at].node: stack.node for at, stack in stacks.items()}
        results, nesting = trees.flatten(of_row(row))
        outputs, writes = [as_tensor(result).node for result in results], trace.writes()
    if (
        writes.keys() - alarm.states
    ):  # Each row must see what the rows before it assigned, such as a new seed.
        _, stacked = scan(lambda _, row: (None, of_row(row)), None, stacks, count)
        nodes = [tensor.node for tensor in trees.flatten(stacked)[0]]
    else:
        values |= {node: state.read().node for state, node in trace.reads.items()}
        nodes = Batcher(count, values).follow([*outputs, *writes.values()], trace.first_serial)
        alarm.take_from_rows(dict(zip(writes, nodes[len(outputs) :], strict=True)))
        if context.trace is None:
            alarm.raise_if_set()
    return nesting, nodes[: len(outputs)], [output.rank for output in outputs]


def _axis_of_each(axes: Any, tree: Any, name: str) -> list[int | None]:
    """Return an axis for each leaf of `tree`, from axes that are nested as its top levels are."""
    if not isinstance(axes, list | tuple | dict):
        return [None if axes is None else as_index(axes)] * len(trees.flatten(tree)[0])
    if isinstance(axes, dict) and isinstance(tree, dict) and set(axes) == set(tree):
        pairs = [(axes[key], value) for key, value in tree.items()]
    elif not isinstance(axes, dict) and isinstance(tree, list | tuple) and len(axes) == len(tree):
        pairs = list(zip(axes, tree, strict=True))
    else:
        leaves, structure = trees.flatten(tree)
        raise ShapeError(
            f"vmap got {axes} in {name} for values that are nested as "
            f"{trees.unflatten(structure, ['*'] * len(leaves))}. Give one axis, or one for each."
        )
    return [axis for pair in pairs for axis in _axis_of_each(*pair, name)]


def _rows_first(value: Any, axis: int) -> Tensor:
    tensor = as_tensor(value)
    if not -tensor.ndim <= axis < tensor.ndim:
        raise ShapeError(
            f"vmap cannot map over axis {axis} of an argument of shape {tensor.shape}. "
            "To pass an argument whole, pass it by position, with None for it in in_axes."
        )
    return build(lambda node: move_axis(node, axis % node.rank, 0), tensor) if axis else tensor


def _count(stacks: Sequence[Tensor], axis_size: int | None) -> int:
    counts = [stack.shape[0] for stack in stacks]
    if axis_size is not None:
        counts.append(as_index(axis_size))
    if not counts:
        raise ShapeError("vmap needs an argument to map over, or an axis_size.")
    if any(count != counts[0] for count in counts):
        raise ShapeError(f"The axes that vmap maps over must have one length, but have {counts}.")
    return counts[0]


def _placed(node: Node, rank: int, axis: int | None, count: int) -> Node:
    """Put the rows at `axis` of a result that has `rank` axes for one row."""
    varies = node.rank > rank
    if axis is None:
        if varies:
            raise ShapeError("out_axes is None for a result that depends on a mapped argument.")
        return node
    if not -rank - 1 <= axis <= rank:
        raise ShapeError(f"out_axes has {axis} for a result of {rank + 1} dimension(s).")
    return move_axis(
        node if varies else broadcast(node, (count, *node.shape)), 0, axis % (rank + 1)
    )
