"""`gingham devices`: what there is to run on, what is missing, and what a program would get."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Annotated

import typer
from rich.padding import Padding

from gingham.cli import output
from gingham.cli.environment.hints import missing_plugins
from gingham.cli.output import JsonOption
from gingham.core.devices import survey
from gingham.core.devices.choice import Request, not_here, standing_request
from gingham.core.devices.discovery import answers_to
from gingham.core.devices.hooks import Unavailable
from gingham.core.devices.survey import Listing, Survey
from gingham.core.devices.verdicts import caveats_of, fastest_passing
from gingham.errors import GinghamError

TimeoutOption = Annotated[
    float, typer.Option(min=1, max=86_400, metavar="SECONDS", help="How long a driver may take.")
]


def look_around(timeout: float) -> Survey:
    with output.working("Looking for devices"):
        found = survey.survey(timeout)
    return replace(found, left_out=found.left_out + missing_plugins())


def requested(found: Survey, request: Request) -> Listing:
    for device in found.devices:
        if answers_to(device.name, request.name):
            return device
    raise not_here(request, [device.name for device in found.devices], found.left_out)


def show_left_out(left_out: Sequence[Unavailable]) -> None:
    if left_out:
        output.say("\nNot available", "bold")
    for item in left_out:
        line = output.text(f"{item.name}: {item.reason.rstrip('.')}.")
        output.console.print(Padding(line, (0, 0, 0, 2), expand=False))
        if item.fix:
            output.say(f"    {item.fix}", "cyan")


def devices(timeout: TimeoutOption = survey.PATIENCE_SECONDS, as_json: JsonOption = False) -> None:
    """List the devices, and what is missing for more."""
    found = look_around(timeout)
    default, chosen_by, error = None, "", None
    try:
        if request := standing_request(found):
            default, chosen_by = requested(found, request).name, request.asked_by
        else:
            with output.working("Timing the devices"):
                default, failures = fastest_passing(found.devices, found.unsafe)
            found.left_out.extend(
                Unavailable(name, f"it failed its self-check: {cause}", "gingham setup")
                for name, cause in failures.items()
            )
    except GinghamError as caught:
        error = str(caught)  # The list is just what is needed to put this right.

    with output.working("Trying the devices"):
        caveats = {each.name: caveats_of(each, found.unsafe, timeout) for each in found.devices}

    if as_json:
        report = {
            "devices": [asdict(each) | {"caveats": caveats[each.name]} for each in found.devices],
            "unavailable": [asdict(item) for item in found.left_out],
            "default": default,
            "chosen_by": chosen_by or None,
        }
        output.print_json(report | ({"error": error} if error else {}))
    else:
        rows = [
            (
                "*" if device.name == default else "",
                device.name,
                device.kind.upper(),
                device.description,
            )
            for device in found.devices
        ]
        output.table(["", "Device", "Kind", "Description"], rows)
        if default:
            reason = f"{chosen_by} asks for it." if chosen_by else "It was chosen automatically."
            output.say(f"\n* Programs run on {default}. {reason}")
        for name, own in caveats.items():
            if own:
                output.say(f"\n{name}: {' '.join(each.rstrip('.') + '.' for each in own)}")
        show_left_out(found.left_out)
    if error:
        output.complain(f"Error: {error}")
        raise typer.Exit(1)
