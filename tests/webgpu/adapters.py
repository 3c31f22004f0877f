"""The first WebGPU adapter, and devices on which it passes for another."""

import functools
from dataclasses import replace

from gingham.devices import find_device


def opened(traits=None, **changes):
    """Return a device of its own. WebGPU itself then holds it to the adapter's limits."""
    adapter = find_device("webgpu").adapter
    from gingham_webgpu.drivers import device_for  # Only now is wgpu known to load.

    device = device_for("webgpu:0", replace(adapter, **changes))
    device.traits = replace(device.traits, **traits or {})
    return device


def limits(**changes):
    return type(find_device("webgpu").adapter.limits)(**changes)


@functools.cache
def plainest():
    """No optional feature, and WebGPU's default limits."""
    return opened(features=frozenset(), limits=limits())


@functools.cache
def as_gpu():
    """With the groups, tiles and unrolling that a GPU would get."""
    return opened({"units": 4}, kind="discrete")
