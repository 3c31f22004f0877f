"""The arguments that convolutions, pools and patches share."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from keras.src.backend.common import standardize_data_format

from gingham.core.extents import as_index
from gingham.errors import ShapeError
from gingham.library.windows import Padding, same_padding
from gingham.tensor import Tensor


def spatial_axes(x: Tensor, data_format: str | None) -> range:
    if x.ndim < 3:
        raise ShapeError(
            "The input needs a batch axis, a channel axis and at least one more, "
            f"but has the shape {x.shape}."
        )
    first = 1 if standardize_data_format(data_format) == "channels_last" else 2
    return range(first, first + x.ndim - 2)


def per_axis(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """Return a setting that is given as one number, or one for each spatial axis."""
    values = [value] * rank if isinstance(value, numbers.Integral) else list(value)
    if len(values) != rank:
        raise ShapeError(f"`{name}` must be one integer or {rank} of them, but is {value}.")
    return tuple(map(as_index, values))


def padding_for(
    padding: str, space: Sequence[int], reaches: Sequence[int], strides: Sequence[int]
) -> Padding:
    """Return what goes before and after each axis, for windows that span `reaches`."""
    if str(padding).lower() not in ("same", "valid"):
        raise ValueError(f"Invalid padding '{padding}', must be 'same' or 'valid'.")
    if min(strides) < 1:
        raise ShapeError(f"Strides must be positive, but are {tuple(strides)}.")
    if padding.lower() == "valid":
        return ((0, 0),) * len(space)
    return same_padding(space, reaches, strides)
