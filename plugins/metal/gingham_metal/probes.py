"""What nothing promises of Metal, and so is tried when a device opens.

The probes are cases for the conformance kit, so they run the very code that models will.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from gingham.plugin import DeviceError, DType, Node, ops
from gingham.plugin.gpu import GpuDevice
from gingham.plugin.testing import Case, Inputs, Mismatch
from gingham_metal.binding import Gpu
from gingham_metal.matrices import ON_HALVES, ON_SINGLES, UNIT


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


def _products(inputs: Inputs, dtype: DType = "float32") -> list[Node]:
    """Odd sizes, and each operand both ways round."""
    rows, depth, columns = 35, 37, 41
    left, right = (inputs.normal(shape, dtype) for shape in [(rows, depth), (depth, columns)])
    across, down = (inputs.normal(shape, dtype) for shape in [(depth, rows), (columns, depth)])
    return [ops.Dot("mk", "kn", "mn")(left, right), ops.Dot("km", "nk", "mn")(across, down)]


def _half_products(inputs: Inputs) -> list[Node]:
    """The last has terms that overflow float16, and cancel."""
    large = inputs.of(np.resize([300, -300], (32, 32)), "float16")
    alike = inputs.of(np.full((32, 32), 512), "float16")
    return [*_products(inputs, "float16"), ops.Dot("mk", "kn", "mn")(large, alike)]


def _row_sums(inputs: Inputs) -> list[Node]:
    return [ops.Reduce("sum", (1,))(inputs.normal((5, 300)))]


_ESSENTIAL = {
    Case("NaN handling", _nan_handling): (
        "it compiles with fast math, which loses NaN and infinity, even when told not to"
    ),
    Case("precise functions", _precise_functions): "its precise math functions are not precise",
}


def examine(device: GpuDevice, gpu: Gpu) -> None:
    """Leave `device` with traits that are seen to work, or raise the reason why none do."""
    for case, fault in _ESSENTIAL.items():
        try:
            case.check(device)
        except Mismatch as error:
            raise DeviceError(
                f"gingham will not use {device.name} ({gpu.name}): {fault}. Update to macOS 15 or "
                "later, or choose another device with `gingham setup`. The probe of "
                f"{case.name} found: {_first_line(error)}"
            ) from error
    if device.traits.group_size == 1 or not gpu.is_apple_silicon:
        return
    _try(device, Case("SIMD-group shuffles", _row_sums), subgroup_size=UNIT.lanes)
    if _try(device, Case("SIMD-group matrices", _products), matrix_units=ON_SINGLES):
        halves = Case("SIMD-group matrices of halves", _half_products)
        _try(device, halves, matrix_units=ON_HALVES)


def _try(device: GpuDevice, case: Case, **traits: Any) -> bool:
    """Give the device some traits, if it passes a case with them."""
    before, device.traits = device.traits, replace(device.traits, **traits)
    try:
        case.check(device)
    except (Mismatch, DeviceError) as error:
        device.traits = before
        logging.getLogger("gingham").warning(
            "gingham does without %s on %s, where their probe found: %s",
            case.name,
            device.name,
            _first_line(error),
        )
        return False
    return True


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
