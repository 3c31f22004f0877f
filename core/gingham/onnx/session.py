"""ONNX Runtime's interface, so that its programs move by `import gingham.onnx as onnxruntime`."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import onnx

from gingham.onnx.elements import ELEMENT_TYPES
from gingham.onnx.model import load
from gingham.onnx.structure import Declared, Metadata

_PROVIDER = "CPUExecutionProvider"  # The name that every program accepts.

GraphOptimizationLevel = enum.IntEnum(
    "GraphOptimizationLevel",
    {"ORT_DISABLE_ALL": 0, "ORT_ENABLE_BASIC": 1, "ORT_ENABLE_EXTENDED": 2, "ORT_ENABLE_ALL": 99},
)
ExecutionMode = enum.IntEnum("ExecutionMode", {"ORT_SEQUENTIAL": 0, "ORT_PARALLEL": 1})


class SessionOptions(SimpleNamespace):
    """It takes any setting, and none has an effect. gingham's own choose the device and threads."""

    def add_session_config_entry(self, key: str, value: str) -> None:
        pass


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, declared: Declared) -> NodeArg:
        number = declared.narrow or ELEMENT_TYPES.get(declared.dtype or "", 0)
        text = f"tensor({onnx.TensorProto.DataType.Name(number).lower()})"
        text = f"seq({text})" if declared.kind == "sequence" else text
        shape = declared.shape if declared.kind == "tensor" else None
        text = f"optional({text})" if declared.is_optional else text
        return cls(declared.name, text, list(shape or ()))


class InferenceSession:
    """It runs on gingham's current device, whatever the options and the providers."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        self.model = load(path_or_bytes)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        return self.model.run(input_feed, list(output_names or ()))

    def get_inputs(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self.model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self.model.outputs))

    def get_modelmeta(self) -> Metadata:
        return self.model.metadata

    def get_providers(self) -> list[str]:
        return get_available_providers()


def get_available_providers() -> list[str]:
    return [_PROVIDER]
