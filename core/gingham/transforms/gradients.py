"""Differentiate Python functions of tensors and variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gingham.core import dtypes, ops
from gingham.core.ops import Node, views
from gingham.core.ops.autodiff import backpropagate, or_zeros
from gingham.errors import GradientError
from gingham.tensor import trees
from gingham.tensor.context import Tape, context, entered
from gingham.tensor.state import State, state_of
from gingham.tensor.tensor import Tensor, adopt, as_tensor, flush
from gingham.transforms.late_checks import LateChecks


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


@dataclass(frozen=True)
class Recording:
    """One call of a function, with the nodes that lead from its watched arguments to its value."""

    sources: list[Node]
    arguments: trees.Structure
    outputs: list[Node]
    value: Any  # The outputs as tensors, nested as they were returned.
    aux: Any
    late_checks: LateChecks

    def pull_back(self, seeds: Sequence[Node]) -> list[Node]:
        """Return each source's gradient, given each output's."""
        return self.late_checks.gradients(
            lambda sources: or_zeros(backpropagate(self.outputs, seeds, sources), sources),
            self.sources,
        )


def record(function: Callable[..., Any], arguments: Sequence[Any], has_aux: bool) -> Recording:
    """Call `function(*arguments)`, watching the tensors and variables among the arguments."""
    outer_tape = context.tape
    is_outermost = outer_tape is None and context.trace is None
    if is_outermost:
        flush()  # Each turn of an eager training loop then records the same graph.
    tape = context.tape = outer_tape or Tape(LateChecks())
    try:
        watch = _Watch(tape)
        leaves, structure = trees.flatten(arguments)
        marked = trees.unflatten(structure, map(watch.mark, leaves))
        with entered(watch, context.trace):
            returned = function(*marked)
            if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
                raise GradientError(
                    "With has_aux=True, the function must return a pair: (value, aux)."
                )
            value, aux = returned if has_aux else (returned, None)
            results, nesting = trees.flatten(value)
            tensors = [as_tensor(result) for result in results]
    finally:
        context.tape, tape.active = outer_tape, outer_tape is not None
    if is_outermost:
        for leaf in (*tensors, *trees.flatten(aux)[0]):
            if isinstance(leaf, Tensor) and leaf.storage is None:
                context.pending[id(leaf)] = leaf
    sources, outputs = ([each.node for each in group] for group in (watch.sources, tensors))
    value = trees.unflatten(nesting, tensors)
    return Recording(sources, structure, outputs, value, aux, tape.late_checks)


def arguments_at(args: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    for position in positions:
        if not -len(args) <= position < len(args):
            raise GradientError(f"There is no argument {position} among the {len(args)} given.")
    return tuple([args[position] for position in positions])


def with_arguments(args: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    arguments = list(args)
    for position, value in zip(positions, new, strict=True):
        arguments[position] = value
    return arguments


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
        def of_chosen(*values: Any) -> Any:
            arguments = with_arguments(args, positions, values) if by_position else args
            return function(*arguments, **kwargs)

        chosen = arguments_at(args, positions) if by_position else positions
        call = record(of_chosen, chosen, has_aux)
        value = _only_value(call)
        nodes = call.pull_back([views.full(value.shape, 1, value.dtype)])
        gradients = trees.unflatten(call.arguments, adopt(nodes, value.traced_by, context.tape))
        result = (value, call.aux) if has_aux else value
        return result, gradients[0] if isinstance(wrt, int) else gradients

    return differentiated


def _only_value(call: Recording) -> Tensor:
    if not isinstance(call.value, Tensor):
        raise GradientError(
            "The function to differentiate must return one tensor, not "
            f"{type(call.value).__name__}. To return more, use has_aux=True."
        )
    if not dtypes.is_float(call.value.dtype):
        raise GradientError(
            f"The function to differentiate must return floats, not {call.value.spec}."
        )
    return call.value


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
