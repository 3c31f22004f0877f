"""Find the plugins in the entry-point group `gingham`. A broken one costs only its own devices."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from gingham.core.devices import hooks, interpreter
from gingham.core.devices.device import Device, HandwrittenKernel, SelectiveKernel
from gingham.core.devices.hooks import DeviceRegistrar, Unavailable
from gingham.core.ops import REGISTRY, Node, Op, register_op
from gingham.support.collector import collector_paused
from gingham.support.forking import lock_that_fork_awaits

REFERENCE = "numpy"
"""The name of the interpreter, which is always there."""

REPAIR = "Upgrade, reinstall or uninstall the plugin."
_FAULTS = (Exception, SystemExit)  # Some libraries exit when they find no driver.
_loading = lock_that_fork_awaits()

unsafe: dict[str, str] = {}
"""The plugins that have crashed or hung another process, and how. None of their code is run."""
_MEND_DRIVER = "Update or remove its driver, or uninstall the plugin. Then run `gingham devices`."


class Plugins:
    """Loaded plugins. Each is asked for its devices only when they may be needed."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("gingham")
        self._manager.add_hookspecs(hooks)
        self._found: dict[str, DeviceRegistrar] = {}
        self._kernels: dict[str, dict[type[Op], HandwrittenKernel]] = {}
        self.onnx_ops: dict[str, Callable[..., Any]] = {}
        self._entries: dict[str, EntryPoint] = {}
        self._skipped: list[Unavailable] = []
        self.add(REFERENCE, interpreter)

    def load(self, entry: EntryPoint) -> None:
        """Add an installed plugin, or note why it is skipped."""
        if (name := entry.name.lower()) in unsafe:
            return None
        try:
            if self._manager.has_plugin(name):
                return self._skip(entry, "another plugin already has this name")
            plugin = entry.load()
            version = getattr(plugin, "GINGHAM_API", None)
            if version != hooks.API_VERSION:
                wanted = f"this gingham has version {hooks.API_VERSION} of the plugin API"
                return self._skip(entry, f"its GINGHAM_API is {version!r}, and {wanted}")
            self.add(name, plugin)
            self._entries[name] = entry
        except _FAULTS as error:
            self._skip(entry, describe(error))
        return None

    def _skip(self, entry: EntryPoint, cause: str) -> None:
        reason = f"the plugin {entry.module} was skipped: {cause}"
        self._skipped.append(Unavailable(entry.name.lower(), reason, REPAIR))

    def add(self, name: str, plugin: object) -> None:
        """Register a plugin with its ops and kernels: all of it, or if that fails, none."""
        if self._manager.has_plugin(name):
            raise ValueError(f"another plugin is already named {name!r}")
        known_ops = set(REGISTRY)
        kernels: list[tuple[type[Op], str, HandwrittenKernel]] = []
        onnx_ops: dict[str, Callable[..., Any]] = {}

        def register_kernel(
            op: type[Op],
            family: str,
            kernel: HandwrittenKernel,
            accepts: Callable[[Node], bool] | None = None,
        ) -> None:
            kernels.append((op, family, SelectiveKernel(kernel, accepts) if accepts else kernel))

        try:
            self._manager.register(plugin, name)
            self._manager.check_pending()  # A misspelt hook would otherwise just never run.
            self._call(name, "register_ops", register_op)
            self._call(name, "register_kernels", register_kernel)
            self._call(name, "register_onnx_ops", onnx_ops.__setitem__)
        except BaseException:
            self._manager.unregister(name=name)
            for op_name in set(REGISTRY) - known_ops:
                del REGISTRY[op_name]
            raise
        self.onnx_ops |= onnx_ops
        for op, family, kernel in kernels:
            self._kernels.setdefault(family, {})[op] = kernel

    def _call(self, name: str, hook: str, register: object) -> None:
        others = [plugin for other, plugin in self._manager.list_name_plugin() if other != name]
        self._manager.subset_hook_caller(hook, others)(register=register)

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self._manager.list_name_plugin()]

    def version_of(self, name: str) -> str:
        """Return the version of the distribution that a plugin came in, if it came in one."""
        entry = self._entries.get(name)
        return entry.dist.version if entry and entry.dist else ""

    def devices_of(self, name: str) -> list[Device]:
        with _loading:
            if name in unsafe:
                return []
            if name not in self._found:
                self._found[name] = self._ask(name)
            return self._found[name].devices

    @collector_paused()
    def _ask(self, name: str) -> DeviceRegistrar:
        offered, accepted = DeviceRegistrar(), DeviceRegistrar()
        try:
            self._call(name, "register_devices", offered)
        except _FAULTS as error:
            offered.unavailable(name, f"it failed to list its devices: {describe(error)}", REPAIR)
        accepted.left_out += offered.left_out
        for device in offered.devices:
            if not isinstance(device, Device):
                accepted.unavailable(name, f"it registered {device!r}, not a Device", REPAIR)
            elif device.family != name:
                reason = f"its device {device.name!r} must be named {name!r} or like '{name}:0'"
                accepted.unavailable(name, reason, REPAIR)
            elif any(other.name == device.name for other in accepted.devices):
                accepted.unavailable(device.name, "another device already has this name", REPAIR)
            else:
                device.kernels = self._kernels.setdefault(name, {})
                accepted(device)
        return accepted

    def devices(self) -> list[Device]:
        return [device for name in self.names for device in self.devices_of(name)]

    def named(self, name: str) -> Device | None:
        """Return the device of a name, and load no other plugin's driver."""
        family = family_of(name)
        devices = self.devices_of(family) if family in self.names else []
        return next((device for device in devices if answers_to(device.name, name)), None)

    def left_out(self) -> list[Unavailable]:
        self.devices()
        crashing = [Unavailable(name, reason, _MEND_DRIVER) for name, reason in unsafe.items()]
        declined = [item for found in self._found.values() for item in found.left_out]
        return crashing + self._skipped + declined


def family_of(name: str) -> str:
    return name.partition(":")[0].strip().lower()


def answers_to(device_name: str, asked: str) -> bool:
    """Whether a name as someone typed it means this device. A family's name means any of it."""
    return asked.strip().lower() in (device_name.lower(), family_of(device_name))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@cache
def installed() -> list[EntryPoint]:
    """Return the plugins' entry points. Of two with one name, a `gingham_NAME` comes first."""

    def order(entry: EntryPoint) -> tuple[str, bool, str]:
        return entry.name.lower(), entry.module != f"gingham_{entry.name}", entry.module

    return sorted(entry_points(group="gingham"), key=order)


@cache
def _load_all() -> Plugins:
    loaded = Plugins()
    for entry in installed():
        loaded.load(entry)
    return loaded


def plugins() -> Plugins:
    with _loading:
        return _load_all()
