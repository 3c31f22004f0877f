"""A stand-in for ``metalcompute`` that runs Metal kernels, unedited, on an x86-64 Linux processor.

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

from . import metalcompute
from .hardware import Fault, Gpu, machine

__all__ = ["Fault", "Gpu", "machine", "simulate"]


@contextlib.contextmanager
def simulate(*gpus: Gpu) -> Iterator[ModuleType]:
    """Make ``import metalcompute`` find these GPUs, and raise any fault still unseen at the end."""
    outer_gpus, outer_module = machine.gpus, sys.modules.get("metalcompute")
    machine.gpus, sys.modules["metalcompute"] = gpus or (Gpu(),), metalcompute
    try:
        yield metalcompute
    finally:
        machine.gpus = outer_gpus
        if outer_module is None:
            del sys.modules["metalcompute"]
        else:
            sys.modules["metalcompute"] = outer_module
        machine.raise_fault()
