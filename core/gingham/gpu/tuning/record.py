"""What has been measured of one device under one driver, and the file that keeps it."""

from __future__ import annotations

import functools
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gingham.core.devices import Device
from gingham.core.devices.settings import settings_path
from gingham.errors import SettingsError
from gingham.gpu.micro_kernels.base import Tile
from gingham.gpu.micro_kernels.multiply_add import EVERY_TILE, MULTIPLY_ADD, staged_like
from gingham.gpu.traits import Choice, GpuTraits
from gingham.support.files import name_for, replace_text

VERSION = 1
MOST_UNITS = 1024  # Several times the largest GPU's.
_MOST_BYTES = 2**22  # Some twenty thousand products.
_ROOMY_SUMS = 64  # For each thread: more than any light tile has.
_LEAST, _MOST = 1e-9, 1e12  # No cost that was measured lies outside these.

COSTS = frozenset(
    {"launch_cycles", "turn_cycles", "latency_cycles", "partial_sums_per_cycle"}
    | {"bytes_per_cycle", "shared_bytes_per_cycle", "cached_bytes", "streamed_products_per_cycle"}
)
PACE = (
    "products_per_cycle",
    "fetched_bytes_per_cycle",
    "results_per_cycle",
    "start_cycles",
    "wait_cycles",
    "busy_threads",
)


@dataclass(frozen=True, eq=False)
class Record:
    """What is empty has not been measured."""

    units: int = 0
    tiles: tuple[Tile, ...] = ()
    pace: Mapping[str, float] = field(default_factory=dict)
    costs: Mapping[str, float] = field(default_factory=dict)
    choices: tuple[Choice, ...] = ()


@functools.lru_cache(64)  # Kernels are remembered by the identity of their micro-kernel.
def applied(record: Record, traits: GpuTraits) -> GpuTraits:
    """Return a device's default traits, with what has been measured in their place."""
    if record.tiles:
        sums = max(tile.rows * tile.columns // (tile.down * tile.across) for tile in record.tiles)
        # A GPU that has shown itself to have the registers gets attention's larger blocks too.
        plain = MULTIPLY_ADD if sums >= _ROOMY_SUMS else traits.multiply_add
        pace = plain.pace._replace(**record.pace)  # type: ignore[arg-type]
        plain = replace(plain, tiles=staged_like(traits.multiply_add, record.tiles), pace=pace)
        traits = replace(traits, multiply_add=plain, accumulators=max(sums, traits.accumulators))
    return replace(
        traits,
        units=record.units or traits.units,
        costs=replace(traits.costs, **record.costs),  # type: ignore[arg-type]
        choices=traits.choices | frozenset(record.choices),
    )


def path_for(device: Device) -> Path:
    """A description names the card and its driver, so equal cards share a file."""
    words = "-".join(re.findall("[a-z0-9]+", device.description.lower())[:6])[:60]
    digest = name_for(_identity(device))[:8]
    return settings_path().with_name("tuning") / f"{device.family}-{words}-{digest}.json"


def _identity(device: Device) -> str:
    return f"{device.family}: {device.description}"


def save(device: Device, record: Record) -> Path:
    path = path_for(device)
    content = {"version": VERSION, "device": _identity(device), **vars(record)}
    try:
        replace_text(path, json.dumps(content) + "\n")
    except OSError as error:
        raise SettingsError(
            f"Could not write {path}: {error.strerror}. It lies beside GINGHAM_CONFIG's file."
        ) from error
    return path


def load(device: Device) -> Record:
    """Return a device's record. A file that cannot be trusted costs a notice, and some speed."""
    path = path_for(device)
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is too large")
        return _parsed(json.loads(path.read_text(encoding="utf-8-sig")), _identity(device))
    except (FileNotFoundError, NotADirectoryError):
        return Record()
    except (OSError, _Foreign) as error:
        cause = getattr(error, "strerror", None) or str(error)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        cause = "it is damaged"
    logging.getLogger("gingham").warning(
        "The tuning file %s is ignored: %s. To measure again, run `gingham setup --device %s`.",
        path,
        cause,
        device.name,
    )
    return Record()


class _Foreign(Exception):
    """A sound file, but not for this device or this gingham."""


def _parsed(content: Any, identity: str) -> Record:
    if content["version"] != VERSION:
        raise _Foreign(f"it has version {content['version']!r:.20}, and this gingham has {VERSION}")
    if content["device"] != identity:
        raise _Foreign(f"it was measured on {content['device']!r:.200}")
    # A tile is only ever looked up, here and for a choice, so no file can ask for an untried one.
    tiles = tuple([EVERY_TILE[EVERY_TILE.index(Tile(*each))] for each in content["tiles"]])
    choices = [
        Choice(
            tuple(map(_count, sizes)), str(dtype), str(kind), Tile(*map(_count, tile)), _count(n)
        )
        for sizes, dtype, kind, tile, n in content["choices"]
    ]
    if content["units"] not in range(MOST_UNITS + 1):
        raise ValueError("units")
    pace, costs = _numbers(content["pace"], PACE), _numbers(content["costs"], COSTS)
    return Record(int(content["units"]), tiles, pace, costs, tuple(choices))


def _count(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(value)
    return value


def _numbers(table: Any, names: Any) -> dict[str, float]:
    if not all(name in names and _LEAST <= value <= _MOST for name, value in table.items()):
        raise ValueError(table)
    return table


def bounded(table: Mapping[str, float]) -> dict[str, float]:
    """Return measurements as a file may hold them."""
    return {name: float(f"{min(max(value, _LEAST), _MOST):.4g}") for name, value in table.items()}
