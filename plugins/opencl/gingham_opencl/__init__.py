"""The gingham plugin for GPUs with an OpenCL 1.2 driver."""

from gingham.plugin import DeviceRegistrar, hookimpl

GINGHAM_API = 1


@hookimpl
def register_devices(register: DeviceRegistrar) -> None:
    try:
        import pyopencl  # noqa: F401 - Deferred: it loads a system library, which may be missing.
    except ImportError as error:
        fix = "pip install --force-reinstall --only-binary pyopencl pyopencl"
        register.unavailable("opencl", f"pyopencl does not load: {error}", fix)
        return
    from gingham_opencl.drivers import offer_devices

    offer_devices(register)
