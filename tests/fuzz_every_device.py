"""Fuzz the CPU under guard pages, OpenCL, Vulkan and Metal's stand-in, in turns of equal time.

Run it as `python tests/fuzz_every_device.py MINUTES [FIRST_SEED]`.
"""

import contextlib
import faulthandler
import os
import sys
import time

from gingham.core.devices import find_device
from gingham.testing import Mismatch
from gingham.testing.fuzz import check_seed
from llvm_cpu.guard_pages import guarded
from metal.macs import APPLE, opened


def clocks():
    """Elapsed and processor time. The lesser counts, so that a busy machine shortens no run."""
    children = os.times()
    return time.monotonic(), time.process_time() + children.children_user + children.children_system


def main(minutes, first=0):
    devices = [*map(find_device, ("llvm_cpu", "opencl", "vulkan")), opened(APPLE)]
    graphs, seconds, failures = dict.fromkeys(devices, 0), dict.fromkeys(devices, 0.0), 0
    while sum(seconds.values()) < 60 * minutes:
        device = min(devices, key=seconds.get)
        seed, start = first + graphs[device], clocks()
        try:
            with guarded(seed) if device is devices[0] else contextlib.nullcontext():
                check_seed(device, seed)
        except Mismatch as error:
            print(error, flush=True)
            failures += 1
        graphs[device] += 1
        seconds[device] += min(now - then for now, then in zip(clocks(), start, strict=True))
    for device, count in graphs.items():
        print(f"{device.name}: {count} graphs from seed {first}")
    print(f"{failures} failed, in {sum(seconds.values()) / 60:.0f} minutes")
    return failures


if __name__ == "__main__":
    faulthandler.enable()
    sys.exit(min(1, main(*map(int, sys.argv[1:]))))
