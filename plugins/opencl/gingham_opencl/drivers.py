"""Find the devices that the installed drivers offer, and say why any is left out."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path

import pyopencl as cl

from gingham.plugin import DeviceError, DeviceRegistrar
from gingham.plugin.gpu import GpuTraits
from gingham_opencl import nvidia
from gingham_opencl.building import require_compiler
from gingham_opencl.device import OpenCLDevice
from gingham_opencl.language import OPENCL_C, OPENCL_C_ON_CPU
from gingham_opencl.loader import CallError, bus_address
from gingham_opencl.vendors import traits_of

_FEWEST_LOCAL_BYTES = 16384
_INSTALL = (
    "Install your GPU's OpenCL driver: on Debian and Ubuntu, `sudo apt install intel-opencl-icd` "
    "for Intel, `mesa-opencl-icd` or ROCm for AMD, and the proprietary driver for NVIDIA."
    if sys.platform == "linux"
    else "Install the latest graphics driver from your GPU's maker."
)
_ENABLE = "Name your GPU's Mesa driver, as in RUSTICL_ENABLE=radeonsi for AMD or iris for Intel."
_NEWER = "Install a newer driver. For a CPU, conda-forge's `pocl` knows recent processors."
_AMD_KERNEL_DRIVER = Path("/sys/module/amdgpu")


@contextlib.contextmanager
def _rusticl_enabled() -> Iterator[None]:
    """Mesa lists no AMD card unless this is set, or the distribution has opted in."""
    if "RUSTICL_ENABLE" in os.environ or not _AMD_KERNEL_DRIVER.exists():
        yield
        return
    os.environ["RUSTICL_ENABLE"] = "radeonsi"
    try:
        yield
    finally:
        del os.environ["RUSTICL_ENABLE"]


def _is_mesa(platform: cl.Platform) -> bool:
    with contextlib.suppress(cl.Error):  # A driver that fails is reported later.
        return platform.name in ("rusticl", "Clover")
    return False


def _lacks_linker(platform: cl.Platform) -> bool:
    """pip's PoCL aborts if `ld` is not on PATH, which some editors leave nearly empty."""
    if platform.name != "Portable Computing Language" or "PoCL 3." not in platform.version:
        return False
    if not shutil.which("ld") and shutil.which("ld", path=os.defpath):
        os.environ["PATH"] = os.pathsep.join(filter(None, [os.environ.get("PATH"), os.defpath]))
    return not shutil.which("ld")


def offer_devices(register: DeviceRegistrar) -> None:
    try:
        with nvidia.driver_registered(), _rusticl_enabled():
            # A card is listed under its first driver, and its maker's is the better tried.
            platforms = sorted(cl.get_platforms(), key=_is_mesa)
    except cl.Error:  # This is how the loader says that there are none.
        platforms = []
    if not platforms:
        register.unavailable("opencl", "no OpenCL driver is installed", _INSTALL)
    usable: dict[Hashable, tuple[cl.Device, GpuTraits]] = {}
    for number, platform in enumerate(platforms):
        if platform in platforms[:number]:  # A loader may read one ICD file twice.
            continue
        driver = "an OpenCL driver"
        try:
            driver = f"the driver {platform.name.strip()!r}"
            handles = platform.get_devices()
            if not handles:
                fix = _ENABLE if platform.name == "rusticl" else _INSTALL
                register.unavailable("opencl", f"{driver} finds no device", fix)
            twins: Counter[str] = Counter()
            for handle in handles:
                name = handle.name.strip()
                twins[name] += 1
                identity = bus_address(handle) or (name, twins[name])
                if identity in usable:
                    register.unavailable("opencl", f"{driver} lists {name} a second time")
                elif lack := _lack(handle):
                    register.unavailable("opencl", f"{name} {lack}", "Update its driver.")
                elif _lacks_linker(platform):
                    register.unavailable("opencl", f"{driver} needs `ld`", "Install binutils.")
                elif fault := _compiler_fault(handle):
                    reason = f"{driver} {handle.driver_version.strip()} cannot build a kernel"
                    register.unavailable("opencl", f"{reason} for {name}: {fault}", _NEWER)
                else:
                    usable[identity] = handle, traits_of(handle)
        except cl.Error as error:
            register.unavailable("opencl", f"{driver} fails: {error}", "Reinstall or remove it.")
    ranked = sorted(usable.values(), key=lambda pair: (pair[1].kind == "cpu", -pair[1].gflops))
    for number, (handle, traits) in enumerate(ranked):
        description = f"{handle.name.strip()} (driver {handle.driver_version.strip()})"
        portable = OPENCL_C if traits.kind == "gpu" else OPENCL_C_ON_CPU
        renderer = nvidia.renderer(handle) if nvidia.drives(handle) else portable
        register(
            OpenCLDevice(f"opencl:{number}", description, traits, renderer=renderer, handle=handle)
        )


def _compiler_fault(handle: cl.Device) -> str:
    try:
        require_compiler(handle)
    except (DeviceError, CallError) as error:
        return str(error)
    return ""


def _lack(handle: cl.Device) -> str:
    if not (handle.available and handle.compiler_available):
        return "is switched off, or has no compiler"
    if [int(n) for n in re.findall(r"\d+", handle.opencl_c_version)[:2]] < [1, 2]:
        return f"has only {handle.opencl_c_version.strip()}, and gingham needs 1.2"
    if handle.profile != "FULL_PROFILE" and "cles_khr_int64" not in handle.extensions:
        return "has no 64-bit integers"
    if handle.local_mem_size < _FEWEST_LOCAL_BYTES:
        return f"has {handle.local_mem_size} bytes of local memory, not {_FEWEST_LOCAL_BYTES}"
    return ""
