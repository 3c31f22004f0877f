"""Ids as one-hot, multi-hot or counted vectors. A negative id adds nothing."""

import math
from typing import Any

import numpy as np
from keras.src.utils.numerical_utils import encode_categorical_inputs

from gingham.core import dtypes
from gingham.tensor import Tensor


def encode(ids: np.ndarray | Tensor, mode: str, depth: int, dtype: str) -> Any:
    """Return the vectors, shaped as Keras shapes them."""
    if isinstance(ids, Tensor):
        return encode_categorical_inputs(ids, mode, depth, dtype)
    ids = np.atleast_1d(ids)
    if mode == "one_hot":
        ids = ids if ids.ndim > 1 and ids.shape[-1] == 1 else ids[..., None]
    elif ids.ndim > 2:  # Keras sums over the second axis, however many there are.
        ids = np.moveaxis(ids, 1, -1)
    lengths = np.full(math.prod(ids.shape[:-1]), ids.shape[-1])
    return encode_rows(ids.ravel(), lengths, mode, depth, dtype).reshape(*ids.shape[:-1], depth)


def encode_rows(
    ids: np.ndarray, lengths: np.ndarray, mode: str, depth: int, dtype: str
) -> np.ndarray:
    """Return a vector for each row. `ids` holds the rows one after another."""
    places = np.repeat(np.arange(len(lengths)) * depth, lengths) + ids
    places = places[ids >= 0]
    vectors = np.zeros(len(lengths) * depth, dtypes.numpy_dtype(dtype))
    if mode == "count":
        places, counts = np.unique(places, return_counts=True)
        vectors[places] = counts
    else:
        vectors[places] = 1
    return vectors.reshape(len(lengths), depth)
