"""Recurrent layers: any cell, as one loop.

`scan` lifts a cell's input projection out of the loop and sums its weight gradients in one product
after it, so LSTM and GRU need no code of their own.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from keras.src import tree

from gingham import transforms
from gingham.errors import ShapeError
from gingham.numerics import arithmetic
from gingham.tensor import Tensor
from keras_gingham.src.internals import inside
from keras_gingham.src.ops import numpy
from keras_gingham.src.ops.core import convert_to_tensor, scan
from keras_gingham.src.ops.core.stateless import carrying_assignments
from keras_gingham.src.ops.core.turns import unrolled_scan

Step = Callable[[Any, Any], tuple[Any, Any]]


def rnn(
    step_function: Step,
    inputs: Any,
    initial_states: Any,
    go_backwards: bool = False,
    mask: Any = None,
    constants: Sequence[Any] | None = None,
    unroll: bool = False,
    input_length: int | None = None,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
    return_all_outputs: bool = True,
) -> tuple[Any, Any, Any]:
    """Return the last output, the outputs in the order they were made, and the last states.

    A masked step leaves the states as they were, and repeats the output before it or gives zeros.
    """

    def swap_time(x: Any) -> Tensor:
        return convert_to_tensor(x) if time_major else numpy.swapaxes(x, 0, 1)

    sequences = tree.map_structure(swap_time, inputs)
    if mask is not None:
        mask = swap_time(tree.flatten(mask)[0]).astype("bool")
        mask = mask.any(tuple(range(2, mask.ndim)))
    if not tree.flatten(sequences)[0].shape[0]:
        raise ShapeError("A recurrent layer needs at least one time step, but its input has none.")
    output_nest, state_of_output = None, []

    def step(states: list[Tensor], now: tuple[Any, Tensor | None]) -> tuple[Any, Any]:
        nonlocal output_nest, state_of_output
        nested = tree.pack_sequence_as(initial_states, states)
        output_nest, following = step_function(
            now[0], (*nested, *constants) if constants else nested
        )
        outputs, following = tree.flatten(output_nest), tree.flatten(following)
        if len(following) != len(states):
            raise ShapeError(f"A cell got {len(states)} state(s), but returned {len(following)}.")
        positions = {id(state): position for position, state in enumerate(following)}
        state_of_output = [positions.get(id(output)) for output in outputs]
        following = [
            _unless_masked(now[1], convert_to_tensor(new, old.dtype), old)
            for new, old in zip(following, states, strict=True)
        ]
        pairs = zip(outputs, state_of_output, strict=True)
        return following, [output if state is None else following[state] for output, state in pairs]

    first = [convert_to_tensor(state) for state in tree.flatten(initial_states)]
    loop = unrolled_scan if unroll else _stock_scan if _is_stock(step_function) else scan
    states, stacks = loop(step, first, (sequences, mask), reverse=go_backwards)

    lasts, outputs = [], []
    for stack, state in zip(stacks, state_of_output, strict=True):
        is_zeroed = mask is not None and zero_output_for_mask
        if is_zeroed:
            stack = _unless_masked(mask, stack, 0)
        elif mask is not None and state is None:
            stack = _held_while_masked(stack, mask, go_backwards)
        stack = stack[::-1] if go_backwards else stack
        # Most cells output one of their states. If only that is used, nothing is ever stacked.
        lasts.append(stack[-1] if state is None or is_zeroed else states[state])
        outputs.append(swap_time(stack if return_all_outputs else lasts[-1][None]))
    return (
        tree.pack_sequence_as(output_nest, lasts),
        tree.pack_sequence_as(output_nest, outputs),
        tree.pack_sequence_as(initial_states, states),
    )


_stock_scan = carrying_assignments()(transforms.scan)  # With no search of the body's Python.


def _is_stock(step_function: Any) -> bool:
    """Whether it is the step of a layer of Keras's, with cells of Keras's."""
    is_function = inspect.isfunction(step_function)
    layer: Any = is_function and inspect.getclosurevars(step_function).nonlocals.get("self")
    layers = (
        inside(layer).flatten_layers()
        if hasattr(inside(layer), "flatten_layers")
        else [step_function]
    )
    return all(type(each).__module__.startswith("keras.") for each in layers)


def _unless_masked(mask: Tensor | None, new: Tensor, old: Any) -> Tensor:
    if mask is None:
        return new
    return arithmetic.where(mask.reshape(*mask.shape, *[1] * (new.ndim - mask.ndim)), new, old)


def _held_while_masked(stack: Tensor, mask: Tensor, reverse: bool) -> Tensor:
    def hold(before: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        held = _unless_masked(*now, before)
        return held, held

    return scan(hold, numpy.zeros_like(stack[0]), (mask, stack), reverse=reverse)[1]


def _use_the_cell(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError  # Keras then calls `rnn` with the layer's cell.


lstm = gru = bidirectional_lstm = bidirectional_gru = _use_the_cell
