"""Fit the pace of the multiply-add micro-kernel to the measured times of some products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from gingham.gpu import tiling
from gingham.gpu.traits import GpuTraits
from gingham.gpu.tuning.bench import Candidate
from gingham.gpu.tuning.record import PACE

_WAIT_CYCLES = 500  # A trip to memory, on any GPU to within a factor of three.
_PULL = 0.05  # How hard a number is held to its first guess, where the timings say little of it.
_FARTHEST = np.log(1000)  # From its first guess.
_DISTURBED = 0.1  # A larger error counts less than squarely, since some timings are disturbed.


def fitted_pace(
    timings: Sequence[tuple[Candidate, float]], traits: GpuTraits, peak: float, bandwidth: float
) -> dict[str, float]:
    """Times are in cycles. `peak` and `bandwidth` are one unit's products and bytes in a cycle."""
    # Caches serve most fetches, and memory takes the results. Last is what timing itself adds.
    guess = [1.5 * peak, 4 * bandwidth, bandwidth / 4, _WAIT_CYCLES, _WAIT_CYCLES]
    start = np.log([*guess, traits.group_size, min(cycles for _, cycles in timings) / 2])

    def errors(logarithms: np.ndarray) -> list[float]:
        *numbers, overhead = np.exp(logarithms)
        pace = traits.multiply_add.pace._replace(**dict(zip(PACE, numbers, strict=True)))
        paced = replace(traits.multiply_add, pace=pace)

        def estimate(candidate: Candidate) -> float:
            job = replace(candidate.tiling, micro_kernel=paced), candidate.problem
            return tiling.cycles([job], traits) + overhead

        ratios = [estimate(candidate) / cycles for candidate, cycles in timings]
        return [*np.log(ratios), *_PULL * (logarithms - start)]

    bounds = start - _FARTHEST, start + _FARTHEST
    fit = least_squares(errors, start, bounds=bounds, loss="soft_l1", f_scale=_DISTURBED)
    return dict(zip(PACE, np.exp(fit.x[:-1]), strict=True))
