"""Drop the nodes that repeat an earlier one. Exporters write a shape or a mask out at each use.

The compiler would share them too, but only within a stage, and only after they had been traced.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from gingham.onnx.operators import operator_for
from gingham.onnx.structure import Body, Call
from gingham.tensor import Tensor
from gingham.tensor.sizes import MOST_NUMBERS


def without_repeats(body: Body) -> Body:
    """A node stays if an output or a subgraph names its result."""
    named = {each.name for each in body.outputs}
    named.update(name for call in body.calls for inner in call.bodies for name in inner.captured)
    firsts: dict[Hashable, Call] = {}
    renamed: dict[str, str] = {}
    calls = []
    for call in body.calls:
        if not renamed.keys().isdisjoint(call.inputs):
            call = replace(call, inputs=tuple([renamed.get(name, name) for name in call.inputs]))
        first = firsts.setdefault(_meaning(call), call) if _is_pure(call) else call
        if first is call or not named.isdisjoint(call.outputs):
            calls.append(call)
        else:
            renamed.update(zip(call.outputs, first.outputs, strict=True))
    return replace(body, calls=tuple(calls))


def _is_pure(call: Call) -> bool:
    """Another domain's op may be a plugin's, which can do anything."""
    operator = operator_for(call.op) if "." not in call.op else None
    return operator is not None and not operator.is_random


def _meaning(call: Call) -> Hashable:
    attributes = [(name, _contents(value)) for name, value in call.attributes.items()]
    return call.op, call.opset, call.inputs, tuple(map(bool, call.outputs)), *attributes


def _contents(attribute: Any) -> Hashable:
    if isinstance(attribute, Tensor) and attribute.size <= MOST_NUMBERS:
        return attribute.spec, vars(attribute).get("narrow"), np.asarray(attribute).tobytes()
    if isinstance(attribute, list | tuple):
        return tuple(map(_contents, attribute))
    return repr(attribute) if isinstance(attribute, int | float | str) else (None, id(attribute))
