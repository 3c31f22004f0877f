"""Attention as two products. Where the scores are many, only a piece of them exists at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gingham import ops
from gingham.devices import current_device
from gingham.errors import ShapeError
from gingham.tensor import Tensor, apply, arithmetic, control
from keras_gingham.src.ops import numpy
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.nn.activations import softmax
from keras_gingham.src.ops.nn.precision import widened

# Finite, so that a row with nothing to attend to gives no NaN, and with room to subtract from.
_HIDDEN = -0.7 * float(np.finfo("float32").max)

# Scores in a piece: what a CPU's caches hold, and what takes a GPU far longer than its launches.
_PIECE = {"cpu": 2**19, "gpu": 2**25}
_PIECES_KEPT = 8  # Up to so many, keeping the scores for the gradient beats computing them again.
_MOST_BANDS, _BAND_ROWS = 8, 128  # Each band has kernels of its own, which take time to compile.

_Operands = dict[str, Tensor]
"""Query, key and value are `(batch, time, key heads, heads for each, depth)`. A bias or a mask has
the queries' time, and the keys' time last. An axis of extent 1 is broadcast."""


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: None = None,
) -> Tensor:
    """Operands are `(batch, time, heads, depth)`. Several query heads may share a key head.

    `flash_attention` names a kernel of other backends and does not change the result. Keras
    refuses `attn_logits_soft_cap` before this is called.
    """
    query, key, value = arithmetic.unify(query, key, value, floating=True)
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ShapeError(f"`dot_product_attention` only supports 4D inputs, but got {shapes}.")
    (batch, targets, heads, depth), (_, sources, key_heads, _) = query.shape, key.shape
    if not key_heads or heads % key_heads:
        raise ShapeError(f"The key's heads must divide the query's, but got {shapes}.")

    def grouped(x: Tensor) -> Tensor:
        groups = 1 if x.shape[2] == 1 else key_heads
        return x.reshape(*x.shape[:2], groups, x.shape[2] // groups, x.shape[3])

    operands = {"query": grouped(query), "key": grouped(key), "value": grouped(value)}
    full, wide = (batch, heads, targets, sources), widened(query).dtype
    for name, given, dtype in (("bias", bias, wide), ("mask", mask, None)):
        if given is not None:
            operands[name] = grouped(_like_scores(name, convert_to_tensor(given, dtype), full))
    factor = convert_to_tensor(1 / math.sqrt(depth) if scale is None else scale, wide)
    attend = partial(_attend, scale=factor, is_causal=is_causal)

    scores, piece = math.prod(full), _PIECE.get(current_device().traits.kind, _PIECE["gpu"])
    # A row that a mask hides whole attends to every key, later ones too.
    skips = is_causal and mask is None and bias is None
    bands = 1
    if scores >= 4 * piece and (skips or targets * sources > piece):
        bands = max(1, min(_MOST_BANDS, targets // _BAND_ROWS))
    if scores > _PIECES_KEPT * piece:
        in_bands = partial(_in_bands, control.remat(attend), bands, skips)
        mixed = _in_turns(in_bands, operands, scores / bands / piece, (0, 2))
    else:
        mixed = _in_bands(attend, bands, skips, operands)
    return mixed.reshape(batch, targets, heads, value.shape[-1])


def _like_scores(name: str, x: Tensor, full: tuple[int, ...]) -> Tensor:
    """Return a bias or a mask with four axes, the queries' time before the heads."""
    shape = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(n not in (1, wanted) for n, wanted in zip(shape, full, strict=True)):
        raise ShapeError(
            f"The {name} of `dot_product_attention` must broadcast to (batch, heads, queries, "
            f"keys), which is {full}, but has the shape {x.shape}."
        )
    return numpy.swapaxes(x.reshape(shape), 1, 2)


def _attend(operands: _Operands, first_row: int, scale: Tensor, is_causal: bool) -> Tensor:
    query, key, value = (
        operands["query"],
        operands["key"][:, :, :, 0],
        operands["value"][:, :, :, 0],
    )
    logits = apply(ops.Dot("btkgd", "bskd", "bkgts"), widened(query), widened(key)) * scale
    if "bias" in operands:
        logits = logits + numpy.moveaxis(operands["bias"], 1, 3)
    if "mask" in operands:
        logits = arithmetic.where(numpy.moveaxis(operands["mask"], 1, 3), logits, _HIDDEN)
    if is_causal:
        rows = apply(ops.Iota(query.shape[1]))[:, None] + first_row
        logits = arithmetic.where(apply(ops.Iota(key.shape[1])) <= rows, logits, _HIDDEN)
    return apply(ops.Dot("bkgts", "bskd", "btkgd"), softmax(logits).astype(value.dtype), value)


def _in_bands(
    attend: Callable[[_Operands, int], Tensor], bands: int, skips: bool, operands: _Operands
) -> Tensor:
    """Take the queries a band at a time. If it `skips`, a band never reads the keys after it."""
    if bands == 1:
        return attend(operands, 0)
    targets, results = operands["query"].shape[1], []
    rows = 16 * math.ceil(targets / bands / 16)  # Whole vectors of keys.
    for first in range(0, targets, rows):
        keys = slice(first + rows if skips else None)
        band = {
            name: x[:, keys if name in ("key", "value") else slice(first, first + rows)]
            for name, x in operands.items()
            if x.shape[1] > 1
        }
        results.append(attend(operands | band, first))
    return numpy.concatenate(results, 1)


def _in_turns(
    attend: Callable[[_Operands], Tensor], operands: _Operands, pieces: float, axes: tuple[int, ...]
) -> Tensor:
    """Loop over some axes, in about as many turns as there are `pieces`."""
    if not axes or pieces <= 1:
        return attend(operands)
    axis, shape = axes[0], operands["query"].shape
    extent = shape[axis]
    turns = next(n for n in range(min(math.ceil(pieces), extent), extent + 1) if extent % n == 0)
    if turns == 1:
        return _in_turns(attend, operands, pieces, axes[1:])

    def cut(x: Tensor) -> Tensor:
        parts = x.reshape(*x.shape[:axis], turns, extent // turns, *x.shape[axis + 1 :])
        return numpy.moveaxis(parts, axis, 0)

    def turn(nothing: tuple[()], slices: _Operands) -> tuple[tuple[()], Tensor]:
        # Hidden, or the loop would make the products of all its turns at once beforehand.
        hidden = dict(zip(slices, apply(ops.Barrier(), *slices.values()), strict=True))
        return nothing, _in_turns(attend, operands | hidden, pieces / turns, axes[1:])

    sequences = {name: cut(x) for name, x in operands.items() if x.shape[axis] > 1}
    results = numpy.moveaxis(control.scan(turn, (), sequences)[1], 0, axis)
    return results.reshape(*shape[:-1], results.shape[-1])
