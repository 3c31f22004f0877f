"""Fuzz the CPU under guard pages, OpenCL, Vulkan and Metal's stand-in, for equal times.

Run it as `python tests/fuzz_every_device.py MINUTES [FIRST_SEED]`. Each device has a process of its
own, since lavapipe's LLVM and PoCL's clash.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import sys
import time

from gingham.core.devices import find_device
from gingham.testing import Mismatch
from gingham.testing.fuzz import check_seed
from llvm_cpu.guard_pages import guarded
from metal.macs import APPLE, opened

DEVICES = ("llvm_cpu", "opencl", "vulkan", "metal")


def clocks():
    """Elapsed and processor time. The lesser counts, so that a busy machine shortens no run."""
    children = os.times()
    return time.monotonic(), time.process_time() + children.children_user + children.children_system


def fuzz(name, minutes, first=0):
    faulthandler.enable()
    device = opened(APPLE) if name == "metal" else find_device(name)
    start, seed, failures = clocks(), first, 0
    while min(now - then for now, then in zip(clocks(), start, strict=True)) < 60 * minutes:
        try:
            with guarded(seed) if name == "llvm_cpu" else contextlib.nullcontext():
                check_seed(device, seed)
        except Mismatch as error:
            print(error, flush=True)
            failures += 1
        seed += 1
    print(f"{device.name}: {seed - first} graphs from seed {first}, of which {failures} failed")
    sys.exit(min(1, failures))


def passes(name, minutes, *first):
    process = multiprocessing.get_context("spawn").Process(
        target=fuzz, args=(name, minutes, *first)
    )
    process.start()
    process.join()
    return process.exitcode == 0


if __name__ == "__main__":
    minutes, *first = map(int, sys.argv[1:])
    verdicts = [passes(name, minutes / len(DEVICES), *first) for name in DEVICES]
    sys.exit(not all(verdicts))
