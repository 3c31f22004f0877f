"""gingham as a Keras 3 backend. Keras loads `keras_gingham.src`; only `stream` is public."""

import importlib
from typing import Any

import keras  # `src` can only be loaded by Keras, while Keras itself is loading.

__all__ = ["stream"]


def __getattr__(name: str) -> Any:
    if name != "stream":
        raise AttributeError(f"module 'keras_gingham' has no attribute {name!r}")
    if (backend := keras.backend.backend()) != "gingham":
        raise ImportError(
            f"keras_gingham.stream needs Keras on gingham, and it is on {backend!r}. Start the "
            "script with `gingham run`, or call gingham.install_backend() before importing Keras."
        )
    return importlib.import_module("keras_gingham.src.hub.streaming").stream
