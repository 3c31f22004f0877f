"""A tensor that is worked out from sizes and then used as one. The file keeps its nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.extents import Extent, formula_of, formulas, is_open
from gingham.core.extents.formulas import Formula
from gingham.core.ops import Graph, Node
from gingham.core.ops.graph import run_reference
from gingham.core.ops.node import Size
from gingham.onnx.export.guards import RECORDING
from gingham.tensor import Tensor
from gingham.tensor.storage import Stored


def _named(node: Node) -> object:
    return (node.op.value.formula, node.dtype) if isinstance(node.op, Size) else node.op


class Scalar:
    """The graph of a tensor that is worked out from sizes, and then used as a number."""

    def __init__(self, node: Node) -> None:
        self.graph = Graph((), [node])

    def __repr__(self) -> str:
        numbers = {node: number for number, node in enumerate(self.graph.nodes)}
        return repr([(_named(node), *map(numbers.get, node.inputs)) for node in numbers])

    def value(self, of: Callable[[Formula], Any]) -> Any:
        def compute(node: Node, arrays: list[np.ndarray]) -> Any:
            if isinstance(node.op, Size):
                return dtypes.convert(np.asarray(of(formula_of(node.op.value))), node.dtype)
            is_stored = isinstance(node.op, Stored)
            return node.op.storage.array() if is_stored else run_reference(node, arrays)

        return self.graph.evaluate((), compute)[0].item() + 0


def as_number(x: Any) -> Any:
    """Return a tensor of one element as an `Extent` if it follows from sizes, or else `x`."""
    recording = RECORDING.get()
    if recording is None or type(x) is not Tensor or x.storage or x.traced_by:
        return x
    nodes = (scalar := Scalar(x.node)).graph.nodes
    if is_open(*[node.shape for node in nodes]) or x.size != 1:
        return x
    if not any(isinstance(node.op, Size) for node in nodes):
        return x
    formula = Formula("tensor", (scalar,), dtypes.is_float(x.dtype))
    if len(nodes) == 1 and x.dtype in ("int32", "int64") and not nodes[0].op.value.formula.is_float:
        formula = nodes[0].op.value.formula
    return Extent(formula, formulas.value_of(formula, recording.sizes, {}), recording)
