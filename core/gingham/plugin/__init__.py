"""All that a plugin needs to import. `API_VERSION` moves when any of it changes incompatibly.

This has devices, ops and hooks, and is quick to import. The submodules add the rest.
"""

from __future__ import annotations

from typing import Any

from gingham import tensor
from gingham.core import dtypes, ops
from gingham.core.devices import (
    Device,
    DeviceRegistrar,
    Executable,
    HostDevice,
    Interpreter,
    Roles,
    Run,
    Traits,
    find_device,
    handwritten,
    hookimpl,
    precision,
)
from gingham.core.devices.device import StepProfile
from gingham.core.devices.hooks import API_VERSION
from gingham.core.dtypes import DType
from gingham.core.ops import Fusion, Graph, Node, Op, Shape, Spec
from gingham.errors import DeviceError, OutOfMemoryError

__all__ = [
    "API_VERSION",
    "DType",
    "Device",
    "DeviceError",
    "DeviceRegistrar",
    "Executable",
    "Fusion",
    "Graph",
    "HostDevice",
    "Interpreter",
    "Node",
    "Op",
    "OutOfMemoryError",
    "Roles",
    "Run",
    "Shape",
    "Spec",
    "StepProfile",
    "Traits",
    "apply",
    "dtypes",
    "find_device",
    "handwritten",
    "hookimpl",
    "ops",
    "precision",
]


def apply(op: Op, *operands: Any) -> Any:
    """Apply an op to tensors, variables or arrays. Returns a tensor, or a list for several."""
    return tensor.apply(op, *map(tensor.as_tensor, operands))
