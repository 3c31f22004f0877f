"""`gingham cache`: where compiled kernels are kept, and how much room they take."""

from __future__ import annotations

import enum
from typing import Annotated

import typer

from gingham.cli import output
from gingham.cli.output import JsonOption
from gingham.core.devices.survey import forget_findings
from gingham.support.files import cache_directory


class Action(enum.StrEnum):
    SHOW = "show"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.SHOW,
    as_json: JsonOption = False,
) -> None:
    """Show the cache of compiled kernels, or clear it."""
    from gingham.compiler import disk_cache  # Deferred, so that `gingham run` starts sooner.

    def contents() -> tuple[int, int]:
        entries = disk_cache.entries()
        return len(entries), sum(status.st_size for _, status in entries)

    count, size = contents()
    summary = f"{count:,} {'entry' if count == 1 else 'entries'}, {output.size(size)}"
    report = {"path": str(cache_directory()), "limit_bytes": disk_cache.MOST_BYTES}
    if action is Action.CLEAR:
        disk_cache.trim(0)  # Only gingham's own files go: the folder may be one that holds others.
        forget_findings()
        report |= {"removed_entries": count, "removed_bytes": size}
        count, size = contents()
    if as_json:
        output.print_json(report | {"entries": count, "bytes": size})
    elif action is Action.CLEAR:
        output.say(f"Removed {summary}, from {cache_directory()}")
    else:
        output.say(
            f"{cache_directory()}\n{summary} of at most {output.size(disk_cache.MOST_BYTES)}"
        )
