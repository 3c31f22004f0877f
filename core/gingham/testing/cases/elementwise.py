"""Every elementwise op on every dtype that it takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.ops import Node, Shape
from gingham.core.ops.elementwise import cast, select
from gingham.core.ops.node import constant
from gingham.testing.trial import Case, Inputs, awkward_values

_SHAPES: dict[str, list[Shape]] = {
    "tiny": [(), (0,), (1,), (3, 0, 2), (1, 1, 1)],
    "around_vectors": [(3,), (7,), (8,), (15,), (17,), (63,), (65,), (257,)],
    "threaded": [(100_003,), (131, 1031)],
}
_BROADCASTS: list[tuple[Shape, Shape]] = [
    ((5, 1), (1, 19)),
    ((7, 33), (33,)),
    ((33, 3), (33, 1)),
    ((2, 1, 5, 1), (3, 1, 17)),
    ((37,), ()),
    ((0, 1), (1, 4)),
]


def plain_ops(dtype: DType) -> list[ops.Elementwise]:
    """Return each registered elementwise op that has no attributes and takes only `dtype`."""
    return [
        op()
        for op in ops.REGISTRY.values()
        if issubclass(op, ops.Elementwise)
        and dtype in op.takes
        and not dataclasses.fields(op)
        and op is not ops.Select
    ]


def _pairs(dtype: DType, inputs: Inputs) -> list[Node]:
    """Every op on every pair of awkward values."""
    grids = np.meshgrid(*[awkward_values(dtype)] * 2)
    left, right = (inputs.of(grid.ravel(), dtype) for grid in grids)
    operands = [left, right, inputs.awkward(left.shape, dtype), inputs.awkward(left.shape, dtype)]
    chosen = select(inputs.whole(left.shape, "bool"), left, right)
    return [chosen, *[op(*operands[: op.arity]) for op in plain_ops(dtype)]]


def _casts(dtype: DType, inputs: Inputs) -> list[Node]:
    x = ops.Concatenate(0)(inputs.of(awkward_values(dtype), dtype), inputs.normal((99,), dtype, 30))
    others = [other for other in inputs.dtypes if other != dtype]
    alike = [other for other in others if dtypes.itemsize(other) == dtypes.itemsize(dtype)]
    bitcasts = [ops.Bitcast(other)(x) for other in alike if "bool" not in (dtype, other)]
    return [ops.Cast(other)(x) for other in others] + bitcasts


def _accuracy(dtype: DType, inputs: Inputs) -> list[Node]:
    """Sweep the ranges that polynomials are pieced together from."""
    sizes = np.concatenate([np.geomspace(1e-9, 6e4, 1500), np.linspace(0.01, 12, 1501)])
    x = inputs.of(np.concatenate([sizes, -sizes]), dtype)
    operands = [x, inputs.normal(x.shape, dtype, 2)]
    return [op(*operands[: op.arity]) for op in plain_ops(dtype) if op.arity <= 2]


def _signed_zeros(inputs: Inputs) -> list[Node]:
    """Division turns the sign of a zero into a difference that cannot be missed."""
    x = inputs.of([0.0, -0.0, 0.25, -0.25])
    unary = [ops.Negative, ops.Abs, ops.Floor, ops.Ceil, ops.Round, ops.Sqrt, ops.Sin, ops.Tanh]
    return [1 / node for node in [*[op()(x) for op in unary], x * 0, x * -1, x - x]]


def _constants(dtype: DType, inputs: Inputs) -> list[Node]:
    """Constant operands invite rewrites, such as of `x * 0`, that awkward values break."""
    x = inputs.of(awkward_values(dtype), dtype)
    numbers = [constant(number, dtype) for number in (0, 1, -1, 2, 3)]
    binary = [op for op in plain_ops(dtype) if op.arity == 2]
    arithmetic = [op for op in binary if op.name not in ("arctan2", "and", "or", "xor")]
    outputs = [op(x, number) for op in arithmetic for number in numbers]
    return outputs + [op(left, x) for op in binary for left in (x, numbers[0])]


def _rounds_between(inputs: Inputs) -> list[Node]:
    x = inputs.normal((67,), scale=40)
    narrower = [dtype for dtype in inputs.dtypes if dtypes.itemsize(dtype) < 4]
    return [cast(cast(x, dtype), "float32") for dtype in narrower]


def _lone_halves(inputs: Inputs) -> list[Node]:
    """A compiler may join two roundings of a scalar into one that its target lacks."""
    left, right = (inputs.of([number], "float16") for number in (7.3, 0.9))
    binary = [op for op in plain_ops("float16") if op.arity == 2]
    return [ops.Tanh()(cast(op(left, right * right + 0.5), "float16")) for op in binary]


def _every_float8(dtype: DType, inputs: Inputs) -> list[Node]:
    """Each value, the ties between neighbours, and what lies just beside those."""
    codes = np.arange(256, dtype="uint8").view(dtypes.numpy_dtype(dtype))
    values = np.sort(codes.astype("float32"))
    values = values[np.isfinite(values)]
    ties = np.append(values[1:] + values[:-1], 3 * values[-1] - values[-2]) / 2
    near = inputs.of([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    return [cast(inputs.of(codes, dtype), "float32"), cast(near, dtype)]


def _mixed(pairs: list[tuple[Shape, Shape]], inputs: Inputs) -> list[Node]:
    outputs = []
    for shapes in pairs:
        left, right = map(inputs.normal, shapes)
        below = left < right
        outputs += [select(below, left * right, left - 2), below, cast(below, "int32") + 1]
    return outputs


def cases() -> Iterator[Case]:
    for dtype in dtypes.ALL:
        quick = dtype in ("float32", "int32")
        yield Case(f"elementwise/{dtype}", partial(_pairs, dtype), dtype, quick)
        yield Case(f"cast/{dtype}", partial(_casts, dtype), dtype, quick)
    for dtype in dtypes.FLOATS:
        yield Case(f"accuracy/{dtype}", partial(_accuracy, dtype), dtype, dtype == "float32")
    for dtype in ("float32", "int32"):
        yield Case(f"elementwise/constants/{dtype}", partial(_constants, dtype), dtype)
    for dtype in dtypes.FLOAT8:
        yield Case(f"cast/every/{dtype}", partial(_every_float8, dtype), dtype)
    yield Case("elementwise/signed_zeros", _signed_zeros)
    yield Case("elementwise/lone_halves", _lone_halves, "float16")
    yield Case("cast/there_and_back", _rounds_between)
    for name, shapes in _SHAPES.items():
        yield Case(f"elementwise/{name}", partial(_mixed, [(shape, shape) for shape in shapes]))
    yield Case("elementwise/broadcasts", partial(_mixed, _BROADCASTS), quick=True)
