"""Seeded random graphs. Values stay away from poles and overflow, so that bounds stay tight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random

import numpy as np

from gingham import dtypes
from gingham.dtypes import DType
from gingham.ops import Node
from gingham.ops.graph import run_reference
from gingham.testing.builder import LARGE, SMALL, Builder
from gingham.testing.moves import MOVES
from gingham.testing.trial import Inputs, Trial

_TAME = 1e4  # Well short of where float16 overflows.


def random_trial(seed: int, available: Sequence[DType] = dtypes.ALL) -> Trial:
    random = Random(seed)
    while True:
        inputs = Inputs(random.getrandbits(32), available)
        builder = Builder(random, inputs, LARGE if random.random() < 0.15 else SMALL, MOVES)
        trial = inputs.trial(builder.whole_graph())
        if _is_tame(trial):
            return trial


def _is_tame(trial: Trial) -> bool:
    """Whether floats stay far from overflow, which hangs on the order and width of arithmetic."""
    peaks = [0.0]

    def compute(node: Node, arrays: list[np.ndarray]) -> np.ndarray:
        value = run_reference(node, arrays)
        if dtypes.is_float(node.dtype):
            peak = np.abs(value.astype("float64")).max(initial=0)
            peaks.append(peak if node.dtype == "float16" else math.sqrt(peak))
        return value

    arguments, fixed, updated = trial.roles.split(trial.arrays)
    for weights in (fixed, [np.flip(array) for array in fixed]):
        outputs = trial.graph.evaluate([*arguments, *weights, *updated], compute)
        following = outputs[len(outputs) - len(updated) :]
        trial.graph.evaluate([*arguments, *weights, *following], compute)
    return all(peak < _TAME for peak in peaks)
