"""Ops that the standard defines as functions of other ops, taken from the onnx package."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from gingham.errors import OnnxError
from gingham.onnx.reading import ELEMENT_TYPES, Reader, opsets_of
from gingham.onnx.structure import Body, Call, Declared, Value
from gingham.tensor import Tensor


def expand(call: Call, operands: Sequence[Value]) -> Body:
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
    function = onnx.FunctionProto.FromString(encoded)
    given = {name: each.default_value for name, each in schema.attributes.items()}
    given |= {each.name: each for each in node.attribute}
    for inner in function.node:
        _bind_attributes(inner, given)

    outputs = function.output[: len(call.outputs)]
    wanted = [inner for inner, outer in zip(outputs, call.outputs, strict=True) if outer]
    calls = Reader(opsets_of(function.opset_import), None, {}).calls(function.node, wanted)
    # An output that was left out still needs a value, and the first is as good as any.
    outputs = [name if name in wanted else wanted[0] for name in outputs]
    return Body(
        tuple(Declared(name, None, None) for name in function.input),
        tuple(Declared(name, None, None) for name in outputs),
        {},
        tuple(replace(inner, name=call.name) for inner in calls),
    )


def _type_of(operand: Value) -> onnx.TypeProto:
    if not isinstance(operand, Tensor):
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(ELEMENT_TYPES[operand.dtype], operand.shape)


def _bind_attributes(node: onnx.NodeProto, given: dict[str, onnx.AttributeProto]) -> None:
    """Replace references to the function's attributes by their values."""
    for attribute in list(node.attribute):
        for inner in attribute.g.node:
            _bind_attributes(inner, given)
        if attribute.ref_attr_name and not given[attribute.ref_attr_name].type:
            node.attribute.remove(attribute)
        elif attribute.ref_attr_name:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
