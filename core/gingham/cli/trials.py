"""Run what may crash a driver in another process, and say what it was doing if it does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from gingham.cli.subjects import models
from gingham.core.devices import Device, discovery, survey
from gingham.core.devices.isolation import Account, isolated
from gingham.errors import DeviceError

Choice = tuple[str | None, dict[str, str]]
"""What --device says, and the plugins to keep away from."""


def opened(choice: Choice) -> Device:
    """Return the device, in the other process."""
    name, unsafe = choice
    discovery.unsafe.update(unsafe)
    device = models.chosen_device(name)
    device.synchronize()  # If it will not open, say so once and not for every case.
    return device


class Trials:
    """Runs generators that take a `Choice` first, and yield an item once the device is open."""

    def __init__(self, device: str | None) -> None:
        self._device = device
        self._unsafe: dict[str, str] = {}

    def run(
        self,
        generator: Callable[..., Iterator[Any]],
        *arguments: Any,
        watch: Callable[[Any], object],
        seconds: float | None = None,
    ) -> Account:
        """Return an account with at least that first item. An error over there is raised here."""
        choice = self._device, self._unsafe
        account = isolated(generator, choice, *arguments, seconds=seconds, watch=watch)
        if account.died and not account.items:
            # Another plugin may be to blame. If it is this one, the survey's words are clearer.
            if not self._unsafe and (unsafe := survey.survey().unsafe):
                self._unsafe = unsafe
                return self.run(generator, *arguments, watch=watch, seconds=seconds)
            raise DeviceError(f"Could not open {self._device or 'the device'}: {account.failure}")
        if account.failure is not None and not account.died:
            raise DeviceError(account.failure)
        return account
