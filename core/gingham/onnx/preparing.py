"""What is done to a graph once, as it is loaded, so that no trace need do it again."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from gingham.core.ops import views
from gingham.onnx.elements import NARROW_RANGES, constant
from gingham.onnx.structure import Body, Call
from gingham.tensor import Tensor

# The positions of the weights of integer products, and of their zero points.
_WEIGHTS = {
    "ConvInteger": [(1, 3)], "MatMulInteger": [(1, 3)], "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)], "DequantizeLinear": [(0, 2)], "com.microsoft.QGemm": [(3, 5)],
    "com.microsoft.DynamicQuantizeMatMul": [(1, 3)], "com.microsoft.QAttention": [(1, 7)],
    "com.microsoft.MatMulIntegerToFloat": [(1, 5)],
    "com.microsoft.DynamicQuantizeLSTM": [(1, 9), (2, 11)],
}  # fmt: skip
_WIDENING = ("Cast", "CastLike", "DequantizeLinear", "GatherBlockQuantized", "Shape", "Size")


def lay_out_weights(body: Body) -> None:
    """Change the constants, in place, to equivalents that devices read as they are."""
    uses = Counter(name for call in body.calls for name in call.inputs)
    uses.update(name for call in body.calls for inner in call.bodies for name in inner.captured)
    uses.update(each.name for each in (*body.inputs, *body.outputs))
    pairs = Counter(
        (call.inputs[weights], call.inputs[zeros])
        for call in body.calls
        for weights, zeros in _WEIGHTS.get(call.op, ())
        if zeros < len(call.inputs)
    )
    for names, count in pairs.items():  # Signed weights are what processors multiply.
        stored = [body.constants.get(name) for name in names]
        is_unsigned = all(x is not None and x.dtype == "uint8" for x in stored)
        if is_unsigned and all(uses[n] == count and n not in body.narrow for n in names):
            for name, x in zip(names, stored, strict=True):
                body.constants[name] = constant((np.asarray(x) ^ np.uint8(128)).view("int8"))
    convolutions = [call for call in body.calls if call.op in ("Conv", "com.microsoft.FusedConv")]
    for name in {n for call in convolutions for n in call.inputs[1:2]} & body.constants.keys():
        if (storage := body.constants[name].storage) and math.prod(storage.spec.shape[2:]) > 1:
            body.constants[name] = _as_kernel(storage.array())
    for inner in [each for call in body.calls for each in call.bodies]:
        lay_out_weights(inner)


def _as_kernel(array: np.ndarray) -> Tensor:
    """Return a convolution's weights as a view of memory in the order that `ops.Conv` reads."""
    order = (*range(2, array.ndim), 1, 0)
    stored = constant(np.ascontiguousarray(array.transpose(order)))
    return Tensor(views.transpose(stored.node, [order.index(axis) for axis in range(array.ndim)]))


def _split(call: Call) -> list[Call]:
    """A device can choose the boxes. Only listing them has a shape that depends on data."""
    if call.op != "NonMaxSuppression":
        return [call]
    chosen = (f"survivors for {call.outputs[0]}",)
    first = replace(call, op="gingham.Survivors", outputs=chosen)
    return [first, replace(call, inputs=chosen, attributes={})]


def prepared(body: Body, outer: dict[str, int]) -> Body:
    """Bytes hold the narrow integers, so tell each op that must know which type it has."""
    narrow, calls = outer | body.narrow, []
    for call in [part for whole in body.calls for part in _split(whole)]:
        given = [narrow.get(name, 0) for name in (*call.inputs, "", "", "")]
        bodies = {name: x for name, x in call.attributes.items() if isinstance(x, Body)}
        inner = {name: prepared(x, narrow) for name, x in bodies.items()}
        attributes: dict[str, Any] = call.attributes | inner
        op = call.op.rpartition(".")[2]
        if op == "QuantizeLinear" and given[2]:
            attributes["output_dtype"] = given[2]
        elif op == "CastLike" and given[1]:
            attributes["to"] = given[1]
        elif op == "GatherBlockQuantized" and given[0]:
            attributes["is_narrow"] = True
        made = attributes.get("to") or attributes.get("output_dtype") or _own_type(call)
        made = made or (0 if op in _WIDENING else given[0])
        narrow.update(dict.fromkeys(call.outputs[:1] if made in NARROW_RANGES else (), made))
        calls.append(
            call if attributes == call.attributes else replace(call, attributes=attributes)
        )
    return replace(body, calls=tuple(calls))


def _own_type(call: Call) -> int:
    value = call.attributes.get("value")
    return vars(value).get("narrow", 0) if isinstance(value, Tensor) else 0
