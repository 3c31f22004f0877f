"""ONNX's element types, and the dtypes that hold them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.core.extents import is_open
from gingham.core.ops import Spec
from gingham.tensor import Tensor, as_tensor
from gingham.tensor.storage import Storage

ELEMENT_TYPES: dict[DType, int] = {
    name: helper.np_dtype_to_tensor_dtype(dtypes.numpy_dtype(name)) for name in dtypes.ALL
}
_NARROW = {"INT4": (-8, 7), "UINT4": (0, 15), "INT2": (-2, 1), "UINT2": (0, 3)}
NARROW_RANGES = {
    number: _NARROW[name] for name, number in TensorProto.DataType.items() if name in _NARROW
}
"""The least and the greatest value of each integer type of under eight bits. A byte holds each."""
DTYPES: dict[int, DType] = {number: name for name, number in ELEMENT_TYPES.items()} | {
    number: "int8" if least else "uint8" for number, (least, _) in NARROW_RANGES.items()
}


def constant(array: np.ndarray) -> Tensor:
    """Return a tensor that takes the array over, in its own dtype."""
    return Tensor(Storage.of_array(np.asarray(array)))


def of_numbers(numbers: Sequence[Any], spec: Spec) -> Tensor:
    """Return a tensor of some numbers, among which may be open extents."""
    if is_open(numbers):
        return as_tensor(np.array(numbers, object).reshape(spec.shape), spec.dtype)
    return constant(np.array(numbers, dtypes.numpy_dtype(spec.dtype)).reshape(spec.shape))
