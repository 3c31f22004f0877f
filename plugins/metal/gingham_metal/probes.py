"""What nothing promises of Metal through this binding, and so is tried when a device opens.

The probes are cases for the conformance kit, so they run the very code that models will.
"""

from __future__ import annotations

import logging
import re
from dataclasses import replace

import numpy as np

from gingham.plugin import DeviceError, Node, ops
from gingham.plugin.gpu import GpuDevice
from gingham.plugin.testing import Case, Inputs, Mismatch
from gingham_metal.binding import Gpu
from gingham_metal.matrices import DEALT_MATRICES, SIMDGROUP_MATRICES

# Other GPUs are not even tried: the binding leaves an encoder open when it cannot make a pipeline,
# and Metal may answer that by ending the process.
_APPLE_SILICON = re.compile(r"Apple [AM]\d")


def _nan_handling(inputs: Inputs) -> list[Node]:
    """Fast math folds each of these into something simpler."""
    x = inputs.of([np.nan, np.inf, -np.inf, 0.0, -0.0, -2, 3])
    return [x.differs(x), x * 0, x - x, ops.Maximum()(x, inputs.normal(x.shape))]


def _precise_functions(inputs: Inputs) -> list[Node]:
    """The fast tanh overflows, the fast pow has no negative bases, and the fast sin has 13 bits."""
    x = inputs.of([-60, -3, 0.3, 1, 2.5, 60])
    unary = [ops.Tanh(), ops.Sin(), ops.Cos(), ops.Exp(), ops.Log(), ops.Sqrt()]
    exponents = inputs.of([2, 3, 1.5, -1, 0.5, 3])
    return [*[op(x) for op in unary], ops.Power()(x, exponents), x / exponents]


def _products(inputs: Inputs) -> list[Node]:
    """Odd sizes, and each operand both ways round."""
    rows, depth, columns = 35, 37, 41
    return [
        ops.Dot("mk", "kn", "mn")(inputs.normal((rows, depth)), inputs.normal((depth, columns))),
        ops.Dot("km", "nk", "mn")(inputs.normal((depth, rows)), inputs.normal((columns, depth))),
    ]


_ESSENTIAL = {
    Case("NaN handling", _nan_handling): (
        "it compiles with fast math, which loses NaN and infinity, even when told not to"
    ),
    Case("precise functions", _precise_functions): "its precise math functions are not precise",
}


def examine(device: GpuDevice, gpu: Gpu) -> None:
    """Leave `device` with traits that are seen to work, or raise the reason why none do.

    The size of groups needs no case: it is measured for every kernel, so first for these.
    """
    for case, fault in _ESSENTIAL.items():
        try:
            case.check(device)
        except Mismatch as error:
            raise DeviceError(
                f"gingham will not use {device.name} ({gpu.name}): {fault}. Update to macOS 15 or "
                "later, or choose another device with `gingham setup`. The probe of "
                f"{case.name} found: {_first_line(error)}"
            ) from error
    if device.traits.group_size > 1 and _APPLE_SILICON.match(gpu.name):
        device.traits = replace(device.traits, matrix_units=(SIMDGROUP_MATRICES, DEALT_MATRICES))
        try:
            Case("SIMD-group matrices", _products).check(device)
        except (Mismatch, DeviceError) as error:
            device.traits = replace(device.traits, matrix_units=())
            logging.getLogger("gingham").warning(
                "gingham multiplies without SIMD-group matrices on %s, where their probe found: %s",
                device.name,
                _first_line(error),
            )


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
