"""The OpenCL loader that pyopencl uses, for the calls that pyopencl lacks or makes too slowly."""

import ctypes
import sys
from pathlib import Path

import pyopencl as cl


def _library() -> str:
    """Windows finds no function through a module's imports, and there the wheel has its own."""
    if sys.platform != "win32":
        return cl._cl.__file__
    bundled = Path(cl.__file__).parents[1].glob("pyopencl.libs/opencl*.dll")
    return str(next(bundled, "OpenCL.dll"))


# A PyDLL keeps the GIL, which another thread would otherwise take for milliseconds at each call.
loader = ctypes.PyDLL(_library())

_PCI_BUS_INFO = 0x410F


def bus_address(handle: cl.Device) -> tuple[int, ...] | None:
    """Return where a card is plugged in, if its driver says."""
    if "cl_khr_pci_bus_info" not in handle.extensions:
        return None
    address = (ctypes.c_uint32 * 4)()
    device, size = ctypes.c_void_p(handle.int_ptr), ctypes.c_size_t(ctypes.sizeof(address))
    status = loader.clGetDeviceInfo(device, _PCI_BUS_INFO, size, address, None)
    return None if status else tuple(address)
