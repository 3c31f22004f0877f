"""Depth Anything's resizing: bilinear, with the corners' pixels kept in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np


def interpolate(original: Any, x: Any, size: Sequence[int], data_format: str | None = None) -> Any:
    is_first = (data_format or keras.config.image_data_format()) == "channels_first"
    x = keras.ops.convert_to_tensor(x)
    resized = keras.ops.cast(x, keras.backend.result_type(x.dtype, "float32"))
    for axis, extent in enumerate(size, 2 if is_first else 1):
        places = np.linspace(0, x.shape[axis] - 1, extent)
        sides = [side(places).astype("int32") for side in (np.floor, np.ceil)]
        before, after = (keras.ops.take(resized, side, axis) for side in sides)
        share = (places - sides[0]).astype(resized.dtype).reshape(-1, *[1] * (3 - axis))
        resized = before * (1 - share) + after * share
    return keras.ops.cast(resized, x.dtype)
