"""The gingham plugin for GPUs with Vulkan."""

from gingham.plugin import DeviceRegistrar, hookimpl

GINGHAM_API = 1


@hookimpl
def register_devices(register: DeviceRegistrar) -> None:
    try:
        from gingham_webgpu import native  # noqa: F401 - Deferred: it loads a library.
    except (ImportError, OSError) as error:
        fix = "pip install --force-reinstall --only-binary wgpu 'wgpu>=0.33,<0.34'"
        register.unavailable("webgpu", f"wgpu does not load: {error}", fix)
        return
    from gingham_webgpu.drivers import offer_devices

    offer_devices(register)
