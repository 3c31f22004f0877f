"""Give the memory of the float weights back, once a model is quantized."""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Callable
from typing import Any

from gingham.tensor.tensor import flush
from keras_gingham.src.hub.decoder import drop_decoders


def quantize(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    drop_decoders(model)
    report = original(model, *args, **kwargs)
    flush()  # Codes that are still to be computed hold their floats.
    gc.collect()
    # glibc keeps freed memory that lies between blocks in use, as the floats do between the codes.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return report
