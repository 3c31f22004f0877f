"""A stand-in for both bindings of Metal that runs kernels, unedited, on an x86-64 Linux processor.

It checks the logic of kernels and of their launching. It says nothing about Apple's compiler,
rounding or speed.

    with simulate(Gpu(simdgroup_matrices=False)) as metalcompute:
        device = metalcompute.Device()
"""

import contextlib
import platform
import sys
from collections.abc import Iterator
from types import ModuleType

if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
    import pytest

    pytest.skip("The stand-in for Metal needs Linux on x86-64.", allow_module_level=True)

from . import Metal, metalcompute, objc
from .hardware import Fault, Gpu, machine

__all__ = ["MODULES", "Fault", "Gpu", "machine", "simulate"]

MODULES = {"Metal": Metal, "objc": objc, "metalcompute": metalcompute}


@contextlib.contextmanager
def simulate(*gpus: Gpu) -> Iterator[ModuleType]:
    """Make the bindings find these GPUs, and raise any fault still unseen at the end."""
    outer_gpus, machine.gpus = machine.gpus, gpus or (Gpu(),)
    added = MODULES.keys() - sys.modules.keys()
    sys.modules.update(MODULES)
    try:
        yield metalcompute
    finally:
        machine.gpus = outer_gpus
        for name in added:
            del sys.modules[name]
        machine.raise_fault()
