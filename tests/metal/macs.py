"""Macs for the plugin to run on, and graphs to run there."""

import contextlib
import functools
import sys

import gingham_metal.metalcompute
import gingham_metal.pyobjc
from gingham.core import ops
from gingham.core.devices import DeviceRegistrar
from gingham.testing import Inputs
from gingham_metal import language
from gingham_metal.metalcompute import language as checked_language
from metal.standin import Gpu, simulate

APPLE = Gpu("Apple M1 (stand-in)")
AMD = Gpu("AMD (stand-in)", unified_memory=False, simd_width=64, simdgroup_matrices=False)
UNRULY = Gpu("Apple M2 (stand-in)", honours_group_limit=False)
PLUGINS = {"metal": gingham_metal, "metalcompute": gingham_metal.metalcompute}
LANGUAGES = {"metal": language, "metalcompute": checked_language}
MATMUL = ops.Dot("mk", "kn", "mn")


def forget_bindings():
    """Have the plugin look for its bindings again."""
    for package in (gingham_metal.pyobjc, gingham_metal.metalcompute):
        if vars(package).pop("api", None):
            del sys.modules[f"{package.__name__}.api"]


@contextlib.contextmanager
def offered(*gpus, family="metal"):
    """Give what the plugin registers on a Mac with these GPUs. It forgets the Mac afterwards."""
    with simulate(*gpus):
        try:
            PLUGINS[family].register_devices(register := DeviceRegistrar())
            yield register
        finally:
            forget_bindings()


def opened(gpu, family="metal"):
    with offered(gpu, family=family) as register:
        [device] = register.devices
        device.synchronize()
    return device


_shared = functools.cache(opened)


def shared(gpu, family="metal"):
    """For tests that leave a device as they found it."""
    return _shared(gpu, family)


def trial_of(build):
    inputs = Inputs(0)
    return inputs.trial(build(inputs))


def bound(device, trial):
    """Return a compiled trial that has only arguments, and their buffers."""
    run = device.compile(trial.graph, trial.roles).bind([], [])
    return run, [device.upload(array) for array in trial.arrays]


def cooperative(inputs):
    """A product, a reduction and a scatter: the kernels whose threads work together."""
    x = inputs.normal((19, 300))
    rows = ops.Gather(0)(x, inputs.indices((7,), 19))
    product = MATMUL(x, inputs.normal((300, 21)))
    return inputs.with_gradients(product, ops.Reduce("sum", (1,))(x), rows)
