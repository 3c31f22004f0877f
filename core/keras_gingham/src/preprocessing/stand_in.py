"""What the layers' modules get for `tf`, so that Keras's own constructors run without it.

Any name that is not defined here imports TensorFlow, as Keras's `call` does for its tensors.
"""

import contextlib
import os
import sys
from collections import Counter
from types import SimpleNamespace
from typing import Any

import numpy as np
from keras.src.utils.backend_utils import in_tf_graph
from keras.src.utils.module_utils import LazyModule


class Tally:
    """How often each token was seen. Keras would search a bare dict for variables to track."""

    def __init__(self, **dtypes: Any) -> None:
        self.counts: Counter[Any] = Counter()


class Held:
    """An array with the methods of a `tf.Variable` that Keras uses."""

    def __init__(self, value: Any, dtype: str | None = None, trainable: bool = False) -> None:
        self._array = np.array(value, dtype)

    def assign(self, value: Any) -> None:
        self._array = np.array(value, self._array.dtype)

    def value(self) -> np.ndarray:
        return self._array

    numpy = value

    def __getitem__(self, index: Any) -> Any:
        return self._array[index]


class NotNeeded(LazyModule):
    available = True


class Bookkeeping(NotNeeded):
    Variable = Held
    init_scope = contextlib.nullcontext
    io = SimpleNamespace(gfile=SimpleNamespace(exists=os.path.exists))
    lookup = SimpleNamespace(experimental=SimpleNamespace(MutableHashTable=Tally))

    def as_dtype(self, dtype: Any) -> Any:
        name = getattr(dtype, "name", dtype)
        highest = np.iinfo(name).max if "int" in name else None
        return SimpleNamespace(name=name, is_integer=highest is not None, max=highest)

    def convert_to_tensor(self, value: Any, dtype: str) -> np.ndarray:
        return np.array(value, object if dtype == "string" else dtype)

    def executing_eagerly(self) -> bool:
        return not in_tf_graph()

    def is_tensor(self, value: Any) -> bool:
        return is_tensorflows(value)


def is_tensorflows(value: Any) -> bool:
    """Return whether `value` is a tensor of TensorFlow's: dense, ragged or sparse."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(
        value, tf.Tensor | tf.Variable | tf.RaggedTensor | tf.SparseTensor
    )


def needs_tensorflow(*inputs: Any) -> bool:
    """Return whether a call must be left to Keras's own code, as one inside `tf.data` must."""
    return in_tf_graph() or any(map(is_tensorflows, inputs))
