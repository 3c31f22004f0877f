"""ONNX models in and out, with no need of Keras. Only the names in `__all__` are public."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    from gingham.errors import MissingExtraError

    raise MissingExtraError("ONNX needs the onnx package. Run `pip install onnx`.") from error

from gingham.errors import OnnxError
from gingham.onnx import backend
from gingham.onnx.model import Model, load
from gingham.onnx.session import (
    ExecutionMode,
    GraphOptimizationLevel,
    InferenceSession,
    SessionOptions,
    get_available_providers,
)

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "Model",
    "OnnxError",
    "SessionOptions",
    "backend",
    "get_available_providers",
    "load",
]
