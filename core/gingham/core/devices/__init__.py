"""The device protocol, the plugin hooks, and how devices are found and chosen."""

from gingham.core.devices.choice import current_device, find_device, use, using
from gingham.core.devices.device import (
    Buffer,
    Device,
    Executable,
    HostDevice,
    Notes,
    Roles,
    Run,
    Traits,
    compile_on,
    handwritten,
)
from gingham.core.devices.discovery import plugins
from gingham.core.devices.hooks import DeviceRegistrar, hookimpl
from gingham.core.devices.interpreter import Interpreter
from gingham.core.devices.precision import precision

__all__ = [
    "Buffer",
    "Device",
    "DeviceRegistrar",
    "Executable",
    "HostDevice",
    "Interpreter",
    "Notes",
    "Roles",
    "Run",
    "Traits",
    "compile_on",
    "current_device",
    "find_device",
    "handwritten",
    "hookimpl",
    "plugins",
    "precision",
    "use",
    "using",
]
