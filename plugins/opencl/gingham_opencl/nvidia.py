"""Find NVIDIA's driver, and say what its cards can do."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyopencl as cl

from gingham.dtypes import HALVES
from gingham.gpu import GpuTraits
from gingham_opencl.warpgroups import HalfWarpgroups, Tf32Warpgroups
from gingham_opencl.warps import HalfUnits, Tf32Units

LIBRARY = "libnvidia-opencl.so.1"
VENDORS = Path("/etc/OpenCL/vendors")
_AMPERE = 8  # The first generation with these shapes of mma, and with TF32 and bfloat16.
_HOPPER = 9  # The only one with wgmma.
_HOPPER_DRIVER = 580  # The oldest seen to take it, and more local memory than it reports.
_HOPPER_LOCAL_BYTES = 200 * 2**10


def _is_unregistered() -> bool:
    if sys.platform != "linux" or os.environ.get("OCL_ICD_VENDORS"):
        return False
    try:
        ctypes.CDLL(LIBRARY)
        return not any(LIBRARY.encode() in file.read_bytes() for file in VENDORS.glob("*.icd"))
    except OSError:
        return False


@contextlib.contextmanager
def driver_registered() -> Iterator[None]:
    """Show the loader the driver where no ICD file names it, as in most containers."""
    if not _is_unregistered():
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in VENDORS.glob("*.icd"):
            shutil.copy(file, folder)
        Path(folder, "gingham-nvidia.icd").write_text(LIBRARY + "\n")
        os.environ["OCL_ICD_VENDORS"] = folder + os.sep
        try:
            yield
        finally:
            del os.environ["OCL_ICD_VENDORS"]


def drives(handle: cl.Device) -> bool:
    """Whether this is NVIDIA's own driver. Others for its cards take no PTX."""
    return "cl_nv_device_attribute_query" in handle.extensions


def documented_traits(handle: cl.Device, general: GpuTraits) -> GpuTraits:
    """Return the traits that rest only on what the driver reports."""
    has_units = handle.compute_capability_major_nv >= _AMPERE
    return replace(
        general,
        local_bytes=handle.local_mem_size - 64,  # The compiler keeps a few bytes for itself.
        accumulators=128,
        matrix_units=(HalfUnits(HALVES),) if has_units else (),
        tf32_units=(Tf32Units(("float32",)),) if has_units else (),
    )


def traits(handle: cl.Device, general: GpuTraits) -> GpuTraits:
    known = documented_traits(handle, general)
    driver = handle.driver_version.partition(".")[0]
    is_recent = driver.isdigit() and int(driver) >= _HOPPER_DRIVER
    if handle.compute_capability_major_nv != _HOPPER or not is_recent:
        return known
    return replace(
        known,
        local_bytes=_HOPPER_LOCAL_BYTES,
        matrix_units=(HalfWarpgroups(HALVES), *known.matrix_units),
        tf32_units=(Tf32Warpgroups(("float32",)), *known.tf32_units),
    )
