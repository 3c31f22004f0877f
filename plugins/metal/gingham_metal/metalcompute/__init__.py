"""The devices `metalcompute:N`: the same GPUs through a second binding, used only on request."""

import sys

from gingham.plugin import DeviceRegistrar, hookimpl

GINGHAM_API = 1


@hookimpl
def register_devices(register: DeviceRegistrar) -> None:
    try:
        from gingham_metal.metalcompute import api  # Deferred: it exists only on macOS.
    except ImportError as error:
        if sys.platform == "darwin":
            reason = f"this second way to the GPU, for when metal fails, does not load: {error}"
            register.unavailable("metalcompute", reason, "pip install metalcompute")
        return
    from gingham_metal.device import offer
    from gingham_metal.metalcompute.session import Session

    offer(register, "metalcompute", api.gpus(), Session)
