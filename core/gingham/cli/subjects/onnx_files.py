"""What the commands do differently for an .onnx file. None of it needs Keras."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from gingham.cli.subjects import models
from gingham.cli.subjects.models import Computation, ModelError, Sample
from gingham.core import dtypes
from gingham.core.devices import Roles
from gingham.core.ops import Graph

RUNTIME = "onnxruntime"


def is_onnx(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def feed_for(model: Any, sample: Sample) -> dict[str, np.ndarray]:
    """Return the arrays in its files, or random ones. A batch size that the model fixes is kept."""
    inputs, files = model.inputs, sample.files
    if files and len(files) != len(inputs):
        names = ", ".join(each.name for each in inputs)
        raise ModelError(f"Give one --input for each of: {names}. There are {len(files)}.")
    if files:
        pairs = zip(inputs, files, strict=True)
        return {each.name: models.read_array(Path(file), each.dtype) for each, file in pairs}
    random, feed = np.random.default_rng(0), {}
    for each in inputs:
        if each.shape is None or each.dtype is None or each.kind != "tensor":
            raise ModelError(f"The model states no shape for {each.name!r}. Give it with --input.")
    shapes = sample.shapes({each.name: each.shape for each in inputs})
    longest = max([n for shape in shapes for n in shape[1:2]], default=1)
    for each, shape in zip(inputs, shapes, strict=True):
        # 1 is a valid id, and a mask that hides nothing. A length is that of the others' rows.
        whole = longest if len(shape) == 1 and "len" in each.name.lower() else 1
        values = random.random(shape) if dtypes.is_float(each.dtype) else np.full(shape, whole)
        feed[each.name] = dtypes.convert(np.asarray(values), each.dtype)
    return feed


def computation(model: Any, feed: dict[str, np.ndarray]) -> Computation:
    """Return a model's stages as one graph, in which each has the arguments that a run gave it."""
    stages = [Computation.of(*pair) for pair in model.traces(feed)]
    inputs = [list(zip(each.graph.inputs, each.arrays, strict=True)) for each in stages]
    parts = [each.roles.split(pairs) for each, pairs in zip(stages, inputs, strict=True)]
    arguments, fixed = ([pair for part in parts for pair in part[role]] for role in (0, 1))
    outputs = [node for each in stages for node in each.graph.outputs]
    graph = Graph([node for node, _ in arguments + fixed], outputs)
    arrays = [array for _, array in arguments + fixed]
    return Computation(graph, Roles(len(fixed)), arrays, given=len(parts[0][0]))
