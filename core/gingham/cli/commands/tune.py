"""`gingham tune`: time other tiles for a model's heaviest products, and keep the best."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gingham.cli import output, trials
from gingham.cli.output import DeviceOption, JsonOption
from gingham.cli.subjects import model_files, models
from gingham.cli.subjects.models import (
    AxisOption,
    BatchSizeOption,
    ImportOption,
    InputOption,
    Sample,
)
from gingham.cli.trials import Choice, Trials
from gingham.errors import DeviceError

if TYPE_CHECKING:
    from gingham.gpu.tuning.search import Search

Report = dict[str, Any]


def tune(
    model: Annotated[
        Path,
        typer.Argument(
            exists=True, dir_okay=False, metavar="MODEL", help="A .keras or .onnx file."
        ),
    ],
    device: DeviceOption = None,
    train: Annotated[bool, typer.Option("--train", help="Tune a training step.")] = False,
    inputs: InputOption = None,
    modules: ImportOption = None,
    batch_size: BatchSizeOption = 32,
    axes: AxisOption = None,
    seconds: Annotated[
        float, typer.Option(min=1, max=86_400, help="How long to search, once the model is loaded.")
    ] = 60,
    as_json: JsonOption = False,
) -> None:
    """Search for the fastest kernels of one model, at one batch size, on a GPU."""
    job = str(model), vars(Sample.of(inputs, batch_size, axes, modules)), train, seconds
    with output.working(f"Loading {model.name}") as update:

        def show(report: Report) -> None:
            tried = sum(product["tried"] for product in report["products"])
            update(f"Tuning {model.name} on {report['device']}: {tried} kernels tried")

        account = Trials(device).run(_search, *job, watch=show)
    report = account.items[-1]
    if account.died:
        kept = " What it had found is saved." if report["path"] else ""
        raise DeviceError(f"While tuning on {report['device']}, {account.failure}.{kept}")
    (output.print_json if as_json else _show)(report)


def _search(
    choice: Choice,
    path: str,
    sample: dict[str, Any],
    train: bool,
    seconds: float,
) -> Iterator[Report]:
    """Yield the report as it grows. Each gain is saved at once, so that stopping loses nothing."""
    from gingham.gpu.device import GpuDevice  # Deferred, so that other commands start sooner.
    from gingham.gpu.tuning import record, search

    device = trials.opened(choice)
    report: Report = {"device": device.name, "tunable": False, "products": [], "path": None}
    yield report
    model, step, _ = model_files.traced(Path(path), Sample(**sample), train)
    if not isinstance(device, GpuDevice):
        return
    report |= {"tunable": True, "inputs": step.argument_specs}
    yield report
    traits = device.effective_traits()
    searches = search.heavy_products(device, traits, step.graph, step.roles)
    for searched in search.search(device, traits, searches, seconds):
        if searched.gain:
            choices = search.merged(device.tuning.choices, searches)
            report["path"] = str(record.save(device, replace(device.tuning, choices=choices)))
        yield report | {"products": [_product(each, model) for each in searches]}


def _product(search: Search, model: Any) -> Report:
    return {
        "layer": models.layer_of(search.node, model),
        "sizes": search.usual.sizes,
        "launches": search.count,
        "tried": search.tried,
        "wrong": search.wrong,
        "seconds_before": search.usual_seconds,
        "seconds": search.best_seconds,
        "tile": search.best.tile[:3],
        "split_k": search.best.parts,
    }


def _show(report: Report) -> None:
    if not report["tunable"]:
        output.say(f"{report['device']} has nothing to tune: only a GPU's tiles are searched.")
        return
    if not (products := report["products"]):
        output.say("The model has no large matrix product or convolution to tune.")
        return
    timed = [each for each in products if each["seconds"] and each["seconds_before"]]
    output.say(f"On {report['device']}, given {', '.join(report['inputs'])}", "bold")
    output.table(
        ["Layer", "Product", ">Tried", ">Before", ">After", "Tile", ">Split"],
        [
            (
                each["layer"],
                "x".join(str(size) for size in each["sizes"] if size > 1),
                each["tried"],
                output.duration(each["seconds_before"]),
                output.duration(each["seconds"]),
                "x".join(map(str, each["tile"])),
                each["split_k"],
            )
            for each in timed
        ],
    )
    if late := sum(not each["tried"] for each in products):
        output.say(f"Time ran out before {late} lighter products. --seconds allows more.")
    if wrong := sum(len(each["wrong"]) for each in products):
        output.say(f"{wrong} kernels did not build or were wrong. Run `gingham check`.", output.BAD)
    if report["path"] is None:
        output.say("Nothing faster was found, so nothing was saved.")
        return
    before, after = (
        output.duration(sum(each[key] * each["launches"] for each in timed))
        for key in ("seconds_before", "seconds")
    )
    output.say(f"These took {before} a step, and now take {after}.", output.GOOD)
    output.say(f"Saved in {report['path']}")
