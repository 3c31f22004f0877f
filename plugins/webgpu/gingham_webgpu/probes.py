"""What WGSL does not promise, and so is tried on each adapter, once for each driver.

A probe is a small graph whose results must be exactly the reference's.
"""

from __future__ import annotations

import json
from collections.abc import Callable

import numpy as np

from gingham.plugin import Device, DeviceError, Node, ops
from gingham.plugin.support import cached
from gingham.plugin.testing import Inputs

_SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -2, 3]


def _subgroups(inputs: Inputs) -> list[Node]:
    """Nothing says that a subgroup's lanes are neighbouring threads, nor how many it has."""
    return [ops.Reduce("sum", (1,))(inputs.whole((5, 200)))]


def _halves(inputs: Inputs) -> list[Node]:
    """Ties, overflow and subnormal numbers: loss scaling depends on them all."""
    sizes = [1 + 2**-11, 1 + 3 * 2**-11, 1.0009, 65519, 65520, 1e9, 2**-25, 3 * 2**-25, 1e-6]
    values = [*sizes, *np.negative(sizes), *_SPECIAL]
    narrowed = ops.Cast("float16")(inputs.of(values))
    return [narrowed, *map(ops.Cast("float32"), (narrowed, inputs.of(values, "float16")))]


def _special_values(inputs: Inputs) -> list[Node]:
    """Fast maths folds each of these into something simpler."""
    x, y = inputs.of(_SPECIAL), inputs.of(_SPECIAL[::-1])
    return [x * 0, x - x, x / x, x + y, x < y, x.differs(x), ops.Maximum()(x, y), ops.Relu()(x)]


def _subnormals(inputs: Inputs) -> list[Node]:
    x = inputs.of([2.0**-126, 2.0**-140])
    return [x * 0.5, x + x]


PROBES: dict[str, Callable[[Inputs], list[Node]]] = {
    "subgroups": _subgroups,
    "f16": _halves,
    "special values": _special_values,
    "subnormals": _subnormals,
}


def holds(device: Device, probe: str, key: tuple[str, ...]) -> bool:
    """Run a probe, unless the cache has its result under `key`, which names the driver."""
    return json.loads(cached((probe, *key), lambda: json.dumps(_passes(device, probe)).encode()))


def _passes(device: Device, probe: str) -> bool:
    inputs = Inputs(seed=0)
    trial = inputs.trial(PROBES[probe](inputs))
    try:
        executable = device.compile(trial.graph, trial.roles)
    except DeviceError:  # A driver may list a feature that its compiler lacks.
        return False
    results = executable.bind([], [])([device.upload(array) for array in trial.arrays])
    with np.errstate(all="ignore"):
        expected = trial.graph.evaluate(trial.arrays)
    return all(
        np.array_equal(device.download(result, node.spec), wanted, equal_nan=True)
        for result, node, wanted in zip(results, trial.graph.outputs, expected, strict=True)
    )
