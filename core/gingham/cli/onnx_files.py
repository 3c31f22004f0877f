"""What `check`, `explain` and `bench` do differently for an .onnx file. None of it needs Keras."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gingham
from gingham import dtypes
from gingham.cli import arithmetic, models
from gingham.cli.models import Computation, ModelError
from gingham.devices import Roles
from gingham.ops import Graph

RUNTIME = "onnxruntime"
_SAMPLED_VALUES = 4096  # Of each output, to compare answers by.


def is_onnx(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def feed_for(model: Any, files: Sequence[str | Path], batch_size: int) -> dict[str, np.ndarray]:
    """Return the arrays in `files`, or random ones. A batch size that the model fixes is kept."""
    inputs = model.inputs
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
        shape = [
            n if isinstance(n, int) else models.OPEN_EXTENT if axis else batch_size
            for axis, n in enumerate(each.shape)
        ]
        # 1 is a valid id, a mask that hides nothing, and a length.
        values = random.random(shape) if dtypes.is_float(each.dtype) else np.ones(shape)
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
    return Computation(graph, Roles(len(fixed)), [array for _, array in arguments + fixed])


def load(path: Path, files: Sequence[str | Path], batch_size: int) -> tuple[Any, Computation]:
    model = gingham.onnx.load(path)
    return model, computation(model, feed_for(model, files, batch_size))


def rows_of(path: str, files: Sequence[str], batch_size: int) -> int:
    """Return the size of the batch that the model will get."""
    feed = feed_for(gingham.onnx.load(path), files, batch_size)
    return next((len(array) for array in feed.values() if array.ndim), 1)


def measure(settings: dict[str, Any], runtime: str) -> Iterator[dict[str, Any]]:
    """Run a job of `bench`, in a process of its own, on gingham or on ONNX Runtime."""
    model = gingham.onnx.load(settings["network"])
    feed = feed_for(model, settings["inputs"], settings["batch_size"])
    start = time.perf_counter()
    if runtime == RUNTIME:
        import onnxruntime  # Deferred: only this peer needs it.

        run = partial(onnxruntime.InferenceSession(settings["network"]).run, None, feed)
    else:
        run = partial(model.run, feed)
    outputs = [np.ravel(output) for output in run() if isinstance(output, np.ndarray)]
    ends = [time.perf_counter()]
    samples = [each[:: 1 + each.size // _SAMPLED_VALUES].astype("float64") for each in outputs]
    report: dict[str, Any] = {"answer": {"outputs": np.concatenate([[], *samples]).tolist()}}
    if settings["batches"]:
        first_seconds = ends[0] - start
        for _ in range(1 + settings["batches"]):  # The second run may still be warming up.
            run()
            ends.append(time.perf_counter())
        latency = statistics.median(np.diff(ends[1:]).tolist())
        report |= {"compile_seconds": max(0.0, first_seconds - latency), "latency_seconds": latency}
        if runtime != RUNTIME:
            report["flops"] = arithmetic.flops(computation(model, feed).graph.nodes)
    yield report
