"""A hand-written kernel for sorting, which NumPy's vector code does far better than a network."""

from __future__ import annotations

import numpy as np

from gingham.plugin import Device, Node, dtypes

_SIZE_BITS = 0x7FFFFFFF


def argsort(device: Device, node: Node, x: np.ndarray) -> np.ndarray:
    """NumPy's fast sort is not stable, so each key carries its position in its low bits."""
    if x.itemsize > 4:
        return node.op.reference(x)
    if dtypes.is_float(node.inputs[0].dtype):
        x = _in_order_as_integers(x.astype("float32", copy=False))
    keys = x.astype("int64")
    keys <<= 31
    keys |= np.arange(x.shape[-1])
    keys.sort()
    return keys.astype("int32") & _SIZE_BITS


def _in_order_as_integers(x: np.ndarray) -> np.ndarray:
    """Both zeros become 0, and every NaN the largest integer."""
    bits = x.view("int32")
    sign = bits >> 31
    ranks = ((bits & _SIZE_BITS) ^ sign) - sign
    ranks[np.isnan(x)] = _SIZE_BITS
    return ranks
