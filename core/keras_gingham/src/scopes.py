"""`keras.name_scope` and `keras.device`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from keras.src.backend.common.name_scope import name_scope as keras_name_scope

from gingham.core import dtypes
from gingham.core.devices import Device, using
from gingham.core.ops.node import ORIGIN
from gingham.tensor import flush, is_tracing
from keras_gingham.src.distribution_lib import device_named


class name_scope(keras_name_scope):
    """Also labels the nodes made inside it, so that reports and errors can name the layer.

    A layer is built and called inside its own, so that is where a float64 one narrows nothing.
    """

    def __enter__(self) -> name_scope:
        super().__enter__()
        path = ORIGIN.get()
        if self._pop_on_exit:
            path = f"{path}/{self.name}" if path else self.name
        self._origin_token = ORIGIN.set(path)
        dtype = getattr(self.caller, "compute_dtype", None)
        self._width = dtypes.computing_in(dtype) if dtype else contextlib.nullcontext()
        self._width.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._width.__exit__(None, None, None)
        ORIGIN.reset(self._origin_token)
        super().__exit__(*exception)


@contextlib.contextmanager
def device_scope(device: str | Device) -> Iterator[None]:
    """Run a block on a device. A step that is being compiled stays whole, on its own device."""
    if not isinstance(device, str | Device):
        raise ValueError(
            f"Invalid value for argument `device_name`: {device!r}. "
            "Expected a string such as 'cpu:0', 'gpu:0' or 'opencl:1'."
        )
    chosen = device_named(device) if isinstance(device, str) else device
    if is_tracing():
        yield
        return
    flush()  # Work that was put off runs on the device that it was written for.
    with using(chosen):
        yield
        flush()
