"""The CPU plugin: vector code from llvmlite, run by a native thread pool."""

import sys
from collections.abc import Callable
from importlib.util import find_spec

from gingham.plugin import DeviceRegistrar, hookimpl, ops
from gingham_llvm_cpu.sorting import argsort

GINGHAM_API = 1


@hookimpl
def register_devices(register: DeviceRegistrar) -> None:
    if find_spec("llvmlite") is None:
        register.unavailable("llvm_cpu", "llvmlite is not installed", "pip install llvmlite")
        return
    # Deferred: loading LLVM takes a while.
    if sys.platform == "darwin":
        from gingham_llvm_cpu.accelerate.device import AcceleratedDevice as Host
    else:
        from gingham_llvm_cpu.device import CpuDevice as Host

    register(Host.for_host())


@hookimpl
def register_kernels(register: Callable[..., None]) -> None:
    register(ops.ArgSort, "llvm_cpu", argsort)
