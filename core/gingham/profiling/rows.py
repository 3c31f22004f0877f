"""Timed kernels as plain rows, those summed by layer, and a trace of them."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gingham.core.devices import Device
from gingham.core.devices.device import StepProfile
from gingham.core.ops import Fusion, Node
from gingham.support.files import replace_text

Row = dict[str, Any]


def kernel_row(step: StepProfile, seconds: float, device: Device, root: str) -> Row:
    """Describe a kernel. Layers are named by their paths within `root`, which has what is left."""
    nodes = [n for n in step.nodes if n.inputs and n.op.fusion is not Fusion.VIEW] or step.nodes
    origins = [node.origin for node in sorted(nodes, key=_weight, reverse=True)]
    layers = [origin.removeprefix(f"{root}/") or root for origin in origins]
    return {
        "name": step.name,
        "layers": list(dict.fromkeys(layers)) or [root],
        "ops": [node.op.name for node in nodes],
        "source": step.source,
        "ran_on": "host" if step.source == "host" else device.name,
        "runs": step.runs,
        "not_fused_because": step.refusal,
        "seconds": seconds,
    }


def _weight(node: Node) -> tuple[bool, int]:
    """Rank a kernel's nodes: the others ride along with a product, a reduction or the like."""
    return node.op.fusion is not Fusion.ELEMENTWISE, node.op.work(node)


def layer_rows(kernels: Sequence[Row]) -> list[Row]:
    """Charge each kernel's time to the layer that does most of its work."""
    layers: dict[str, Row] = {}
    for kernel in kernels:
        main, *riders = kernel["layers"]
        layer = layers.setdefault(main, {"name": main, "kernels": 0, "seconds": 0.0, "fused": []})
        layer["kernels"] += 1
        layer["seconds"] += kernel["seconds"]
        layer["fused"] = list(dict.fromkeys([*layer["fused"], *riders]))
    return list(layers.values())


def write_trace(path: str | os.PathLike[str], kernels: Sequence[Row]) -> None:
    """Lay the rows end to end, for Chrome or Perfetto. Each has the time of all its runs."""
    events, clock = [], 0.0
    for kernel in kernels:
        microseconds = kernel["seconds"] * 1e6
        name = ": ".join([*kernel["layers"][:1], kernel["name"]])
        span = {"ph": "X", "ts": clock, "dur": microseconds, "pid": 1, "tid": 1}
        events.append({"name": name, "cat": kernel["source"], **span, "args": kernel})
        clock += microseconds
    replace_text(Path(path), json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
