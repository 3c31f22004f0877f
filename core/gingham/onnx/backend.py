"""The standard `onnx.backend` interface. Pass this module wherever a backend is wanted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from gingham.core.feeds import FeedError
from gingham.errors import OnnxError
from gingham.onnx.model import Model, load
from gingham.onnx.support import NEWEST_OPSET

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [each.name for each in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are a dict, a list in the graph's order, or the one array."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [each.name for each in self.model.inputs]
            if len(listed) != len(names):
                raise FeedError(f"The model takes {names}, but was given {len(listed)} input(s).")
            inputs = dict(zip(names, listed, strict=True))
        return self._outputs(*self.model.run(inputs))


class Backend(base.Backend):
    """The interface names only CPU and CUDA. "CPU" stands for gingham's current device."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except OnnxError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if not cls.supports_device(device):
            raise OnnxError(f"Pass 'CPU', not {device!r}, and choose the device with gingham.use.")
        return Prepared(load(model))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = list(filter(None, node.input))
        feed = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        types = {
            name: helper.np_dtype_to_tensor_dtype(np.asarray(feed[name]).dtype) for name in names
        }
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_tensor_value_info(name, type_, None) for name, type_ in types.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        opset = helper.make_opsetid("", kwargs.get("opset_version", newest))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device).run(feed)


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
