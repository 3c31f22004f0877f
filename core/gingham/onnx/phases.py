"""Give the phase of a spectrum as the model that was exported had it.

PyTorch writes `angle` as an arctangent and two choices, which give minus pi where it gave pi if the
imaginary part is exactly 0, and NaN where it gave 0 if both parts are. A real signal's spectrum has
such parts. Other runtimes' rounding hides that, and mostly falls on the side of pi.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from gingham.onnx.structure import Body, Call, needed_for

_ARCTANGENT = ("Atan", ("Div", "y", "x"))
_TURNED = ("Where", ("Greater", "y", 0), *[(op, _ARCTANGENT, math.pi) for op in ("Add", "Sub")])
_ANGLE = ("Where", ("Less", "x", 0), _TURNED, _ARCTANGENT)
_MOVES = ("Cast", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose")


def with_true_phases(body: Body) -> Body:
    if not any(call.op in ("STFT", "DFT") for call in body.calls):
        return body
    makers = {name: call for call in body.calls for name in call.outputs}

    def fits(name: str, pattern: Any, known: dict[str, str]) -> bool:
        if isinstance(pattern, str):
            return known.setdefault(pattern, name) == name
        call = makers.get(name)
        if not isinstance(pattern, tuple):
            is_literal = call is not None and call.op == "Constant"
            x = call.attributes.get("value") if call and is_literal else body.constants.get(name)
            return x is not None and not x.ndim and math.isclose(x.item(), pattern, rel_tol=1e-3)
        if call is None or (call.op, len(call.inputs)) != (pattern[0], len(pattern) - 1):
            return False
        return all(fits(*pair, known) for pair in zip(call.inputs, pattern[1:], strict=True))

    def is_spectrum(name: str) -> bool:
        while name in makers and makers[name].op in _MOVES:
            name = makers[name].inputs[0]
        return name in makers and makers[name].op in ("STFT", "DFT")

    def mended(call: Call) -> Call:
        parts: dict[str, str] = {}
        if fits(call.outputs[0], _ANGLE, parts) and is_spectrum(parts["y"]):
            return replace(call, op="gingham.Phase", opset=1, inputs=(parts["y"], parts["x"]))
        return call

    outputs = [each.name for each in body.outputs]
    return replace(body, calls=needed_for(outputs, list(map(mended, body.calls))))
