"""Seeded random graphs. Values stay away from poles and overflow, so that bounds stay tight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random

import numpy as np

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.core.ops import Node
from gingham.core.ops.graph import run_reference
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


def with_hostile_data(trial: Trial, seed: int) -> Trial:
    """Return the same graph on data with exact zeros, huge outliers, and NaN or infinities."""
    random = np.random.default_rng(seed)

    def sprinkled(trial: Trial, values: Sequence[float], most: int) -> Trial:
        arrays = [array.copy() for array in trial.arrays]
        for array in arrays:
            if (
                dtypes.is_float(dtypes.name_of(array.dtype))
                and array.size
                and random.random() < 0.6
            ):
                places = random.integers(
                    0, array.size, random.integers(1, max(3, most * array.size))
                )
                array.reshape(-1)[places] = random.choice(values, places.size)
        return replace(trial, arrays=arrays)

    with np.errstate(all="ignore"):
        zeroed = sprinkled(trial, [0.0, -0.0], 2)
        choices = [sprinkled(zeroed, [size, -size], 0) for size in (1e30, 1e15, 1e7, 1e3)]
        finite = next((each for each in (*choices, zeroed) if _is_tame(each, 1e18)), trial)
    return sprinkled(finite, [[np.nan], [np.inf, -np.inf], [0.0]][seed % 3], 0)


def _is_tame(trial: Trial, largest_root: float = _TAME) -> bool:
    """Whether floats stay far from overflow, which hangs on the order and width of arithmetic."""
    peaks = [0.0]

    def compute(node: Node, arrays: list[np.ndarray]) -> np.ndarray:
        value = run_reference(node, arrays)
        if dtypes.is_float(node.dtype):
            peak = np.abs(value.astype("float64")).max(initial=0)
            peaks.append(
                peak / _TAME if node.dtype == "float16" else math.sqrt(peak) / largest_root
            )
        return value

    arguments, fixed, updated = trial.roles.split(trial.arrays)
    for weights in (fixed, [np.flip(array) for array in fixed]):
        outputs = trial.graph.evaluate([*arguments, *weights, *updated], compute)
        following = outputs[len(outputs) - len(updated) :]
        trial.graph.evaluate([*arguments, *weights, *following], compute)
    return all(peak < 1 for peak in peaks)
