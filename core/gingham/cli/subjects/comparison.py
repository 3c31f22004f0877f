"""Compare a model on a device with the reference, and find the first layer that differs."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gingham.cli.subjects.models import Computation, ModelError
from gingham.core import dtypes, ops
from gingham.core.devices import Device, Roles
from gingham.core.ops import Graph, Node


@dataclass(frozen=True)
class Comparison:
    """Differences are measured against a tensor's largest value. Infinite means NaN against not."""

    layers: int
    difference: float  # The largest, over the outputs and every layer's results.
    first: Node | None = None  # The first result that differs by more than the tolerance.
    first_difference: float = 0.0
    only_when_fused: bool = False


def tolerance_for(graph: Graph) -> float:
    """Return what rounding can add up to over a few hundred layers, with room to spare."""
    used = {node.dtype for node in graph.nodes}
    return 0.2 if "bfloat16" in used else 0.03 if "float16" in used else 1e-3


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    found, expected = np.asarray(found, "float64"), np.asarray(expected, "float64")
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    gap = np.abs(found[finite] - expected[finite]).max(initial=0)
    largest = np.abs(expected[finite]).max(initial=0)
    # Devices may flush subnormal numbers, so values near them cannot be held to a ratio.
    return float(gap / max(largest, 1e-30)) if np.isfinite(gap) else math.inf


def _layer_results(graph: Graph) -> list[Node]:
    """Return, in order, the outputs and the floats that pass from one layer to another."""
    passed_on = {s for node in graph.nodes for s in node.inputs if s.origin != node.origin}
    return [
        node
        for node in graph.nodes
        if node in graph.outputs
        or (node in passed_on and node.inputs and dtypes.is_float(node.dtype))
    ]


def _require_numbers(computation: Computation, outputs: Sequence[np.ndarray]) -> None:
    """Refuse a comparison that any device would pass."""
    arguments = computation.roles.split(computation.arrays)[0][: computation.given]
    if computation.given is not None:  # A stage may hand on what is empty, or all infinite.
        outputs = [np.concatenate([[], *[np.ravel(each).astype("float64") for each in outputs]])]
    for what, arrays in (("An input", arguments), ("The reference's output", outputs)):
        empty = any(array.shape[:1] == (0,) for array in arrays)
        lacking = [x.size and not np.isfinite(np.asarray(x, "float64")).any() for x in arrays]
        if empty or any(lacking):
            raise ModelError(
                f"{what} has no {'rows' if empty else 'finite value'}, so there is nothing to "
                "compare. Give --input some ordinary samples, and check the weights for NaN."
            )


def _rounded_alike(computation: Computation) -> Computation:
    """Give the device the reference's whole numbers, and compare what they were rounded from.

    Rounding, as a quantized model does, makes a whole step of a difference in the last bit.
    """
    graph = computation.graph
    steps = [node for node in graph.nodes if isinstance(node.op, ops.Round | ops.Ceil | ops.Floor)]
    if not steps:
        return computation
    wholes = Graph(graph.inputs, steps).evaluate(computation.arrays)
    outputs = [*[node.inputs[0] for node in steps], *graph.outputs]
    return replace(
        computation,
        graph=Graph.between([*graph.inputs, *steps], outputs),
        roles=Roles(computation.roles.fixed + computation.roles.updated + len(steps)),
        arrays=[*computation.arrays, *wholes],
    )


def compare(computation: Computation, device: Device, tolerance: float) -> Comparison:
    computation = _rounded_alike(computation)
    graph = computation.graph
    results = _layer_results(graph)
    values = Graph(graph.inputs, results).evaluate(computation.arrays)
    expected = dict(zip(results, values, strict=True))
    _require_numbers(computation, [expected[node] for node in results if node in graph.outputs])

    def differences(nodes: Sequence[Node]) -> dict[Node, float]:
        found = computation.values_of(nodes, device)
        return {n: difference(each, expected[n]) for n, each in zip(nodes, found, strict=True)}

    apart = differences(results)
    whole = differences([node for node in results if node in graph.outputs])
    layers = len({node.origin for node in results})
    largest = max([*apart.values(), *whole.values()], default=0.0)
    if largest <= tolerance:
        return Comparison(layers, largest)
    if first := next((node for node in results if apart[node] > tolerance), None):
        return Comparison(layers, largest, first, apart[first])

    # Asking for every layer's result kept the layers apart, and hid the fault. Ask for one.
    def alone(node: Node) -> float:
        return differences([node])[node]

    worst = max(whole, key=whole.__getitem__)
    before = Graph(graph.inputs, [worst]).nodes[:-1]
    suspects = [node for node in before if node in expected]
    index = bisect.bisect_left(suspects, True, key=lambda node: alone(node) > tolerance)
    if index == len(suspects):
        return Comparison(layers, largest, worst, largest, only_when_fused=True)
    return Comparison(layers, largest, suspects[index], alone(suspects[index]), True)
