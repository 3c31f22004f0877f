"""The OpenCL loader that pyopencl uses, for the calls that pyopencl lacks or makes too slowly."""

import ctypes
import inspect
import sys
from pathlib import Path

import pyopencl as cl


def _library() -> str:
    """Windows finds no function through a module's imports, and there the wheel has its own."""
    if sys.platform != "win32":
        return inspect.getfile(cl.Context)
    bundled = Path(cl.__file__).parents[1].glob("pyopencl.libs/opencl*.dll")
    return str(next(bundled, "OpenCL.dll"))


# A PyDLL keeps the GIL, which another thread would otherwise take for milliseconds at each call.
loader = ctypes.PyDLL(_library())
_patient_loader = ctypes.CDLL(_library())  # For builds, which run side by side.
_patient_loader.clCreateProgramWithSource.restype = ctypes.c_void_p

_PCI_BUS_INFO = 0x410F


class CallError(Exception):
    """A call to the loader has failed."""

    def __init__(self, routine: str, status: int) -> None:
        super().__init__(f"{routine} failed: {cl.status_code.to_string(status, 'error %d')}")


def program_from(context: cl.Context, text: str) -> cl.Program:
    """Return a program that is not yet built. pyopencl would put it through a cache of its own."""
    source, status = ctypes.c_char_p(text.encode()), ctypes.c_int32()
    made = _patient_loader.clCreateProgramWithSource(
        ctypes.c_void_p(context.int_ptr), 1, ctypes.byref(source), None, ctypes.byref(status)
    )
    if status.value:
        raise CallError("clCreateProgramWithSource", status.value)
    return cl.Program.from_int_ptr(made, retain=False)


def build(program: cl.Program, options: str) -> None:
    """pyopencl would add options of its own, and warn of every log."""
    handle = ctypes.c_void_p(program.int_ptr)
    if status := _patient_loader.clBuildProgram(handle, 0, None, options.encode(), None, None):
        raise CallError("clBuildProgram", status)


def bus_address(handle: cl.Device) -> tuple[int, ...] | None:
    """Return where a card is plugged in, if its driver says."""
    if "cl_khr_pci_bus_info" not in handle.extensions:
        return None
    address = (ctypes.c_uint32 * 4)()
    device, size = ctypes.c_void_p(handle.int_ptr), ctypes.c_size_t(ctypes.sizeof(address))
    status = loader.clGetDeviceInfo(device, _PCI_BUS_INFO, size, address, None)
    return None if status else tuple(address)
