"""Refuse a model at once for all that it needs and gingham lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from gingham.errors import OnnxError
from gingham.onnx.operators import EXPANDED, operator_for
from gingham.onnx.structure import Body, Call

NEWEST_OPSET = 29  # A later one may change what an op means.
_PLACES_SHOWN = 24  # One for each layer of a large transformer. More would bury the other faults.


def require_support(body: Body, unsupported_types: list[tuple[str, str]], name: str) -> None:
    places = defaultdict(list)
    top_level = set(map(id, body.calls))
    for call in body.walk():
        for fault in _faults(call, id(call) in top_level):
            places[fault].append(f"node {call.name!r}")
    for type_name, place in unsupported_types:
        places[f"the type {type_name}"].append(place)
    if places:
        lines = [f"  - {fault}: {_listed(where)}" for fault, where in places.items()]
        lacks_op = any(fault.startswith("the op ") for fault in places)
        advice = ["A plugin can add an op: see docs/onnx.md."] * lacks_op
        raise OnnxError(
            "\n".join([f"gingham cannot run {name}. It does not support:", *lines, *advice])
        )


def _listed(places: list[str]) -> str:
    rest = len(places) - _PLACES_SHOWN
    return ", ".join(places[:_PLACES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def _faults(call: Call, is_top_level: bool) -> Iterator[str]:
    operator = operator_for(call.op)
    if operator is None and call.op not in EXPANDED:
        yield f"the op {call.op}"
    if "." not in call.op and not 1 <= call.opset <= NEWEST_OPSET:
        yield f"opset {call.opset} (the newest it reads is {NEWEST_OPSET})"
    elif operator is not None:
        if call.opset < operator.since:
            yield f"{call.op} before opset {operator.since} (the model has opset {call.opset})"
        if operator.is_random and not is_top_level:
            yield f"{call.op} inside a loop or a branch"
        for attribute, value in call.attributes.items():
            if not operator.accepts(attribute, value):
                shown = f"{attribute}={value!r}" if isinstance(value, str | int) else attribute
                yield f"{call.op} with {shown}"
