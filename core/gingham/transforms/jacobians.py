"""Derivatives of functions with many results: products with the Jacobian, and the whole of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gingham.core import dtypes
from gingham.core.ops import Node, views
from gingham.core.ops.autodiff import backpropagate, or_zeros
from gingham.core.ops.batching import Batcher
from gingham.core.ops.elementwise import cast
from gingham.core.ops.node import parameter
from gingham.core.ops.tangents import push_forward
from gingham.errors import GradientError, ShapeError
from gingham.tensor import trees
from gingham.tensor.context import context
from gingham.tensor.tensor import Tensor, adopt, as_tensor
from gingham.transforms.gradients import arguments_at, record, with_arguments


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `function(*primals)`, its pullback, and with `has_aux` the function's second result.

    The pullback takes a cotangent, nested as the value is, and gives a gradient for each primal.
    """
    call = record(function, primals, has_aux)
    nesting = trees.flatten(call.value)[1]
    # As tensors, these refuse to be used after the trace that they are part of.
    outputs = [Tensor(node, context.trace) for node in call.outputs]

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        nodes = [output.node for output in outputs]
        seeds = _matched(cotangent, nesting, nodes, "The cotangents")
        return _nested(call.arguments, call.pull_back(seeds))

    return (call.value, pullback, call.aux) if has_aux else (call.value, pullback)


def jvp(
    function: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Return `function(*primals)`, its derivative along `tangents`, and with `has_aux` the aux."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise GradientError("jvp takes tuples of primals and tangents, as in jvp(f, (x,), (dx,)).")
    call = record(function, primals, has_aux)
    seeds = _matched(tangents, call.arguments, call.sources, "The tangents")
    found = or_zeros(push_forward(call.outputs, seeds, call.sources), call.outputs)
    slopes = _nested(trees.flatten(call.value)[1], found)
    return (call.value, slopes, call.aux) if has_aux else (call.value, slopes)


def jacobian(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that gives the derivative of each result for each chosen argument.

    Its result is nested as the function's is, with the arguments' nest inside. A block has the
    result's axes and then the argument's. With `has_aux`, it returns `jacobian, aux`.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        def of_chosen(*values: Any) -> Any:
            return function(*with_arguments(args, positions, values), **kwargs)

        call = record(of_chosen, arguments_at(args, positions), has_aux)
        blocks = [
            call.late_checks.gradients(partial(_blocks, y), call.sources) for y in call.outputs
        ]
        rows = [_nested(call.arguments, row) for row in blocks]
        chosen = [row[0] for row in rows] if isinstance(argnums, int) else rows
        found = trees.unflatten(trees.flatten(call.value)[1], chosen)
        return (found, call.aux) if has_aux else found

    return differentiated


def _blocks(output: Node, sources: Sequence[Node]) -> list[Node]:
    """Pull all the unit vectors of `output` back at once."""
    if not dtypes.is_float(output.dtype):
        raise GradientError(f"The function to differentiate must return floats, not {output.spec}.")
    seed, square = parameter(output.spec), (output.size, output.size)
    gradients = or_zeros(backpropagate([output], [seed], sources), sources)
    identity = cast(views.positions(square, 0).equals(views.positions(square, 1)), output.dtype)
    batch = Batcher(output.size, {seed: views.reshape(identity, (output.size, *output.shape))})
    batch.follow(gradients, seed.serial)
    return [views.reshape(batch.stacked(node), output.shape + node.shape) for node in gradients]


def _matched(given: Any, nesting: trees.Structure, like: Sequence[Node], what: str) -> list[Node]:
    leaves = trees.flatten_like(nesting, given, what)
    nodes = [as_tensor(leaf, node.dtype).node for leaf, node in zip(leaves, like, strict=True)]
    found, wanted = ([node.shape for node in group] for group in (nodes, like))
    if found != wanted:
        raise ShapeError(f"{what} must have the shapes {wanted}, but have {found}.")
    return nodes


def _nested(nesting: trees.Structure, nodes: Sequence[Node]) -> Any:
    return trees.unflatten(nesting, adopt(nodes, context.trace, context.tape))
