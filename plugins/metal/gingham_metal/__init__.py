"""The gingham plugin for the GPUs of Macs."""

import platform
import sys
from dataclasses import replace

from gingham.plugin import DeviceRegistrar, hookimpl

GINGHAM_API = 1

_STANDING = "tested under emulation, not yet on Apple hardware"


@hookimpl
def register_devices(register: DeviceRegistrar) -> None:
    try:
        from gingham_metal import binding  # Deferred: metalcompute exists only on macOS.
    except ImportError as error:
        if sys.platform == "darwin":
            fix = "pip install --force-reinstall metalcompute"
            register.unavailable("metal", f"metalcompute does not load: {error}", fix)
        else:
            fix = f"On a Mac, check it with: {_check_command('metal')}"
            register.unavailable("metal", f"needs macOS; {_STANDING}", fix)
        return
    from gingham_metal.device import TRAITS, MetalDevice
    from gingham_metal.language import MSL

    gpus = binding.gpus()
    if not gpus:
        register.unavailable("metal", "macOS shows this process no GPU with Metal")
    system = f"macOS {platform.mac_ver()[0]}".strip()
    for gpu in gpus:
        name = f"metal:{gpu.index}"
        description = f"{gpu.name} ({system}): {_STANDING}. Check it with: {_check_command(name)}"
        # The binding does not give Metal's limit on a buffer. It is seldom under half the memory.
        traits = replace(TRAITS, allocation_bytes=gpu.memory_bytes // 2, arenas=4)
        register(MetalDevice(name, description, traits, renderer=MSL, gpu=gpu))


def _check_command(name: str) -> str:
    return f"gingham check --device {name} --json"
