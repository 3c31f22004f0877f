"""Loops and branches. Their bodies may close over tensors and variables, and assign variables."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from keras.src import tree

from gingham import transforms
from gingham.core import ops
from gingham.errors import ShapeError
from gingham.numerics import arithmetic
from gingham.numerics.arguments import whole
from gingham.tensor import Tensor, apply, as_tensor, trees
from gingham.tensor.context import context
from keras_gingham.src.ops.core import turns
from keras_gingham.src.ops.core.stateless import carrying_assignments
from keras_gingham.src.ops.core.tensors import convert_to_tensor


@carrying_assignments()
def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    return transforms.cond(pred, true_fn, false_fn)


@carrying_assignments()
def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    return transforms.switch(index, [partial(branch, *operands) for branch in branches])


@carrying_assignments()
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int = 1,
) -> tuple[Any, Any]:
    """`unroll` is a hint for other compilers: here a step of a loop has no overhead to spread."""
    if not callable(f):
        raise TypeError(f"`f` should be a callable. Received: f={f}")
    if not isinstance(unroll, bool) and not (isinstance(unroll, int) and unroll > 0):
        raise ValueError(f"`unroll` must be an positive integer or boolean. Received: {unroll=}")
    if xs is None and length is None:
        raise ValueError("Got no `xs` to scan over and `length` not provided.")
    return turns.scan(f, init, xs, length, reverse)


def map(f: Callable[[Any], Any], xs: Any) -> Any:
    return scan(lambda _, x: (None, f(x)), None, xs)[1]


@carrying_assignments()
def vectorized_map(function: Callable[[Any], Any], elements: Any) -> Any:
    leaves, structure = trees.flatten(elements)
    stacks = [as_tensor(leaf) for leaf in leaves]
    shapes = [stack.shape for stack in stacks]
    if not (shapes and shapes[0]) or any(shape[:1] != shapes[0][:1] for shape in shapes):
        raise ShapeError(
            "All elements passed to `vectorized_map` must have the same batch size, but their "
            f"shapes are {shapes}."
        )
    rows = trees.unflatten(structure, stacks)
    return turns.traced_or_unrolled(
        lambda body: transforms.vmap(body)(rows),
        lambda body: turns.unrolled_scan(lambda _, row: (None, body(row)), None, rows)[1],
        function,
    )


@carrying_assignments()
def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Any,
    maximum_iterations: Any = None,
) -> Any:
    is_sequence = isinstance(loop_vars, tuple | list)
    first = tuple(loop_vars) if is_sequence else (loop_vars,)

    def advance(values: tuple[Any, ...]) -> tuple[Any, ...]:
        following = body(*values)
        is_bare = not is_sequence or not isinstance(following, tuple | list)
        return (following,) if is_bare else tuple(following)

    def holds(values: tuple[Any, ...]) -> Tensor:
        return as_tensor(cond(*values), "bool")

    if maximum_iterations is None:
        last = transforms.while_loop(holds, advance, first)
    elif isinstance(maximum_iterations, numbers.Integral) and context.tape and context.trace:
        # A gradient needs room for every step's values, so run them all, the last ones idle.
        last = fori_loop(
            0,
            maximum_iterations,
            lambda _, values: transforms.cond(
                holds(values), partial(advance, values), lambda: values
            ),
            first,
        )
    else:
        _, last = transforms.while_loop(
            lambda carry: holds(carry[1]) & (carry[0] < maximum_iterations),
            lambda carry: (carry[0] + 1, advance(carry[1])),
            (0, first),
        )
    return last if is_sequence else last[0]


@carrying_assignments()
def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any) -> Any:
    """With bounds that are known while tracing, the loop has a gradient."""
    lower, upper = arithmetic.unify(lower, upper)

    def advance(carry: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        return carry[0] + 1, body_fun(*carry)

    if lower.traced_by or upper.traced_by:
        return transforms.while_loop(lambda carry: carry[0] < upper, advance, (lower, init_val))[1]
    steps = max(whole(upper, "upper") - whole(lower, "lower"), 0)
    last, _ = turns.scan(lambda carry, _: (advance(carry), None), (lower, init_val), None, steps)
    return last[1]


def associative_scan(
    f: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """Blelloch's scan: about 2n applications of `f`, in 2 log n rounds."""
    if not callable(f):
        raise TypeError(f"`f` should be a callable. Received: f={f}")
    leaves = [convert_to_tensor(leaf) for leaf in tree.flatten(elems)]
    axis = arithmetic.normalize_axis(axis, leaves[0].ndim)
    if any(leaf.shape[axis] != leaves[0].shape[axis] for leaf in leaves):
        shapes = [leaf.shape for leaf in leaves]
        raise ShapeError(
            f"Array inputs to associative_scan must have the same first dimension: {shapes}."
        )

    def cut(parts: list[Tensor], *bounds: int | None) -> list[Tensor]:
        return [part[(slice(None),) * axis + (slice(*bounds),)] for part in parts]

    def join(*pieces: list[Tensor]) -> list[Tensor]:
        columns = zip(*pieces, strict=True)
        return [apply(ops.Concatenate(axis), *arithmetic.unify(*column)) for column in columns]

    def combine(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        return tree.flatten(f(*[tree.pack_sequence_as(elems, each) for each in (earlier, later)]))

    def prefixes(parts: list[Tensor]) -> list[Tensor]:
        pairs, is_odd = divmod(parts[0].shape[axis], 2)
        if not pairs:
            return parts
        odd = prefixes(combine(cut(parts, 0, -1, 2), cut(parts, 1, None, 2)))
        even = cut(parts, 1)
        if later := pairs - 1 + is_odd:
            even = join(even, combine(cut(odd, later), cut(parts, 2, None, 2)))
        woven = [_interleave(a, b, axis) for a, b in zip(cut(even, pairs), odd, strict=True)]
        return join(woven, cut(even, pairs, None)) if is_odd else woven

    order = (None, None, -1 if reverse else 1)
    return tree.pack_sequence_as(elems, cut(prefixes(cut(leaves, *order)), *order))


def _interleave(even: Tensor, odd: Tensor, axis: int) -> Tensor:
    before, count, after = even.shape[:axis], even.shape[axis], even.shape[axis + 1 :]
    columns = [part.reshape(*before, count, 1, *after) for part in arithmetic.unify(even, odd)]
    return apply(ops.Concatenate(axis + 1), *columns).reshape(*before, 2 * count, *after)
