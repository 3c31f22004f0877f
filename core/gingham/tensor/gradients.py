"""Differentiate Python functions of tensors and variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gingham import dtypes, ops
from gingham.errors import GradientError
from gingham.ops import views
from gingham.ops.autodiff import backpropagate
from gingham.tensor import trees
from gingham.tensor.context import Tape, context, entered
from gingham.tensor.state import State, state_of
from gingham.tensor.tensor import Tensor, adopt, as_tensor, flush


class _Watch:
    """Gives the watched variables' marked values to whoever reads them."""

    def __init__(self, tape: Tape) -> None:
        self._outer, self._tape = context.scope, tape
        self._values: dict[State, Tensor] = {}
        self.sources: list[Tensor] = []

    def mark(self, value: Any) -> Tensor:
        """Return `value` with a node of its own, so that other uses of it are not counted."""
        state = state_of(value)
        if state not in self._values:
            tensor = as_tensor(value)
            if not dtypes.is_float(tensor.dtype):
                raise GradientError(
                    f"Only floats have gradients, but one was asked of {tensor.spec}."
                )
            marked = Tensor(ops.Reshape(tensor.shape)(tensor.node), tensor.traced_by, self._tape)
            if state is not None:
                self._values[state] = marked
        self.sources.append(marked if state is None else self._values[state])
        return self.sources[-1]

    def read(self, state: State) -> Tensor:
        if state in self._values:
            return self._values[state]
        return self._outer.read(state) if self._outer else state.read_now()

    def write(self, state: State, value: Tensor) -> None:
        if state in self._values or value.is_taped:
            self._values[state] = value
        if self._outer:
            self._outer.write(state, value)
        else:
            state.write_now(value)


def value_and_grad(
    function: Callable[..., Any],
    wrt: int | Sequence[Any] = 0,
    has_aux: bool = False,
    *,
    argnums: int | Sequence[int] | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """Return a function that gives `function`'s value and the gradient of its sum.

    `wrt` is the position of an argument, a tuple of positions, or a list of variables. Gradients
    are nested as those are, with zeros where there is no dependence. With `has_aux`, `function`
    returns a pair whose second part is passed through: the result is `(value, aux), gradients`.
    `argnums` is JAX's name for `wrt`.
    """
    if argnums is not None:
        if wrt != 0:
            raise GradientError("`wrt` and `argnums` mean the same. Pass only one of them.")
        wrt = argnums
    positions = [wrt] if isinstance(wrt, int) else list(wrt)
    by_position = bool(positions) and all(isinstance(each, int) for each in positions)
    if not by_position and not all(map(state_of, positions)):
        raise GradientError(
            "A gradient is taken for argument positions or for a list of variables."
        )

    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        outer_tape = context.tape
        if outer_tape is None and context.trace is None:
            flush()  # Each turn of an eager training loop then records the same graph.
        tape = context.tape = outer_tape or Tape()
        try:
            watch, arguments = _Watch(tape), list(args)
            if by_position and not all(-len(args) <= each < len(args) for each in positions):
                raise GradientError(f"There is no argument {wrt} among the {len(args)} given.")
            chosen = tuple([args[each] for each in positions]) if by_position else positions
            leaves, structure = trees.flatten(chosen)
            marked = trees.unflatten(structure, map(watch.mark, leaves))
            for position, value in zip(positions if by_position else [], marked, strict=False):
                arguments[position] = value
            with entered(watch, context.trace):
                returned = function(*arguments, **kwargs)
                value = _value_of(returned, has_aux)
        finally:
            context.tape, tape.active = outer_tape, outer_tape is not None
        sources = [source.node for source in watch.sources]
        found = backpropagate([value.node], [views.full(value.shape, 1, value.dtype)], sources)
        nodes = [
            views.zeros_like(s) if g is None else g for g, s in zip(found, sources, strict=True)
        ]
        gradients = trees.unflatten(structure, adopt(nodes, value.traced_by, outer_tape))
        if outer_tape is None and context.trace is None:
            for leaf in trees.flatten(returned)[0]:
                if isinstance(leaf, Tensor) and leaf.storage is None:
                    context.pending[id(leaf)] = leaf
        result = (value, returned[1]) if has_aux else value
        return result, gradients[0] if isinstance(wrt, int) else gradients

    return differentiated


def _value_of(returned: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise GradientError("With has_aux=True, the function must return a pair: (value, aux).")
    value = returned[0] if has_aux else returned
    if value is None or isinstance(value, tuple | list | dict):
        raise GradientError(
            f"The function to differentiate must return one tensor, not {type(value).__name__}. "
            "To return more, use has_aux=True."
        )
    tensor = as_tensor(value)
    if not dtypes.is_float(tensor.dtype):
        raise GradientError(f"The function to differentiate must return floats, not {tensor.spec}.")
    return tensor


def grad(
    function: Callable[..., Any],
    wrt: int | Sequence[Any] = 0,
    has_aux: bool = False,
    *,
    argnums: int | Sequence[int] | None = None,
) -> Callable[..., Any]:
    """As `value_and_grad`, giving only the gradients, or with `has_aux`, `gradients, aux`."""
    both = value_and_grad(function, wrt, has_aux, argnums=argnums)

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return differentiated
