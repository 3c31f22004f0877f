"""Keras 3 on whatever processor you own. Only the names in `__all__` are public."""

import importlib
from types import ModuleType

from gingham.devices import use
from gingham.errors import DeviceError, FormulaError, GinghamError, OutOfMemoryError, TracingError
from gingham.feeds import FeedError
from gingham.formulas import formula
from gingham.launch import install_backend
from gingham.profiling import profile
from gingham.tensor import Tensor, grad, jacobian, jit, jvp, value_and_grad, vjp, vmap
from gingham.tensor.callbacks import callback, print
from gingham.version import __version__ as __version__

__all__ = [
    "DeviceError",
    "FeedError",
    "FormulaError",
    "GinghamError",
    "OutOfMemoryError",
    "Tensor",
    "TracingError",
    "callback",
    "formula",
    "grad",
    "install_backend",
    "jacobian",
    "jit",
    "jvp",
    "print",
    "profile",
    "use",
    "value_and_grad",
    "vjp",
    "vmap",
]


def __getattr__(name: str) -> ModuleType:
    """`gingham.onnx` is imported on first use, since it needs an extra."""
    if name != "onnx":
        raise AttributeError(f"module 'gingham' has no attribute {name!r}")
    return importlib.import_module("gingham.onnx")
