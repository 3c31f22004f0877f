"""RNN, GRU and LSTM, each as a cell in one loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

from gingham.core import ops
from gingham.errors import OnnxError
from gingham.library import activations as library
from gingham.numerics import arrays, functions
from gingham.numerics.arguments import positions
from gingham.numerics.arithmetic import where
from gingham.numerics.functions import activated
from gingham.onnx.operators.indexing import checked
from gingham.onnx.operators.registry import operator
from gingham.onnx.operators.shapes import full, split_by, stack
from gingham.tensor import Tensor, apply
from gingham.tensor.checks import require_length
from gingham.transforms import scan

Gate = Callable[[Tensor], Tensor]
Cell = Callable[..., list[Tensor]]
"""Takes a direction's number, activations and recurrent product, its inputs, and its states."""

# Each takes x, and then as many of an alpha and a beta as it has defaults for.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1, 0)),
    "elu": (partial(activated, library.Elu), (1,)),
    "hardsigmoid": (lambda x, a, b: activated(library.Clip, x * a + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (partial(activated, library.LeakyRelu), (0.01,)),
    "relu": (lambda x: apply(ops.Relu(), x), ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * functions.tanh(beta * x), (1, 1)),
    "sigmoid": (lambda x: apply(ops.Sigmoid(), x), ()),
    "softplus": (partial(activated, library.Softplus), ()),
    "softsign": (partial(activated, library.Softsign), ()),
    "tanh": (functions.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: activated(library.Threshold, x, alpha, 0), (1,)),
}


def activation_named(
    name: str, settings: Sequence[Iterator[float]], clip: float | None = None
) -> Gate:
    if name.lower() not in _ACTIVATIONS:
        raise OnnxError(f"A node has the unknown activation {name!r}.")
    function, defaults = _ACTIVATIONS[name.lower()]
    own = [next(given, default) for given, default in zip(settings, defaults, strict=False)]
    return lambda x: function(x if clip is None else arrays.clip(x, -clip, clip), *own)


def recur(
    cell: Cell,
    default_activations: list[str],
    operands: Sequence[Any],
    first_states: Sequence[Tensor | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
    _multiply: Callable[[Tensor, int, int, slice], Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """`_multiply` takes the place of the products with the input's weights, 0, and the state's.

    As in ONNX Runtime, `clip` spares an LSTM's cell, and a row of no steps ends in zero states.
    """
    x, weights, recurrent, biases, lengths = operands
    multiply = _multiply or (lambda x, which, n, rows: x @ (weights, recurrent)[which][n, rows].T)
    x = arrays.swapaxes(x, 0, 1) if layout else x
    (directions, width, units), count = recurrent.shape, len(default_activations)
    biases = full((directions, 2 * width), 0, x.dtype) if biases is None else biases
    settings = iter(activation_alpha), iter(activation_beta)
    names = activations or default_activations * directions
    clips = [clip, clip, None][:count] * directions
    gates = [activation_named(name, settings, n) for name, n in zip(names, clips, strict=False)]
    if lengths is not None:
        checked(lengths, x.shape[0], check=require_length)
    is_live = None if lengths is None else positions(x.shape[0], 2) < lengths[:, None]

    def run(number: int) -> list[Tensor]:
        def product(h: Tensor, rows: slice = slice(None)) -> Tensor:
            return multiply(h, 1, number, rows) + biases[number, width:][rows]

        def step(states: list[Tensor], now: tuple[Tensor, Tensor | None]) -> tuple[Any, Tensor]:
            following = cell(number, gates[number * count :], product, now[0], *states)
            if now[1] is None:
                return following, following[0]
            kept = [where(now[1], *pair) for pair in zip(following, states, strict=True)]
            return kept, where(now[1], following[0], 0)

        zeros = full((x.shape[1], units), 0, x.dtype)
        first = [
            zeros if s is None else s[:, number] if layout else s[number] for s in first_states
        ]
        inputs = multiply(x, 0, number, slice(None)) + biases[number, :width]
        last, outputs = scan(
            step, first, (inputs, is_live), reverse=direction == "reverse" or number == 1
        )
        return [
            outputs,
            *[s if lengths is None else where(lengths[:, None] > 0, s, 0) for s in last],
        ]

    outputs, *states = zip(*map(run, range(directions)), strict=True)
    y = stack(outputs, 1)
    return arrays.moveaxis(y, 2, 0) if layout else y, *[stack(each, layout) for each in states]


def padded(operands: Sequence[Any], count: int) -> list[Any]:
    return [*operands, *[None] * (count - len(operands))]


@operator("RNN", since=7, like=recur)
def rnn(*operands: Any, **settings: Any) -> tuple[Tensor, ...]:
    def cell(_: int, gates: list[Gate], product: Any, x: Tensor, h: Tensor) -> list[Tensor]:
        return [gates[0](x + product(h))]

    *shared, h = padded(operands, 6)
    return recur(cell, ["Tanh"], shared, [h], **settings)


@operator("GRU", since=7, like=recur)
def gru(*operands: Any, linear_before_reset: int = 0, **settings: Any) -> tuple[Tensor, ...]:
    def cell(_: int, gates: list[Gate], product: Any, x: Tensor, h: Tensor) -> list[Tensor]:
        units = h.shape[1]
        gating, new = slice(2 * units), slice(2 * units, None)
        recurrent = product(h) if linear_before_reset else product(h, gating)
        update, reset = split_by(gates[0](x[:, gating] + recurrent[:, gating]), [units] * 2, 1)
        past = reset * recurrent[:, new] if linear_before_reset else product(reset * h, new)
        return [(1 - update) * gates[1](x[:, new] + past) + update * h]

    *shared, h = padded(operands, 6)
    return recur(cell, ["Sigmoid", "Tanh"], shared, [h], **settings)


@operator("LSTM", since=7, like=recur)
def lstm(*operands: Any, input_forget: int = 0, **settings: Any) -> tuple[Tensor, ...]:
    *shared, first_h, first_c, peepholes = padded(operands, 8)

    def cell(
        number: int, gates: list[Gate], product: Any, x: Tensor, h: Tensor, c: Tensor
    ) -> list[Tensor]:
        def gate(index: int, state: Tensor) -> Tensor:
            peeped = 0 if peepholes is None else peepholes[number].reshape(3, -1)[index] * state
            return gates[0](sums[index] + peeped)

        sums = split_by(x + product(h), [h.shape[1]] * 4, 1)
        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * gates[1](sums[3])
        return [gate(1, c) * gates[2](c), c]

    return recur(cell, ["Sigmoid", "Tanh", "Tanh"], shared, [first_h, first_c], **settings)
