"""An example plugin: a device that runs the compiler's plans, with NumPy for a code generator."""

from gingham import plugin

GINGHAM_API = 1


@plugin.hookimpl
def register_devices(register: plugin.DeviceRegistrar) -> None:
    from gingham_loom.device import Loom  # Deferred: it loads the compiler.

    register(Loom("loom", "Fused kernels, run by NumPy", plugin.Traits(automatic=False)))
