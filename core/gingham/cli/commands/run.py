"""`gingham run`: Python, with Keras on gingham and nothing saved."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from typing import Annotated

import typer

from gingham.cli.output import DeviceOption
from gingham.core.devices import find_device
from gingham.distributed.joining import launched_ranks
from gingham.support.launch import KERAS_ENVIRONMENT

PASS_THROUGH = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGUMENTS]...", help="Or whatever else Python takes."),
    ],
    device: DeviceOption = None,
    debug_nans: Annotated[
        bool, typer.Option("--debug-nans", help="Stop at the first NaN, naming its layer and op.")
    ] = False,
) -> None:
    """Run a Python script with Keras on gingham."""
    environment = {**os.environ, **KERAS_ENVIRONMENT, "GINGHAM_RUN": "1"}  # See _gingham_startup.
    is_rank = launched_ranks(os.environ) > 1  # Then it may fail only once it has joined the job.
    if device is not None:
        environment["GINGHAM_DEVICE"] = device if is_rank else find_device(device, "--device").name
    if is_rank and not command[0].startswith("-"):
        command = ["-P", "-m", "gingham.distributed", *command]
    if debug_nans:
        environment["GINGHAM_DEBUG_NANS"] = "1"
    arguments = [sys.executable, *command]
    if os.name == "posix":
        os.execve(sys.executable, arguments, environment)
    # Windows cannot replace a process. Its console sends Ctrl-C to the script as well.
    signal.signal(signal.SIGINT, lambda *_: None)
    raise typer.Exit(subprocess.call(arguments, env=environment))
