"""Fixed and updated inputs. Every read sees the value from before the run, in whatever order."""

from __future__ import annotations

from collections.abc import Iterator

from gingham.core import ops
from gingham.core.ops import Node, views
from gingham.core.ops.node import constant
from gingham.testing.cases.control import scan, switch
from gingham.testing.trial import Case, Inputs

_MATMUL = ops.Dot("mk", "kn", "mn")


def _passing_through(inputs: Inputs) -> list[Node]:
    x, fixed, kept = (inputs.normal((3, 7)) for _ in range(3))
    inputs.normal((4,))  # Nothing reads it.
    inputs.update(kept, kept)
    doubled = x * 2
    return [
        x,
        inputs.fix(fixed),
        kept,
        doubled,
        doubled,
        views.reshape(x, [21]),
        constant(3, "int32"),
    ]


def _swaps(inputs: Inputs) -> list[Node]:
    a, b, c, d, e = (inputs.normal((37,)) for _ in range(5))
    for old, new in [(a, b), (b, c), (c, a), (d, d + e), (e, d - e)]:
        inputs.update(old, new)
    return []


def _overwrites(inputs: Inputs) -> list[Node]:
    x, a, b, c, d = (inputs.normal((19,)) for _ in range(5))
    shared = x + a
    for old, new in [(a, shared), (b, shared), (c, x), (d, views.zeros_like(d))]:
        inputs.update(old, new)
    return [shared, d]


def _read_before_and_after(inputs: Inputs) -> list[Node]:
    old, count = inputs.normal((21, 21)), inputs.of(5, "int32")
    new = old * 0.5 + 1
    inputs.update(old, new)
    inputs.update(count, count + 1)
    return [old, ops.Reduce("sum", (0,))(new) + old, _MATMUL(new, old), count * 2]


def _half_floats_read_through_views(inputs: Inputs) -> list[Node]:
    old = inputs.normal((16, 17), "float16")
    inputs.update(old, old - old)
    repeated = views.broadcast(views.reshape(old, (16, 1, 17)), (16, 8, 17))
    return [ops.Reduce("min", (0, 1, 2))(repeated)]


def _rearranged(inputs: Inputs) -> list[Node]:
    square, line, rows, centred = map(inputs.normal, [(67, 67), (100_003,), (9, 33), (9, 33)])
    inputs.update(square, views.transpose(square, (1, 0)))
    inputs.update(line, views.reverse(line, [0]) + 1)
    inputs.update(
        rows, views.concatenate([views.narrow(rows, 0, 8, 1), views.narrow(rows, 0, 0, 8)], 0)
    )
    inputs.update(centred, centred - views.narrow(centred, 0, 0, 1))
    return []


def _own_product(inputs: Inputs) -> list[Node]:
    square, total = inputs.normal((70, 70)), inputs.normal((35, 35))
    inputs.update(square, _MATMUL(square, square))
    inputs.update(total, total + _MATMUL(inputs.normal((35, 1100)), inputs.normal((1100, 35))))
    return []


def _indexed(inputs: Inputs) -> list[Node]:
    table, cache, order = inputs.whole((11, 17)), inputs.whole((40,)), inputs.normal((50,))
    rows = inputs.indices((6,), 11)
    inputs.update(table, ops.Scatter("sum")(table, rows, views.narrow(table, 0, 2, 6)))
    inputs.update(
        cache, ops.DynamicUpdate()(cache, views.narrow(cache, 0, 0, 30), inputs.of(3, "int32"))
    )
    inputs.update(order, ops.Gather()(order, inputs.indices((50,), 50)))
    return [ops.Gather()(table, rows)]


def _through_control(inputs: Inputs) -> list[Node]:
    a, b, c, turn = (*[inputs.whole((18,)) for _ in range(3)], inputs.of(0, "int32"))
    inputs.update(a, scan(lambda x, first: [views.reverse(x, [0]) + first], 3, [a], [], [a])[0])
    results = switch(turn, [lambda x, y: [y, x + y], lambda x, y: [x, y]], [b, c])
    for old, new in zip([b, c, turn], [*results, turn + 1], strict=True):
        inputs.update(old, new)
    return [b]


def _training(inputs: Inputs) -> list[Node]:
    x = inputs.normal((33, 20))
    weights = [inputs.normal(shape, scale=0.2) for shape in [(20, 35), (35,), (35, 10)]]
    y = _MATMUL(ops.Tanh()(_MATMUL(x, weights[0]) + weights[1]), weights[2])
    loss, _, *gradients = inputs.with_gradients(ops.Reduce("sum", (0, 1))(y * y) / y.size)
    for weight, gradient in zip(weights, gradients, strict=True):
        velocity = inputs.normal(weight.shape, scale=0.1)
        faster = velocity * 0.9 - gradient
        inputs.update(velocity, faster)
        inputs.update(weight, weight + faster)
    return [loss]


def _inference(inputs: Inputs) -> list[Node]:
    """Much here depends on the fixed inputs alone, and may be done ahead."""
    shapes = [(3, 3, 32, 40), (40,), (40,), (40, 21)]
    kernel, mean, spread, dense = (inputs.fix(inputs.normal(shape)) for shape in shapes)
    scale = 1 / ops.Sqrt()(spread * spread + 0.5)
    y = ops.Conv((1, 1), ((1, 1), (1, 1)), (1, 1), (1, 1))(inputs.normal((2, 12, 11, 32)), kernel)
    return [ops.Dot("nhwc", "cf", "nhwf")(ops.Relu()((y - mean) * scale), dense), scale]


def cases() -> Iterator[Case]:
    for build in (_swaps, _training, _inference):
        yield Case(f"state/{build.__name__[1:]}", build, quick=True)
    for build in (
        _passing_through,
        _overwrites,
        _read_before_and_after,
        _rearranged,
        _own_product,
        _indexed,
        _through_control,
    ):
        yield Case(f"state/{build.__name__[1:]}", build)
    yield Case("state/half_floats_read_through_views", _half_floats_read_through_views, "float16")
