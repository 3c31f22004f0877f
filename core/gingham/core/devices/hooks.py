"""The hooks through which plugins add devices, ops and kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pluggy

from gingham.core.devices.device import Device
from gingham.core.ops import Op

API_VERSION = 1
"""A plugin states the version it was written for, as `GINGHAM_API = 1`."""

hookspec = pluggy.HookspecMarker("gingham")
hookimpl = pluggy.HookimplMarker("gingham")


@dataclass(frozen=True)
class Unavailable:
    """A device or a plugin that was left out."""

    name: str
    reason: str
    fix: str = ""


@dataclass
class DeviceRegistrar:
    """Call it with each usable device, and tell `unavailable` about the others."""

    devices: list[Device] = field(default_factory=list)
    left_out: list[Unavailable] = field(default_factory=list)

    def __call__(self, device: Device) -> None:
        self.devices.append(device)

    def unavailable(self, name: str, reason: str, fix: str = "") -> None:
        self.left_out.append(Unavailable(name, reason, fix))


@hookspec
def register_devices(register: DeviceRegistrar) -> None:
    """Add devices. Name them after the plugin's entry point: `name`, or `name:0`, `name:1`."""


@hookspec
def register_ops(register: Callable[[type[Op]], object]) -> None:
    """Add ops to the registry, so that the conformance kit and other plugins know them."""


@hookspec
def register_onnx_ops(register: Callable[[str, Callable[..., Any]], None]) -> None:
    """Add ONNX ops that gingham lacks: `register("domain.Name", function_of_tensors)`."""


@hookspec
def register_kernels(register: Callable[..., None]) -> None:
    """Add hand-written kernels: `register(op, family, kernel)`, or with `accepts(node)` too."""
