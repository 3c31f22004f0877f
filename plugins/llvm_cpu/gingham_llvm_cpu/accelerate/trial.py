"""Check a BLAS, and time it beside our GEMM, each as a compiled program would run it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gingham.plugin import Device, Graph, Roles, Spec
from gingham.plugin.compiler import Axis, Contract
from gingham.plugin.nodes import parameter
from gingham_llvm_cpu.accelerate.kernel import BlasContract
from gingham_llvm_cpu.gemm.blocking import Gemm
from gingham_llvm_cpu.units import Unit

SIDE = 768
"""Two extents of each product that is timed. The third is one of the `THICKNESSES`."""
THICKNESSES = (768, 128, 32)
LEAD = 1.2
"""What the library must win by, since the trial gives our GEMM no weights packed beforehand."""
_REPEATS = 5  # The least of so many times is seldom one that something else disturbed.

_Kind = Callable[..., Contract]


class Findings(NamedTuple):
    is_right: bool
    speedups: list[float]
    """For each thickness until the first that is lost: the least, whichever extent has it."""

    @property
    def least_thickness(self) -> int | None:
        """Of the products that the library is to have, if there are any."""
        pairs = zip(THICKNESSES, self.speedups, strict=False)
        return min((thickness for thickness, ratio in pairs if ratio >= LEAD), default=None)


def examine(device: Device, unit: Unit, sgemm: int) -> Findings:
    ours, theirs = partial(Gemm, unit=unit), partial(BlasContract, unit=unit, sgemm=sgemm)
    if not _is_right(device, theirs):
        return Findings(False, [])
    speedups: list[float] = []
    for thin in THICKNESSES:
        shapes = {(thin, SIDE, SIDE), (SIDE, thin, SIDE), (SIDE, SIDE, thin)}
        speedups.append(min(_speedup(device, (ours, theirs), *shape) for shape in shapes))
        if speedups[-1] < LEAD:
            break
    return Findings(True, speedups)


def _bound(
    device: Device, kind: _Kind, left: np.ndarray, right: np.ndarray
) -> Callable[[], np.ndarray]:
    """Return what computes `left @ right`. Each may be in either order."""
    (rows, depth), columns = left.shape, right.shape[1]
    (down, along), (deep, across) = ([s // x.itemsize for s in x.strides] for x in (left, right))
    axes = Axis(rows, down, 0), Axis(columns, 0, across), Axis(depth, along, deep)
    inputs = [parameter(Spec((x.size,), "float32")) for x in (left, right)]
    product = kind((), *[(axis,) for axis in axes])(*inputs)
    run = device.compile(Graph(inputs, [product]), Roles()).bind([], [])
    buffers = [device.upload(x.ravel("K")) for x in (left, right)]
    return lambda: run(buffers)[0][0, 0]


def _is_right(device: Device, kind: _Kind) -> bool:
    """The sums need 21 bits and are exact. Some libraries skip zeros, and so lose a NaN."""
    random = np.random.default_rng(0)
    left = random.integers(-(2**13), 2**13, (131, 133)).astype("float32")
    right = random.integers(-1, 2, (133, 137)).astype("float32")
    left[0, 1], right[1, 0], left[2, 3], right[3, 2] = np.inf, 0, 0, np.nan
    with np.errstate(invalid="ignore"):
        expected = np.einsum("mk,kn", left, right)  # This calls no BLAS.
    return all(
        np.array_equal(_bound(device, kind, *pair)(), expected, equal_nan=True)
        for pair in [(left, np.asfortranarray(right)), (np.asfortranarray(left), right)]
    )


def _speedup(device: Device, kinds: Sequence[_Kind], rows: int, columns: int, depth: int) -> float:
    operands = np.ones((rows, depth), "float32"), np.ones((depth, columns), "float32")
    runs = [_bound(device, each, *operands) for each in kinds]
    least = [math.inf] * len(runs)
    for _ in range(_REPEATS):  # In turns, so that both meet the same clock speed and neighbours.
        for number, run in enumerate(runs):
            start = time.perf_counter()
            run()
            least[number] = min(least[number], time.perf_counter() - start)
    return least[0] / least[1]
