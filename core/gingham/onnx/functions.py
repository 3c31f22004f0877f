"""Ops that the standard defines as functions of other ops, taken from the onnx package."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from gingham.errors import OnnxError
from gingham.onnx.elements import ELEMENT_TYPES
from gingham.onnx.reading import Reader
from gingham.onnx.structure import Call, Value, needed_for
from gingham.tensor import Tensor


def expand(call: Call, operands: Sequence[Value]) -> list[Call]:
    """Return the definition of a call, for its attributes and the types of its operands."""
    node = helper.make_node(call.op, call.inputs, call.outputs, **call.attributes)
    schema: Any = onnx.defs.get_schema(call.op, call.opset)
    if schema.has_function:
        encoded = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    elif schema.has_context_dependent_function:
        encoded = schema.get_context_dependent_function_with_opset_version(
            min(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [_type_of(operand).SerializeToString() for operand in operands],
        )
    else:
        encoded = b""
    if not encoded:
        raise OnnxError(f"Opset {call.opset} does not define {call} for these operands.")
    proto = onnx.FunctionProto.FromString(encoded)
    defaults = [each.default_value for each in schema.attributes.values()]
    proto.attribute_proto.extend(each for each in defaults if each.type)
    calls = needed_for(call.outputs, Reader({}, None, {}).function(proto).applied(call))
    return [replace(inner, name=call.name) for inner in calls]


def _type_of(operand: Value) -> onnx.TypeProto:
    if not isinstance(operand, Tensor):
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(ELEMENT_TYPES[operand.dtype], operand.shape)
