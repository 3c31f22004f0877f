"""How the commands print. Names come from users, models and drivers, so none is read as markup."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gingham.errors import GinghamError
from gingham.profiling.rows import duration as duration

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]
DeviceOption = Annotated[
    str | None, typer.Option("--device", help="A name from `gingham devices`.", metavar="NAME")
]

GOOD, BAD, QUIET = "green", "red", "dim"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

console = Console(highlight=False)
_errors = Console(stderr=True, highlight=False)


def text(content: object, style: str = "") -> Text:
    if isinstance(content, Text):
        return content
    return Text(_CONTROL_CHARACTERS.sub("?", str(content)), style)


def say(content: object = "", style: str = "") -> None:
    """Print a line, leaving it to the terminal to wrap, so that paths and commands stay whole."""
    console.print(text(content, style), soft_wrap=True)


def note(content: object) -> None:
    """Print a remark that is no part of a command's result."""
    _errors.print(text(content, QUIET), soft_wrap=True)


def complain(content: object) -> None:
    _errors.print(text(content, BAD), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A heading that starts with ">" marks a column of numbers."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        if heading.startswith(">"):
            grid.add_column(text(heading[1:]), justify="right", no_wrap=True)
        else:
            grid.add_column(text(heading), overflow="fold")
    for row in rows:
        grid.add_row(*map(text, row))
    console.print(grid)


def print_json(report: dict[str, Any]) -> None:
    typer.echo(json.dumps(report, indent=2, allow_nan=False))


def finite(number: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return number if math.isfinite(number) else None


@contextlib.contextmanager
def working(activity: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner on a terminal, and nothing in a log. Gives a function to change its words."""
    if not _errors.is_interactive:
        yield lambda activity: None
        return
    with _errors.status(text(activity), spinner="line") as status:
        yield lambda activity: status.update(text(activity))


def size(count: int) -> str:
    return f"{count / 2**20:,.1f} MB" if count >= 2**20 else f"{count / 2**10:,.1f} KB"


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Turn the errors that a user can act on into a message and exit status 1."""

    @functools.wraps(command)
    def guarded(**options: Any) -> None:
        try:
            command(**options)
        except (GinghamError, OSError) as error:
            if options.get("as_json"):
                print_json({"error": str(error)})
            complain(f"Error: {error}")
            raise typer.Exit(1) from None

    return guarded
