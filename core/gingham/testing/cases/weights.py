"""Products with weights as they are stored: floats, half floats, bytes and nibbles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from gingham.core import ops
from gingham.core.dtypes import DType
from gingham.core.ops import Dot, Node, QuantizedDot, Shape, views
from gingham.core.ops.elementwise import cast
from gingham.testing.trial import Case, Inputs

# Rows, depth and columns: for one row, a few and many, in whole vectors and not, and tiny.
_SIZES = [
    (1, 288, 192),
    (3, 341, 267),
    (29, 800, 139),
    (7, 136, 64),
    (21, 1072, 72),
    (1, 2080, 24),
    (2, 5, 3),
]


def _laid_out(inputs: Inputs, values: np.ndarray, dtype: DType, is_transposed: bool) -> Node:
    stored = inputs.fix(inputs.of(values.T if is_transposed else values, dtype))
    return views.transpose(stored, (1, 0) if is_transposed else (0, 1))


def _codes(inputs: Inputs, shape: Shape, dtype: DType, is_transposed: bool) -> Node:
    values = inputs.random.integers(0, 256, shape).astype("uint8").view(dtype)
    return _laid_out(inputs, values, dtype, is_transposed)


def _floats(dtype: DType, is_transposed: bool, inputs: Inputs) -> Iterator[Node]:
    for rows, depth, columns in _SIZES:
        values = inputs.random.normal(size=(depth, columns))
        weights = _laid_out(inputs, values, dtype, is_transposed)
        product = Dot("mk", "kn", "mn")(inputs.normal((rows, depth), dtype), weights)
        yield ops.Relu()(product + inputs.normal((columns,), dtype))


def _exact(is_transposed: bool, inputs: Inputs) -> Iterator[Node]:
    for rows, depth, columns in _SIZES:
        codes = _codes(inputs, (depth, columns), "int8", is_transposed)
        yield QuantizedDot(columns)(inputs.whole((rows, depth), "int8", 128), codes)
    for rows in (1, 9):  # The products that saturate, or overflow when negated.
        lowest = _laid_out(inputs, np.full((64, 64), -128), "int8", is_transposed)
        yield QuantizedDot(64)(inputs.of(np.full((rows, 64), -128), "int8"), lowest)


def _unscaled(is_transposed: bool, inputs: Inputs) -> Iterator[Node]:
    for rows, depth, columns in _SIZES:
        codes = _codes(inputs, (depth, columns), "int8", is_transposed)
        product = QuantizedDot(columns)(inputs.normal((rows, depth)), codes)
        yield product / inputs.normal((columns,))


def _scaled(
    dtype: DType, codes: DType, packed_axis: int | None, is_transposed: bool, inputs: Inputs
) -> Iterator[Node]:
    """Groups are even runs, or uneven ones, or in no order and some out of range."""
    for (rows, depth, columns), run in zip(_SIZES, (128, 0, 0, 23, 32, 128, 2), strict=True):
        shape = [depth, columns]
        if packed_axis is not None:
            shape[packed_axis] = (shape[packed_axis] + 1) // 2
        count = -(-depth // run) if run else 5
        yield cast(
            QuantizedDot(columns, packed_axis)(
                inputs.normal((rows, depth), dtype),
                _codes(inputs, tuple(shape), codes, is_transposed),
                inputs.fix(inputs.normal((count, columns), dtype, 0.01)),
                inputs.fix(inputs.whole((count, columns), codes, 7)),
                inputs.of(np.arange(depth) // run, "int32")
                if run
                else inputs.indices((depth,), count),
            ),
            "float32",
        )


def _outliers(packed_axis: int | None, is_transposed: bool, inputs: Inputs) -> Iterator[Node]:
    """Huge inputs meet only weights that are zero, or nearly so where the zeros are fractions."""
    depth, columns = 192, 136
    codes = inputs.random.integers(-8, 8, (depth, columns))
    zeros = inputs.random.integers(-8, 8, (3, columns))
    codes[5::64] = zeros
    if packed_axis is not None:
        low, high = (codes.take(range(h, codes.shape[packed_axis], 2), packed_axis) for h in (0, 1))
        codes = low & 0xF | high << 4
    stored = _laid_out(inputs, codes, "int8", is_transposed)
    scales, groups = inputs.normal((3, columns)), inputs.of(np.arange(depth) // 64, "int32")
    for size, table in ((1e36, inputs.of(zeros, "int8")), (1e6, inputs.of(zeros + 1e-4))):
        x = inputs.random.normal(size=(1, depth))
        x[:, 5::64] *= size
        yield QuantizedDot(columns, packed_axis)(inputs.of(x), stored, scales, table, groups)


def _no_data(packed_axis: int | None, is_transposed: bool, inputs: Inputs) -> Iterator[Node]:
    """The largest float times a code overflows, but not times its small weight."""
    shape = [192, 136]
    if packed_axis is not None:
        shape[packed_axis] //= 2
    codes, scales = _codes(inputs, tuple(shape), "int8", is_transposed), inputs.normal((3, 136))
    scaling = (
        scales * 1e-4,
        inputs.whole((3, 136), "int8"),
        inputs.of(np.arange(192) // 64, "int32"),
    )
    for rows in (1, 3, 20):
        x = inputs.random.normal(size=(rows, 192))
        x[0, [0, 70, 71]] = -3.4e38
        x[1:2, 9], x[2:3, 130] = np.nan, np.inf
        yield QuantizedDot(136, packed_axis)(inputs.of(x), codes, *scaling)


def _normalized(inputs: Inputs) -> Iterator[Node]:
    """One row, through small kernels and the products that share them, twice."""
    x = inputs.normal((1, 128))
    for _ in range(2):
        squares = ops.Reduce("sum", (1,))(x * x)
        normalized = x / ops.Sqrt()(views.reshape(squares, (1, 1)))
        weights = [inputs.fix(inputs.normal((128, 128))) for _ in range(2)]
        first, second = (Dot("mk", "kn", "mn")(normalized, each) for each in weights)
        yield from (first, squares + 1)
        x = second * ops.Tanh()(first) + normalized


def _rotated(inputs: Inputs) -> Iterator[Node]:
    """The halves of a product change places, as in a rotary embedding."""
    for dtype, axis in (("float32", 2), ("bfloat16", 2), ("float32", 1)):
        if dtype not in inputs.dtypes:
            continue
        factors = inputs.whole((3, 8), dtype), inputs.whole((8, 4, 12), dtype)
        x = Dot("mk", "khd", "mhd")(*factors)
        half = x.shape[axis] // 2
        low, high = (views.narrow(x, axis, start, half) for start in (0, half))
        yield x + views.concatenate([-high, low], axis)
        yield views.concatenate([low, low], 0)
    heads = views.reshape(
        cast(views.transpose(inputs.normal((24, 3)), (1, 0)), "int32"), (3, 2, 12)
    )
    low, high = (views.narrow(heads, 2, start, 6) for start in (0, 6))
    yield views.concatenate([-high, low], 2)


def _case(name: str, build: partial[Iterator[Node]], dtype: DType, quick: bool = False) -> Case:
    return Case(f"weights/{name}", lambda inputs: list(build(inputs)), dtype, quick)


def cases() -> Iterator[Case]:
    yield _case("rotated", partial(_rotated), "float32")
    yield _case("normalized", partial(_normalized), "float32")
    for is_transposed, layout in enumerate(["", "_transposed"]):
        turned = bool(is_transposed)
        for dtype in ("float32", "float16", "bfloat16"):
            yield _case(f"{dtype}{layout}", partial(_floats, dtype, turned), dtype)
        yield _case(f"int8_exact{layout}", partial(_exact, turned), "int8", quick=not turned)
        yield _case(f"int8{layout}", partial(_unscaled, turned), "int8")
        for axis in (None, 0, 1):
            name = layout if axis is None else f"_pairs_{axis}{layout}"
            yield _case(f"outliers{name}", partial(_outliers, axis, turned), "int8")
            yield _case(f"no_data{name}", partial(_no_data, axis, turned), "int8")
        for codes, axis in itertools.product(["int8", "uint8"], [None, 0, 1]):
            dtype = "bfloat16" if codes == "uint8" and axis is not None else "float32"
            name = f"{codes}_scaled{layout}" if axis is None else f"{codes}_pairs_{axis}{layout}"
            yield _case(
                name,
                partial(_scaled, dtype, codes, axis, turned),
                codes if dtype == "float32" else dtype,
            )
