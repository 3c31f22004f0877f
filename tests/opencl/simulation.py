"""What runs in a child process, whose loader knows Oclgrind."""

from dataclasses import replace

from gingham.core.devices.discovery import plugins
from gingham.testing import Mismatch, all_cases
from gingham_opencl.language import OPENCL_C
from opencl.graphs import COOPERATIVE, as_gpu, check, product, reductions

CASES = ("dot/primes", "conv/dilated", "reduce/layer_normalization")


def simulate(removed):
    """Yield the graphs that come out right without the `removed` barriers."""
    (device,) = [each for each in plugins().devices_of("opencl") if "Oclgrind" in each.description]
    # Oclgrind does not know the intrinsic that LLVM makes of `restrict`.
    renderer = replace(OPENCL_C, restrict="", **dict.fromkeys(removed, ""))
    device = as_gpu(replace(device, renderer=renderer))
    for build in (
        [product if "local_barrier" in removed else reductions] if removed else COOPERATIVE
    ):
        try:
            check(device, build, hostile_seeds=())
            yield build.__name__
        except Mismatch:
            assert removed
    for case in all_cases():
        if case.name in CASES and not removed:
            case.check(device)
            yield case.name
