"""Matrix products and convolutions, with their gradients."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.ops import Conv, Dot, Node, Shape, views
from gingham.core.ops.elementwise import NUMBERS, cast
from gingham.testing.trial import Case, Inputs

_MATMUL = Dot("mk", "kn", "mn")

# The gradients of a product are its transposed forms, so those need no entries of their own.
_PRODUCTS: dict[str, tuple[str, dict[str, int]]] = {
    "primes": ("mk,kn,mn", {"m": 13, "k": 29, "n": 37}),
    "whole_tiles": ("mk,kn,mn", {"m": 192, "k": 64, "n": 128}),
    "over_tiles": ("mk,kn,mn", {"m": 129, "k": 17, "n": 65}),
    "under_tiles": ("mk,kn,nm", {"m": 127, "k": 15, "n": 63}),
    "cache_blocks": ("mk,kn,mn", {"m": 301, "k": 1100, "n": 531}),
    "long_depth": ("km,kn,mn", {"m": 5, "k": 40_009, "n": 7}),
    "few_columns": ("mk,kn,mn", {"m": 259, "k": 67, "n": 3}),
    "one_row": ("mk,kn,mn", {"m": 1, "k": 300, "n": 131}),
    "ones": ("mk,kn,mn", {"m": 1, "k": 1, "n": 1}),
    "no_depth": ("mk,kn,mn", {"m": 3, "k": 0, "n": 5}),
    "matrix_vector": ("mk,k,m", {"m": 67, "k": 131}),
    "inner": ("k,k,", {"k": 1031}),
    "outer": ("m,n,mn", {"m": 9, "n": 33}),
    "batched": ("bmk,bkn,bmn", {"b": 5, "m": 7, "k": 19, "n": 18}),
    "batch_last": ("mkb,knb,mnb", {"b": 17, "m": 3, "k": 5, "n": 4}),
    "attention": ("bqhd,bkhd,bhqk", {"b": 2, "q": 11, "k": 21, "h": 3, "d": 16}),
    "two_depths": ("amkb,bkn,nam", {"a": 3, "m": 10, "k": 7, "b": 5, "n": 20}),
}


def _conv(
    rank: int = 2,
    stride: int = 1,
    padding: tuple[int, int] = (0, 0),
    dilation: int = 1,
    spread: int = 1,
    groups: int = 1,
) -> Conv:
    return Conv((stride,) * rank, (padding,) * rank, (dilation,) * rank, (spread,) * rank, groups)


_SAME = (1, 1)
_CONVOLUTIONS: dict[str, tuple[Conv, Shape, Shape]] = {
    "valid": (_conv(), (2, 9, 8, 5), (3, 2, 5, 19)),
    "3x3": (_conv(padding=_SAME), (3, 13, 10, 32), (3, 3, 32, 48)),
    "3x3_large": (_conv(padding=_SAME), (4, 29, 30, 67), (3, 3, 67, 70)),
    "pointwise": (_conv(), (2, 7, 7, 24), (1, 1, 24, 33)),
    "pointwise_strided": (_conv(stride=2), (2, 8, 7, 16), (1, 1, 16, 32)),
    "one_channel": (_conv(), (5, 12, 12, 1), (3, 3, 1, 32)),
    "stem": (_conv(stride=2, padding=(2, 3)), (2, 20, 21, 3), (7, 7, 3, 17)),
    "one_filter": (_conv(padding=_SAME), (2, 6, 19, 9), (3, 3, 9, 1)),
    "dilated": (_conv(dilation=2, padding=(2, 2)), (1, 9, 11, 6), (3, 3, 6, 8)),
    "transposed": (_conv(spread=2, padding=(2, 1)), (2, 5, 6, 7), (3, 3, 7, 18)),
    "cropped": (_conv(padding=(-1, -2)), (2, 9, 10, 4), (2, 3, 4, 5)),
    "grouped": (_conv(padding=_SAME, groups=3), (2, 6, 7, 12), (3, 3, 4, 15)),
    "depthwise": (_conv(padding=_SAME, groups=35), (2, 9, 10, 35), (3, 3, 1, 35)),
    "depthwise_strided": (_conv(stride=2, padding=(1, 2), groups=8), (2, 11, 9, 8), (5, 5, 1, 16)),
    "depthwise_7x7": (_conv(padding=(3, 3), groups=43), (2, 9, 15, 43), (7, 7, 1, 43)),
    "causal_1d": (_conv(1, padding=(8, 0), dilation=4), (3, 37, 6), (3, 6, 20)),
    "3d": (_conv(3, stride=2, padding=(0, 1)), (2, 5, 6, 7, 3), (2, 3, 2, 3, 9)),
    "everything": (Conv((2, 3), ((3, -1), (0, 4)), (1, 2), (3, 2), 2), (2, 5, 6, 4), (3, 2, 2, 6)),
    "window_too_large": (_conv(), (2, 2, 5, 3), (3, 3, 3, 4)),
}


def _product(equation: str, extents: dict[str, int], inputs: Inputs) -> list[Node]:
    op = Dot(*equation.split(","))
    left, right = (tuple([extents[label] for label in term]) for term in (op.left, op.right))
    return inputs.with_gradients(op(inputs.whole(left), inputs.whole(right)))


def _convolution(op: Conv, x: Shape, kernel: Shape, inputs: Inputs) -> list[Node]:
    return inputs.with_gradients(op(inputs.normal(x), inputs.normal(kernel)))


def _of_dtype(dtype: DType, inputs: Inputs) -> list[Node]:
    values = inputs.normal if dtypes.is_float(dtype) else inputs.awkward
    product = _MATMUL(values((9, 301), dtype), values((301, 21), dtype))
    return [product, _conv(padding=_SAME)(values((1, 5, 4, 3), dtype), values((3, 3, 3, 6), dtype))]


def _dense_layers(inputs: Inputs) -> list[Node]:
    x = inputs.normal((37, 20))
    hidden = ops.Relu()(_MATMUL(x, inputs.normal((20, 70), scale=0.2)) + inputs.normal((70,)))
    return inputs.with_gradients(
        ops.Tanh()(_MATMUL(hidden, inputs.normal((70, 20), scale=0.1)) + x)
    )


def _deep_weights(inputs: Inputs) -> list[Node]:
    x, weights = inputs.whole((40, 1003)), inputs.fix(inputs.whole((1003, 150)))
    return [_MATMUL(x, weights) + inputs.whole((40, 150))]


def _epilogues(inputs: Inputs) -> list[Node]:
    product = _MATMUL(inputs.whole((35, 600)), inputs.whole((600, 35)))
    scaled = product * inputs.normal((35, 1))
    both = product + views.transpose(product, (1, 0))
    return [scaled, product > 0, cast(product, "int32"), both, ops.Reduce("sum", (0,))(scaled)]


def _viewed_operands(inputs: Inputs) -> list[Node]:
    x = inputs.whole((40, 41))
    return [
        _MATMUL(ops.Slice((39, 1), (13, 20), (-3, 2))(x), views.box(x, (3, 5), (20, 33))),
        _MATMUL(views.broadcast(inputs.whole((40,)), (9, 40)), views.reverse(x, [1])),
        Dot("mk", "nk", "mn")(x, x),
        _MATMUL(views.full((3, 40), 2, "float32"), ops.Abs()(x)),
    ]


def _not_finite(inputs: Inputs) -> list[Node]:
    """One bad element spoils its own row or column, and no other."""
    left, right = inputs.random.normal(size=(2, 19, 19))
    left[18, 18], left[0, 0], right[3, 18] = np.nan, np.inf, np.nan
    return [_MATMUL(inputs.of(left), inputs.of(right))]


def _channels_first(inputs: Inputs) -> list[Node]:
    x = views.transpose(inputs.normal((2, 5, 9, 8)), (0, 2, 3, 1))
    y = _conv(padding=_SAME)(x, inputs.normal((3, 3, 5, 18))) + inputs.normal((18,))
    return inputs.with_gradients(views.transpose(ops.Relu()(y), (0, 3, 1, 2)))


def cases() -> Iterator[Case]:
    for name, product in _PRODUCTS.items():
        yield Case(f"dot/{name}", partial(_product, *product), quick=name == "over_tiles")
    yield Case("dot/dense_layers", _dense_layers, quick=True)
    yield Case("dot/deep_weights", _deep_weights, quick=True)
    yield Case("dot/epilogues", _epilogues)
    yield Case("dot/viewed_operands", _viewed_operands)
    yield Case("dot/not_finite", _not_finite, quick=True)
    for name, convolution in _CONVOLUTIONS.items():
        quick = name in ("3x3", "depthwise", "depthwise_7x7")
        yield Case(f"conv/{name}", partial(_convolution, *convolution), quick=quick)
    yield Case("conv/channels_first", _channels_first)
    for dtype in NUMBERS:
        yield Case(f"contract/{dtype}", partial(_of_dtype, dtype), dtype)
