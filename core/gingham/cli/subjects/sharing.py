"""Whether a model's shapes share one compile, for `gingham explain`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gingham
from gingham.cli.subjects import models, onnx_files
from gingham.cli.subjects.models import Sample
from gingham.tensor import trees

# Rows and steps to add, in turn. Image networks take only multiples of 32.
_CHANGES = ((1, 0), (2, 32), (4, 64), (6, 352))


def obstacles(model: Any, sample: Sample, is_onnx: bool) -> list[str] | None:
    """Try some larger shapes. Return None if the model takes no other, or none can be made."""
    if sample.files:
        return None
    run: Callable[[Any], Any]
    if is_onnx:
        make, run = partial(onnx_files.feed_for, model), model.run
    else:
        step = gingham.jit(lambda x: model.predict_step((x,)))
        make, run = partial(models.inputs_for, model), step.compiled_for
    shapes = set()
    for rows, steps in ((0, 0), *_CHANGES):
        for batch_size in (sample.batch_size + rows, sample.batch_size):
            x = make(replace(sample, batch_size=batch_size, longer=steps))
            with contextlib.suppress(Exception):  # A model may refuse a size in any way.
                run(x)
                shapes.add(tuple([each.shape for each in trees.flatten(x)[0]]))
                break
    if len(shapes) < 2:
        return None
    return model.obstacles(x) if is_onnx else step.obstacles
