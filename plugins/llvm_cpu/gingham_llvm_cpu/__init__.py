"""The CPU plugin: vector code from llvmlite, run by a native thread pool."""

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
    from gingham_llvm_cpu.device import CpuDevice  # Deferred: loading LLVM takes a while.

    register(CpuDevice.for_host())


@hookimpl
def register_kernels(register: Callable[..., None]) -> None:
    register(ops.ArgSort, "llvm_cpu", argsort)
