"""Reductions, running sums and sorts."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.ops import Node, Reduce, Shape, views
from gingham.core.ops.elementwise import ORDERED
from gingham.testing.trial import Case, Inputs

_LAYOUTS: dict[str, list[tuple[Shape, tuple[int, ...]]]] = {
    "rows": [((5, 1), (1,)), ((9, 15), (1,)), ((3, 65), (1,)), ((1031, 3), (1,))],
    "columns": [((15, 9), (0,)), ((7, 65), (0,)), ((1031, 3), (0,))],
    "several_axes": [((3, 5, 7, 17), (0, 2)), ((3, 5, 7, 17), (1, 3)), ((4, 5, 6), (0, 1, 2))],
    "empty": [((0,), (0,)), ((3, 0), (1,)), ((0, 3), (1,)), ((), ()), ((5,), ())],
    "long": [((1_000_003,), (0,)), ((3, 70_001), (1,)), ((20_011, 19), (0,))],
    "wide": [((523, 517), (1,)), ((67, 4099), (0,))],
}


def _every_kind(dtype: DType, inputs: Inputs) -> list[Node]:
    x, tame = inputs.awkward((23, 5), dtype), inputs.whole((23, 5), dtype)
    outputs = [Reduce(kind, (1,))(x) for kind in ("max", "min")]
    outputs += [ops.ArgExtreme(kind, (1,))(x) for kind in ("max", "min")]
    outputs.append(ops.ArgSort()(x))
    if dtype != "bool":
        # Whether extreme floats overflow depends on their order. Integers wrap in any order.
        terms = tame if dtypes.is_float(dtype) else x
        outputs += [Reduce(kind, (1,))(terms) for kind in ("sum", "prod")]
        outputs.append(ops.CumulativeSum(1)(terms))
    return outputs


def _layouts(layouts: list[tuple[Shape, tuple[int, ...]]], inputs: Inputs) -> list[Node]:
    outputs = []
    for shape, axes in layouts:
        # No maximum reaches zero, so lanes that were filled with zeros show.
        negative = inputs.of(-1 - inputs.random.random(shape))
        outputs += [Reduce("sum", axes)(inputs.whole(shape)), Reduce("max", axes)(negative)]
    return outputs


def _not_finite(inputs: Inputs) -> list[Node]:
    """NaN or an infinity at each position in turn."""
    ones, diagonal = np.ones((37, 37)), np.eye(37, dtype=bool)
    x = inputs.of(
        np.stack([np.where(diagonal, value, ones) for value in (np.nan, np.inf, -np.inf)])
    )
    return [Reduce(kind, (axis,))(x) for kind in ("sum", "max", "min") for axis in (1, 2)]


def _long_halves(dtype: DType, inputs: Inputs) -> list[Node]:
    """A sum kept in a half float would stop growing."""
    x = inputs.of(inputs.random.uniform(0.5, 1, (3, 5003)), dtype)
    return [Reduce("sum", (1,))(x), ops.CumulativeSum(1)(x)]


def _along(kind: ops.reductions.Combiner, x: Node, axis: int) -> Node:
    return views.reshape(Reduce(kind, (axis,))(x), views.replaced(x.shape, axis, 1))


def _softmax(shape: Shape, inputs: Inputs) -> list[Node]:
    x = inputs.normal(shape, scale=3)
    raised = ops.Exp()(x - ops.StopGradient()(_along("max", x, 1)))
    return inputs.with_gradients(raised / _along("sum", raised, 1))


def _softmax_of_small_operands(inputs: Inputs) -> list[Node]:
    """It reads little memory, as a pool does, but stores its terms while it sums them."""
    table, rows = inputs.normal((9, 15, 133)), inputs.of([7, 2], "int32")
    outer_sum = inputs.normal((12, 1)) + inputs.normal((1, 133))
    return [ops.Softmax((0,))(outer_sum), ops.Softmax((0, 1))(ops.Gather(0)(table, rows))]


def _normalization(shape: Shape, axis: int, inputs: Inputs) -> list[Node]:
    x, scale = inputs.normal(shape), inputs.normal(shape[-1:])
    centred = x - _along("sum", x, axis) / shape[axis]
    variance = _along("sum", centred * centred, axis) / shape[axis]
    return inputs.with_gradients(centred / ops.Sqrt()(variance + 1e-3) * scale)


def _pooling(inputs: Inputs) -> list[Node]:
    padded = views.place(inputs.whole((2, 9, 8, 19)), (0, 1, 1, 0), (2, 11, 10, 19), -9)
    windows = ops.Windows(1, 3, 2)(ops.Windows(2, 2, 2)(padded))
    return inputs.with_gradients(
        Reduce("max", (2, 4), True)(windows), Reduce("sum", (2, 4))(windows)
    )


def _ties(inputs: Inputs) -> list[Node]:
    x = inputs.whole((7, 4, 70))
    firsts = [ops.ArgExtreme("min", axes)(x) for axes in [(0,), (2,), (0, 2)]]
    return firsts + inputs.with_gradients(Reduce("max", (2,))(x), Reduce("prod", (1,))(x))


def _running(inputs: Inputs) -> list[Node]:
    x, short = inputs.whole((17, 67)), [inputs.whole((2, length)) for length in (0, 1)]
    return [ops.CumulativeSum(0)(x), *[ops.CumulativeSum(1)(each) for each in (x, *short)]]


def _sorts(inputs: Inputs) -> list[Node]:
    return [ops.ArgSort()(inputs.awkward(shape)) for shape in [(2, 0), (3, 1), (16,), (2, 3, 131)]]


def cases() -> Iterator[Case]:
    for dtype in ORDERED:
        yield Case(f"reduce/{dtype}", partial(_every_kind, dtype), dtype, dtype == "float32")
    for name, layouts in _LAYOUTS.items():
        yield Case(f"reduce/{name}", partial(_layouts, layouts), quick=name == "long")
    for dtype in dtypes.HALVES:
        yield Case(f"reduce/long/{dtype}", partial(_long_halves, dtype), dtype)
    yield Case("reduce/not_finite", _not_finite, quick=True)
    yield Case("reduce/softmax", partial(_softmax, (33, 10)), quick=True)
    yield Case("reduce/softmax/wide", partial(_softmax, (67, 2003)))
    yield Case("reduce/softmax/inner_axis", partial(_softmax, (3, 5, 17)))
    yield Case("reduce/softmax/small_operands", _softmax_of_small_operands)
    yield Case("reduce/layer_normalization", partial(_normalization, (3, 11, 70), 2))
    yield Case("reduce/batch_normalization", partial(_normalization, (1201, 35), 0))
    yield Case("reduce/pooling", _pooling, quick=True)
    yield Case("reduce/ties", _ties)
    yield Case("reduce/running_sums", _running)
    yield Case("reduce/sorts", _sorts)
