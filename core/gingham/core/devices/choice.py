"""Which device runs: code, then `GINGHAM_DEVICE`, then the settings, then the fastest."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

from gingham.core.devices import discovery, survey
from gingham.core.devices.device import Device
from gingham.core.devices.discovery import REFERENCE, family_of, plugins
from gingham.core.devices.hooks import Unavailable
from gingham.core.devices.settings import saved_device, settings_path
from gingham.errors import DeviceError

_scoped: ContextVar[Device | None] = ContextVar("gingham_device", default=None)
_chosen: Device | None = None
_turn = 0


class Request(NamedTuple):
    name: str
    asked_by: str


def standing_request(found: survey.Survey | None = None) -> Request | None:
    """Return the device that the environment or the settings ask for.

    Give `found` where this process is to load no driver.
    """
    if name := os.environ.get("GINGHAM_DEVICE", "").strip():
        return Request(name, "GINGHAM_DEVICE")
    if (saved := saved_device()) and family_of(saved) == "webgpu":
        saved = _in_place_of_webgpu(saved, found)
    return Request(saved, f"The settings file {settings_path()}") if saved else None


def _in_place_of_webgpu(saved: str, found: survey.Survey | None) -> str | None:
    """The WebGPU plugin numbered cards as Vulkan's does, but on Windows listed each one twice."""
    name = f"vulkan:{saved.strip().partition(':')[2] or 0}"
    if found:
        is_here, left_out = name in [each.name for each in found.devices], found.left_out
    else:
        is_here, left_out = plugins().named(name) is not None, plugins().left_out()
    is_shifted = any(family_of(each.name) == "vulkan" for each in left_out)
    if is_here and not is_shifted and (sys.platform != "win32" or name == "vulkan:0"):
        return name
    logging.getLogger("gingham").warning(
        "%s names %s, but the Vulkan plugin has replaced WebGPU's, so gingham chooses a device "
        "itself. Run `gingham setup` to see what to install, and to choose again.",
        settings_path(),
        saved,
    )
    return None


def not_here(
    request: Request, names: Iterable[str], left_out: Iterable[Unavailable]
) -> DeviceError:
    lines = [
        f"{request.asked_by} asks for the device {request.name!r}, which is not here. "
        f"The devices are: {', '.join(names)}."
    ]
    for item in left_out:
        if family_of(item.name) == family_of(request.name):
            lines.append(f"{item.name} was left out: {item.reason.rstrip('.')}. {item.fix}".strip())
    return DeviceError("\n".join([*lines, "Run `gingham setup` to choose one, or to find more."]))


def find_device(name: str, asked_by: str = "The program") -> Device:
    """Return the device of this name. A family's name alone means its first device."""
    if (device := plugins().named(name)) is None:
        names = [each.name for each in survey.every_device()]
        raise not_here(Request(name, asked_by), names, plugins().left_out())
    return device


def take_turn(turn: int) -> None:
    """Leave the first `turn` GPUs to other processes on this host, unless one is asked for."""
    global _turn
    _turn = turn
    _default_device.cache_clear()


@cache
def _default_device() -> Device:
    first = _first_choice()
    if not _turn or first.traits.kind != "gpu" or ":" in os.environ.get("GINGHAM_DEVICE", ""):
        return first
    family = [d for d in plugins().devices_of(first.family) if d is not first]
    others = [d for d in family if d.traits.kind == "gpu" and d.traits.automatic]
    gpus = [first, *sorted(others, key=lambda device: -device.traits.gflops)]
    return gpus[_turn % len(gpus)]


def _first_choice() -> Device:
    if request := standing_request():
        return find_device(*request)
    if (recent := survey.recent_choice()) is not None:
        return recent
    devices = [d for d in survey.every_device() if d.traits.automatic and d.name != REFERENCE]
    causes = [f"{name} was left out: {how}" for name, how in discovery.unsafe.items()]
    if len(devices) == 1:
        name = devices[0].name
    else:
        from gingham.core.devices import verdicts  # Deferred: most machines have no choice to make.

        listings = [survey.Listing.of(device, plugins()) for device in devices]
        name, failures = verdicts.fastest_passing(listings, discovery.unsafe)
        causes += [f"{each} failed its self-check: {cause}" for each, cause in failures.items()]
    if name == REFERENCE:
        absent = [item for item in plugins().left_out() if item.name not in discovery.unsafe]
        causes += [f"{item.name} was left out: {item.reason.rstrip('.')}" for item in absent]
    if causes or name == REFERENCE:
        logging.getLogger("gingham").warning(
            "gingham runs on %s, since %s. Run `gingham setup` to check again and choose.",
            name,
            "; ".join(causes) or "it found nothing faster",
        )
    elif find_device(name).shares_host_memory:
        survey.remember_choice(name)
    return find_device(name)


def current_device() -> Device:
    """Return the device on which work runs now."""
    return _scoped.get() or _chosen or _default_device()


def use(device: str | Device | None) -> None:
    """Run on this device from now on, in every thread. None goes back to the default."""
    global _chosen
    _chosen = find_device(device) if isinstance(device, str) else device


@contextlib.contextmanager
def using(device: str | Device) -> Iterator[Device]:
    """Run on this device inside a `with` block, in this thread."""
    chosen = find_device(device) if isinstance(device, str) else device
    token = _scoped.set(chosen)
    try:
        yield chosen
    finally:
        _scoped.reset(token)
