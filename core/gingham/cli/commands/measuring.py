"""The part of `gingham setup` that measures the chosen GPU's costs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gingham.cli import output
from gingham.core.devices.isolation import isolated
from gingham.core.devices.survey import Listing
from gingham.core.devices.verdicts import reopened

# With the checks before it and the step that is under way at the end, `setup` takes under a minute.
_ALL_SECONDS = 45.0
_LEAST_SECONDS, _MOST_SECONDS = 15.0, 30.0

Report = dict[str, Any]


def measure(device: Listing, unsafe: Mapping[str, str], timeout: float, spent: float) -> Report:
    """Measure and save. If that fails, the device keeps the costs that it had."""
    seconds = min(max(_ALL_SECONDS - spent, _LEAST_SECONDS), _MOST_SECONDS)
    with output.working(f"Measuring {device.name}") as update:

        def show(item: str | Report) -> None:
            if isinstance(item, str):
                update(f"Measuring {device.name}: {item}")

        account = isolated(_calibrate, device.name, unsafe, seconds, seconds=timeout, watch=show)
    if account.failure is None:
        return account.items[-1]
    stage = f"while measuring {account.items[-1]}, " if account.items else ""
    return {"error": stage + account.failure}


def _calibrate(name: str, unsafe: Mapping[str, str], seconds: float) -> Iterator[str | Report]:
    from gingham.gpu.device import GpuDevice  # Deferred, so that other commands start sooner.
    from gingham.gpu.tuning import calibration, record

    device = reopened(name, unsafe)
    assert isinstance(device, GpuDevice)
    found = yield from calibration.calibrate(device, seconds)
    path = record.save(device, replace(found.record, choices=device.tuning.choices))
    yield {
        "launch_seconds": found.launch_seconds,
        "bytes_per_second": found.bytes_per_second,
        "flops": found.flops,
        "units": found.record.units,
        "tiles_tried": found.tried,
        "tiles_kept": len(found.record.tiles),
        "tiles_wrong": found.wrong,
        "path": str(path),
    }


def show(report: Report) -> None:
    if "error" in report:
        output.say(f"Its costs were not measured: {report['error']}", "yellow")
        return
    output.say(
        f"Measured: a launch {output.duration(report['launch_seconds'])}, "
        f"memory {report['bytes_per_second'] / 1e9:,.0f} GB/s, "
        f"float32 {report['flops'] / 1e9:,.0f} GFLOP/s on {report['units']} units."
    )
    output.say(
        f"Tried {report['tiles_tried']} tiles. The results are in {report['path']}", output.QUIET
    )
    if wrong := len(report["tiles_wrong"]):
        output.say(f"{wrong} did not build or gave wrong answers, and will not be used.", "yellow")
