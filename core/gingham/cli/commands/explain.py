"""`gingham explain`: the kernels that a model becomes, and where its time and memory go."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from gingham.cli import output
from gingham.cli.output import DeviceOption, JsonOption
from gingham.cli.subjects import arithmetic, model_files, models, onnx_files, sharing
from gingham.cli.subjects.models import (
    AxisOption,
    BatchSizeOption,
    Computation,
    ImportOption,
    InputOption,
    Sample,
)
from gingham.core.devices import Device, compile_on
from gingham.core.devices.device import StepProfile
from gingham.core.ops.callback import muted
from gingham.profiling.rows import kernel_row, layer_rows, write_trace
from gingham.profiling.stopwatch import repeated

_REPEATS = 5  # Enough for a median to drop a run that was disturbed.
_SHOWN_ROWS = 15  # Two such tables fill a tall terminal.
_CELL = 32  # Characters. A row of such cells takes at most two lines of 80.

Report = dict[str, Any]


def explain(
    model: Annotated[
        Path,
        typer.Argument(
            exists=True, dir_okay=False, metavar="MODEL", help="A .keras or .onnx file."
        ),
    ],
    device: DeviceOption = None,
    train: Annotated[bool, typer.Option("--train", help="Time a training step.")] = False,
    inputs: InputOption = None,
    modules: ImportOption = None,
    batch_size: BatchSizeOption = 1,
    axes: AxisOption = None,
    everything: Annotated[
        bool, typer.Option("--all", help=f"List all in order, not the slowest {_SHOWN_ROWS}.")
    ] = False,
    why: Annotated[
        bool, typer.Option("--why", help="Say why each kernel is not fused with the one before.")
    ] = False,
    trace: Annotated[
        Path | None,
        typer.Option(dir_okay=False, metavar="FILE.json", help="Write a Chrome trace here."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's kernels, its memory, and its time per layer."""
    if trace is not None and trace.suffix != ".json":  # A slip must not overwrite the model.
        raise typer.BadParameter("The file's name must end in .json.", param_hint="--trace")
    if train and onnx_files.is_onnx(model):
        raise typer.BadParameter("An ONNX file has no training step.", param_hint="--train")
    sample, chosen = Sample.of(inputs, batch_size, axes, modules), models.chosen_device(device)
    with output.working(f"Compiling and timing {model.name} on {chosen.name}"):
        loaded, computation, step = model_files.traced(model, sample, train)
        report = {**_measure(loaded, computation, chosen), "training": step}
        report["shape_obstacles"] = sharing.obstacles(loaded, sample, onnx_files.is_onnx(model))
    if trace is not None:
        write_trace(trace, report["kernels"])
    if as_json:
        output.print_json(report)
    else:
        _show(report, everything, why)
        if trace is not None:
            output.say(f"\nWrote {trace}. Open it in chrome://tracing or Perfetto.")


@muted()
def _measure(model: Any, computation: Computation, device: Device) -> Report:
    graph, roles = computation.graph, computation.roles
    arguments, fixed, updated = roles.split([device.upload(a) for a in computation.arrays])
    start = time.perf_counter()
    executable = compile_on(device, graph, roles)
    run = executable.bind(executable.prepare(fixed), updated)

    def step() -> None:
        run(arguments)
        device.synchronize()

    step()
    first_seconds = time.perf_counter() - start
    seconds = statistics.median(repeated(step, runs=_REPEATS))
    profiles = [executable.profile(arguments, fixed, updated) for _ in range(_REPEATS)]
    kernels = [_kernel(model, device, repeats) for repeats in zip(*profiles, strict=False)]
    sizes = roles.split([node.spec.nbytes for node in graph.inputs])
    return {
        "model": model.name,
        "device": device.name,
        "inputs": computation.argument_specs,
        "compile_seconds": max(0.0, first_seconds - seconds),
        "seconds": seconds,
        "flops": arithmetic.flops(graph.nodes),
        "memory": {
            "input_bytes": sum(sizes[0]),
            "weight_bytes": sum(sizes[1] + sizes[2]),
            "working_bytes": executable.memory_bytes,
        },
        "layers": layer_rows(kernels),
        "kernels": kernels,
    }


def _kernel(model: Any, device: Device, repeats: Sequence[StepProfile]) -> Report:
    seconds = statistics.median(each.seconds for each in repeats)
    return kernel_row(repeats[0], seconds, device, model.name)


def _few(names: Sequence[str]) -> str:
    """Return as many names as fit a cell, and a count of the rest."""
    count = len(names)
    while count > 1 and len(", ".join(names[:count])) > _CELL:
        count -= 1
    shown = _tail(", ".join(names[:count]))
    return shown if count == len(names) else f"{shown} +{len(names) - count}"


def _tail(name: str) -> str:
    """A layer's path tells most at its end."""
    return name if len(name) <= _CELL else f"...{name[3 - _CELL :]}"


def _show(report: Report, everything: bool, why: bool) -> None:
    memory, kernels = report["memory"], report["kernels"]
    working = "unknown" if memory["working_bytes"] is None else output.size(memory["working_bytes"])
    output.say(
        f"{report['model']} on {report['device']}, given {', '.join(report['inputs'])}", "bold"
    )
    if report["training"]:
        output.say(f"Step:    {report['training']}")
    output.say(
        f"Time:    {output.duration(report['seconds'])} a batch, "
        f"{report['flops'] / report['seconds'] / 1e9:,.1f} GFLOP/s; "
        f"{output.duration(report['compile_seconds'])} to compile"
    )
    output.say(
        f"Memory:  {output.size(memory['weight_bytes'])} of weights, "
        f"{output.size(memory['input_bytes'])} of input, {working} to work in"
    )
    if (obstacles := report["shape_obstacles"]) is not None:
        for line in obstacles or ["those that were tried share one compile"]:
            output.say(f"Shapes:  {line}")
    if not kernels:
        output.say("The device reports no kernels.")
        return
    sources = Counter(kernel["source"] for kernel in kernels)
    output.say(f"Kernels: {', '.join(f'{count} {source}' for source, count in sources.items())}")
    total = sum(kernel["seconds"] for kernel in kernels) or 1.0
    if total > 1.25 * report["seconds"]:
        output.say(f"Timed one by one, as below, they take longer: {output.duration(total)}.")

    def shown(rows: list[Report], what: str) -> list[Report]:
        is_cut = not everything and len(rows) > _SHOWN_ROWS
        note = f"\nThe slowest {_SHOWN_ROWS} of {len(rows)} {what} (--all lists the rest)"
        output.say(note if is_cut else "", output.QUIET)
        return sorted(rows, key=lambda row: -row["seconds"])[:_SHOWN_ROWS] if is_cut else rows

    output.table(
        ["Layer", ">Kernels", ">Time", ">Share", "Fused in"],
        [
            (
                _tail(layer["name"]),
                layer["kernels"],
                output.duration(layer["seconds"]),
                f"{layer['seconds'] / total:.0%}",
                _few(layer["fused"]),
            )
            for layer in shown(report["layers"], "layers")
        ],
    )
    output.table(
        ["Layer", "Kernel", "Not fused because" if why else "Ops", "Code", ">Time"],
        [
            (
                _tail(kernel["layers"][0]),
                kernel["name"] + (f" ({kernel['runs']} runs)" if kernel["runs"] > 1 else ""),
                kernel["not_fused_because"] if why else _few([*dict.fromkeys(kernel["ops"])]),
                kernel["source"],
                output.duration(kernel["seconds"]),
            )
            for kernel in shown(kernels, "kernels")
        ],
    )
