"""Find attention that is spelled as a product, a softmax and a product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from gingham.core import dtypes
from gingham.core.ops import elementwise, views
from gingham.core.ops.composites.attention import Attention, Operands
from gingham.core.ops.composites.rows import Softmax
from gingham.core.ops.contraction import Dot
from gingham.core.ops.elementwise import cast
from gingham.core.ops.node import Node
from gingham.core.ops.random import RandomBits
from gingham.core.ops.reductions import accumulator
from gingham.library.recognisers.attending import attend
from gingham.library.recognisers.masks import constant_of, is_mark

_HIDING = -9000  # The mildest score in use for a hidden key is -1e4, which half floats round up.
_SINGLE = ("float32", *dtypes.HALVES)  # Casts among these only round what attention keeps wider.
_LONGEST_CHAIN = 12  # Ops between the first product and the softmax. It keeps a failure short.


@dataclass(frozen=True)
class _Weights:
    """What is done to a softmax: some weights are zeroed by masks, and some dropped."""

    softmax: Node
    masks: tuple[Node, ...] = ()
    dropout: float = 0.0
    seed: tuple[Node, ...] = ()


@dataclass(frozen=True)
class _Scores:
    """`soft cap(scale * product) + sum of factor * bias`, and very low where a mask fails."""

    product: Node
    scale: float = 1.0
    soft_cap: float = 0.0
    biases: tuple[tuple[float, Node], ...] = ()
    masks: tuple[Node, ...] = ()
    low: float | None = None  # One value for all masks, or some hidden keys would outweigh others.


def spelled_attention(node: Node) -> Node | None:
    """Return the same as the product `node`, by way of `Attention`, if that is what it computes."""
    for side in (0, 1):
        weights = _weights(node.inputs[side])
        scores = weights and _scores(weights.softmax.inputs[0])
        if (
            weights
            and scores
            and weights.softmax.size
            and node.size
            and scores.product.inputs[0].size
        ):
            return _attention(node, side, weights, scores)
    return None


def _is_rounding(x: Node) -> bool:
    return isinstance(x.op, elementwise.Cast) and {x.dtype, x.inputs[0].dtype} <= {*_SINGLE}


def _number(x: Node) -> float:
    """Return the constant that fills a node, or NaN, which passes no test."""
    value = constant_of(x)
    return math.nan if value is None else float(value)


def _weights(x: Node) -> _Weights | None:
    found, shape = _Weights(x), x.shape
    while x.shape == shape:
        if isinstance(x.op, Softmax):
            return replace(found, softmax=x)
        if _is_rounding(x):
            x = x.inputs[0]
        elif not isinstance(x.op, elementwise.Select) or _number(x.inputs[2]) != 0:
            break
        elif not found.dropout and (dropout := _dropout(*x.inputs[:2])):
            found, x = replace(found, dropout=dropout[0], seed=dropout[1]), x.inputs[1].inputs[0]
        else:
            found, x = replace(found, masks=(*found.masks, x.inputs[0])), x.inputs[1]
    return None


def _dropout(kept: Node, scaled: Node) -> tuple[float, tuple[Node, ...]] | None:
    """Return the rate and the seed, if `kept` and `scaled` are as `Attention` would make them."""
    if not isinstance(kept.op, elementwise.LessEqual) or kept.shape != scaled.shape:
        return None
    rate, bits = _number(kept.inputs[0]) / 2**32, kept.inputs[1]
    bits = bits.inputs[0] if isinstance(bits.op, views.Reshape) else bits
    if not (isinstance(bits.op, RandomBits) and isinstance(scaled.op, elementwise.Multiply)):
        return None
    low, high, counter, purpose = bits.inputs
    counts = isinstance(counter.op, elementwise.Cast) and counter.inputs[0].op == views.Iota(
        kept.size
    )
    rounding = float(ml_dtypes.finfo(dtypes.numpy_dtype(scaled.dtype)).eps) + 2**-31 / (1 - rate)
    restores = abs(_number(scaled.inputs[1]) * (1 - rate) - 1) <= rounding
    is_usual = counts and restores and low.size == high.size == 1 and _number(purpose) == 0
    return (rate, (low, high)) if is_usual and rate > 0 else None


def _scores(x: Node, depth: int = _LONGEST_CHAIN) -> _Scores | None:
    op, inputs = x.op, x.inputs
    if isinstance(op, Dot):
        return _Scores(x)
    if not depth or is_mark(x):
        return None

    def inner(index: int) -> _Scores | None:
        return _scores(inputs[index], depth - 1) if inputs[index].shape == x.shape else None

    if _is_rounding(x):
        if (found := inner(0)) and found.low is not None:  # float16 makes -1e9 minus infinity.
            return replace(found, low=float(dtypes.convert(np.asarray(found.low), x.dtype)))
        return found
    if isinstance(op, elementwise.Tanh) and (found := inner(0)):
        return (
            replace(found, soft_cap=1.0) if found == _Scores(found.product, found.scale) else None
        )
    if isinstance(op, elementwise.Select):
        for seen, hidden in ((1, 2), (2, 1)):
            low = _number(inputs[hidden])
            if low <= _HIDING and (found := inner(seen)) and found.low in (None, low):
                mask = inputs[0] if seen == 1 else ~inputs[0]
                return replace(found, masks=(*found.masks, mask), low=low)
    commutes = isinstance(op, elementwise.Add | elementwise.Multiply)
    for own, other in ((0, 1), (1, 0)) if commutes else ((0, 1),):
        if isinstance(op, elementwise.Add | elementwise.Subtract):
            if (found := inner(own)) and not found.masks:
                return replace(
                    found, biases=(*found.biases, (1 if commutes else -1, inputs[other]))
                )
        elif isinstance(op, elementwise.Multiply | elementwise.Divide):
            number = _number(inputs[other])
            if 0 < number < math.inf and (found := inner(own)) and not found.masks:
                factor = number if commutes else 1 / number
                biases = tuple([(weight * factor, bias) for weight, bias in found.biases])
                return _Scores(found.product, found.scale * factor, found.soft_cap * factor, biases)
    return None


def _attention(node: Node, side: int, weights: _Weights, scores: _Scores) -> Node | None:
    """Give the axes their roles. The scores' axes are known by the labels of the first product."""
    first, last, shape = scores.product.op, node.op, scores.product.shape
    own, other = (last.left, last.right) if side == 0 else (last.right, last.left)
    if len(weights.softmax.op.axes) != 1:
        return None
    keys = first.out[weights.softmax.op.axes[0]]
    sides = [*zip(scores.product.inputs, (first.left, first.right), strict=True)]
    (key, key_labels), (query, query_labels) = sides if keys in first.left else sides[::-1]
    renamed = dict(zip(own, first.out, strict=True))
    value_labels, out = ("".join(renamed.get(c, "_") for c in each) for each in (other, last.out))
    depth = first.groups()[3]
    paired = "".join(c for c in first.out if c in key_labels and c in query_labels)
    unpaired = "".join(c for c in first.out if c not in key_labels)
    batch, groups = (paired[:-1], paired[-1:]) if len(paired) > 1 else (paired, "")
    heads, queries = groups + unpaired[:-1], unpaired[-1:]
    roles = (batch, heads, queries, keys)
    if not (
        sorted(key_labels) == sorted(paired + keys + depth)
        and keys not in paired
        and sorted(value_labels) == sorted(paired + keys + "_")
        and sorted(out) == sorted(paired + unpaired + "_")
    ):
        return None
    extents = dict(zip(first.out, shape, strict=True)) | {"_": node.shape[out.index("_")]}
    in_order = [c for c in first.out if extents[c] != 1] == [
        c for c in "".join(roles) if extents[c] != 1
    ]

    def like_scores(x: Node) -> Node:
        x = views.reshape(x, (*[1] * (len(shape) - x.rank), *x.shape))
        varying = {c for c, extent in zip(first.out, x.shape, strict=True) if extent != 1}
        spread = "".join(role for role in roles if varying.intersection(role))
        whole = views.broadcast(x, [extents[c] if c in spread else 1 for c in first.out])
        return _arranged(whole, first.out, roles)

    masks = list(map(like_scores, scores.masks))
    zeroes_hidden = bool(weights.masks)
    if zeroes_hidden and {*weights.masks} != {*scores.masks}:
        return None
    fill = -math.inf if scores.low is None else scores.low
    if weights.dropout and not (in_order and (zeroes_hidden or fill == -math.inf)):
        return None

    query, key, value = _in_one_dtype(query, key, node.inputs[1 - side])
    wide = accumulator(query.dtype)
    biases = [like_scores(cast(bias, wide) * factor) for factor, bias in scores.biases]
    given = Operands(
        _arranged(query, query_labels, (batch, queries, heads, depth)),
        _arranged(key, key_labels, (batch, keys, groups, depth)),
        _arranged(value, value_labels, (batch, keys, groups, "_")),
        bias=sum(biases[1:], biases[0]) if biases else None,
    )
    if weights.dropout:
        words = [views.reshape(word, [1]) for word in weights.seed]
        given = given._replace(seed=views.concatenate(words, 0))
    op = Attention(scores.scale, dropout=weights.dropout, soft_cap=scores.soft_cap)
    output = attend(op, given, masks, fill, zeroes_hidden)
    labels = batch + queries + heads + "_"
    output = views.reshape(output, [extents[label] for label in labels])
    return cast(views.transpose(output, [labels.index(label) for label in out]), node.dtype)


def _arranged(x: Node, labels: str, roles: Sequence[str]) -> Node:
    """Return `x` with an axis for each role, made of the axes whose labels it lists."""
    shape = [math.prod(x.shape[labels.index(label)] for label in role) for role in roles]
    return views.reshape(views.transpose(x, [*map(labels.index, "".join(roles))]), shape)


def _in_one_dtype(query: Node, key: Node, value: Node) -> list[Node]:
    """Queries and keys that were widened for their product need not be: `Attention` does that."""
    narrow = [x.inputs[0] if _is_rounding(x) and x.dtype == "float32" else x for x in (query, key)]
    if all(x.dtype == value.dtype for x in narrow):
        return [*narrow, value]
    return [cast(x, dtypes.promote(query.dtype, value.dtype)) for x in (query, key, value)]
