"""Views, padding, joining, and positions that come from data."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.ops import Node, views
from gingham.core.ops.node import constant
from gingham.core.ops.views import broadcast, narrow, reshape, transpose
from gingham.testing.trial import Case, Inputs


def _every_move(dtype: DType, inputs: Inputs) -> list[Node]:
    """All results have one shape, so that they can share kernels."""
    x, row = inputs.awkward((6, 19), dtype), inputs.awkward((1, 19), dtype)
    starts = inputs.of(2, "int32"), inputs.of(0, "int32")
    indices = inputs.indices((6,), 6)
    outputs = [
        reshape(transpose(x, (1, 0)), x.shape),
        views.reverse(x, (0, 1)),
        broadcast(row, x.shape),
        ops.Windows(0, 19, 5)(narrow(reshape(x, [114]), 0, 1, 44)),
        ops.Pad(((1, 0), (0, 0)))(ops.DynamicSlice((5, 19))(x, *starts), inputs.awkward((), dtype)),
        ops.Concatenate(0)(narrow(x, 0, 1, 5), row),
        ops.Gather()(x, indices),
        ops.DynamicUpdate()(x, row, *starts),
    ]
    if dtype not in dtypes.FLOAT8:
        outputs.append(ops.Scatter("replace")(x, indices, inputs.awkward(x.shape, dtype)))
    return outputs


def _views(inputs: Inputs) -> list[Node]:
    x = inputs.normal((4, 6, 35))
    return [
        transpose(x, (2, 0, 1)),
        transpose(reshape(transpose(x, (1, 0, 2)), (21, 40)), (1, 0)) + 1,
        ops.Slice((3, 1, 33), (2, 3, 11), (-2, 2, -3))(x),
        reshape(broadcast(narrow(x, 1, 2, 1), (2, 4, 3, 35)), (24, 35)),
        ops.Windows(1, 2, 2)(ops.Windows(2, 3, 2, 4)(x)),
        reshape(ops.Slice((1, 2, 3), (1, 1, 1), (1, 1, 1))(x), ()),
        views.positions(x.shape, 2) * views.positions(x.shape, 0),
    ]


def _transposes(inputs: Inputs) -> list[Node]:
    square = inputs.normal((33, 33))
    return [
        square + transpose(square, (1, 0)),
        transpose(inputs.normal((301, 517)), (1, 0)),
        transpose(inputs.normal((2, 3, 17, 19)), (0, 2, 3, 1)),
    ]


def _view_gradients(inputs: Inputs) -> list[Node]:
    x = inputs.normal((5, 21))
    halves = narrow(x, 1, 0, 10) * narrow(x, 1, 10, 10)
    return inputs.with_gradients(halves, narrow(x, 1, 19, 6, -3), ops.Windows(1, 3, 2, 2)(x))


def _empties(inputs: Inputs) -> list[Node]:
    empty, x = inputs.normal((0, 5)), inputs.normal((3, 5))
    nowhere = inputs.indices((0,), 3)
    return [
        transpose(empty, (1, 0)),
        narrow(x, 1, 0, 0),
        ops.Windows(0, 4)(x),
        ops.Iota(0)(),
        ops.Pad(((1, 1), (0, 2)))(empty, constant(7, "float32")),
        ops.Concatenate(0)(empty, x, empty),
        ops.Gather()(x, nowhere),
        ops.Scatter("sum")(x, nowhere, empty),
        ops.Scatter("sum")(empty, inputs.indices((3,), 3), x),
        ops.DynamicUpdate()(x, empty, inputs.of(9, "int32"), inputs.of(0, "int32")),
    ]


def _joins(inputs: Inputs) -> list[Node]:
    """A producer that writes in place must still serve its other readers."""
    x, y = inputs.normal((5, 17)), inputs.normal((5, 3))
    shared = x * 2
    inner = ops.Concatenate(1)(shared, y, shared)
    padded = ops.Pad(((2, 1), (1, 15)))(inner, ops.Reduce("max", (0, 1))(y))
    twice = ops.Pad(((0, 1), (2, 0)))(padded, constant(float("nan"), "float32"))
    product = ops.Dot("mk", "mn", "kn")(y, x)
    return [shared, twice, narrow(inner, 1, 15, 7) + 1, ops.Concatenate(0)(product, shared)]


def _index_dtypes(inputs: Inputs) -> list[Node]:
    table, outputs = inputs.whole((300, 5)), []
    for dtype in dtypes.INTEGERS:
        if dtype in inputs.dtypes:
            indices = inputs.indices((300,), 300, dtype)
            outputs += [ops.Gather()(table, indices), ops.Scatter("sum")(table, indices, table)]
    return outputs


def _gathers(inputs: Inputs) -> list[Node]:
    table = inputs.normal((7, 11, 18))
    return inputs.with_gradients(
        ops.Gather(0)(table, inputs.indices((), 7)),
        ops.Gather(1)(table * 2, inputs.indices((3, 4), 11)) + 1,
        ops.Gather(2)(table, inputs.indices((37,), 18)),
    )


def _embedding(inputs: Inputs) -> list[Node]:
    """Large enough for threads, which must not race on a repeated row."""
    return inputs.with_gradients(
        ops.Gather()(inputs.normal((50, 65)), inputs.indices((64, 47), 50))
    )


def _large_table(dtype: DType, inputs: Inputs) -> list[Node]:
    """Sums into a few rows of zeros, some of them twice, and some out of range."""
    indices = ops.Concatenate(0)(*[inputs.indices((5, 3), 200)] * 2)
    sums = ops.Scatter("sum")(
        views.full((200, 2, 9), 0, dtype), indices, inputs.whole((10, 3, 2, 9), dtype)
    )
    return [sums * sums + inputs.whole(sums.shape, dtype)]


def _scatters(dtype: DType, inputs: Inputs) -> list[Node]:
    target, updates = inputs.whole((3, 9, 17), dtype), inputs.whole((3, 2, 5, 17), dtype, 2)
    indices = inputs.indices((2, 5), 9)
    outputs = [ops.Scatter(kind, 1)(target, indices, updates) for kind in ("sum", "prod")]
    line, values = inputs.awkward((31,), dtype), inputs.awkward((40,), dtype)
    places = inputs.indices((40,), 31)
    return outputs + [ops.Scatter(kind)(line, places, values) for kind in ("max", "min", "replace")]


def _dynamic_windows(inputs: Inputs) -> list[Node]:
    x, patch, outputs = inputs.normal((9, 21)), inputs.normal((4, 17)), []
    for pair in [(2, 3), (-1, 5), (2**31 - 1, -(2**31))]:
        starts = [inputs.of(start, "int32") for start in pair]
        outputs += [
            ops.DynamicSlice(patch.shape)(x, *starts),
            ops.DynamicUpdate()(x, patch, *starts),
        ]
    return inputs.with_gradients(*outputs)


def cases() -> Iterator[Case]:
    for dtype in dtypes.ALL:
        yield Case(f"move/{dtype}", partial(_every_move, dtype), dtype, dtype == "float32")
    for dtype in ("float32", "float16", "bfloat16", "float64", "int32", "uint8"):
        yield Case(f"scatter/{dtype}", partial(_scatters, dtype), dtype)
    for dtype in ("float32", "bfloat16"):
        yield Case(f"scatter/large_table/{dtype}", partial(_large_table, dtype), dtype)
    yield Case("move/views", _views, quick=True)
    yield Case("move/transposes", _transposes)
    yield Case("move/gradients", _view_gradients)
    yield Case("move/empty", _empties)
    yield Case("move/joins", _joins, quick=True)
    yield Case("move/dynamic_windows", _dynamic_windows)
    yield Case("gather/index_dtypes", _index_dtypes)
    yield Case("gather/axes", _gathers)
    yield Case("gather/embedding", _embedding, quick=True)
