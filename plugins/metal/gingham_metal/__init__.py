"""The gingham plugin for the GPUs of Macs."""

import sys

from gingham.plugin import DeviceRegistrar, hookimpl
from gingham_metal.words import STANDING, check_command

GINGHAM_API = 1


@hookimpl
def register_devices(register: DeviceRegistrar) -> None:
    try:
        from gingham_metal.pyobjc import api  # Deferred: PyObjC exists only on macOS.
    except ImportError as error:
        if sys.platform == "darwin":
            fix = "pip install --force-reinstall pyobjc-framework-Metal"
            register.unavailable("metal", f"PyObjC does not load: {error}", fix)
        else:
            fix = f"On a Mac, check it with: {check_command('metal')}"
            register.unavailable("metal", f"needs macOS; {STANDING}", fix)
        return
    from gingham_metal.device import offer
    from gingham_metal.pyobjc.session import Session

    offer(register, "metal", api.gpus(), Session)
