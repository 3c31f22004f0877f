"""How much of a GPU's fitted float32 speed is recovered by measuring, from another's traits."""

import argparse
import statistics
from dataclasses import replace
from types import SimpleNamespace

import pyopencl as cl

import gingham
from gingham.core.devices import find_device, using
from gingham.gpu.costs import Costs, Pace
from gingham.gpu.tuning.calibration import calibrate
from gingham.gpu.tuning.record import Record
from gingham_opencl.device import OpenCLDevice
from gingham_opencl.vendors import traits_of

TRAINING = ["mlp", "convnet", "lstm", "text_gru", "transformer", "tiny_yolo"]
ROUND_COSTS = Costs(
    launch_cycles=10_000,
    turn_cycles=10_000,
    latency_cycles=1000,
    bytes_per_cycle=10,
    shared_bytes_per_cycle=10,
    cached_bytes=10_000,
    streamed_products_per_cycle=10,
    partial_sums_per_cycle=1,
)


def measured_as_a_small_card(device: OpenCLDevice) -> OpenCLDevice:
    """Describe the device as a Radeon RX 560, with no fitted number, and then measure it."""
    card = SimpleNamespace(
        name="gfx803",
        type=cl.device_type.GPU,
        vendor_id=0x1002,
        extensions="",
        local_mem_size=2**16,
        max_compute_units=16,
        max_clock_frequency=1200,
        max_work_group_size=256,
        max_work_item_sizes=[256] * 3,
        max_parameter_size=1024,
        global_mem_size=device.handle.global_mem_size,
        max_mem_alloc_size=device.handle.max_mem_alloc_size,
    )
    traits = traits_of(card)
    plain = replace(traits.multiply_add, pace=Pace(100, 10, 10, 1000, 1000))
    small = replace(device, traits=replace(traits, costs=ROUND_COSTS, multiply_add=plain))
    stages = calibrate(small, 30)
    try:
        while True:
            print("Measuring", next(stages))
    except StopIteration as end:
        small.tuning = end.value.record
    return small


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=TRAINING, choices=TRAINING)
    parser.add_argument("--cpu-sizes", action="store_true")
    options = parser.parse_args()
    gingham.install_backend()
    from measure import measure

    fitted = find_device("opencl")
    fitted.tuning = Record()  # Whatever `gingham setup` has saved is left aside.
    devices, shares = [fitted, measured_as_a_small_card(fitted)], []
    for name in options.only:
        times = []
        for device in devices:
            with using(device):
                times.append(measure(name, not options.cpu_sizes, 1.0)["step_ms"])
        shares.append(times[0] / times[1])
        print(f"{name}: {times[0]:.2f} ms fitted, {times[1]:.2f} ms measured, {shares[-1]:.0%}")
    print(f"Geometric mean: {statistics.geometric_mean(shares):.0%}")
