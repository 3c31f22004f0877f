"""The `gingham` command. Its modules import Keras only when a command needs a model."""

from __future__ import annotations

from typing import Annotated

import typer

import gingham
from gingham.cli import output
from gingham.cli.commands import (
    bench,
    cache,
    chat,
    check,
    devices,
    explain,
    install,
    run,
    tune,
    wizard,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(output.reporting_errors(wizard.setup))
app.command()(output.reporting_errors(devices.devices))
app.command(context_settings=run.PASS_THROUGH)(output.reporting_errors(run.run))
app.command()(output.reporting_errors(chat.chat))
app.command()(output.reporting_errors(install.install))
app.command()(output.reporting_errors(check.check))
app.command()(output.reporting_errors(explain.explain))
app.command()(output.reporting_errors(tune.tune))
app.command()(output.reporting_errors(bench.bench))
app.command()(output.reporting_errors(cache.cache))


def _show_version(wanted: bool) -> None:
    if wanted:
        output.say(f"gingham {gingham.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Keras 3 on whatever processor you own. Start with `gingham setup`."""


def main() -> None:
    app(prog_name="gingham")
