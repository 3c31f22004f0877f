"""`keras.ops`: conversion, control flow, gradients, windows and scatters."""

from keras_gingham.src.ops.core.control import (
    associative_scan,
    cond,
    fori_loop,
    map,
    scan,
    switch,
    vectorized_map,
    while_loop,
)
from keras_gingham.src.ops.core.gradients import custom_gradient, grad, remat, stop_gradient
from keras_gingham.src.ops.core.indexing import (
    scatter,
    scatter_update,
    slice,
    slice_update,
    unstack,
)
from keras_gingham.src.ops.core.tensors import (
    cast,
    convert_to_numpy,
    convert_to_tensor,
    is_tensor,
    shape,
)

__all__ = [
    "associative_scan",
    "cast",
    "cond",
    "convert_to_numpy",
    "convert_to_tensor",
    "custom_gradient",
    "fori_loop",
    "grad",
    "is_tensor",
    "map",
    "remat",
    "scan",
    "scatter",
    "scatter_update",
    "shape",
    "slice",
    "slice_update",
    "stop_gradient",
    "switch",
    "unstack",
    "vectorized_map",
    "while_loop",
]
