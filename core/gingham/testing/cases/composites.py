"""Composite ops, which a device may claim, with their gradients."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.ops import Attention, Node, Shape, views
from gingham.core.ops.autodiff import backpropagate
from gingham.core.ops.composites.attention import Operands
from gingham.core.ops.composites.filled import FilledAttention
from gingham.core.ops.composites.fourier import roots_of_unity
from gingham.core.ops.reductions import accumulator
from gingham.library.activations import Activation, LogSoftmax
from gingham.library.norms import BatchNorm
from gingham.library.resizing import Filter, Resize
from gingham.library.windows import AveragePool, MaxPool, Patches, Window
from gingham.testing.cases import control
from gingham.testing.trial import Case, Inputs, awkward_values

_PLAIN = Attention(0.25)
_CAUSAL = replace(_PLAIN, causal=True)

# Batch, queries, keys, heads, key heads, depth and value depth.
_ATTENTIONS: dict[str, tuple[Attention, Shape]] = {
    "plain": (_PLAIN, (2, 37, 71, 3, 3, 16, 16)),
    "causal": (_CAUSAL, (1, 131, 131, 2, 2, 64, 64)),
    "causal/more_keys": (_CAUSAL, (1, 19, 70, 1, 1, 32, 32)),
    "causal/more_queries": (_CAUSAL, (1, 70, 19, 1, 1, 32, 32)),
    "offset": (replace(_CAUSAL, has_offset=True), (2, 9, 75, 2, 1, 8, 8)),
    "grouped": (_CAUSAL, (2, 33, 33, 6, 2, 24, 40)),
    "odd_depths": (_PLAIN, (1, 17, 9, 2, 2, 5, 3)),
    "deep": (replace(_PLAIN, scale=0.05), (1, 18, 35, 1, 1, 260, 136)),
    "masked": (replace(_PLAIN, masked=True), (2, 35, 67, 2, 1, 16, 16)),
    "biased": (replace(_CAUSAL, biased=True), (2, 35, 35, 2, 2, 16, 16)),
    "dropout": (replace(_CAUSAL, dropout=0.25), (2, 35, 67, 4, 2, 16, 16)),
    "soft_cap": (replace(_PLAIN, soft_cap=1.5), (1, 20, 33, 2, 2, 16, 16)),
    "one_query": (replace(_PLAIN, masked=True), (2, 1, 301, 6, 2, 64, 64)),
    "few_queries/deep_keys": (replace(_CAUSAL, has_offset=True), (1, 3, 290, 2, 1, 40, 16)),
    "few_queries/deep_values": (
        replace(_PLAIN, biased=True, masked=True, soft_cap=1.5),
        (1, 2, 21, 2, 2, 8, 264),
    ),
    "filled": (FilledAttention(0.25, causal=True, masked=True, fill=-2.0), (2, 19, 35, 4, 2, 8, 8)),
    "one_key": (_PLAIN, (2, 5, 1, 2, 2, 8, 8)),
    "no_keys": (_PLAIN, (2, 5, 0, 2, 2, 8, 8)),
}
_SIGNALS: dict[str, tuple[Shape, int, DType]] = {
    "rows": ((19, 120), 1, "float32"),
    "odd_columns": ((2, 21, 19), 1, "float32"),
    "lone": ((512,), 0, "float32"),
    "prime": ((3, 34, 2), 1, "float32"),
    "float64": ((2, 72), 1, "float64"),
}
_IN_EVERY_DTYPE = ("causal", "grouped", "masked", "one_query")


def attention_operands(op: Attention, sizes: Shape, dtype: DType, inputs: Inputs) -> Operands:
    batch, queries, keys, heads, key_heads, depth, value_depth = sizes
    seen = inputs.random.random((batch, 1, queries, keys)) < 0.7
    seen[0, :, 1::4] = seen[-1, ..., : keys // 2] = False  # Whole rows, and whole first blocks.
    return Operands(
        inputs.normal((batch, queries, heads, depth), dtype),
        inputs.normal((batch, keys, key_heads, depth), dtype),
        inputs.normal((batch, keys, key_heads, value_depth), dtype),
        inputs.normal((1, heads, queries, keys), accumulator(dtype)) if op.biased else None,
        inputs.of(seen, "bool") if op.masked else None,
        inputs.of(keys // 2, "int32") if op.has_offset else None,
        inputs.of(inputs.random.integers(0, 2**32, 2), "uint32") if op.dropout else None,
    )


def _attention(op: Attention, sizes: Shape, dtype: DType, inputs: Inputs) -> list[Node]:
    output, *statistics = op(*attention_operands(op, sizes, dtype, inputs).present()).results()
    return [*inputs.with_gradients(output), *statistics]


def _strided_attention(inputs: Inputs) -> list[Node]:
    """Slices of one projection, heads before time, depth before time, and a shared mask."""
    packed, columns = inputs.normal((2, 21, 3, 2, 16)), inputs.normal((2, 2, 16, 21))
    query, value = (views.reshape(views.narrow(packed, 2, i, 1), (2, 21, 2, 16)) for i in (2, 1))
    key = views.reverse(views.transpose(columns, (0, 3, 1, 2)), [1])
    mask = views.broadcast(inputs.of(inputs.random.random(21) < 0.8, "bool"), (2, 2, 21, 21))
    output = replace(_CAUSAL, masked=True)(query, key, value, mask).results()[0]
    return inputs.with_gradients(views.transpose(output, (0, 2, 1, 3)))


def _extreme_attention(inputs: Inputs) -> list[Node]:
    """Scores that overflow `exp`, a row of minus infinity, and negative offsets."""
    op = replace(_CAUSAL, scale=1.0, biased=True, has_offset=True)
    query, key, value = (inputs.whole((1, 40, 1, 16), limit=5) for _ in range(3))
    bias = np.where(inputs.random.random((1, 1, 40, 40)) < 0.3, -np.inf, -500)
    bias[..., 9, :] = -np.inf
    output = op(query, key, value, ops.StopGradient()(inputs.of(bias)), inputs.of(-3, "int32"))
    return inputs.with_gradients(output.results()[0])


def _no_data_attention(inputs: Inputs) -> list[Node]:
    """The weighted mean of values near the largest float is finite, and their sum is not."""
    values = inputs.random.normal(size=(1, 80, 1, 16))
    values[:, ::2, :, 3] = -3e38
    key, value = inputs.normal(values.shape), inputs.of(values)
    return [_PLAIN(inputs.normal((1, n, 1, 16)), key, value).results()[0] for n in (1, 40)]


def _faint_attention(inputs: Inputs) -> list[Node]:
    """A weight just above the smallest float meets a huge value, and a weight of 1 a tiny one."""
    bias, values = np.full((1, 1, 1, 80), -200.0), np.zeros((1, 80, 1, 16))
    bias[..., [3, 70]], values[0, 3, 0, 0], values[0, 70, 0, 1] = (-87, 0), 3e38, 1e-35
    key, others = inputs.of(np.zeros(values.shape)), [inputs.of(values), inputs.of(bias)]
    op = replace(_PLAIN, biased=True)
    return [op(inputs.normal((1, n, 1, 16)), key, *others).results()[0] for n in (1, 40)]


def _dropped_nans(keys: int, dropout: float, inputs: Inputs) -> list[Node]:
    """A query of NaN gives 0 if all its weights are dropped, and else NaN, even for hidden ones."""
    op = replace(_CAUSAL, dropout=dropout)
    given = attention_operands(op, (1, 70, keys, 2, 2, 8, 8), "float32", inputs)
    inputs.arrays[given.query][:, :, 1] = np.nan
    return [op(*given.present()).results()[0]]


def _infinite_upstream(inputs: Inputs) -> list[Node]:
    """The last query's infinity must not become NaN in a block's padding."""
    given = attention_operands(_PLAIN, (1, 9, 7, 1, 1, 16, 16), "float32", inputs).present()
    upstream = inputs.random.normal(size=given[0].shape)
    upstream[0, -1, 0, 2] = np.inf
    found = backpropagate([_PLAIN(*given).results()[0]], [inputs.of(upstream)], given)
    return list(filter(None, found))


def _attention_in_a_loop(inputs: Inputs) -> list[Node]:
    def step(x: Node, memory: Node) -> list[Node]:
        return [_CAUSAL(x, memory, memory).results()[0]]

    x, memories = inputs.normal((1, 9, 2, 8)), inputs.normal((2, 1, 9, 2, 8))
    return inputs.with_gradients(*control.scan(step, 2, [x], [memories]))


def _rows(dtype: DType, inputs: Inputs) -> list[Node]:
    x, scale, offset = (inputs.normal(shape, dtype) for shape in [(3, 11, 70), (70,), (70,)])
    return inputs.with_gradients(
        ops.Softmax((2,))(x),
        ops.Softmax((0, 1))(x),
        ops.Normalize((2,), 1e-3)(x, scale, offset),
        ops.Normalize((1, 2), 1e-5, centred=False)(x, scale),
    )


def _few_rows(dtype: DType, inputs: Inputs) -> list[Node]:
    """Rows that a group takes in one turn, in a few, and in many."""
    outputs = []
    for shape in [(1, 576), (3, 771), (2, 2056), (1, 20_008)]:
        x, scale = inputs.normal(shape, dtype), inputs.normal(shape[1:], dtype)
        outputs += [ops.Softmax((1,))(x), ops.Normalize((1,), 1e-5, centred=False)(x, scale)]
    for length in (7, 201):  # A walk whose terms are all known before it starts.
        peak = ops.Reduce("max", (0,))(inputs.whole((length,), dtype))
        outputs.append(ops.Reduce("min", (0,))(views.broadcast(peak, (length,))))
    return outputs


def _cross_entropy(shape: Shape, dtype: DType, inputs: Inputs) -> list[Node]:
    logits, labels = inputs.normal(shape, dtype), inputs.indices(shape[:-1], shape[-1])
    loss, *statistics = ops.CrossEntropy()(logits, labels).results()
    return [*inputs.with_gradients(loss), *statistics]


def _top_k(dtype: DType, inputs: Inputs) -> list[Node]:
    """Ties, values that are not finite, a strided row, and a row in which each is the best yet."""
    awkward, tied = inputs.awkward((3, 2, 131), dtype), inputs.whole((40, 600), dtype, 50)
    rising = inputs.of(np.arange(100), dtype)
    pairs = [(2, awkward), (30, awkward), (131, awkward), (0, awkward), (7, tied), (1, tied)]
    return [ops.TopK(k)(x) for k, x in [*pairs, (5, views.transpose(tied, (1, 0))), (3, rising)]]


def _transformed(axis: int, count: int, parts: list[Node], inputs: Inputs) -> list[Node]:
    roots = inputs.of(roots_of_unity(parts[0].shape[axis]), parts[0].dtype)
    return ops.Fourier(axis, count)(ops.StopGradient()(roots), *parts).results()


def _fourier(shape: Shape, axis: int, dtype: DType, inputs: Inputs) -> list[Node]:
    real, imaginary = (inputs.normal(shape, dtype) for _ in range(2))
    half = _transformed(axis, shape[axis] // 2 + 1, [real], inputs)
    return [
        *inputs.with_gradients(*half),
        *_transformed(axis, shape[axis], [real, imaginary], inputs),
    ]


def _activations(dtype: DType, inputs: Inputs) -> list[Node]:
    x = ops.Concatenate(0)(inputs.of(awkward_values(dtype), dtype), inputs.normal((99,), dtype, 4))
    settings = [inputs.of(value, dtype) for value in (0.5, 2)]
    return [op()(x, *settings[: op.arity - 1]) for op in Activation.__subclasses__()]


def _library(inputs: Inputs) -> list[Node]:
    x, window = inputs.normal((2, 7, 6, 5)), Window(1, (3, 2), (2, 1), (1, 2), ((1, 1), (0, 2)))
    scale, offset, mean = (inputs.normal((5,)) for _ in range(3))
    cubic, centres = Filter("cubic", antialias=True), np.linspace(0, 6, 4, dtype="float32")
    tables = [inputs.of(table, table.dtype.name) for table in cubic.tables(7, centres, 4 / 7)]
    return inputs.with_gradients(
        *[pool(window)(x) for pool in (MaxPool, AveragePool, Patches)],
        BatchNorm(1e-3)(x, scale, offset, mean, scale * scale),
        LogSoftmax((3,))(x),
        Resize((1,), (4,), cubic)(x, *tables),
    )


def _operators(dtype: DType, inputs: Inputs) -> list[Node]:
    left, right = inputs.whole((9, 1), dtype, 9), inputs.whole((1, 31), dtype, 5)
    return [left % right, left // right, left**right, left @ right]


def cases() -> Iterator[Case]:
    for name, (op, sizes) in _ATTENTIONS.items():
        for dtype in dtypes.FLOATS if name in _IN_EVERY_DTYPE else ["float32"]:
            quick = (name, dtype) == ("grouped", "float32")
            build = partial(_attention, op, sizes, dtype)
            yield Case(f"composite/attention/{name}/{dtype}", build, dtype, quick)
    for dtype in ("float32", "int32"):
        yield Case(f"composite/operators/{dtype}", partial(_operators, dtype), dtype)
    yield Case("composite/library", _library)
    yield Case("composite/attention/strided", _strided_attention)
    yield Case("composite/attention/extreme", _extreme_attention)
    yield Case("composite/attention/no_data", _no_data_attention)
    yield Case("composite/attention/faint", _faint_attention)
    yield Case("composite/attention/dropped_nans/few_keys", partial(_dropped_nans, 3, 0.7))
    yield Case("composite/attention/dropped_nans/many_keys", partial(_dropped_nans, 300, 0.997))
    yield Case("composite/attention/infinite_upstream", _infinite_upstream)
    yield Case("composite/attention/in_a_loop", _attention_in_a_loop)
    for dtype in dtypes.FLOATS:
        yield Case(f"composite/activations/{dtype}", partial(_activations, dtype), dtype)
        yield Case(f"composite/rows/{dtype}", partial(_rows, dtype), dtype)
        yield Case(f"composite/rows/few/{dtype}", partial(_few_rows, dtype), dtype)
        yield Case(
            f"composite/cross_entropy/{dtype}", partial(_cross_entropy, (3, 7, 33), dtype), dtype
        )
    yield Case(
        "composite/cross_entropy/wide", partial(_cross_entropy, (9, 50_257), "bfloat16"), "bfloat16"
    )
    for dtype in ("float32", "bfloat16", "int32", "uint8", "int64"):
        yield Case(f"composite/top_k/{dtype}", partial(_top_k, dtype), dtype)
    for name, (shape, axis, dtype) in _SIGNALS.items():
        yield Case(f"composite/fourier/{name}", partial(_fourier, shape, axis, dtype), dtype)
