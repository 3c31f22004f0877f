"""The gingham plugin for GPUs with Vulkan, on Windows and Linux."""

import sys

from gingham.plugin import DeviceError, DeviceRegistrar, hookimpl

GINGHAM_API = 1

_INSTALL = {
    "linux": "Install your GPU's Vulkan driver: on Debian and Ubuntu, `sudo apt install "
    "mesa-vulkan-drivers` for AMD and Intel, and the proprietary driver for NVIDIA.",
    "darwin": "On a Mac, use the Metal plugin.",
}.get(sys.platform, "Install the latest graphics driver from your GPU's maker.")


@hookimpl
def register_devices(register: DeviceRegistrar) -> None:
    try:
        from gingham_vulkan.adapters import adapters  # Deferred: it loads the drivers.

        found = adapters()
    except ImportError as error:
        register.unavailable("vulkan", str(error), "pip install cffi vulkan-object")
        return
    except (OSError, DeviceError):
        found = []
    if not found:
        register.unavailable("vulkan", "no Vulkan driver is installed", _INSTALL)
    for adapter in found:
        if adapter.lack:
            register.unavailable("vulkan", f"{adapter.name} {adapter.lack}", "Update its driver.")
    for number, adapter in enumerate(each for each in found if not each.lack):
        from gingham_vulkan.device import device_for  # Deferred: it loads the compiler.

        register(device_for(f"vulkan:{number}", adapter))
