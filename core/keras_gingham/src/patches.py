"""Questions that Keras answers wrongly or slowly for an outside backend."""

from __future__ import annotations

import sys
from typing import Any

from keras.src.backend import config
from keras.src.backend.common import standardization
from keras.src.utils import jax_utils
from keras.src.utils.module_utils import LazyModule

from gingham import dtypes
from gingham.tensor import Tensor


def _x64_mode() -> str:
    """Keras holds outside backends to "off", which makes floatx="float64" compute in float32."""
    return "explicit_x64" if config.floatx() == "float64" else "off"


def _is_traced(x: Any = None) -> bool:
    """AugMix asks before it reads a value. With no `x`, Keras asks whether state would be lost."""
    return isinstance(x, Tensor) and x.traced_by is not None


class _IfImported(LazyModule):
    """Keras imports TensorFlow, which takes seconds, to ask whether a list is a TensorShape."""

    @property
    def available(self) -> bool:
        return self.name in sys.modules and super().available


def apply_to_keras() -> None:
    standardization.tf = _IfImported("tensorflow")
    config.x64_mode = _x64_mode
    jax_utils.is_in_jax_tracing_scope = _is_traced
    dtypes.follow_default_float(config.floatx)
