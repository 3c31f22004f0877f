"""Run what is about to be saved, beside a plain trace at the smallest sizes that there are."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from gingham.core import dtypes
from gingham.core.ops import Graph, Node, Spec
from gingham.core.ops.pruning import prune
from gingham.errors import GinghamError, OnnxError
from gingham.onnx.export.builder import stored_dtype
from gingham.onnx.export.tracing import Tracer
from gingham.onnx.model import Model
from gingham.tensor.evaluation import close_over
from gingham.transforms import Trace

# As a share of an output's largest value. Both sides run the same references, so only sums that
# are regrouped differ, and bfloat16, which the file has as float32.
_TOLERANCES = {"bfloat16": 0.25, "float16": 0.05}
_TOLERANCE = 2e-3


def verify(proto: onnx.ModelProto, arrays: dict[str, np.ndarray], tracer: Tracer) -> None:
    """Axes of one element take paths of their own through gingham, so compare values there."""
    model, usual = Model(proto, None, arrays), tracer.usual
    sizes = ([min(2**power, n) for n in usual] for power in range(9))
    ones = ([1, *each[1:]] if each else each for each in sizes)
    graphs = filter(None, map(tracer.attempt, ones if "batch" in tracer.axis_names else sizes))
    graph = next((g for g in graphs if all(node.size for node in g.nodes)), None)
    if graph := graph or tracer.attempt(usual):
        _compare(model, graph, tracer.remedy)


def _compare(model: Model, graph: Graph, remedy: str) -> None:
    random = np.random.default_rng(0)
    # Ones are valid ids and masks, and these floats valid pixels.
    given = [
        dtypes.convert(
            random.random(x.shape) if dtypes.is_float(x.dtype) else np.ones(x.shape), x.dtype
        )
        for x in graph.inputs
    ]
    shapes = ", ".join(str(node.spec) for node in graph.inputs)
    try:
        found = _run(model, given)
    except GinghamError as error:
        raise _mismatch(f"it would fail on {shapes} ({error})", remedy) from error
    used = {node.dtype for node in graph.nodes}
    tolerance = max(_TOLERANCES.get(dtype, _TOLERANCE) for dtype in used or [""])
    expected = _evaluate(graph.inputs, graph.outputs, given)
    for output, ours, theirs in zip(model.outputs, found, expected, strict=True):
        ours, theirs = (np.squeeze(each).astype("float64") for each in (ours, theirs))
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        allowed = tolerance * largest + 1e-6  # An output of zeros may hold rounding errors.
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, allowed, equal_nan=True):
            raise _mismatch(
                f"for {shapes}, its output {output.name!r} would not be the model's", remedy
            )


def _mismatch(reason: str, remedy: str) -> OnnxError:
    return OnnxError(
        f"Cannot export the model to ONNX: the file is not written, since {reason}. The model may "
        f"treat a short axis apart: change that. {remedy}"
    )


def _run(model: Model, arrays: list[np.ndarray]) -> list[np.ndarray]:
    arrays = [dtypes.convert(array, stored_dtype(array.dtype.name)) for array in arrays]
    with Trace().running() as trace:
        tensors = [trace.placeholder(Spec(array.shape, array.dtype.name)) for array in arrays]
        results = model.run(
            {x.name: tensor for x, tensor in zip(model.inputs, tensors, strict=True)}
        )
        inputs, outputs = ([tensor.node for tensor in each] for each in (tensors, results))
    return _evaluate(inputs, outputs, arrays)


def _evaluate(
    inputs: Sequence[Node], outputs: Sequence[Node], arrays: list[np.ndarray]
) -> list[np.ndarray]:
    """With NumPy, which compiles nothing and makes no copy of the weights for a device."""
    graph, stored = close_over(inputs, outputs)
    return prune(graph).evaluate([*[storage.array() for storage in stored], *arrays])
