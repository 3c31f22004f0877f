"""Give the memory of the float weights back, once a model is quantized."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
from collections.abc import Callable
from typing import Any

from gingham.tensor.tensor import flush
from keras_gingham.src.hub.decoder import drop_decoders
from keras_gingham.src.hub.standin import shadowed
from keras_gingham.src.internals import inside


def quantize(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    drop_decoders(model)
    with contextlib.ExitStack() as stack:
        # Keras would stop halfway at one that has not run, though it has nothing to quantize.
        for layer in inside(model).flatten_layers(include_self=False):
            if not layer.built and type(layer).__module__.startswith("keras_hub."):
                stack.enter_context(shadowed(layer, "built", True))
        report = original(model, *args, **kwargs)
    flush()  # Codes that are still to be computed hold their floats.
    gc.collect()
    # glibc keeps freed memory that lies between blocks in use, as the floats do between the codes.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return report
